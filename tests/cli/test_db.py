"""`kajitori db copy` and `db backup`, and what `doctor` says of the servers."""

import asyncio
import contextlib
import json
import secrets
import sqlite3
import subprocess
import time
from pathlib import Path

import psycopg
import pytest

from kajitori import Agent, Decision, Recall, WorkingMemory, memory, runs, tool
from kajitori.channels.slack.ledger import Ledger, Place, Turn
from kajitori.core.errors import JournalError, RunBusy, RunNotFound, UsageError
from kajitori.journal.journal import current_journal
from kajitori.journal.postgres.backup import dump
from kajitori.journal.postgres.copying import copy_store
from kajitori.journal.vault import Entry, Vault
from kajitori.memory.archive import Archive
from kajitori.memory.observing import log
from kajitori.search.migration import copy_index
from kajitori.server.retries import OpenRequest, add_open_request
from kajitori.testing import ScriptedModel, call
from tests import fleet_servers
from tests.helpers import cli, sql
from tests.search.embedders import Synonyms

pytestmark = pytest.mark.sqlite_only
TURN = Turn("paused", "U1", "ann", "t", "ja", "D1", None, "1.0")
PASSWORD = "hunter" + "2hunter2"
sent = []


@tool(effect="send")
def send(to: str) -> None:
    """Send it."""
    sent.append(to)


def sender(*script):
    return Agent("sender", model=ScriptedModel(*script), tools=[send])


@pytest.fixture
def target():
    with fleet_servers.fresh_database() as url:
        yield url


async def fill():
    """Something in every table."""
    model = ScriptedModel(call("update_memory", field="Hobbies", value="盆栽"), "Noted.")
    agent = Agent(model=model, use=[WorkingMemory(), Recall(embeddings="none")])
    await agent.run("車のお見積もり, for my car\0", id="talk", user="ann", thread="t")
    await Archive(Synonyms()).library.embed_pending()
    await memory.rename("t", "tab\t, NUL\0 and \\N", user="ann")
    await (await log.read("ann", "t")).begin("observer", "talk")
    await Agent(model=ScriptedModel("Yes."), use=[WorkingMemory()]).run("And?", user="ann")
    await runs.fork("talk", id="fork")
    await sender("Done.").run("A secret", id="deleted")
    await runs.delete("deleted")
    sql("INSERT INTO erasures SELECT n, id, NULL FROM runs WHERE erased")
    await sender(call("send", to="sato")).run("Send it", id="paused")
    await runs.send("paused", "Politely.")
    await add_open_request(OpenRequest("web-1", "ab", 0, True, time.time()))
    await Vault().keep("ann", [Entry("email", "a@example.com", "a@example.com")])
    sql("INSERT INTO folds VALUES ('ann', 'thread', 'labels', 'token', 1, 1, '0.1.0', NULL)")
    sql("INSERT INTO mcp_pins VALUES ('id', 'shape', 'origin', 'docs', '{}', 1.0)")
    sql("INSERT INTO folds VALUES ('ann', 'digest', 'history', 'token', NULL, NULL, NULL, NULL)")
    sql("INSERT INTO mcp_logins VALUES ('ann', 'docs', 'sealed', NULL)")
    await sender("Noted.").run("I am <EMAIL_1>", user="ann")
    with contextlib.closing(Ledger("T1-B1")) as ledger:
        await ledger.add(TURN)
        await ledger.begin("card", "paused", Place("D1"), "pause")
    return await contents()


async def contents():
    store = current_journal()
    with contextlib.closing(Ledger("T1-B1")) as ledger:
        slack = await ledger.open_turns(), await ledger.cards("paused")
    assert slack[0] == [TURN]
    assert await Vault().reveal("ann", "<EMAIL_1>") == "a@example.com"
    audit = await runs.audit_log()
    assert audit.tampering == []
    (hit, *_) = (
        await Archive(Synonyms()).search("ann", "automobile", mode="vectors", relevant_only=False)
    ).hits
    assert "my car" in hit.said.text
    waiting = [command for command in await store.waiting("paused") if command.kind != "copy"]
    return [
        *(await store.all_rows(), audit.entries, waiting, hit.said, slack),
        *[await runs.events(each) for each in ("talk", "fork", "paused")],
        *(await memory.export("ann"), await log.read("ann", "t")),
    ]


async def goes_on(held_as=None):
    """The paused run is finished, and every counter gives numbers that are new."""
    sent.clear()
    if held_as:
        assert held_as in (await sender().resume("paused", Decision("approve"))).reason and not sent
    assert (await sender("Sent.", "Sent.").resume("paused", Decision("approve"))).output == "Sent."
    assert sent == ["sato"]
    model = ScriptedModel(call("update_memory", field="Name", value="Ann"), "Noted.")
    await Agent(model=model, use=[WorkingMemory(), Recall(embeddings="none")]).run("見積", user="ann")
    await (await log.read("ann", "t")).begin("observer", "talk")
    assert "盆栽" in (seen := str(model.requests[0].messages)) and "for my car" in seen
    assert (await runs.audit_log()).tampering == []
    with pytest.raises(RunNotFound, match="was deleted"):
        await runs.get("deleted")


