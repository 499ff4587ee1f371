"""A program chooses its journal, and two work in one process."""

import asyncio
import gc
import os
import pathlib
import sqlite3
import sys
import threading

import pytest

import kajitori
from kajitori import (
    Agent,
    Guards,
    Journal,
    JournalError,
    PersonalData,
    Recall,
    RunNotFound,
    UsageError,
    WorkingMemory,
    Workspace,
    memory,
    runs,
)
from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.core import own_files
from kajitori.journal import outbox
from kajitori.journal.vault import Vault
from kajitori.testing import ScriptedModel, call
from tests import fleet_servers
from tests.memory.kit import seen, stored_bytes, turn
from tests.tools.workspace import kit

pytestmark = pytest.mark.sqlite_only


@pytest.fixture(params=["sqlite", "postgres"])
def pair(request, tmp_path, home):
    """Two journals, of which the first is SQLite. Neither may leave anything in the default home."""
    if request.param == "sqlite":
        yield Journal(tmp_path / "a"), Journal(tmp_path / "b")
    else:
        with fleet_servers.fresh_database() as url:
            yield Journal(tmp_path / "a"), Journal(url)
    assert not os.listdir(home)


async def in_each(journals, work):
    """Does the work in both at the same time, for a person named after the journal."""

    async def one(journal, name):
        with journal.as_current():
            return await work(name)

    return await asyncio.gather(*map(one, journals, ("zqxjvkann", "zqxjvkbob")))


