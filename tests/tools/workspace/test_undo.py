"""`runs.undo` takes back a run's changes, and nobody else's."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from kajitori import Agent, Packet, RunFailed, Workspace, runs
from kajitori.core.errors import RunBusy, UsageError
from kajitori.sandbox import copies, layout, tree
from kajitori.testing import ScriptedModel, call
from kajitori.tools.workspace import Limits, forget
from kajitori.tools.workspace.undoing import without_change
from tests.helpers import cli, events_of, until, until_sync
from tests.tools.workspace.kit import agent, edit, fill, holders, read, saves, shell, state, write

POEM = "".join(f"{n}行目\n" for n in range(1, 10))
SMALL = Limits(copy_file_bytes=1_000)


@pytest.fixture
def root(tmp_path):
    files = {
        "poem.txt": POEM.encode(),
        ".gitignore": b"out/\n",
        "out/data.bin": b"\0\1",
        "src/深い/a.py": b"a\n",
    }
    fill(folder := tmp_path / "project", files | {"run.sh": b"true\n", "empty": b""})
    (folder / "run.sh").chmod(0o750)
    (folder / "src").chmod(0o711)
    (folder / "nothing").mkdir()
    (folder / "link").symlink_to("src")
    return folder


@pytest.fixture
def unconfined(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(params=["sandbox", "unconfined"])
def either(request):
    request.getfixturevalue(request.param)


def actions(files):
    return {file.path: file.action for file in files}


def poem(root):
    return (root / "poem.txt").read_bytes().decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        ["rm -rf * .gitignore"],
        [
            "mv src lib; mv poem.txt lib/深い/; mkdir -p x/y; touch $'x/y/\\xff\\n'; mkfifo x/pipe; chmod 500 x/y"
        ],
        ["chmod 600 run.sh; chmod 700 src; ln -sfn out link; echo x > empty; rmdir nothing"],
        ["rm -r src; ln -s out src; rm poem.txt; mkdir poem.txt; touch poem.txt/x", "rm link; echo x > link"],
        ["cp -p run.sh $TMPDIR/t; echo TRUE > run.sh; touch -r $TMPDIR/t run.sh", "echo 1 > tmp", "rm tmp"],
    ],
)
async def test_whatever_commands_did_is_undone_once_and_can_be_redone(root, either, commands):
    before = state(root)
    run = await agent(root, write("new/deep/b.md", "b"), *map(shell, commands)).run("Go.")
    after = state(root)
    preview = await runs.undo(run.id, dry_run=True)
    assert state(root) == after != before
    assert await runs.undo(run.id) == preview and state(root) == before
    assert await runs.undo(run.id) == [] and state(root) == before
    await runs.undo(run.id, redo=True)
    assert state(root) == {path: entry for path, entry in after.items() if path != "x/pipe"}
    await runs.undo(run.id)
    assert state(root) == before


async def test_an_unconfined_command_loses_no_secret_package_or_repository(root, unconfined, home):
    fill(root, {".env": b"TOKEN=hush", ".venv/lib/a.py": b"p", ".git/HEAD": b"h", ".git/objects/ab/cd": b"o"})
    before = state(root)
    await agent(root, shell("true")).run("Go.")
    assert not holders(home, b"hush")
    run = await agent(root, shell(f"rm -rf {root}")).run("Go.")
    await runs.undo(run.id)
    assert state(root) == before


async def test_the_users_edits_between_and_after_the_runs_changes_stay(root):
    def rewrites(old, new):
        return lambda: saves(root / "poem.txt", poem(root).replace(old, new))()

    run = await agent(
        root,
        *(edit("poem.txt", "1行目", "ONE"), shell("mkdir made; touch made/a"), rewrites("4行目", "私の4")),
        *(saves(root / "mine.txt", "mine"), (root / "empty").unlink, saves(root / "run.sh", "false\n")),
        *(read("poem.txt"), shell("sed -i s/7/SEVEN/ poem.txt; chmod 600 run.sh")),
    ).run("Go.")
    rewrites("9行目", "私の9")()
    saves(root / "made/b", "mine")()
    assert actions(await runs.undo(run.id)) == {
        "poem.txt": "merged",
        "made/a": "removed",
        "run.sh": "restored",
    }
    assert poem(root) == POEM.replace("4行目", "私の4").replace("9行目", "私の9")
    assert state(root)["run.sh"] == (0o100750, b"false\n") and not (root / "empty").exists()
    assert (root / "mine.txt").exists() and os.listdir(root / "made") == ["b"]


async def test_a_file_that_both_changed_is_skipped_and_force_keeps_the_users_version(root):
    before = state(root)
    run = await agent(
        root, shell("sed -i s/5/V/ poem.txt; rm run.sh empty; echo a > new; echo b > out/data.bin")
    ).run("Go.")
    fill(root, {"poem.txt": b"all mine", "run.sh": b"mine", "new": b"a\nmine\n"})
    (root / "out/data.bin").unlink()
    mine = state(root)
    done = cli("runs", "undo", run.id[:8], "--json", expect=1)
    assert {file["path"]: file["action"] for file in json.loads(done.out)["files"]} == {
        "empty": "restored",
        **dict.fromkeys(["poem.txt", "run.sh", "new", "out/data.bin"], "skipped"),
    }
    assert state(root) == mine | {"empty": before["empty"]}
    assert "restored poem.txt" in cli("runs", "undo", run.id, "--force").out and state(root) == before
    await runs.undo(run.id, redo=True)
    assert state(root) == mine


@pytest.mark.parametrize("program", ["true", "sh run.sh"])
async def test_a_save_while_a_command_runs_stays_or_if_that_could_have_written_it_can_be_had_back(
    root, program
):
    command = f"{program}; rm empty; until [ -e out/data.bin.go ]; do sleep 0.01; done"
    task = asyncio.ensure_future(agent(root, shell(command)).run("Go."))
    await until(lambda: not (root / "empty").exists())
    fill(root, {"poem.txt": b"mine", "out/data.bin.go": b""})
    run = await task
    undone = actions(await runs.undo(run.id))
    if program == "true":
        assert undone == {"empty": "restored"} and poem(root) == "mine"
        await runs.undo(run.id, paths=["poem.txt"], force=True)
    assert poem(root) == POEM
    await runs.undo(run.id, paths=["poem.txt"], redo=True)
    assert poem(root) == "mine" and (root / "empty").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "echo x > link/深い/a.py 2>&1; echo y >> *.txt",
        "sed -i.bak s/1/2/ poem.txt",
        "sed -n 'w copy' poem.txt",
        "sed -i 's/1/2/w copy' poem.txt",
        "cp -r src/. .",
        "cp --target-directory=out poem.txt",
        "mv src out; chmod -R 700 out/src",
        "mkdir -p a/b/c && touch a/b/c/{1,2}",
        "cd src && rm -r *",
        "ls | xargs rm",
        "f=poem.txt; rm $f",
        "rm link ../project/empty [r]un.sh",
        "echo x >& log; echo y 1<> poem.txt",
        "if true; then rm -r 'src'/\"深い\"; fi",
    ],
)
async def test_no_change_of_a_command_is_taken_for_the_users(root, command):
    before = state(root)
    run = await agent(root, shell(command)).run("Go.")
    assert await runs.undo(run.id) and state(root) == before


async def test_only_the_paths_that_are_named_are_undone(root):
    run = await agent(root, shell("rm -r src poem.txt empty")).run("Go.")
    cli("runs", "undo", run.id, "--path", "src/", "--path", root / "empty")
    assert (
        (root / "src/深い/a.py").exists() and (root / "empty").exists() and not (root / "poem.txt").exists()
    )


def test_a_change_is_taken_out_from_among_later_ones():
    chance = random.Random(19)
    for _ in range(200):
        old = [b"%d\r\n" % n for n in range(30)]
        runs_at, users_at = chance.sample(range(0, 30, 5), 2)
        edits = {
            at: (chance.randrange(3), [b"new at %d\r\n" % at] * chance.randrange(3))
            for at in (runs_at, users_at)
        }

        def with_edits(*places, old=old, edits=edits):
            lines = list(old)
            for at in sorted(places, reverse=True):
                lines[at : at + edits[at][0]] = edits[at][1]
            return b"".join(lines)

        assert without_change(with_edits(*edits), with_edits(), with_edits(runs_at)) == with_edits(users_at)
    assert without_change(b"a\nB!\n", b"a\nb\n", b"a\nB\n") is None


@pytest.mark.both_stores
async def test_a_failed_run_is_undone_with_its_sub_agents_in_every_folder_and_no_other_run(root, tmp_path):
    fill(other := tmp_path / "other", {"a": b"a"})
    before = state(root), state(other)
    near = agent(root, edit("poem.txt", "ONE", "UNO"), name="near").as_tool(description="Helps.")
    far = agent(other, shell("rm a"), name="far").as_tool(description="Helps.")
    items = (
        edit("poem.txt", "1行目", "ONE"),
        call("near", goal="Go."),
        call("far", goal="Go."),
        ValueError(),
    )
    with pytest.raises(RunFailed) as failure:
        await agent(root, *items, tools=[near, far]).run("Go.")
    later = await agent(root, edit("poem.txt", "8行目", "EIGHT")).run("Go.")
    await runs.undo(failure.value.run.id)
    assert poem(root) == POEM.replace("8行目", "EIGHT")
    await runs.undo(later.id)
    assert (state(root), state(other)) == before


async def test_changes_that_alternate_between_a_folder_and_one_inside_it_are_undone(root):
    before = state(root)
    inner = agent(root / "src", edit("深い/a.py", "b", "c"), name="inner").as_tool(description="Helps.")
    items = (edit("src/深い/a.py", "a", "b"), call("inner", goal="Go."), shell("cat src/*/a.py"))
    run = await agent(root, *items, edit("src/深い/a.py", "c", "d"), tools=[inner]).run("Go.")
    assert set(actions(await runs.undo(run.id)).values()) == {"restored"} and state(root) == before


@pytest.mark.sqlite_only
@pytest.mark.parametrize("place", [".", "state"])
async def test_a_run_is_undone_with_the_journal_in_its_folder(root, monkeypatch, place):
    monkeypatch.setenv("KAJITORI_HOME", str(root / place))
    run = await agent(root, shell("rm -rf *; echo x > run.sh")).run("Go.")
    assert not (root / "poem.txt").exists()
    assert "skipped" not in actions(await runs.undo(run.id)).values()
    assert poem(root) == POEM and (root / "run.sh").read_bytes() == b"true\n" and await runs.get(run.id)


async def test_a_packets_run_can_be_undone_once_it_has_completed(root):
    packet = Packet({"goal": {"outcome": "Tidy up"}, "scope": {"allowed_paths": ["*.txt"]}}, root)
    run = await Agent(model=ScriptedModel(shell("rm poem.txt"), "Done."), use=[packet]).run("Go.")
    assert run.status == "completed" and actions(await runs.undo(run.id)) == {"poem.txt": "restored"}


async def test_a_run_at_work_is_refused_and_a_cancelled_one_is_undone(root):
    before = state(root)
    task = asyncio.ensure_future(agent(root, shell("rm poem.txt; sleep 600")).run("Go.", id="busy"))
    await until(lambda: not (root / "poem.txt").exists())
    for dry_run in (False, True):
        with pytest.raises(RunBusy, match="runs cancel"):
            await runs.undo("busy", dry_run=dry_run)
    await runs.cancel("busy")
    await task
    await runs.undo("busy")
    assert state(root) == before


async def test_a_killed_runs_command_is_undone_and_what_the_user_did_since_is_not(root, either):
    before = state(root)
    code = (
        "import sys; from tests.tools.workspace.kit import *; "
        "agent(sys.argv[1], shell('rm -r src; echo x > empty; touch began; sleep 600')).run_sync('Go.', id='k')"
    )
    with subprocess.Popen([sys.executable, "-c", code, root]) as process:
        until_sync((root / "began").exists)
        process.kill()
    time.sleep(0.7)  # what changes as the command dies is taken to be the command's
    fill(root, {"poem.txt": b"mine", "mine": b"mine"})
    mine = {path: state(root)[path] for path in ("poem.txt", "mine")}
    await runs.undo("k")
    assert state(root) == before | mine


@pytest.mark.parametrize("after", [1, 3, 6])
async def test_an_undo_that_is_killed_is_finished_by_the_next(root, after):
    before = state(root)
    run = await agent(root, shell("rm -r src out run.sh link; mkdir run.sh; sed -i s/1/I/ poem.txt")).run(
        "Go."
    )
    saves(root / "poem.txt", poem(root) + "mine\n")()
    code = f"""
