"""What only a journal on a server has: leases, lost connections, shared keys, and its settings."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import tempfile
from urllib.parse import urlsplit

import pytest

from kajitori import Agent, JournalError, RunBusy, UsageError, runs, step, workflow
from kajitori.fleet.local import Postgres
from kajitori.journal.store import Store
from kajitori.journal.vault import Entry, Vault
from kajitori.testing import ScriptedModel
from tests import fleet_servers
from tests.helpers import cli, sql, until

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
    monkeypatch.setenv("KAJITORI_DB", f"{url}?application_name={name}")


@pytest.mark.skipif(sys.platform == "win32", reason="freezes a process with SIGSTOP")
async def test_a_lease_lasts_while_it_is_renewed_and_a_thawed_owner_starts_no_effect(
    postgres, tmp_path, monkeypatch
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
            while await Store().is_owned("r"):
                await asyncio.sleep(0.05)
            assert (await payer_with(effects).resume("r")).status == "completed"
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
        cuts.append(True)
        with pytest.raises(JournalError, match="may or may not"):
            await payer.run(id="doubtful")
        assert not await Store().is_owned("doubtful")


async def test_turns_that_start_at_once_on_one_thread_still_queue(postgres):
    agent = Agent(model=ScriptedModel(lambda request: str(len(request.messages))))
    done = await asyncio.gather(*(agent.run("hi", thread="t") for _ in range(12)))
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
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Cannot open the journal postgresql://127.0.0.1", 1),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, message, code, unused_tcp_port):
    said = cli("runs", "list", env={"KAJITORI_DB": url.format(port=unused_tcp_port)}, expect=code).err
    assert message in said and "hunter2" not in said