async def test_a_journal_is_equal_to_any_other_name_for_its_place(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal = Journal("runs")
    with journal.as_current():
        await turn([], "Hello.")
        assert kajitori.home() == (tmp_path / "runs").resolve()
    monkeypatch.chdir(home)
    assert {Journal(str(tmp_path / "runs")), Journal(tmp_path / "runs" / "journal.db")} == {journal}
    assert journal != Journal() == Journal(home) and kajitori.home() == home
    assert Journal(tmp_path / "new" / "journal.db") == Journal(tmp_path / "new")


@pytest.mark.parametrize(
    ("location", "said"),
    [
        ("", "empty string"),
        (" ", "empty string"),
        (7, "got int"),
        (b"postgresql://me:hunter2@localhost/db", "got bytes"),
        ("sqlite:///runs.db", "no other kind"),
        (":memory:", "no other kind"),
        ("mysql://me:hunter2@localhost/db", "no other kind"),
        ("host=localhost password=hunter2", "no other kind"),
        (pathlib.Path("postgresql://me:hunter2@localhost/db"), "no other kind"),
        ("postgresql://me:hunter2@x@localhost/db", "cannot be read"),
        ("notes.txt", "is not a journal"),
        ("runs.sqlite", "is not a journal"),
        ("text/journal.db", "Cannot read the journal"),
        ("theirs/journal.db", "is not a kajitori journal"),
    ],
)
def test_a_wrong_location_is_explained_and_nothing_is_made(location, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.fill(tmp_path, {"notes.txt": b"Notes.", "text/journal.db": b"Dear diary. " * 20, "theirs/x": b""})
    theirs = sqlite3.connect("theirs/journal.db")
    theirs.execute("CREATE TABLE theirs (x)")
    theirs.close()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=said) as raised:
        Journal(location)
    assert "hunter2" not in str(raised.value) and "KAJITORI_" not in str(raised.value)
    assert sorted(tmp_path.rglob("*")) == before


async def test_a_failure_names_the_setting_only_if_that_chose_the_journal(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(JournalError, match="Choose another folder"):
        Journal(tmp_path / "file" / "below")
    with fleet_servers.fresh_database() as url:
        pass  # so that it is gone
    journal = Journal(url := fleet_servers.with_option(url, "password=hunter2"))
    with pytest.raises(JournalError, match="Check its URL") as raised:
        await journal.key()
    assert "hunter2" not in f"{journal!r} {raised.value}"
    monkeypatch.setenv("KAJITORI_DB", url)
    with pytest.raises(JournalError, match="Check KAJITORI_DB"):
        await Journal().key()


async def test_runs_and_threads_of_the_same_name_stay_apart(pair):
    async def talk(name):
        await turn([], f"I am {name}.", id="first", thread="t")
        _, request = await turn([], "Who am I?", id="second", thread="t")
        assert await runs.verify("second") is None
        return seen(request), runs.scan()

    (ann, scanned), (bob, _) = await in_each(pair, talk)
    assert "zqxjvkann" in ann and "zqxjvkbob" not in ann and "zqxjvkbob" in bob and "zqxjvkann" not in bob
    assert [events[0].run_id for events in scanned] == ["first", "second"]


async def test_each_has_its_own_vault(pair):
    vault, guards = Vault(), Guards(PersonalData())

    async def mention(name):
        _, request = await turn([guards], f"Write to {name}@example.com today.")
        return await vault.reveal("default", seen(request)), seen(request)

    (ann, sent), (bob, _) = await in_each(pair, mention)
    assert "<EMAIL_1>" in sent and "zqxjvkann@example.com" in ann and "zqxjvkbob@example.com" in bob


async def test_memory_recalls_and_forgets_within_one_journal(pair):
    use = [WorkingMemory(), Recall(embeddings="none")]

    async def tell(name):
        save = call("update_memory", field="Name", value=name)
        await turn(use, f"My parrot is called {name}polly.", save, "Noted.", id="told", thread="a", user="u")

    async def ask(name):
        return seen((await turn(use, "What is my parrot called?", thread=name, user="u"))[1])

    await in_each(pair, tell)
    ann, bob = await in_each(pair, ask)
    assert "Name: zqxjvkann" in ann and "zqxjvkannpolly" in ann and "zqxjvkbob" not in ann
    assert "Name: zqxjvkbob" in bob and "zqxjvkbobpolly" in bob and "zqxjvkann" not in bob

    with pair[0].as_current():
        await memory.forget("u")
        with pytest.raises(RunNotFound):
            await runs.get("told")
    assert b"zqxjvkann" not in stored_bytes(pair[0].folder)
    with pair[1].as_current():
        assert "Name: zqxjvkbob" in await ask("again") and await runs.delete("told")


async def test_a_workspace_keeps_its_copies_and_slack_its_ledger_with_the_journal(tmp_path, home):
    kit.fill(root := tmp_path / "project", {"a.txt": b"zqxjvkbefore"})
    with Journal(folder := tmp_path / "chosen").as_current():
        run = await kit.agent(root, kit.read("a.txt"), kit.write("a.txt", "after")).run("Go.")
        await runs.undo(run.id)
        assert (root / "a.txt").read_bytes() == b"zqxjvkbefore"
        ledger = Ledger("app")
        await ledger.add(Turn(run.id, "U1", "u", "t", "en", "C1", None, None))
        await runs.delete(run.id)
        assert await ledger.turn(run.id) is None and not os.listdir(folder / "workspaces" / "runs")
        ledger.close()
    assert not os.listdir(home)


async def test_no_tool_reads_a_chosen_journal_even_while_it_is_idle(tmp_path):
    idle = Journal(tmp_path / "idle")
    (idle.folder / "vault.key").write_bytes(b"k" * 32)
    with pytest.raises(OSError, match="own files"):
        own_files.read_bytes(idle.folder / "vault.key")
    del idle
    gc.collect()
    assert own_files.read_bytes(tmp_path / "idle" / "vault.key")


def test_a_workspace_never_writes_a_journal_that_was_chosen_after_it(tmp_path):
    scope = Workspace(tmp_path).scope
    journal = Journal(tmp_path / "later")
    assert "journal" in scope.refusal(journal.folder / "vault.key")


async def test_a_command_sees_neither_the_chosen_journal_nor_the_default_one(tmp_path, monkeypatch, sandbox):
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path / "default"))
    await turn([], "Hello.")
    with Journal(tmp_path / "chosen").as_current():
        agent = kit.agent(tmp_path, kit.shell("echo size $(cat */journal.key | wc -c)"))
        run = await agent.run("Go.")
        (said,) = [e.data["text"] for e in await runs.events(run.id) if e.kind == "tool.finished"]
    assert "size 0" in said


def test_only_the_journal_of_the_environment_sends_runs_to_the_fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("KAJITORI_DB", "postgresql://localhost/never-opened")
    monkeypatch.setenv("TEMPORAL_ADDRESS", "localhost:1")
    assert outbox.fleet_queue()
    with Journal(tmp_path).as_current():
        assert outbox.fleet_queue() is None


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_journal_goes_on_working_in_a_forked_child(tmp_path):
    agent = Agent(model=ScriptedModel(lambda request: "Done."))
    with Journal(tmp_path).as_current():
        agent.run_sync("Go.")
        if not (child := os.fork()):
            try:
                threading.Timer(30, os._exit, [1]).start()
                agent.run_sync("Go.", id="child")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert asyncio.run(runs.get("child")).status == "completed"
