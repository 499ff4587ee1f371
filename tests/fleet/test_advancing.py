"""Races and mishaps that are staged by advancing a run in the test's own process, as a worker would."""

import asyncio
import contextlib

import pytest

from kajitori import Budget, RunFailed, current_runtime, runs
from kajitori.core.errors import LeaseLost
from kajitori.core.events import Pause
from kajitori.fleet import advancing, worker_context
from kajitori.fleet.advancing import Tickets
from kajitori.fleet.worker_context import hand_over
from kajitori.journal import outbox
from kajitori.journal.journal import current_journal
from kajitori.journal.log import Command
from kajitori.runtime.program import Program
from tests.fleet import programs as p
from tests.fleet.programs import marks, open_way
from tests.fleet.workers import children, eventually, kinds
from tests.helpers import sql

LOADED = {each.name: each for each in vars(p).values() if isinstance(each, Program)}


@pytest.fixture
def advancer(fleet):
    return advancing.Advancer(current_runtime(), LOADED)


def spreading(advancer, run_id):
    async def advance():
        worker_context.current.set(
            worker_context.WorkerContext(outbox.fleet_queue(), LOADED, True, contextlib.nullcontext)
        )
        return await advancer.advance(run_id)

    return asyncio.create_task(advance())


async def first_child(run_id):
    await eventually(lambda: children(run_id))
    return (await children(run_id))[0].id


async def test_a_name_that_no_worker_ever_has_fails_its_run(fleet, monkeypatch):
    monkeypatch.setattr(advancing, "LACKING_SECONDS", 0)
    handle, advancer = await p.parrot.start("hi"), advancing.Advancer(current_runtime(), {})
    assert (await advancer.advance(handle.id)).status == "queued"
    assert (await advancer.advance(handle.id)).status == "failed"
    with pytest.raises(RunFailed, match="No worker has loaded 'parrot'"):
        await handle.wait()


async def test_runs_that_died_together_are_tried_one_at_a_time(fleet, tmp_path):
    advancer, paths = (
        advancing.Advancer(current_runtime(), {"held": p.held}),
        [str(tmp_path / name) for name in "ab"],
    )
    handles = [await p.held.start(path) for path in paths]
    for handle in handles:
        await Tickets(current_journal()).count_try(handle.id, advancing.SUSPECT_TRIES)
    advancer._acquit = lambda run_id: None  # as if neither had finished a step yet
    first = asyncio.create_task(advancer.advance(handles[0].id))
    await eventually(lambda: marks(paths[0]))
    assert (await advancer.advance(handles[1].id)).wait and not marks(paths[1])
    open_way(paths[0])
    assert (await first).status == "completed"
    assert (await Tickets(current_journal()).read(handles[1].id)).tries == advancing.SUSPECT_TRIES


async def test_a_decision_that_comes_while_a_stopped_run_is_taken_up_is_looked_at_afterwards(advancer):
    handle, tickets = await p.endless.start("go", budget=Budget(steps=1)), Tickets(current_journal())
    assert (await advancer.advance(handle.id)).status == "stopped"
    await current_runtime().start_resume(p.endless, handle.id)
    taken_up = await tickets.read(handle.id)
    await current_journal().post(handle.id, Command("p1", "decision", {"choice": "approve"}))
    await tickets.rest(handle.id, taken_up.asked, None)
    assert (await tickets.read(handle.id)).is_due


async def test_a_second_resume_adds_to_the_options_of_one_that_no_worker_has_taken_up(advancer):
    handle = await p.endless.start("go", budget=Budget(steps=1))
    await advancer.advance(handle.id)
    await current_runtime().start_resume(p.endless, handle.id, budget=Budget(steps=2))
    await current_runtime().start_resume(p.endless, handle.id, budget=Budget(tool_calls=9))
    await advancer.advance(handle.id)
    run = await runs.get(handle.id)
    assert (run.usage.steps, run.budget.tool_calls) == (2, 9)


async def test_a_run_that_is_given_up_leaves_no_sub_agent_at_work(advancer, tmp_path):
    handle = await p.family.start([str(tmp_path / "a")])
    parent, child = spreading(advancer, handle.id), await first_child(handle.id)
    hand_over(advancer.attempts[handle.id])
    assert (await parent).status == "stopped" and await current_journal().is_owned(child)
    await Tickets(current_journal()).count_try(handle.id, advancing.MAX_TRIES)
    assert (await advancer.advance(handle.id)).status == "failed"
    assert not await current_journal().is_owned(child)


async def test_a_worker_that_has_lost_a_parent_does_not_start_its_child_again(advancer, tmp_path):
    handle = await p.family.start([str(tmp_path / "a")])
    parent, child = spreading(advancer, handle.id), await first_child(handle.id)
    sql(f"UPDATE runs SET fence = fence + 1 WHERE id = '{handle.id}'")
    sql(f"UPDATE outbox SET halt = 'effects' WHERE run = '{child}'")  # as its new owner might
    await eventually(parent.done)
    with pytest.raises(LeaseLost):
        parent.result()
    assert not await current_journal().is_owned(child)


async def test_giving_up_on_a_sub_agent_whose_worker_died_in_an_effect_leaves_that_unknown(
    start_worker, advancer, tmp_path
):
    handle = await p.fickle.start(path := str(tmp_path / "a"))
    parent = spreading(advancer, handle.id)
    await first_child(handle.id)
    worker = start_worker("--spread")
    await eventually(lambda: marks(path))
    worker.process.kill()
    open_way(f"{path}.patience")
    assert (await parent).status == "paused"
    (pause,), below = (await runs.get(handle.id)).pauses, await children(handle.id)
    assert (pause.kind, pause.run_id) == ("unknown_outcome", below[-1].id)
    assert [(row.status, await current_journal().is_owned(row.id)) for row in below] == [
        ("stopped", False)
    ] * 2

    await runs.decide(handle.id, "retry")
    assert (await spreading(advancer, handle.id)).status == "completed"
    assert await kinds(below[-1].id, "run.completed") == [] and len(marks(path)) == 1


async def test_a_deadline_is_kept_when_a_sub_agents_worker_has_a_slower_clock(
    advancer, tmp_path, monkeypatch
):
    async def advance_both():
        parent = spreading(advancer, handle.id)
        child = await first_child(handle.id)
        await eventually(lambda: current_journal().is_owned(child))
        with monkeypatch.context() as slower:
            slower.setattr(Pause, "has_expired", False)
            await advancer.advance(child)
        return await parent

    handle = await p.hurried.start(str(tmp_path / "paid"))
    await advance_both()
    (pause,) = (await runs.get(handle.id)).pauses
    await eventually(lambda: pause.has_expired)
    await eventually(lambda: current_journal().is_owned(handle.id))
    rest = await advance_both()
    assert rest.status == "paused" and rest.wait
