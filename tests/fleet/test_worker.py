"""Workers that die, freeze, drain, lack a program or lose their servers, and what a user sees of it."""

import asyncio
import itertools
import logging
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from kajitori import UsageError, runs
from kajitori.cli.commands.worker import work
from kajitori.cli.parser import parse
from kajitori.fleet import advancing
from kajitori.fleet.advancing import Tickets
from kajitori.fleet.local import Postgres, Temporal
from kajitori.fleet.rates import Rates
from kajitori.journal.journal import current_journal
from tests import fleet_servers
from tests.fleet import programs as p
from tests.fleet.programs import marks, open_way
from tests.fleet.workers import PROGRAMS, ROOT, children, eventually, kinds, reaches, workflow_of
from tests.helpers import cli


async def test_a_frozen_workers_runs_are_taken_over_and_it_adds_nothing_once_thawed(
    fleet, start_worker, tmp_path
):
    async def all_are_held():
        rows = [row for row in await current_journal().all_rows() if row.name in ("held", "private_wait")]
        return [len(await kinds(row.id, "step.started")) for row in rows] == [2] * 3

    reading, writing, beside = paths = [str(tmp_path / name) for name in "abc"]
    frozen = start_worker()
    handles = [
        await p.family.start([reading]),
        await p.held.start(writing, "write"),
        await p.minder.start(beside),
    ]
    await eventually(lambda: all(map(marks, paths)))
    await eventually(all_are_held)
    frozen.process.send_signal(signal.SIGSTOP)
    other = start_worker()
    await eventually(lambda: other.pid in marks(reading) and other.pid in marks(beside))
    doubtful = await handles[1].wait()
    assert (doubtful.status, doubtful.pauses[0].kind) == ("paused", "unknown_outcome")
    for path in paths:
        open_way(path)
    frozen.process.send_signal(signal.SIGCONT)
    assert (await handles[0].wait()).output == [[frozen.pid, other.pid, other.pid]]
    assert (await handles[2].wait()).output == [frozen.pid, other.pid, other.pid]
    await eventually(lambda: frozen.health()[1]["running"] == 0)
    assert [marks(f"{path}.last") for path in paths] == [[other.pid], [], [other.pid]]


async def test_a_worker_drains_with_no_unknown_outcome_and_a_second_signal_hurries(
    fleet, start_worker, tmp_path
):
    effect, inner, reading, beside = paths = [str(tmp_path / name) for name in "abcd"]
    first = start_worker("--drain-seconds", 0.2, "--spread")
    handles = [await p.held.start(effect, "write"), await p.nested.start(inner)]
    handles += [await p.family.start([reading]), await p.minder.start(beside)]
    await eventually(lambda: all(map(marks, paths)))
    first.process.terminate()
    await eventually(lambda: first.health()[1]["running"] == 2)  # those that are in an effect
    assert (first.health()[0], first.health("healthz")[0]) == (503, 200)
    for path in paths:
        open_way(path)
    assert await first.ended() == 0
    assert marks(f"{inner}.inner") == [first.pid] and not any(marks(f"{path}.last") for path in paths)

    second = start_worker("--drain-seconds", 600)
    assert [(await handle.wait()).status for handle in handles] == ["completed"] * 4
    assert [marks(f"{path}.last") for path in paths] == [[second.pid]] * 4
    assert marks(effect) == marks(inner) == [first.pid]
    assert await kinds((await children(handles[2].id))[0].id) == await kinds(handles[0].id)

    stuck = await p.held.start(path := str(tmp_path / "stuck"), "write")
    brief = await p.held.start(short := str(tmp_path / "brief"))
    await eventually(lambda: marks(path) and marks(short))
    second.process.terminate()
    await eventually(lambda: second.health()[1]["draining"])
    open_way(short)
    assert (await brief.wait()).output == [second.pid] * 3
    second.process.terminate()
    assert await second.ended() == 0
    assert (await runs.get(stuck.id)).pauses[0].kind == "unknown_outcome"
    assert "Traceback" not in first.log + second.log


async def test_a_worker_may_start_before_its_servers_and_outlives_their_crashes(
    start_worker, tmp_path, monkeypatch, caplog
):
    fleet_servers.need("postgres"), fleet_servers.need("temporal")
    with tempfile.TemporaryDirectory(prefix="kajitori-test-") as folder, Postgres(folder) as postgres:
        temporal = Temporal(folder)
        monkeypatch.setenv("KAJITORI_DB", postgres.url)
        monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
        handle = await p.held.start(path := str(tmp_path / "held"), "write")
        assert "waits until Temporal is told" in caplog.text
        postgres.stop()
        worker = start_worker()
        await eventually(lambda: "Cannot open the journal" in worker.log and "Temporal" in worker.log)
        status, health = worker.health()
        assert (status, health["postgres"], health["temporal"]) == (503, False, False)
        postgres.start()
        with temporal:
            await eventually(lambda: marks(path))
            await (await workflow_of(handle.id)).terminate()  # which cancels its activity, and not the run
            postgres.restart()
            temporal.restart()
            assert (await p.looker.run("hi")).output == str(worker.pid)
            open_way(path)
            assert (await handle.wait()).output == [worker.pid] * 3
            assert await kinds(handle.id) == ["run.created", "run.started", "run.completed"]
        worker.process.terminate()
        assert await worker.ended() == 0
    assert "Traceback" not in worker.log


