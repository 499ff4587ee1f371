"""Erased text is gone from SQLite's files, also where SQLite has left stale copies of its rows."""

import asyncio
import contextlib
import random
import re
import sqlite3
import subprocess
import sys

import pytest

from kajitori import Agent, Guards, Recall, memory, runs
from kajitori.control.guards import Guard
from kajitori.core.errors import JournalError
from kajitori.journal import checkpoints, scanning, sqlite
from kajitori.journal.journal import current_journal
from kajitori.testing import ScriptedModel
from tests.helpers import sql
from tests.memory.kit import stored_bytes

pytestmark = pytest.mark.sqlite_only
RUNS = 60
BUSY = """
import sys
from kajitori import Agent
from kajitori.testing import ScriptedModel
agent = Agent(model=ScriptedModel(lambda request: "An answer. " * 200))
agent.run_sync("Hello")
print(flush=True)
while True:
    agent.run_sync("Hello")
"""


async def interleave(seed):
    """Runs that write by turns, so that their rows go into the middle of the table and its pages are repacked."""
    seeded, store = random.Random(seed), current_journal()
    leases = [
        await store.create(f"r{n}", {"name": "a", "user": f"u{n % 2}", "arguments": {}}) for n in range(RUNS)
    ]
    for _ in range(3_000):
        lease = leases[n := seeded.randrange(RUNS)]
        await lease.commit("notice", "", {"text": f"<zq{n:02}>" * seeded.choice([1, 2, 5, 12, 30, 70, 400])})
    for lease in leases:
        await lease.commit("run.completed", "", {"output": None})
        lease.release()


def marked(home):
    return {int(n) for n in re.findall(rb"<zq(\d\d)>", stored_bytes(home))}


async def assert_only_the_others_stay(home):
    assert marked(home) == set(range(0, RUNS, 2))
    assert sql("PRAGMA integrity_check") == [("ok",)]
    assert (await runs.audit_log()).tampering == []


@pytest.mark.parametrize("seed", [1, 2])
async def test_no_stale_copy_outlasts_its_run(home, seed, monkeypatch):
    monkeypatch.setattr(sqlite, "_CHECKPOINT_PAGES", 500)
    monkeypatch.setattr(sqlite.SqliteDatabase, "_clear_every_page", None)  # the log alone says where to look
    await interleave(seed)
    await memory.forget("u1")
    await assert_only_the_others_stay(home)


async def test_sqlite_does_leave_copies_and_a_missed_checkpoint_is_made_up_for(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.PageFile, "clear", lambda self, numbers: None)
        await interleave(1)
        await memory.forget("u1")
    assert any(n % 2 for n in marked(home))
    for _ in range(2):  # another program's
        sql("UPDATE runs SET mail = mail + 1")
        sql("PRAGMA wal_checkpoint(TRUNCATE)")
    await memory.forget("u1")
    await assert_only_the_others_stay(home)
    monkeypatch.setattr(sqlite.SqliteDatabase, "_clear_every_page", None)  # and only once
    await runs.delete("r0")


async def test_the_text_goes_beside_a_process_that_never_stops_writing(home):
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            await interleave(3)
            for n in (1, 3, 5):
                await runs.delete(f"r{n}")
                assert n not in marked(home)
            await memory.forget("u1")
            assert other.poll() is None
        finally:
            other.kill()
    await assert_only_the_others_stay(home)


async def test_a_reader_that_stays_is_reported_and_a_second_delete_finishes(home, monkeypatch):
    monkeypatch.setattr(sqlite, "_READER_SECONDS", 0.2)
    (
        await current_journal().create("r", {"name": "a", "user": "u", "arguments": {"text": "<zq07>"}})
    ).release()
    with contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM events").fetchall()
        with pytest.raises(JournalError, match="keeps reading"):
            await runs.delete("r")
        assert marked(home) == {7}
    assert await runs.delete("r") == ["r"]
    assert marked(home) == set()


@pytest.mark.parametrize(("page_bytes", "auto_vacuum"), [(512, 2), (1024, 0), (1024, 2), (65536, 2)])
def test_clearing_changes_no_row_even_of_data_that_looks_like_a_page(tmp_path, page_bytes, auto_vacuum):
    seeded, path = random.Random(0), tmp_path / "any.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(
            f"PRAGMA page_size = {page_bytes}; PRAGMA auto_vacuum = {auto_vacuum}; PRAGMA secure_delete = 0;"
            "CREATE TABLE t (key TEXT UNIQUE, value BLOB)"
        )
        for _ in range(4_000):
            value = b"\x0d\0\0\0\1\1\x80\0" * seeded.choice([1, 9, 40, 300])
            db.execute("REPLACE INTO t VALUES (?, ?)", (str(seeded.randrange(2_500)), value))
        db.commit()
        rows = db.execute("SELECT * FROM t").fetchall()
    before, file = path.read_bytes(), checkpoints.PageFile(path)
    file.clear(range(1, len(before) // page_bytes + 5))
    file.close()
    assert path.read_bytes() != before
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT * FROM t").fetchall() == rows


async def test_a_checkpoint_of_what_was_written_under_a_reader_is_noticed(home):
    store = current_journal()
    database, lease = store.database, await store.create("r", {"name": "a", "user": "u", "arguments": {}})

    async def write_and_look():
        await lease.commit("notice", "", {"text": "More."})
        await database.submit(lambda connection: database._checkpoint_if_due(10**6))

    with contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as reader:
        await write_and_look()
        reader.execute("BEGIN").execute("SELECT * FROM runs").fetchall()
        assert await database.submit(database._checkpoints.make)
        await write_and_look()
        reader.execute("COMMIT")
        reader.execute("PRAGMA wal_checkpoint(RESTART)")
    assert not database._checkpoints.missed
    await write_and_look()
    assert await database.submit(database._checkpoints.make) and database._checkpoints.missed
    lease.release()


async def test_a_scan_holds_no_connection_that_a_fork_could_inherit(home, monkeypatch):
    monkeypatch.setattr(scanning, "_RUNS", 2)
    agent, opened, connect = Agent(model=ScriptedModel(lambda request: "Yes.")), [], sqlite3.connect
    made = [(await agent.run("Hello")).id for _ in range(5)]

    def watched(address, *args, **options):
        connection = connect(address, *args, **options)
        opened.extend([connection] if "mode=ro" in str(address) else [])
        return connection

    monkeypatch.setattr(sqlite3, "connect", watched)
    seen = []
    for events in runs.scan():
        seen.append(events[0].run_id)
        await agent.run("Another")
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            opened[-1].execute("SELECT 1")
    assert seen == made


@pytest.mark.both_stores
async def test_text_that_was_recalled_just_before_its_run_was_deleted_is_not_stored_again():
    class Slow(Guard):
        stages = ("result",)

        async def check(self, passage):
            screening.set()
            await deleted.wait()

    screening, deleted, model = asyncio.Event(), asyncio.Event(), ScriptedModel(lambda request: "Noted.")
    await Agent(model=model, use=[Recall(embeddings="none")]).run(
        "My passport is zq77x.", user="u", id="first"
    )
    agent = Agent(model=model, use=[Recall(embeddings="none"), Guards(Slow())])
    later = await agent.start("What is my passport?", user="u")
    await screening.wait()
    await runs.delete("first")
    deleted.set()
    assert (await later.wait()).status == "completed"
    assert b"zq77x" not in await runs.export(later.id) and await runs.verify(later.id) is None
