import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from kajitori import Workspace
from kajitori.core.errors import UsageError
from kajitori.sandbox import Limits, Sandbox, SandboxUnavailable, layout
from tests.helpers import cli, until, until_sync

MARKER = "marker-" + "5521"
PYTHON = sys.executable


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("KAJITORI_CONFINED", raising=False)
    folder = tmp_path / "project"
    for name in ("src/a.py", "src/data.txt", "docs/guide.md", "README.md"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"old\n")
    return folder


@pytest.fixture
async def jailed(root):
    if doubt := await Sandbox(root).doubt():
        pytest.skip(doubt)
    return root


@pytest.fixture
def no_bwrap(tmp_path, monkeypatch):
    folder = tmp_path / "programs"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture(params=["mounts", "undo", "unconfined"])
def guarded(request, jailed, monkeypatch):
    """Each of the three things that may be all that stands between a command and a file."""
    if request.param == "undo":
        monkeypatch.setattr(layout, "_SPARE_MOUNTS", 0)
    if request.param == "unconfined":
        request.getfixturevalue("no_bwrap")
        monkeypatch.setenv("KAJITORI_CONFINED", "1")
    return jailed


def state(folder):
    return {
        path.relative_to(folder).as_posix(): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def commit(folder):
    for arguments in (["init"], ["add", "-f", "."], ["commit", "-m", "first"]):
        git(folder, *arguments)


def running(word):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", word]]


async def test_no_variable_of_ours_is_inherited_even_through_the_first_process(jailed, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", MARKER)
    result = await Sandbox(jailed).run("env; cat /proc/1/environ /proc/[0-9]*/environ")
    assert "PATH=" in result.output and MARKER not in result.output


async def test_files_and_sockets_outside_are_out_of_reach(jailed, tmp_path, monkeypatch):
    (tmp_path / "private.txt").write_bytes(MARKER.encode())
    (jailed / "link").symlink_to(tmp_path / "private.txt")
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with (
        socket.create_server("out.sock", family=socket.AF_UNIX),
        socket.create_server("project/in.sock", family=socket.AF_UNIX),
        socket.create_server(("127.0.0.1", 0)) as tcp,
    ):
        (jailed / "try.py").write_bytes(
            b"from socket import *\n"
            b"for kind, to in (AF_UNIX, '../out.sock'), (AF_UNIX, 'in.sock'), (AF_INET, %r):\n"
            b"    print('refused' if socket(kind).connect_ex(to) else 'connected')\n" % (tcp.getsockname(),)
        )
        command = f"cat link ../private.txt; {PYTHON} try.py"
        control = subprocess.run(command, shell=True, cwd=jailed, capture_output=True).stdout.decode()
        result = await Sandbox(jailed).run(command)
    assert control.count("connected") == 3 and MARKER in control
    assert result.output.count("refused") == 3 and MARKER not in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "echo new > README.md; echo new >> src/data.txt; echo new > docs/guide.md",
        "rm -rf docs README.md src/data.txt",
        "mkdir -p src/x/y z; touch src/x/y/new.txt z/new.py $'src/a\\xff\\nb'; rmdir src/x/y src/x; mkfifo p",
        "chmod 777 src/data.txt docs; chmod 000 README.md",
        "rm README.md; mkdir README.md; touch README.md/x; rm -r docs; ln -s src docs",
        "touch -r README.md $TMPDIR/t; echo NEW > README.md; touch -r $TMPDIR/t README.md",
        "ln src/data.txt src/twin.py && echo new > src/twin.py; rm -f src/twin.py",
        "mkdir -p src/.git/hooks; touch src/.git/hooks/x.py",
        "mkdir closed; touch closed/x; chmod 000 closed",
    ],
)
async def test_whatever_a_command_does_out_of_scope_the_folder_is_as_before(guarded, command):
    before = state(guarded)
    result = await Sandbox(guarded, allowed=["*.py", "src/*.py"]).run(f"{command}; echo ran > src/a.py")
    assert state(guarded) == before | {"src/a.py": (before["src/a.py"][0], b"ran\n")}
    assert not result.not_undone