import asyncio, itertools, os, sys
from kajitori import runs
count = itertools.count(1)
sys.addaudithook(lambda event, given: event in ("os.rename", "os.rmdir") and next(count) == {after} and os._exit(9))
asyncio.run(runs.undo(sys.argv[1]))"""
    assert subprocess.run([sys.executable, "-B", "-c", code, run.id]).returncode == 9
    assert "skipped" not in actions(await runs.undo(run.id)).values()
    assert state(root) == before | {"poem.txt": (before["poem.txt"][0], f"{POEM}mine\n".encode())}


async def test_a_file_of_many_pieces_comes_back(root, monkeypatch):
    monkeypatch.setattr(tree, "PIECE_BYTES", 100)
    fill(root, {f"{size}.bin": random.Random(size).randbytes(size) for size in (99, 100, 101, 1_000)})
    before = state(root)
    await runs.undo((await agent(root, shell("rm *.bin")).run("Go.")).id)
    assert state(root) == before


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5])
async def test_a_file_too_large_to_copy_is_read_only_unless_it_is_scratch_or_the_runs_own(
    sandbox, root, monkeypatch, count
):
    monkeypatch.setattr(layout, "_SPARE_MOUNTS", 3)
    fill(root, {f"video/{n}.mov": bytes(2_000) for n in range(count)} | {"dist/app": bytes(2_000)})
    commands = ["head -c 2000 /dev/zero | tee own kept", "rm -r own dist; mv video v; rm -r video"]
    run = await agent(root, *map(shell, commands), limits=SMALL, scratch=["dist/"]).run("Go.")
    told = (await events_of(run.id, "tool.finished"))[1].data["text"]
    assert "for undoing: video" in told and "have been kept: dist/app" in told
    assert len(os.listdir(root / "video")) == count and not (root / "own").exists()
    assert actions(await runs.undo(run.id)) == {"dist/": "restored", "dist/app": "skipped", "kept": "removed"}


@pytest.mark.parametrize("limits", [SMALL, Limits(copy_bytes=1_000)])
async def test_with_no_sandbox_a_person_is_asked_where_a_file_is_too_large_to_copy(unconfined, root, limits):
    fill(root, {"film.mov": bytes(2_000)})
    run = await (coder := agent(root, shell("mv film.mov renamed.mov"), limits=limits)).run("Go.")
    assert "film.mov" in run.pauses[0].reason
    await coder.resume(run.id, "approve")
    assert set(actions(await runs.undo(run.id)).values()) == {"skipped"} and (root / "renamed.mov").exists()


async def test_each_content_is_stored_once_and_a_command_reads_only_what_has_changed(root, home, monkeypatch):
    fill(root, {f"twin{n}": b"the-same-text" for n in range(5)})
    await agent(root, shell("true")).run("Go.")
    opened, pieces = [], tree.pieces
    monkeypatch.setattr(tree, "pieces", lambda *given: (opened.append(given[1]), pieces(*given))[1])
    await Workspace(root).remember("task")
    await agent(root, shell("true"), shell("echo the-same-text | tr -d '\\n' > sixth")).run("Go.")
    assert set(opened) == {"sixth"}
    assert [file.read_bytes().count(b"the-same-text") for file in holders(home, b"the-same-text")] == [1]


@pytest.mark.slow
async def test_forgetting_a_run_erases_its_copies_and_leaves_another_runs(root, home):
    fill(root, {"diary": b"first-secret", "shared": b"both-need-it"})
    first = await agent(
        root,
        shell("rm diary shared; echo stray-secret > .log"),
        write("x", "written-secret"),
        allowed=["[a-z]*"],
    ).run("Go.")
    fill(root, {"shared": b"both-need-it"})
    second = await agent(root, shell("rm shared")).run("Go.")
    (root / "x").unlink()
    assert all(holders(home, b"%s-secret" % kind) for kind in (b"first", b"stray", b"written"))
    for _ in range(2):
        forget(first.id)
    assert not holders(home, b"-secret")
    with pytest.raises(UsageError, match="no copies"):
        await runs.undo(first.id)
    await runs.undo(second.id)
    assert (root / "shared").read_bytes() == b"both-need-it"
    await runs.delete(second.id)
    assert not list(home.rglob(copies.FILE)) and not list(home.glob("workspaces/runs/*"))


async def test_forgetting_a_run_does_not_take_the_copies_from_under_anothers_command(root, home):
    first = await agent(root, shell("true")).run("Go.")
    command = shell("rm poem.txt; until [ -e go ]; do sleep 0.01; done")
    task = asyncio.ensure_future(agent(root, command).run("Go."))
    await until(lambda: not (root / "poem.txt").exists())
    forget(first.id)
    (root / "go").touch()
    await runs.undo((await task).id)
    assert poem(root) == POEM and not holders(home, b"out/\n")


async def test_copies_go_after_thirty_days_and_a_record_stays(root, home, tmp_path):
    fill(root, {"old": b"long-gone"})
    old = await agent(root, shell("rm old")).run("Go.")
    await Workspace(root).remember("task")
    recent = await agent(root, shell("rm empty")).run("Go.")
    for file in (*home.glob("workspaces/runs/*/*"), home / "workspaces/folders/expired"):
        days = 29 if file.parent == copies.owners_folder(recent.id) else 31
        os.utime(file, (time.time() - days * 86400,) * 2)
    await agent(tmp_path, write("elsewhere", "x")).run("Go.")
    assert not holders(home, b"long-gone") and (await Workspace(root).changes("task")).files
    with pytest.raises(UsageError, match="30 days"):
        await runs.undo(old.id)
    assert actions(await runs.undo(recent.id)) == {"empty": "restored"}


async def test_a_run_that_changed_nothing_or_whose_folder_is_gone_is_told_apart(root):
    idle = await Agent(model=ScriptedModel("Hello.")).run("Hi.")
    assert "nothing to undo" in cli("runs", "undo", idle.id).err
    run = await agent(root, write("a", "a")).run("Go.")
    shutil.rmtree(root)
    with pytest.raises(UsageError, match="is gone"):
        await runs.undo(run.id)
