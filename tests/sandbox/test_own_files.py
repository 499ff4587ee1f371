"""Nothing that opens a user's files opens kajitori's own, wherever the home folder is."""

import asyncio
import contextlib
import os
import subprocess
import sys

import pytest

from kajitori import Agent, Files, Image, KajitoriError, Knowledge, Workspace, runs, tool
from kajitori.apps.logs import claude
from kajitori.apps.mail.post import open_mailbox
from kajitori.control.packet.reading import load
from kajitori.core.saving import save_shared
from kajitori.evals.trials import PacketCase
from kajitori.journal.journal import current_journal
from kajitori.sandbox import Sandbox
from kajitori.sandbox.paths import Folder, Unreadable
from kajitori.sandbox.scope import WriteScope
from kajitori.testing import ScriptedModel, call
from kajitori.text import read_bytes
from tests.helpers import cli, results, until

pytestmark = pytest.mark.sqlite_only
LOCKED = ("journal.db", "journal.db-shm", "journal.lock")
IS_LOCKED = """
import fcntl, sys
for name in sys.argv[1:]:
    try:
        fcntl.lockf(open(name, "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(name)
    except OSError:
        pass
"""


def unlocked(home):
    """The journal's files on which no process holds a lock, as another process sees it."""
    command = [sys.executable, "-c", IS_LOCKED, *LOCKED]
    return subprocess.run(command, cwd=home, capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "memo.md").write_text("Tea is in the left cupboard.", encoding="utf-8")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("KAJITORI_EMBEDDINGS", "none")
    return folder


@pytest.fixture(params=["var/state", ".", "..", "../link", "../elsewhere"])
async def state(request, project, monkeypatch):
    """The home folder, with a journal. The project has links of both kinds to each of its files."""
    (project / "inner").mkdir()
    (project.parent / "link").symlink_to(project / "inner")
    monkeypatch.setenv("KAJITORI_HOME", request.param)
    await current_journal().key()
    folder = (project / request.param).resolve()
    for number, name in enumerate((*LOCKED, "journal.key")):
        for suffix in ("md", "eml"):
            os.link(folder / name, project / f"hard{number}.{suffix}")
            (project / f"soft{number}.{suffix}").symlink_to(folder / name)
    return folder


async def test_a_run_keeps_its_locks_whatever_its_folder_is_put_through(project, state, tmp_path):
    async def use_everything():
        await Knowledge().add(project)
        workspace = Workspace(project)
        await workspace.remember("before")
        assert (await workspace.changes("before")).files == []
        paths = [*project.glob("hard*"), *project.glob("soft*"), *(state / name for name in LOCKED)]
        for path in paths:
            for use in (Image.from_file, load, lambda p: read_bytes(p, 10**7), lambda p: list(runs.scan(p))):
                with contextlib.suppress(KajitoriError):
                    use(path)
            assert claude.read(str(path)).skipped
            with pytest.raises(OSError, match="own files"):
                save_shared(path, b"")
        with pytest.raises(KajitoriError, match="own files"), open_mailbox(str(project)) as mailbox:
            mailbox.keys()

    @tool
    async def check() -> list[str]:
        """Use the folder in every other way."""
        await use_everything()
        return unlocked(state)

    names = ["hard0.md", "soft2.md", os.path.relpath(state / "journal.db"), "hard3.md"]
    model = ScriptedModel(
        call("search_files", query="tea"),
        [call("read_file", path=name) for name in names],
        call("edit_file", path="hard2.md", old="a", new="b"),
        call("check"),
        "Done.",
    )
    await Agent(model=model, tools=[check], use=[Files(".", hidden=True), Workspace(".")]).run(
        "Where is tea?"
    )
    found, *refused, lost = results(model.requests[-1])
    assert "left cupboard" in found.text and "journal" not in found.text
    assert all(each.is_error for each in refused) and lost.text == "[]"


@pytest.mark.slow
async def test_the_keys_are_neither_listed_nor_read_even_with_hidden_files(project, state):
    (state / "vault.key").write_bytes(os.urandom(32))
    folder = Folder(state, hidden=True)
    for name in ("journal.key", "vault.key"):
        with pytest.raises(Unreadable, match="own files"):
            folder.read(name, 100)
    assert not [entry for entry in folder.entries() if entry.path.startswith(("journal", "vault"))]


