"""Workers that die, freeze, drain, lack a program or lose their servers, and what a user sees of it."""

import asyncio
import itertools
import logging
import signal
import subprocess
import sys
import tempfile

import pytest

from kajitori import RunFailed, UsageError, runs
from kajitori.fleet import advancing
from kajitori.fleet.local import Postgres, Temporal
from kajitori.fleet.rates import Rates
from kajitori.fleet.tickets import Tickets
from kajitori.journal.store import Store
from tests import fleet_servers
from tests.fleet import programs as p
from tests.fleet.programs import marks, open_way
from tests.fleet.workers import PROGRAMS, ROOT, children, eventually, kinds, reaches, workflow_of
from tests.helpers import cli


async def test_a_frozen_workers_runs_are_taken_over_and_it_adds_nothing_once_thawed(
    fleet, start_worker, tmp_path
):
    async def all_are_held():
        rows = [row for row in await Store().all_rows() if row.name in ("held", "private_wait")]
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
    await eventually(lambda: marks(path))
    second.process.terminate()
    await eventually(lambda: second.health()[1]["draining"])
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
    waiting = asyncio.gather(*(p.clock.run("now") for _ in range(6)))
    await eventually(lambda: "No worker is polling" in caplog.text)
    old = start_worker("--rate", "acme=4/s", files=[f"{PROGRAMS}:parrot"])
    await eventually(lambda: "has loaded 'clock'" in caplog.text)
    start_worker("--rate", "acme=4/s")
    assert {run.status for run in await waiting} == {"completed"}
    assert len(caplog.records) == 2 and "has not loaded 'clock'" in old.log
    times = sorted(float(run.output) for run in waiting.result())
    assert times[-1] - times[0] > 0.5  # five gaps of a quarter of a second, less any delay of the first call


def test_the_example_runs_here_without_the_settings():
    asked, *counts = subprocess.check_output([sys.executable, "examples/fleet.py"], cwd=ROOT).splitlines()
    assert len(counts) == 3 and {line.split()[-1] for line in counts} == {asked.split()[-1]}


async def test_a_name_that_no_worker_ever_has_fails_its_run(fleet, monkeypatch):
    monkeypatch.setattr(advancing, "LACKING_SECONDS", 0)
    handle, advancer = await p.parrot.start("hi"), advancing.Advancer(Store(), {})
    assert (await advancer.advance(handle.id)).status == "queued"
    assert (await advancer.advance(handle.id)).status == "failed"
    with pytest.raises(RunFailed, match="No worker has loaded 'parrot'"):
        await handle.wait()


async def test_a_run_that_kills_its_worker_is_counted_and_given_up(fleet, start_worker, tmp_path):
    handle = await p.killer.start(path := str(tmp_path / "tried"))
    await Tickets(Store()).count_try(handle.id, advancing.MAX_TRIES - 1)
    assert await start_worker().ended() == 9
    start_worker()
    assert "5 times" in (await reaches(handle.id, "failed")).reason and len(marks(path)) == 1


async def test_runs_that_died_together_are_tried_one_at_a_time(fleet, tmp_path):
    advancer, paths = advancing.Advancer(Store(), {"held": p.held}), [str(tmp_path / name) for name in "ab"]
    handles = [await p.held.start(path) for path in paths]
    for handle in handles:
        await Tickets(Store()).count_try(handle.id, advancing.SUSPECT_TRIES)
    advancer._acquit = lambda run_id: None  # as if neither had finished a step yet
    first = asyncio.create_task(advancer.advance(handles[0].id))
    await eventually(lambda: marks(paths[0]))
    assert (await advancer.advance(handles[1].id)).wait and not marks(paths[1])
    open_way(paths[0])
    assert (await first).status == "completed"
    assert (await Tickets(Store()).read(handles[1].id)).tries == advancing.SUSPECT_TRIES


async def test_many_waiters_share_one_poll(fleet, monkeypatch):
    monkeypatch.setattr("kajitori.agent.submission._relay_module", lambda: None)
    handle, database, polls = await p.parrot.start("hi"), Store().database, itertools.count()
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


@pytest.mark.parametrize("rate", ["", "500", "acme=0/s", "acme=5", "acme=5/day", "acme=-1/s", "=5/s"])
def test_a_rate_that_makes_no_sense_is_refused(rate):
    with pytest.raises(UsageError, match="openai=500/min"):
        Rates([rate])


def test_a_worker_without_its_settings_says_which():
    assert "Set KAJITORI_DB and TEMPORAL_ADDRESS" in cli("worker", "any.py", expect=2).err


def test_a_run_on_one_machine_imports_nothing_of_the_fleet():
    code = (
        "import sys; from tests.fleet.programs import boss; boss.run_sync('x');"
        "print([m for m in sys.modules if m.startswith(('temporalio', 'psycopg', 'kajitori.fleet'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"[]"
