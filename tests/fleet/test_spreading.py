"""Sub-agents on other workers are still their parent's: its gate, labels, budget, pauses and cancel."""

import asyncio
import json
import subprocess
import sys

import pytest

from kajitori import Budget, runs
from kajitori.journal.journal import current_journal
from tests.fleet import programs as p
from tests.fleet.programs import marks, open_way
from tests.fleet.workers import ROOT, children, eventually, kinds, reaches
from tests.helpers import sql

WORKERS = [("examples/fleet.py", "--concurrency", 1, "--spread", "--rate", "acme=1/hour")] * 2
pytestmark = [pytest.mark.usefixtures("workers"), pytest.mark.xdist_group("fleet_spreading")]


async def test_children_go_to_other_workers_and_waiting_parents_leave_them_slots(workers, tmp_path):
    heard, paths = [], [str(tmp_path / name) for name in "ab"]
    handle = await p.clan.start(paths, on_event=heard.append)
    await eventually(lambda: all(map(marks, paths)))  # four runs at once, on two slots
    for path in paths:
        open_way(path)
    run = await handle.wait()
    assert {pids[0] for pids in run.output} == {worker.pid for worker in workers}
    below = await children(run.id)
    assert [await current_journal().in_fleet(row.id) for row in below] == [True] * 3
    assert {event.run_id for event in heard if event.kind == "run.completed"} == {
        run.id,
        *(r.id for r in below),
    }
    assert (await p.clan.replay(run.id)).same
    lines = [
        json.loads(line) for worker in workers for line in worker.log.splitlines() if line.startswith("{")
    ]
    traces = {line["run"]: line["trace_id"] for line in lines if "run" in line}
    assert len({traces[each] for each in (run.id, *(row.id for row in below))}) == 1


def test_the_example_runs_on_the_workers(workers):
    _, *counts = subprocess.check_output([sys.executable, "examples/fleet.py"], cwd=ROOT).splitlines()
    assert len(counts) == 3 and {int(line.split()[-1]) for line in counts} <= {each.pid for each in workers}


async def test_a_child_passes_the_gates_above_it_and_carries_their_labels(tmp_path):
    run = await p.strict.run(path := str(tmp_path / "paid"))
    assert "not permitted" in run.output[0] and not marks(path)
    below = {row.name: row.id for row in await children(run.id)}
    assert [await current_journal().in_fleet(below[name]) for name in ("payer", "private")] == [True, False]
    assert "untrusted" in {label.trust for label in (await runs.get(below["payer"])).labels}


async def test_a_child_on_another_worker_has_the_guards_above_it():
    run = await p.wary.run("Read it")
    (child,) = await children(run.id)
    assert run.output == "<EMAIL_1>" and await current_journal().in_fleet(child.id)
    assert b"ken@client.example" not in await runs.export(run.id)


async def test_a_delegated_agent_has_its_callers_model_and_pauses_its_caller(tmp_path):
    run = await p.boss.run(path := str(tmp_path / "paid"))
    (child,) = await children(run.id)
    assert (run.status, run.pauses[0].run_id) == ("paused", child.id) and await current_journal().in_fleet(
        child.id
    )
    await runs.decide(child.id, "approve")
    run = await reaches(run.id, "completed")
    assert [int(run.output)] == marks(path) and run.usage.steps == 4


async def test_cancelling_a_paused_child_wakes_its_parent(tmp_path):
    run = await p.boss.run(str(tmp_path / "paid"))
    await runs.cancel(run.pauses[0].run_id)
    assert "cancelled" in (await reaches(run.id, "completed")).output


async def test_children_draw_on_the_roots_budget_and_go_on_when_it_is_raised():
    run = await p.thrifty.run()
    assert (run.status, run.usage.steps) == ("stopped", 3) and "3 steps" in run.reason
    run = await p.thrifty.resume(run.id, budget=Budget(steps=4))
    assert (run.status, run.usage.steps) == ("completed", 4)


async def test_children_on_other_workers_wait_for_each_others_reservations():
    run = await p.spendthrift.run(6)
    assert run.status == "stopped" and "$1" in run.reason
    assert run.usage.usd == 1
    run = await p.spendthrift.resume(run.id, budget=Budget(usd=6))
    assert (run.output, run.usage.usd) == (6, 6)


async def test_a_cancel_reaches_children_on_other_workers(tmp_path):
    paths = [str(tmp_path / name) for name in "ab"]
    handle = await p.family.start(paths)
    await eventually(lambda: all(map(marks, paths)))
    assert (await handle.cancel()).status == "cancelled"
    assert [row.status for row in await children(handle.id)] == ["cancelled"] * 2


async def test_a_child_stops_when_its_parent_runs_out_of_time_and_goes_on_with_it(tmp_path):
    run = await p.family.run([path := str(tmp_path / "a")], budget=Budget(seconds=1.5))
    (child,) = await children(run.id)
    assert run.status == "stopped" and not await current_journal().is_owned(child.id)
    open_way(path)
    assert (await p.family.resume(run.id, budget=Budget(seconds=None))).status == "completed"
    assert len(marks(f"{path}.first")) == 1


async def test_a_parent_that_gives_up_on_a_childs_effect_is_asked_what_became_of_it(tmp_path):
    run = await p.hasty.run(str(tmp_path / "read"), "read")
    assert run.output == "gave up"
    assert (await kinds((await children(run.id))[0].id))[-1] == "run.stopped"
    run = await p.hasty.run(str(tmp_path / "write"), "write")
    assert (run.status, run.pauses[0].kind) == ("paused", "unknown_outcome")


async def test_a_parent_can_stream_a_child_that_is_elsewhere():
    run = await p.listening.run()
    assert run.output == ["run.created", "run.started", "run.completed"]
    assert await current_journal().in_fleet((await children(run.id))[0].id)


async def test_workers_share_a_providers_rate(workers):
    assert (await p.rationed.run("first")).output == "Here."
    handles = [await p.rationed.start("later") for _ in workers]  # one each, since each has one slot
    await eventually(lambda: sql("SELECT 1 FROM fleet_rates WHERE free_at > now() + interval '2.5 hours'"))
    assert [worker.health()[1]["running"] for worker in workers] == [1, 1]
    cancelled = await asyncio.gather(*(handle.cancel() for handle in handles))
    assert [(run.status, run.usage.steps) for run in cancelled] == [("cancelled", 0)] * 2
