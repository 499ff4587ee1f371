import asyncio
import contextlib
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys

import pytest

from kajitori import Agent, Budget, JournalError, RunNotFound, UsageError, runs, step, tool, workflow
from kajitori.journal.journal import current_journal
from kajitori.testing import ScriptedModel, call
from tests.fleet_servers import fresh_database
from tests.helpers import echo, results, sql

pytestmark = pytest.mark.both_stores


def counting(steps, text="x"):
    def reply(request):
        done = len(results(request))
        return call("echo", text=f"{text}{done}") if done < steps else "done"

    return Agent(model=ScriptedModel(reply), tools=[echo], budget=Budget(steps=None))


def test_eight_processes_share_one_new_file():
    code = (
        "import sys; from tests.journal.test_journal import counting; agent = counting(10); sys.stdin.read()\n"
        "for _ in range(5): assert agent.run_sync('hi').output == 'done'"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    workers = [
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, cwd=root) for _ in range(8)
    ]
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 8
    assert sql("SELECT status, count(*) FROM runs GROUP BY 1") == [("completed", 40)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_goes_on_using_the_journal():
    agent = counting(2)
    agent.run_sync("parent")
    child = multiprocessing.get_context("fork").Process(target=agent.run_sync, args=("child",))
    child.start()
    agent.run_sync("parent again")
    child.join(60)
    assert sql("SELECT status, count(*) FROM runs GROUP BY 1") == [("completed", 3)]


async def test_many_runs_at_once_keep_their_own_chains():
    done = await asyncio.gather(*(counting(3).run(f"run {n}") for n in range(100)))
    assert {run.output for run in done} == {"done"}
    assert {await runs.verify(run.id) for run in done} == {None}


async def test_an_owner_that_has_lost_the_run_starts_no_effect():
    done = []

    def usurp(request):
        sql("UPDATE runs SET fence = fence + 1")
        return call("pay")

    with pytest.raises(JournalError, match="taken over"):
        await Agent(model=ScriptedModel(usurp), tools=[tool(name="pay")(lambda: done.append(1))]).run("hi")
    assert not done


async def test_an_effect_starts_only_after_its_beginning_is_on_disk():
    database, seen = current_journal().database, []

    def pay() -> None:
        seen.extend(sql("SELECT kind FROM events ORDER BY id DESC LIMIT 1"))
        if not database.is_postgres:  # where every commit waits for the disk
            with database.mutex:
                seen.extend(database._connection.execute("PRAGMA synchronous"))

    await Agent(model=ScriptedModel(call("pay"), "done"), tools=[pay]).run("hi")
    assert seen == [("tool.started",), *([] if database.is_postgres else [(2,)])]  # 2 is FULL


@pytest.mark.parametrize(
    ("change", "first"),
    [
        ("UPDATE events SET payload = digest WHERE id % 4294967296 = 4", 4),
        ("UPDATE events SET time = time + 1 WHERE id % 4294967296 = 3", 3),
        ("DELETE FROM events WHERE id % 4294967296 = 4", 5),
        ("DELETE FROM events WHERE id % 4294967296 > 5", 6),
    ],
)
async def test_tampering_is_found(change, first):
    run = await counting(1).run("hi")
    assert await runs.verify(run.id) is None
    sql(change)
    assert await runs.verify(run.id) == first


async def test_delete_leaves_tombstones_and_no_trace(home):
    child = counting(20, "needle-in-a-tool ")

    @workflow
    async def flow(text: str) -> None:
        await asyncio.gather(child.run(text), child.run(text * 500))

    run, kept = await asyncio.gather(flow.run("needle", user="needle@example.com"), counting(20).run("kept"))
    fork = await runs.fork(run.id, 2)
    await runs.delete(fork.id)
    fork = await runs.fork(run.id, 2)
    with pytest.raises(UsageError, match=fork.id):
        await runs.delete(run.id)
    count = sql("SELECT count(*) FROM events")
    assert len(await runs.delete(run.id, forks=True)) == 4

    assert "needle" not in repr([sql(f"SELECT * FROM {table}") for table in ("runs", "events", "inbox")])
    assert b"needle" not in b"".join(path.read_bytes() for path in home.glob("journal.db*"))
    assert sql("SELECT count(*) FROM events") == count
    assert [each.id for each in await runs.recent()] == [kept.id]
    with pytest.raises(RunNotFound, match="deleted"):
        await runs.get(run.id)


async def test_storage_grows_linearly():
    sizes = []
    for steps in (50, 100):
        await counting(steps, "x" * 1000).run("hi")
        sizes.append(sql("SELECT sum(length(payload)) FROM events")[0][0] - sum(sizes))
    assert sizes[1] < 2.1 * sizes[0]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "Upgrade kajitori"),
        ("CREATE TABLE theirs (x)", "another program"),
        (None, "not a database"),
    ],
)
async def test_a_file_that_is_not_ours_to_write_is_left_alone(home, statement, message):
    sql(statement) if statement else (home / "journal.db").write_bytes(b"my thesis" * 100)
    before = (home / "journal.db").read_bytes()
    with pytest.raises(JournalError, match=message):
        await counting(0).run("hi")
    assert (home / "journal.db").read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX permissions")