async def test_what_was_undone_is_named_and_set_aside(guarded, home):
    result = await Sandbox(guarded, allowed=["new/*.md"]).run("mkdir new; echo x | tee new/a.md new/b.txt")
    assert result.undone == ["new/b.txt"] and os.listdir(guarded / "new") == ["a.md"]
    assert [path.read_bytes() for path in home.glob("workspaces/*/*/undone/*/new/*")] == [b"x\n"]


@pytest.mark.slow
async def test_a_build_may_replace_its_scratch_folder(guarded):
    sandbox = Sandbox(guarded, allowed=["src/"], scratch=["dist/"])
    for _ in range(2):
        result = await sandbox.run(
            "rm -rf dist && mkdir dist && echo x > dist/a && sed -i s/old/new/ src/a.py"
        )
        assert (result.exit_code, result.undone) == (0, []), result.output
    assert (guarded / "dist/a").exists() and (guarded / "src/a.py").read_bytes() == b"new\n"


@pytest.mark.slow
async def test_a_timeout_is_a_result_and_a_cancel_is_not_and_both_undo(guarded):
    sandbox = Sandbox(guarded, allowed=["src/*.py"])
    result = await sandbox.run("echo so far; touch src/stray; sleep 600", timeout=1)
    assert (result.timed_out, result.output, result.undone) == (True, "so far\n", ["src/stray"])
    task = asyncio.ensure_future(sandbox.run("touch src/stray; sleep 600"))
    await until((guarded / "src/stray").exists)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not (guarded / "src/stray").exists()


@pytest.mark.slow
async def test_after_a_kill_the_command_dies_and_the_next_use_undoes_its_work_but_not_the_users(guarded):
    nap = f"600.{os.getpid()}"
    code = (
        "import asyncio, sys; from kajitori.sandbox import Sandbox; "
        f"asyncio.run(Sandbox(sys.argv[1], allowed=['src/*.py']).run('touch src/stray; sleep {nap}'))"
    )
    with subprocess.Popen([PYTHON, "-c", code, guarded]) as process:
        until_sync(lambda: running(nap))
        process.kill()
    until_sync(lambda: not running(nap))
    time.sleep(1)  # what changes as the command dies is taken to be the command's
    (guarded / "src/mine.txt").write_bytes(b"mine")
    (guarded / "src/data.txt").write_bytes(b"mine")
    assert (await Sandbox(guarded).run("ls src; cat src/data.txt")).output.split() == [
        *("a.py", "data.txt", "mine.txt", "mine")
    ]


async def test_what_the_user_saves_meanwhile_stays_where_the_command_could_not_write(jailed):
    command = "touch src/started.py; until [ -e docs/new.md ]; do sleep 0.01; done"
    task = asyncio.ensure_future(Sandbox(jailed, allowed=["src/*.py"]).run(command))
    await until((jailed / "src/started.py").exists)
    for name in ("README.md", "src/data.txt", "docs/new.md"):
        (jailed / name).write_bytes(b"mine")
    assert (await task).undone == []
    assert {(jailed / name).read_bytes() for name in ("README.md", "src/data.txt", "docs/new.md")} == {
        b"mine"
    }


async def test_a_hard_link_does_not_carry_a_write_outside(jailed, tmp_path):
    os.link(jailed / "src/a.py", tmp_path / "twin")
    assert (await Sandbox(jailed).run("echo new > src/a.py")).exit_code
    assert (tmp_path / "twin").read_bytes() == b"old\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["cat", "read -p name? x", "seq 500 | $PAGER", "sleep 600 &", "nohup sleep 600 & disown"]
)
async def test_the_shell_never_waits_for_input_or_for_a_background_child(guarded, command):
    result = await Sandbox(guarded).run(f"{command}\necho done", timeout=60)
    assert not result.timed_out and result.output.endswith("done\n")


@pytest.mark.slow
async def test_a_background_child_does_not_outlive_its_command(guarded):
    nap = f"601.{os.getpid()}"
    await Sandbox(guarded).run(f"sleep {nap} >/dev/null 2>&1 & sleep 0.1")
    await until(lambda: not running(nap))