def count_runs(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT count(*) FROM kajitori.runs").fetchone()[0]


async def test_a_copy_has_everything_and_its_paused_run_resumes(home, target, tmp_path, monkeypatch):
    before = await fill()
    monkeypatch.setenv("KAJITORI_SECRET", "s" * 32)
    done = cli("db", "copy", "--to", target, "--json")
    copied = json.loads(done.out)
    assert copied["unfinished"] == 2 and "would ask" in done.err
    assert await contents() == before

    # A new table fails here until `fill` puts a row in it and the row arrives.
    with contextlib.closing(sqlite3.connect(home / "journal.db")) as journal:
        tables = {name for (name,) in journal.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables -= {"sqlite_sequence", "search_blocks", "search_terms"}
    with psycopg.connect(target) as connection:
        for table in (*tables, "slack_turns", "slack_posts"):
            assert connection.execute(f"SELECT 1 FROM kajitori.{table}").fetchone(), table
        assert connection.execute("SELECT sealed FROM kajitori.keys").fetchall() == [(True,)]

    monkeypatch.setenv("KAJITORI_DB", target)
    assert "copied to" in cli("db", "copy", expect=2).err
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path))
    assert await contents() == before
    await goes_on()
    monkeypatch.delenv("KAJITORI_DB")
    monkeypatch.setenv("KAJITORI_HOME", str(home))
    await goes_on(held_as="copied")


LEDGER_OF_FORMAT_1 = """
    CREATE TABLE turns (
        run TEXT PRIMARY KEY, member TEXT, user TEXT, thread TEXT, language TEXT,
        channel TEXT, thread_ts TEXT, ts TEXT, is_open INTEGER
    );
    CREATE TABLE posts (
        key TEXT PRIMARY KEY, run TEXT, channel TEXT, thread_ts TEXT, ts TEXT, pause TEXT, begun REAL
    );
    INSERT INTO turns VALUES ('paused', 'U1', 'ann', 't', 'ja', 'D1', NULL, '1.0', 1),
        ('over', 'U1', 'ann', 't', 'ja', 'D1', NULL, '2.0', 0);
    INSERT INTO posts VALUES ('card', 'paused', 'D1', NULL, '1.5', 'pause', 1.0);
    PRAGMA user_version = 1;
"""


async def test_a_slack_ledger_of_format_1_is_copied_and_opened_with_its_turns(home, target, monkeypatch):
    await sender("Done.").run("One")
    (path := home / "slack" / "T1-B1.db").parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as old:
        old.executescript(LEDGER_OF_FORMAT_1)
    written = path.read_bytes()
    copy_store(home, target, copy_index)
    assert path.read_bytes() == written
    for url in ("", "", target):
        monkeypatch.setenv("KAJITORI_DB", url)
        with contextlib.closing(Ledger("T1-B1")) as ledger:
            await ledger.prune()
            assert await ledger.open_turns() == [TURN] == [await ledger.turn_that_posted("D1", "1.5")]
            assert [turn.run for turn in await ledger.turns_of("ann", "t")] == ["paused", "over"]


async def test_a_copy_that_fails_leaves_nothing_and_can_be_repeated(home, target):
    await fill()
    with pytest.raises(JournalError, match="arrived"):
        copy_store(home, target, lambda source, target: None)

    def with_a_write(source, target):
        copy_index(source, target)
        with contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as other:
            other.execute("UPDATE memory_titles SET title = 'late'")

    with pytest.raises(RunBusy, match="changed while"):
        copy_store(home, target, with_a_write)
    assert count_runs(target) == 0
    assert copy_store(home / "journal.db", target, copy_index).rows["runs"] == count_runs(target) == 6


async def test_a_copy_is_refused_while_either_store_is_in_use(home, target, monkeypatch):
    await sender(call("send", to="sato")).run("Send it", id="paused")
    lease = await current_journal().claim("paused")
    assert "Run paused is at work" in cli("db", "copy", "--to", target, expect=1).err
    lease.release()

    monkeypatch.setenv("KAJITORI_DB", target)
    await current_journal().key()  # which the copy would replace under this process
    assert "Another kajitori is connected" in cli("db", "copy", expect=1).err
    await sender("Done.").run("Another")
    assert "is not empty" in cli("db", "copy", expect=2).err
    assert count_runs(target) == 1


async def test_a_source_that_is_no_whole_store_is_refused(home, target, tmp_path):
    with pytest.raises(UsageError, match="no SQLite store"):
        copy_store(tmp_path, target, copy_index)
    (tmp_path / "journal.db").write_bytes(b"not a database" * 100)
    with pytest.raises(JournalError, match="not a database"):
        copy_store(tmp_path, target, copy_index)
    await sender("Done.").run("One")
    (home / "journal.key").unlink()
    with pytest.raises(UsageError, match=r"key .* is missing"):
        copy_store(home, target, copy_index)