@pytest.mark.sqlite_only
async def test_only_its_owner_can_read_the_journal(home):
    await counting(0).run("hi")
    assert {path.stat().st_mode & 0o077 for path in home.iterdir()} == {0}


@pytest.fixture
async def exported(tmp_path, monkeypatch, store_kind):
    """A fork of the third turn of a thread whose second was deleted, and then a new journal."""
    agent = counting(1, "行\u2028")
    turns = [await agent.run(text, thread="t") for text in ("one", "two")]
    await runs.delete(turns[1].id)
    fork = await runs.fork((await agent.run("three", thread="t")).id)
    await agent.resume(fork.id)
    found = fork.id, await runs.export(fork.id), await runs.events(fork.id), await runs.request(fork.id, 1)
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path))
    with fresh_database() if store_kind == "postgres" else contextlib.nullcontext("") as url:
        monkeypatch.setenv("KAJITORI_DB", url)
        yield found


@pytest.mark.parametrize(
    "saved",
    [
        lambda content: content,
        lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"),
        lambda content: content.decode().encode("utf-16"),
    ],
)
async def test_an_export_imports_whole_and_twice_is_once(exported, saved):
    run_id, content, events, request = exported
    for _ in range(2):
        assert (await runs.import_(saved(content))).output == "done"
    assert await runs.events(run_id) == events and await runs.request(run_id, 1) == request
    assert await runs.verify(run_id) is None and len(await runs.recent()) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"hello", "no header"),
        (lambda content: content.replace(b'"time":', b'"time":9999'), "bad time"),
        (lambda content: content[:-20], "is damaged"),
        (lambda content: content[: content.rindex(b"\n", 0, -1)], "should have"),
        (lambda content: content.replace(b'"version":1', b'"version":2', 1), "Upgrade"),
        (lambda content: content.replace(b'"usage"', b'"usag"'), "is damaged"),
    ],
)
async def test_a_damaged_export_imports_nothing(exported, damage, message):
    with pytest.raises(UsageError, match=message):
        await runs.import_(damage(exported[1]))
    assert await runs.recent() == []


async def test_an_import_never_overwrites_and_can_undo_a_delete():
    run = await counting(0).run("hi")
    content = await runs.export(run.id)
    assert json.loads(content.split(b"\n")[0])["version"] == 1
    with pytest.raises(UsageError, match="different run"):
        await runs.import_(content.replace(b"done", b"else"))
    await runs.delete(run.id)
    assert (await runs.import_(content)).output == "done"


async def test_a_restored_run_with_sub_agents_can_be_exported_again():
    @workflow
    async def flow() -> None:
        await counting(0).run("hi")

    run = await flow.run()
    content = await runs.export(run.id)
    await runs.delete(run.id)
    await runs.import_(content)
    assert await runs.export(run.id) == content


@pytest.mark.sqlite_only
async def test_another_process_that_is_writing_never_holds_up_the_event_loop(home):
    other = sqlite3.connect(home / "journal.db", isolation_level=None)

    def reply(request):
        if len(results(request)) < 5:
            return call("echo", text=str(len(request.messages)))
        other.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.1, other.close)  # which never comes if the loop is blocked
        return "done"

    assert (await Agent(model=ScriptedModel(reply), tools=[echo]).run("hi")).output == "done"


async def test_text_that_a_database_dislikes_is_stored_in_names_too():
    odd = "a\0b\uffff0"

    @workflow
    async def flow(text: str) -> str:
        return await step(lambda: text + "\ud800", key=odd)

    run = await flow.run(odd, user=odd, thread=odd)
    (found,) = await runs.recent(user=odd, thread=odd)
    assert found.id == run.id and found.user == odd and run.output == odd + "\ufffd"
    assert await runs.verify(run.id) is None and await runs.recent(user="a") == []


async def test_a_scan_reads_every_run():
    done = [await counting(1).run(text) for text in "ab"]
    assert [events[0].run_id for events in runs.scan()] == [run.id for run in done]