async def test_a_trial_s_copy_of_the_folder_has_none_of_them(project, state):
    packet = {"goal": {"task": "Tidy up."}}
    with contextlib.suppress(KajitoriError):
        PacketCase(packet, project, (), {}).copied_to(copy := state / "evals" / "work" / "trial")
    assert [path.name for path in copy.rglob("*") if not path.is_dir()] == ["memo.md"]


async def test_the_journal_in_use_is_known_after_the_setting_has_changed(home, tmp_path, monkeypatch):
    @tool
    def look() -> list[str]:
        """Look at the old home."""
        with monkeypatch.context() as changed:
            changed.setenv("KAJITORI_HOME", str(tmp_path))
            return [entry.path for entry in Folder(home, hidden=True).entries()]

    await Agent(model=(model := ScriptedModel(call("look"), "Done.")), tools=[look]).run("Look.")
    assert results(model.requests[-1])[0].text == "[]"


def test_a_report_is_not_written_over_the_journal(home, tmp_path):
    cli("runs", "list")
    (log := tmp_path / "session.jsonl").write_text('{"type": "user"}\n', encoding="utf-8")
    assert "own files" in cli("logs", log, "--output", home / "journal.key", expect=2).err
    cli("runs", "list")


def test_only_our_names_are_kept_from_a_project_that_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("KAJITORI_HOME", str(project))
    scope = WriteScope(project)
    ours = ["journal.db-journal", "Vault.key", "mail/logins/a.json", "slack/A1.db", "workspaces/runs/x"]
    theirs = ["journal.md", "docs/journal.db", "mail/a.eml", "slack/bot.py", "services/api/main.py"]
    assert all(map(scope.refusal, ours)) and not any(map(scope.refusal, theirs))


@pytest.mark.slow
async def test_a_command_neither_reads_nor_changes_them(sandbox, project, state):
    key, at = (state / "journal.key").read_bytes(), os.path.relpath(state)
    await Sandbox(project).run(
        f"cat {at}/journal.key hard3.md soft3.md > loot; echo x >> hard3.md; cd {at}; echo x > journal.key; "
        "rm -f journal.*; echo x > journal.db-journal; echo x > vault.key; mkdir -p mail/logins; touch mail/logins/a"
    )
    assert (project / "loot").read_bytes() == b"" and (state / "journal.key").read_bytes() == key
    assert all((state / name).exists() for name in LOCKED)
    assert not any((state / name).exists() for name in ("journal.db-journal", "vault.key", "mail/logins"))


@pytest.mark.slow
async def test_a_command_works_as_usual_in_a_project_that_is_the_home_folder(sandbox, project, monkeypatch):
    monkeypatch.setenv("KAJITORI_HOME", str(project))
    await current_journal().key()
    (project / "mail").mkdir()
    for name in ("old.txt", "log.txt", "fixed.txt", "mail/a.eml"):
        (project / name).write_bytes(b"old\n")
    done = await Sandbox(project, protected=["fixed.txt"]).run(
        "set -e; sed -i s/left/right/ memo.md; mv old.txt new.txt; echo more >> log.txt; mkdir src; touch src/a.py; "
        "mv mail/a.eml mail/b.eml; ! echo x > fixed.txt"
    )
    assert (done.exit_code, done.undone, done.not_undone) == (0, [], []), done.output
    assert "right" in (project / "memo.md").read_text() and (project / "src/a.py").exists()
    assert [(project / name).read_bytes() for name in ("new.txt", "log.txt", "fixed.txt", "mail/b.eml")] == [
        *(b"old\n", b"old\nmore\n", b"old\n", b"old\n")
    ]
    assert not (project / "old.txt").exists() and (project / "log.txt").stat().st_nlink == 1
    done = await Sandbox(project, allowed=["*.md"]).run("touch a.md b.txt; rm new.txt")
    assert "b.txt" in done.undone and (project / "a.md").exists() and (project / "new.txt").exists()
    assert (await Sandbox(project, allowed=["src/"]).run("touch src/b.py && ! touch c.py")).exit_code == 0


async def test_a_key_that_is_made_while_a_command_runs_is_neither_seen_nor_undone(
    sandbox, project, monkeypatch
):
    monkeypatch.setenv("KAJITORI_HOME", str(project))
    (project / "src").mkdir()
    script = "touch src/began; until [ -e src/go ]; do sleep 0.02; done; cat journal.key | wc -c"
    running = asyncio.ensure_future(Sandbox(project).run(script))
    await until((project / "src/began").exists)
    await current_journal().key()
    (project / "src/go").touch()
    done = await running
    assert done.output.split()[-1] == "0" and not done.undone and (project / "journal.key").exists()