async def test_a_run_waits_for_a_worker_that_has_its_name_and_the_caller_is_told(fleet, start_worker, caplog):
    caplog.set_level(logging.WARNING, "kajitori.fleet")
    waiting = asyncio.gather(*(p.looker.run("hi") for _ in range(2)))
    await eventually(lambda: "No worker is polling" in caplog.text)
    old = start_worker(files=[f"{PROGRAMS}:parrot"])
    await eventually(lambda: "has loaded 'looker'" in caplog.text)
    new = start_worker()
    old.process.terminate()
    assert {run.output for run in await waiting} == {str(new.pid)}
    assert caplog.text.count("No worker is polling") == caplog.text.count("has loaded") == 1
    assert "has not loaded 'looker'" in old.log


def test_the_example_runs_here_without_the_settings():
    asked, *counts = subprocess.check_output([sys.executable, "examples/fleet.py"], cwd=ROOT).splitlines()
    assert len(counts) == 3 and {line.split()[-1] for line in counts} == {asked.split()[-1]}


async def test_a_run_that_kills_its_worker_is_counted_and_given_up(fleet, start_worker, tmp_path):
    handle = await p.killer.start(path := str(tmp_path / "tried"))
    await Tickets(current_journal()).count_try(handle.id, advancing.MAX_TRIES - 1)
    assert await start_worker().ended() == 9
    start_worker()
    assert "5 times" in (await reaches(handle.id, "failed")).reason and len(marks(path)) == 1


async def test_many_waiters_share_one_poll(fleet, monkeypatch):
    monkeypatch.setattr("kajitori.fleet.dispatcher._relay", lambda: None)
    handle, database, polls = await p.parrot.start("hi"), current_journal().database, itertools.count()
    submit = database.submit
    monkeypatch.setattr(database, "submit", lambda *given, **named: (next(polls), submit(*given, **named))[1])
    waiters = [asyncio.create_task(handle.wait()) for _ in range(1_000)]
    await asyncio.sleep(0.3)
    assert 0 < next(polls) < 100 and not any(waiter.done() for waiter in waiters)
    for waiter in waiters:
        waiter.cancel()


async def test_a_rate_is_shared_by_all_who_name_it(postgres, monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(round(seconds / 600))

    monkeypatch.setattr("kajitori.fleet.rates.asyncio.sleep", note)
    for model in ("acme/a", "ACME/b", "acme2/a", "acme/a"):
        await Rates(["ａｃｍｅ = 6/hour"]).pace(model)
    assert waits == [0, 1, 2]


def test_of_two_rates_for_one_name_the_stricter_holds():
    assert Rates(["acme=30/min", "acme=10/s"]).gaps == Rates(["acme=10/s", "acme=30/min"]).gaps == {"acme": 2}


@pytest.mark.parametrize("rate", ["", "500", "acme=0/s", "acme=5", "acme=5/day", "acme=-1/s", "=5/s"])
def test_a_rate_that_makes_no_sense_is_refused(rate):
    with pytest.raises(UsageError, match="openai=500/min"):
        Rates([rate])


def test_a_worker_without_its_settings_says_which():
    assert "Set KAJITORI_DB and TEMPORAL_ADDRESS" in cli("worker", "any.py", expect=2).err


@pytest.mark.parametrize(
    ("given", "setting", "complaint"),
    [
        ("missing.py", "", "There is no file missing.py"),
        ("empty.py", "", "has no agent or workflow"),
        ("twins.py:third", "", "no agent or workflow called third"),
        ("twins.py", "", "Two agents or workflows are named 'twin'"),
        ("twins.py:one --concurrency 0", "", "--concurrency is 1 to 10,000"),
        ("twins.py:one --drain-seconds nan", "", "--drain-seconds is 0 to"),
        ("twins.py:one --health 70000", "", "A port is 0 to 65535"),
        ("twins.py:one --health TAKEN", "", "Cannot listen on 127.0.0.1"),
        ("twins.py:one", "KAJITORI_DB=journal.db", "postgresql://"),
        ("twins.py:one", f"TEMPORAL_TASK_QUEUE={'q' * 201}", "200 characters at most"),
        ("twins.py:one", "TEMPORAL_ADDRESS=no address", "TEMPORAL_"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_worker_refuses_what_cannot_work(given, setting, complaint, tmp_path, monkeypatch):
    (tmp_path / "empty.py").touch()
    (tmp_path / "twins.py").write_text(
        "from kajitori import Agent\nfrom kajitori.testing import ScriptedModel\n"
        "one, two = (Agent('twin', model=ScriptedModel('Hi.')) for _ in range(2))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KAJITORI_DB", fleet_servers.postgres_url())  # which is never opened
    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet_servers.temporal_address())
    if setting:
        monkeypatch.setenv(*setting.split("="))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match=complaint):
        arguments = parse(["worker", *given.replace("TAKEN", str(taken.getsockname()[1])).split()])
        await asyncio.wait_for(work(arguments), 30)


async def test_a_worker_without_the_temporal_extra_names_it(fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "temporalio", None)
    with pytest.raises(UsageError, match=r"\[temporal\]"):
        await work(parse(["worker", "any.py"]))


def test_a_run_on_one_machine_imports_nothing_of_the_fleet():
    code = (
        "import sys; from tests.fleet.programs import boss; boss.run_sync('x');"
        "print([m for m in sys.modules if m.startswith(('temporalio', 'psycopg', 'kajitori.fleet'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"[]"