async def test_secrets_withheld_files_and_the_journal_are_masked_and_cannot_be_moved(jailed, monkeypatch):
    monkeypatch.setenv("KAJITORI_HOME", str(jailed / "state"))
    key = "-----BEGIN " + f"PRIVATE KEY-----\n{'A' * 64}\n{MARKER}"
    for name in (".env", "src/.env.local", "src/deploy.pem", ".aws/config", "docs/raw/a.txt", "state/j", "k"):
        (jailed / name).parent.mkdir(exist_ok=True)
        (jailed / name).write_text(key if name == "k" else MARKER, encoding="utf-8")
    os.link(jailed / ".env", jailed / "twin")
    (jailed / ".env.example").write_bytes(b"visible")
    sandbox = Sandbox(jailed, withheld=["docs/raw/"])
    await sandbox.run("mv docs moved; mv src node_modules; echo x > .env; ln .env copy")
    result = await sandbox.run("grep -r '' .")
    assert "visible" in result.output and MARKER not in result.output
    assert (jailed / "docs/raw/a.txt").read_bytes() == (jailed / ".env").read_bytes() == MARKER.encode()


@pytest.mark.slow
@pytest.mark.parametrize("worktree", [False, True])
async def test_git_reads_but_cannot_write_and_shows_no_credential(jailed, worktree):
    commit(jailed)
    (jailed / ".env").write_bytes(MARKER.encode())
    git(jailed, "remote", "add", "origin", f"https://me:{MARKER}@example.com/r.git")
    if worktree:
        git(jailed, "worktree", "add", "../other")
        jailed = jailed.with_name("other")
    sandbox = Sandbox(jailed)
    result = await sandbox.run("echo new > src/a.py; git status --short; git diff; git config -l")
    assert result.output.startswith(" M src/a.py\n") and "+new" in result.output
    assert MARKER not in result.output
    assert "Read-only" in (await sandbox.run("git add src")).output
    assert "Use mv and rm" in await Workspace(jailed).acting_tools[2]("git mv src/a.py src/b.py")


async def test_git_prints_a_japanese_name_as_it_is(jailed):
    commit(jailed)
    assert "?? 請求書.md" in (await Sandbox(jailed).run("touch 請求書.md; git status --short")).output


@pytest.mark.slow
async def test_git_is_hidden_if_it_holds_a_withheld_file(jailed):
    (jailed / "docs/guide.md").write_bytes(MARKER.encode())
    commit(jailed)
    command = "git show HEAD:docs/guide.md"
    assert MARKER in (await Sandbox(jailed, withheld=["untracked/"]).run(command)).output
    for withheld in ("docs/", ".git"):
        assert MARKER not in (await Sandbox(jailed, withheld=[withheld]).run(command)).output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_deleted"), [("src/.env.local", False), ("ca.key", True), ("id", False)])
async def test_git_is_hidden_if_it_holds_a_secret(jailed, name, is_deleted):
    (jailed / name).write_text("-----BEGIN " + f"PRIVATE KEY-----\n{'A' * 64}\n{MARKER}", encoding="utf-8")
    commit(jailed)
    if is_deleted:
        (jailed / name).unlink()
    said = await Workspace(jailed).acting_tools[2](f"git show HEAD:{name}")
    assert MARKER not in said and f"withheld: {name}" in said


@pytest.mark.slow
async def test_limits_hold(guarded):
    limits = Limits(memory_bytes=200_000_000, file_bytes=100_000, output_characters=300, processes=20)
    sandbox = Sandbox(guarded, limits=limits)
    assert "MemoryError" in (await sandbox.run(f"{PYTHON} -c 'bytearray(10**9)'")).output
    hog = f"{PYTHON} -c 'import time; x = b\"x\" * 90_000_000; time.sleep(600)' &"
    assert "MB of memory" in (await sandbox.run(f"{hog * 3} wait")).output
    assert "20 processes" in (await sandbox.run(f"{'sleep 600 & ' * 30} wait")).output
    assert (await sandbox.run("head -c 1000000 /dev/zero > big")).exit_code
    assert 100_000 <= (guarded / "big").stat().st_size < 101_000
    output = (await sandbox.run("seq 1000000")).output
    assert output.startswith("1\n2\n") and output.endswith("1000000\n") and len(output) < 400


