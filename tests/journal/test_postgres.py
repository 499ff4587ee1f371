"""What only a journal on a server has: leases, lost connections, shared keys, and its settings."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import tempfile
import threading
import time
from urllib.parse import urlsplit

import pytest

from kajitori import Agent, JournalError, RunBusy, RunNotFound, UsageError, runs, step, workflow
from kajitori.fleet.local import Postgres
from kajitori.journal import rows
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.log import Command
from kajitori.journal.postgres import pool, schema
from kajitori.journal.postgres.connection import PostgresConnection
from kajitori.journal.vault import Entry, Vault
from kajitori.memory import purging
from kajitori.memory.erasure import erase_runs
from kajitori.memory.pruning import prune_runs
from kajitori.testing import ScriptedModel
from tests import fleet_servers
from tests.helpers import cli, sql, until, until_sync

PAYER = """
import sys
from kajitori import step, workflow

def pay():
    with open(sys.argv[1], "a", encoding="utf-8") as ledger:
        ledger.write("paid")

@workflow
async def payer() -> None:
    await step(lambda: print(flush=True) or sys.stdin.readline(), effect="read")
    await step(pay, effect="send")

payer.run_sync(id="r")
"""


def payer_with(effects):
    def pay():
        effects.append("paid")

    @workflow
    async def payer() -> None:
        await step(lambda: "", effect="read")
        await step(pay, effect="send")

    return payer


def as_another_process(monkeypatch, url, name):
    """Connections and keys are kept by URL."""
    monkeypatch.setenv("KAJITORI_DB", fleet_servers.with_option(url, f"application_name={name}"))


@pytest.mark.skipif(sys.platform == "win32", reason="freezes a process with SIGSTOP")
@pytest.mark.parametrize("how", ["resume", "the same id"])
async def test_a_lease_lasts_while_it_is_renewed_and_a_thawed_owner_starts_no_effect(
    postgres, tmp_path, monkeypatch, how
):
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    ledger, effects = tmp_path / "ledger", []
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PAYER, ledger], **pipes) as owner:
        try:
            owner.stdout.readline()
            [(first,)] = sql("SELECT until FROM leases")
            await until(lambda: sql(f"SELECT now() > '{first}'") == [(True,)])
            with pytest.raises(RunBusy, match="try again in 2 seconds"):
                await payer_with(effects).resume("r")
            owner.send_signal(signal.SIGSTOP)
            again = payer_with(effects).resume("r") if how == "resume" else payer_with(effects).run(id="r")
            assert (await again).status == "completed" and effects == ["paid"]
        finally:
            owner.send_signal(signal.SIGCONT)
        assert b"taken over" in owner.communicate(b"\n")[1]
    assert effects == ["paid"] and not ledger.exists() and await runs.verify("r") is None


def test_a_process_that_ends_leaves_no_lease(postgres, tmp_path):
    subprocess.run([sys.executable, "-c", PAYER, tmp_path / "ledger"], input=b"\n", check=True)
    assert sql("SELECT * FROM leases") == []


async def test_runs_go_on_through_a_crash_of_the_server(monkeypatch):
    fleet_servers.need("postgres")
    effects, restarted = [], asyncio.Event()

    @workflow
    async def payer(name: int) -> None:
        for n in range(1_000):
            await step(lambda n: effects.append((name, n)), n, effect="send")
            if restarted.is_set():
                return

    with tempfile.TemporaryDirectory() as folder, Postgres(folder) as server:
        monkeypatch.setenv("KAJITORI_DB", server.url)
        handles = [await payer.start(name) for name in range(8)]
        await until(lambda: len(effects) > 40)
        await asyncio.to_thread(server.restart, crash=True)
        restarted.set()
        for handle in handles:
            assert (await handle.wait()).status == "completed" and await runs.verify(handle.id) is None
        recorded = sql("SELECT count(*) FROM events WHERE kind = 'step.finished'")
        assert recorded == [(len(effects),)] and len(set(effects)) == len(effects)


@contextlib.asynccontextmanager
async def losing(url, monkeypatch, *, arrives):
    """A proxy that, for each True in the list that it yields, cuts the next commit or its answer."""
    address, cuts = urlsplit(url), []

    async def relay(client, to_client):
        server, to_server = await asyncio.open_connection(address.hostname, address.port)
        is_cut = False

        async def answers():
            while (data := await server.read(65536)) and not is_cut:
                to_client.write(data)
            to_client.close()

        answering = asyncio.create_task(answers())
        with contextlib.closing(to_server), contextlib.closing(to_client):
            while data := await client.read(65536):
                is_cut = b"COMMIT" in data and bool(cuts) and cuts.pop()
                if is_cut and not arrives:
                    break
                to_server.write(data)
        await answering

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        login, port = address.netloc.rpartition("@")[0], proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv("KAJITORI_DB", address._replace(netloc=f"{login}@127.0.0.1:{port}").geturl())
        yield cuts
        proxy.close()
        monkeypatch.setenv("KAJITORI_DB", url)
        sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
            "AND pid != pg_backend_pid()"
        )


@pytest.mark.parametrize("arrives", [True, False], ids=["the answer", "the commit"])
async def test_events_are_written_once_when_a_connection_loses(postgres, monkeypatch, arrives):
    effects = []
    async with losing(postgres, monkeypatch, arrives=arrives) as cuts:

        @workflow
        async def payer() -> None:
            for n in range(2):
                cuts.append(True)
                await step(effects.append, n, effect="send")

        run = await payer.run()
        assert run.status == "completed" and effects == [0, 1] and not cuts
        assert await runs.verify(run.id) is None


@pytest.mark.parametrize("arrives", [True, False], ids=["the answer", "the commit"])
async def test_other_writes_are_made_once_and_say_so_when_a_connection_loses(postgres, monkeypatch, arrives):
    async with losing(postgres, monkeypatch, arrives=arrives) as cuts:
        store = current_journal()
        await store.key()
        cuts.append(True)
        (await store.create("r", {"name": "n", "user": "u"})).release()
        cuts.append(True)
        assert await store.post("r", Command("c", "decision", {}))
        cuts.append(True)
        (await store.claim("r")).release()
    assert not cuts and sql("SELECT fence, (SELECT count(*) FROM inbox) FROM runs") == [(1, 1)]


async def test_a_commit_that_cannot_be_looked_up_is_said_to_be_in_doubt(postgres, monkeypatch):
    async with losing(postgres, monkeypatch, arrives=True) as cuts:
        await current_journal().key()
        monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0)
        cuts.append(True)
        with pytest.raises(JournalError, match="may or may not"):
            await payer_with([]).run(id="doubtful")
        assert not await current_journal().is_owned("doubtful")


async def test_old_receipts_are_cleared_away(postgres):
    await current_journal().key()
    sql("INSERT INTO receipts VALUES ('old', 1, now() - interval '2 h'), ('new', 1, now())")
    await current_journal().database.submit(lambda connection: None, "write")
    assert sql("SELECT writer FROM receipts WHERE length(writer) = 3") == [("new",)]


async def test_a_process_that_froze_while_it_claimed_a_run_leaves_the_next_owner_alone(postgres, monkeypatch):
    (await current_journal().create("r", {"name": "n", "user": "u"})).release()
    frozen = current_journal()
    as_another_process(monkeypatch, postgres, "next")
    take, leases = frozen.database.take, []

    async def take_and_freeze(name):
        is_ours = await take(name)
        sql("DELETE FROM leases")  # as good as run out, and its renewals cannot bring it back
        leases.append(await current_journal().claim(name))
        return is_ours

    monkeypatch.setattr(frozen.database, "take", take_and_freeze)
    with pytest.raises(RunBusy, match="just taken"):
        await frozen.claim("r")
    await leases[0].flush()
    assert await frozen.is_owned("r")
    leases[0].release()


def waiting_for_locks():
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    return sql(query)[0][0]


@pytest.mark.parametrize("known", [0, 1], ids=["a new database", "an older format"])
def test_processes_that_start_at_once_migrate_once(postgres, monkeypatch, known):
    code = "import asyncio; from kajitori import Journal; print(asyncio.run(Journal().key()).hex())"
    with contextlib.closing(PostgresConnection(postgres)) as first:
        if known:
            with monkeypatch.context() as older:
                older.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:known])
                schema.migrate(first)
        first.begin("\0migrating", 120)
        starters = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(3)]
        until_sync(lambda: waiting_for_locks() == 3)  # each has found tables lacking
    keys = {starter.communicate()[0] for starter in starters}
    assert [starter.returncode for starter in starters] == [0] * 3 and len(keys) == 1
    assert sql("SELECT version FROM kajitori_format") == [(len(schema.MIGRATIONS),)]


async def overlapping(monkeypatch, module, name, first, second):
    """Both results. The transaction of `first` stands still after that function, until `second` waits or ends."""
    function, reached, go = getattr(module, name), threading.Event(), threading.Event()

    def standing_still(*arguments):
        result = function(*arguments)
        reached.set()
        go.wait(30)
        return result

    monkeypatch.setattr(module, name, standing_still)
    tasks = [asyncio.create_task(first)]
    await until(reached.is_set)
    tasks.append(asyncio.create_task(second))
    await until(lambda: tasks[1].done() or waiting_for_locks())
    go.set()
    return await asyncio.gather(*tasks, return_exceptions=True)


counter = Agent(model=ScriptedModel(lambda request: str(len(request.messages))))


@pytest.mark.parametrize("new", ["fork", "turn"])
async def test_a_prune_spares_what_a_run_that_is_being_created_needs(postgres, monkeypatch, new):
    await counter.run("hi", id="old", thread="t")
    creating = runs.fork("old") if new == "fork" else counter.run("hi", thread="t")
    run, pruned = await overlapping(
        monkeypatch, rows, "insert_run", creating, prune_runs(current_journal(), time.time())
    )
    assert pruned.runs == 0 and [each.id for each in await runs.recent()] == [run.id, "old"]


async def test_what_comes_during_a_prune_finds_the_runs_gone(postgres, monkeypatch):
    for name, second in (("forked", runs.fork("forked")), ("t", counter.run("hi", thread="t"))):
        await counter.run("hi", id=name, thread=name)
        with monkeypatch.context() as patch:
            first = prune_runs(current_journal(), time.time())
            pruned, late = await overlapping(patch, purging, "make_tombstones", first, second)
        assert pruned.runs == 1
        assert isinstance(late, RunNotFound) if name == "forked" else late.output == "1"


async def test_a_run_that_is_being_forked_is_not_deleted(postgres, monkeypatch):
    await counter.run("hi", id="base")
    fork, refusal = await overlapping(monkeypatch, rows, "insert_run", runs.fork("base"), runs.delete("base"))
    assert isinstance(refusal, RunBusy) and fork.id in str(refusal)
    assert (await counter.resume(fork.id)).output == "1"


async def test_a_message_that_is_being_posted_goes_with_its_run(postgres, monkeypatch):
    await counter.run("hi", id="base")
    await runs.fork("base", id="r")
    row, posting = (
        await current_journal().row("r"),
        current_journal().post("r", Command("c", "message", {"text": "secret"})),
    )
    monkeypatch.setattr(
        Journal, "fence_off", lambda self, doomed: asyncio.sleep(0)
    )  # that has passed already
    monkeypatch.setattr(Journal, "is_owned", lambda self, run_id: asyncio.sleep(0))
    monkeypatch.setattr(Journal, "_lock", lambda self, run_id, patience: asyncio.sleep(0))
    assert await overlapping(monkeypatch, rows, "require", posting, erase_runs(current_journal(), [row])) == [
        True,
        ["r"],
    ]
    assert sql("SELECT * FROM inbox") == []


async def test_turns_that_start_at_once_on_one_thread_still_queue(postgres):
    done = await asyncio.gather(*(counter.run("hi", thread="t") for _ in range(12)))
    assert sorted(int(run.output) for run in done) == list(range(1, 24, 2))


async def test_machines_share_the_keys_and_a_secret_seals_them(postgres, monkeypatch, tmp_path):
    run = await payer_with([]).run()
    await Vault().keep("u", [Entry("email", "a", "a")])
    [plain] = sql("SELECT journal, vault FROM keys")
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path))
    monkeypatch.setenv("KAJITORI_SECRET", "s" * 32)
    for name in ("sealing", "unsealing"):
        as_another_process(monkeypatch, postgres, name)
        assert await runs.verify(run.id) is None and await Vault().reveal("u", "<EMAIL_1>") == "a"
    assert not any(key in stored for key in plain for stored in sql("SELECT journal, vault FROM keys")[0])
    for secret, message in (("", "Set KAJITORI_SECRET"), ("t" * 32, "not the one"), ("short", "32 random")):
        monkeypatch.setenv("KAJITORI_SECRET", secret)
        as_another_process(monkeypatch, postgres, f"with{secret}")
        with pytest.raises((JournalError, UsageError), match=message):
            await runs.recent()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE TABLE kajitori_format AS SELECT 99 AS version", "Upgrade kajitori"),
        ("CREATE TABLE theirs (x int)", "another program"),
    ],
)
async def test_tables_that_are_not_ours_to_write_are_left_alone(postgres, statement, message):
    sql(f"CREATE SCHEMA kajitori; {statement}")
    with pytest.raises(JournalError, match=message):
        await runs.recent()
    assert sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'kajitori'") == [(1,)]


async def test_an_application_keeps_its_own_tables_of_the_same_names(postgres):
    sql("CREATE TABLE public.runs (x int); CREATE TABLE public.events (x int)")
    assert (await payer_with([]).run()).status == "completed"
    assert sql("SELECT * FROM public.runs") == []


@pytest.mark.parametrize(
    ("url", "message", "code"),
    [
        ("mysql://me:hunter2@localhost/db", "takes a URL such as postgresql://", 2),
        ("postgresql://me:hunter2%@127.0.0.1/db", "cannot be read", 2),
        ("postgresql://me:x@hunter2@127.0.0.1/db", "cannot be read", 2),
        ("postgresql://me:hunter2/x@127.0.0.1/db", "cannot be read", 2),
        ("postgresql://me:hunter2/db", "cannot be read", 2),
        ("postgresql://me:hunter2@a..b/db", "cannot be read", 2),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Cannot open the journal postgresql://127.0.0.1", 1),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, message, code, unused_tcp_port):
    said = cli("runs", "list", env={"KAJITORI_DB": url.format(port=unused_tcp_port)}, expect=code).err
    assert message in said and "hunter2" not in said