async def test_no_message_shows_a_password(target, tmp_path):
    await sender("Done.").run("One")
    server = target.partition("://")[2].rpartition("@")[2].partition("/")[0]
    url = f"postgresql://nobody:{PASSWORD}@{server}/absent"
    commands = (("db", "copy"), ("db", "backup", tmp_path / "b"), ("doctor",))
    done = [cli(*command, env={"KAJITORI_DB": url}, expect=1) for command in commands]
    assert all(server in each.out + each.err for each in done)
    done.append(cli("db", "copy", url, expect=2))
    assert not any(PASSWORD in each.out + each.err for each in done)


async def back_up_beside_a_run(path):
    """Returns what the store held."""
    await fill()
    began, go = asyncio.Event(), asyncio.Event()

    @tool(effect="write")
    async def work() -> None:
        """Take a while."""
        began.set()
        await go.wait()

    handle = await Agent(model=ScriptedModel(call("work"), "Done."), tools=[work]).start("Go", id="live")
    await began.wait()
    held = await contents()
    assert json.loads(cli("db", "backup", path, "--json").out)["bytes"] == path.stat().st_size
    go.set()
    assert (await handle.wait()).output == "Done."
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]
    written = path.read_bytes()
    assert "never overwrites" in cli("db", "backup", path, expect=2).err
    assert path.read_bytes() == written
    return held


async def test_a_backup_of_sqlite_unpacks_into_a_home(tmp_path, tmp_path_factory, monkeypatch):
    held = await back_up_beside_a_run(tmp_path / "backup.tar")
    restored = tmp_path_factory.mktemp("restored")
    subprocess.run(["tar", "-xf", tmp_path / "backup.tar", "-C", restored], check=True)
    monkeypatch.setenv("KAJITORI_HOME", str(restored))
    assert await contents() == held
    await goes_on(held_as="restored")


async def test_a_backup_of_postgresql_is_restored_by_pg_restore(postgres, target, tmp_path, monkeypatch):
    pg_restore = fleet_servers.need("postgres").with_name("pg_restore")
    held = await back_up_beside_a_run(tmp_path / "backup.dump")
    flags = ["--no-owner", "--single-transaction", "--dbname", target]
    subprocess.run([pg_restore, *flags, tmp_path / "backup.dump"], check=True)
    monkeypatch.setenv("KAJITORI_DB", target)
    assert await contents() == held
    assert not await current_journal().is_owned("live")
    await goes_on(held_as="restored")
    monkeypatch.setenv("KAJITORI_DB", postgres)
    await goes_on()


async def test_pg_dump_must_be_new_enough_and_is_not_shown_the_password(postgres, tmp_path):
    def program(version):
        path = tmp_path / f"pg_dump-{version}"
        path.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo "pg_dump (PostgreSQL) {version}" && exit\n'
            'echo "$@" >&2; exit 1'
        )
        path.chmod(0o755)
        return path

    with pytest.raises(UsageError, match="no journal"):
        dump(postgres, tmp_path / "b", [])
    await current_journal().key()
    with pytest.raises(UsageError, match="none on PATH"):
        dump(postgres, tmp_path / "b", [])
    with pytest.raises(UsageError, match="is older"):
        dump(postgres, tmp_path / "b", [program("9.6")])
    password = psycopg.conninfo.conninfo_to_dict(postgres).get("password", PASSWORD)
    with pytest.raises(JournalError, match="--dbname=") as failure:
        dump(
            fleet_servers.with_option(postgres, f"password={password}"),
            tmp_path / "b",
            [program("9.6"), program("99.0")],
        )
    assert password not in str(failure.value) and not Path(tmp_path / "b").exists()


def test_there_is_no_backup_of_a_store_that_is_not_there(tmp_path):
    assert "no journal" in cli("db", "backup", tmp_path / "b", expect=2).err


def doctor(expect=0, **env):
    checks = json.loads(cli("doctor", "--json", env=env, expect=expect).out)
    return {check["id"]: (check["status"], check["detail"]) for check in checks}


async def test_doctor_asks_both_servers(postgres, monkeypatch):
    from temporalio.api.taskqueue.v1 import TaskQueue
    from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest

    from kajitori.fleet.client import connect

    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet_servers.temporal_address())
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", queue := secrets.token_hex(4))
    checks = doctor()
    wanted = {
        "postgresql": "ok",
        "pgvector": "ok",
        "KAJITORI_SECRET": "note",
        "temporal": "ok",
        "workers": "note",
    }
    assert {name: checks[name][0] for name in wanted} == wanted

    poll = PollWorkflowTaskQueueRequest(namespace="default", task_queue=TaskQueue(name=queue), identity="one")
    polling = asyncio.create_task((await connect()).workflow_service.poll_workflow_task_queue(poll))
    checks = await asyncio.to_thread(doctor, KAJITORI_SECRET="s" * 32)
    polling.cancel()
    assert (
        checks["workers"] == ("ok", f"1 polling the queue {queue}") and checks["KAJITORI_SECRET"][0] == "ok"
    )

    checks = doctor(1, TEMPORAL_NAMESPACE="absent")
    assert "sealed" in checks["journal"][1] and "absent" in checks["temporal"][1]