@pytest.mark.slow
async def test_pytest_runs_leaves_nothing_and_sees_an_edit_made_in_the_same_second(jailed):
    (jailed / "calc.py").write_bytes(b"x = 1\n")
    (jailed / "test_calc.py").write_bytes(b"import calc\ndef test(): assert calc.x == 2\n")
    os.utime(jailed / "calc.py", (1000.1, 1000.1))
    subprocess.run([PYTHON, "-E", "-m", "py_compile", "calc.py"], cwd=jailed, check=True)
    os.utime(next(jailed.glob("__pycache__/*")), (1000.2, 1000.2))
    (jailed / "calc.py").write_bytes(b"x = 2\n")
    os.utime(jailed / "calc.py", (1000.3, 1000.3))
    result = await Sandbox(jailed, allowed=["calc.py"]).run(f"{PYTHON} -m pytest -q")
    assert (result.exit_code, result.undone) == (0, []), result.output
    assert not (jailed / ".pytest_cache").exists()


async def test_the_folders_own_environment_comes_first_and_is_read_only_unless_named(jailed):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", ".venv"], cwd=jailed, check=True)
    result = await Sandbox(jailed).run("python -c 'import sys; print(sys.prefix)'; touch .venv/x")
    assert result.output.startswith(f"{jailed}/.venv\n") and "Read-only" in result.output
    assert (await Sandbox(jailed, scratch=[".venv/"]).run("touch .venv/x")).exit_code == 0


async def test_a_toolchain_in_the_home_folder_runs_and_the_rest_of_it_stays_unseen(
    jailed, tmp_path, monkeypatch
):
    home = tmp_path / "me"
    node = home / ".nvm/versions/node/v22"
    for name in (node / "lib/tool", home / "notes.txt", home / ".cargo/credentials.toml", home / "lib/x"):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text("#!/bin/sh\necho works" if name.name == "tool" else MARKER, encoding="utf-8")
        name.chmod(0o755)
    folders = [node / "bin", home / ".cargo/bin", home / "bin", home]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    (node / "bin/tool").symlink_to("../lib/tool")
    (jailed / ".venv/bin").mkdir(parents=True)
    (jailed / ".venv/bin/python").symlink_to(home / "bin/python")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    result = await Sandbox(jailed).run(f"tool; grep -r marker {home}")
    assert result.output == "works\n"


@pytest.mark.parametrize(
    ("said", "fix"),
    [
        (None, "apt install bubblewrap"),
        ("bwrap: setting up uid map: Permission denied", "apparmor_parser"),
        ("bwrap: No permissions to create new namespace", "seccomp=unconfined|apparmor_parser"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")
async def test_where_it_cannot_start_the_fix_is_named_and_nothing_runs_unasked(
    root, no_bwrap, monkeypatch, said, fix
):
    if said:
        (no_bwrap / "bwrap").write_text(f"#!/bin/sh\necho '{said}' >&2; exit 1", encoding="utf-8")
        (no_bwrap / "bwrap").chmod(0o755)
    with pytest.raises(SandboxUnavailable, match=fix) as caught:
        await Sandbox(root).run("touch ran")
    assert await Sandbox(root).doubt() == str(caught.value) and not (root / "ran").exists()
    assert await Sandbox(root, confined=True).doubt() == ""
    monkeypatch.setenv("KAJITORI_CONFINED", "1")
    assert await Sandbox(root).doubt() == "" and await Sandbox(root, confined=False).doubt()
    assert "KAJITORI" not in (await Sandbox(root).run("env")).output


async def test_a_bwrap_inside_the_folder_is_not_trusted(jailed, monkeypatch):
    shutil.copy("/bin/true", jailed / "src/bwrap")
    monkeypatch.setenv("PATH", f"{jailed / 'src'}:{os.environ['PATH']}")
    assert (await Sandbox(jailed).run("echo real")).output == "real\n"


async def test_bad_commands_and_limits_are_refused(root):
    for command, timeout in (("", 1), ("a\0", 1), ("x" * 200_000, 1), ("ls", 0), ("ls", float("nan"))):
        with pytest.raises(UsageError):
            await Sandbox(root).run(command, timeout=timeout)
    with pytest.raises(UsageError, match="seconds"):
        Limits(seconds=-1)


def test_doctor_has_a_line_for_the_sandbox(jailed, tmp_path):
    arguments = ("doctor", "--model", "anthropic/m")
    assert "bubblewrap at " in cli(*arguments, expect=1).out
    assert "apt install bubblewrap" in cli(*arguments, env={"PATH": str(tmp_path)}, expect=1).out
