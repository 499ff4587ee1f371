"""The same code runs on a worker: submitting, following, pausing, waking, resuming and cancelling."""

import asyncio
import os

import pytest

from kajitori import Budget, Decision, ModelSettings, RunFailed, UsageError, current_runtime, evals, runs
from kajitori.core.errors import RunBusy
from kajitori.fleet.delivery import ROUNDS, SIGNAL
from kajitori.journal import outbox
from kajitori.journal.journal import current_journal
from kajitori.runtime.opening import created_data
from kajitori.testing import ScriptedModel
from tests.fleet import programs as p
from tests.fleet.programs import marks, open_way
from tests.fleet.workers import eventually, kinds, reaches, workflow_of
from tests.helpers import sql

WORKERS = [("--concurrency", 1)]
pytestmark = [pytest.mark.usefixtures("workers"), pytest.mark.xdist_group("fleet_submitting")]


async def wake(run_id):
    """A delivery that asks for nothing, served to its end."""
    await current_journal().database.submit(
        lambda connection: outbox.wake(connection, run_id, to_cancel=True)
    )

    async def is_served():
        return not await current_journal().is_owned(run_id)

    await eventually(is_served)


async def test_a_run_is_executed_by_a_worker_and_followed_from_here(workers):
    events = [event async for event in p.looker.stream("hi")]
    run = await runs.get(events[0].run_id)
    assert run.output == str(workers[0].pid)
    assert events == await runs.events(run.id)
    assert await current_journal().in_fleet(run.id)
    assert await runs.verify(run.id) is None


async def test_what_cannot_travel_runs_here():
    here = str(os.getpid())
    assert (await p.looker.run("hi", deps=object())).output == here
    assert (await p.looker.run("hi", model=ScriptedModel("mine"))).output == "mine"
    changed = await p.looker.with_on_ask("deny").run("hi")
    assert changed.output == here and not await current_journal().in_fleet(changed.id)


async def test_starting_one_id_twice_makes_one_run(tmp_path):
    path = str(tmp_path / "paid")
    handles = await asyncio.gather(*(p.payer.start(path, id="twice") for _ in range(3)))
    assert {(await handle.wait()).status for handle in handles} == {"completed"}
    assert len(marks(path)) == 1
    with pytest.raises(UsageError, match="another input"):
        await p.payer.start("other", id="twice")


async def test_a_paused_run_holds_no_slot_and_any_process_can_wake_it(tmp_path, monkeypatch):
    run = await p.careful.run(path := str(tmp_path / "paid"))
    assert run.status == "paused" and not await current_journal().is_owned(run.id)
    assert (await p.parrot.run("next")).output == "next"
    assert await (await workflow_of(run.id)).result() == "paused"
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    await runs.decide(run.id, "approve")
    await reaches(run.id, "completed")
    assert len(marks(path)) == 1


async def test_deadlines_wake_a_run_unasked(tmp_path):
    asleep, waiting = await p.napper.start(0.8), await p.impatient.start(path := str(tmp_path / "paid"))
    assert (await reaches(asleep.id, "completed")).output == "awake"
    assert "in time" in (await reaches(waiting.id, "completed")).output
    assert not marks(path)


async def test_an_answer_that_comes_as_the_run_pauses_is_never_lost():
    async def answer(number):
        async def is_asked():
            return any(f"Question {number}?" in each.reason for each in (await runs.get(handle.id)).pauses)

        async with asyncio.timeout(60):
            while not await is_asked():
                pass
        await runs.decide(handle.id, Decision("answer", result=str(number)))

    handle = await p.quiz.start(8)
    for number in range(8):
        await answer(number)
    assert (await handle.wait()).output == list("01234567")


async def test_only_an_explicit_resume_goes_on_with_a_failed_run(tmp_path):
    with pytest.raises(RunFailed, match="not yet") as failure:
        await p.broken.run(path := str(tmp_path / "tried"))
    open_way(path)
    await wake(run_id := failure.value.run.id)
    assert len(marks(path)) == 1
    assert (await p.broken.resume(run_id)).output == "mended"


async def test_a_resume_takes_its_options_to_the_worker():
    run = await p.endless.run("go", budget=Budget(steps=1))
    await wake(run.id)
    assert await kinds(run.id) == ["run.created", "run.started", "run.stopped"]
    heard = []
    options = {
        "budget": Budget(steps=2),
        "settings": ModelSettings(temperature=0.25),
        "on_event": heard.append,
    }
    assert (await p.endless.resume(run.id, **options)).usage.steps == 2
    assert heard[0].kind == "run.started" and heard[0].data["overrides"]["settings"] == {"temperature": 0.25}


async def test_the_options_of_a_resume_arrive_with_its_decision(tmp_path):
    run = await p.careful.run(str(tmp_path / "paid"))
    run = await p.careful.resume(run.id, "approve", budget=Budget(steps=1))
    assert (run.status, run.usage.steps, run.usage.tool_calls) == ("stopped", 1, 1)


async def test_a_resume_with_a_model_object_takes_the_run_out_of_the_fleet(tmp_path):
    run = await p.careful.run(path := str(tmp_path / "paid"))
    assert (await p.careful.resume(run.id, "approve", model=ScriptedModel("mine"))).output == "mine"
    assert marks(path) == [os.getpid()] and not await current_journal().in_fleet(run.id)


async def test_a_resume_that_is_refused_leaves_the_run_in_the_fleet(tmp_path):
    run = await p.careful.run(str(tmp_path / "paid"))
    with pytest.raises(UsageError, match="not 'happened'"):
        await p.careful.resume(run.id, "happened", deps=object())
    assert await current_journal().in_fleet(run.id)


async def test_a_full_worker_takes_no_more_and_what_another_run_waits_for_has_priority(
    workers, tmp_path, request
):
    async def priority_in_the_queue(run_id):
        """Its activity inherits it. Temporal keeps to that order only within each partition of a queue."""
        await eventually(lambda: sql(f"SELECT 1 FROM outbox WHERE run = '{run_id}' AND sent > 0"))
        workflow = await workflow_of(run_id)

        async def has_its_activity():
            return (await workflow.describe()).raw_description.pending_activities

        await eventually(has_its_activity)
        return (await workflow.describe()).raw_description.workflow_execution_info.priority.priority_key

    await p.held.start(path := str(tmp_path / "held"))
    request.addfinalizer(lambda: open_way(path))  # or a failure here would keep the one slot from later tests
    await eventually(lambda: marks(path))
    ids = [(await p.parrot.start("hi")).id for _ in range(3)]
    created = await created_data(p.parrot, p.parrot.input_from("hi"), {}, None)
    await current_journal().submit("urgent", created, outbox.Route(outbox.fleet_queue(), urgent=True))
    await current_runtime().dispatcher.notify(current_journal(), "urgent")
    assert [await priority_in_the_queue(run_id) for run_id in (*ids, "urgent")] == [0, 0, 0, 1]
    assert {(await runs.get(run_id)).status for run_id in ids} == {"queued"}
    assert workers[0].health()[1].items() >= {"ready": True, "running": 1, "waiting": 0}.items()
    open_way(path)
    for run_id in (*ids, "urgent"):
        await reaches(run_id, "completed")


async def test_a_caller_who_gives_up_leaves_the_run_at_work_and_a_cancel_ends_it(tmp_path):
    waiting = asyncio.create_task(p.held.run(path := str(tmp_path / "held"), id="left"))
    await eventually(lambda: marks(path))
    waiting.cancel()
    await asyncio.wait([waiting])
    assert await current_journal().is_owned("left")
    with pytest.raises(RunBusy):
        await p.held.resume("left", budget=Budget(steps=9))
    queued = await p.payer.start(paid := str(tmp_path / "paid"))  # behind it, since the worker has one slot
    assert (await queued.cancel()).status == "cancelled"
    assert (await p.held.cancel("left")).status == "cancelled"
    await p.parrot.run("after")
    assert not marks(paid) and not marks(f"{path}.last")


async def test_the_turns_of_a_thread_keep_their_order_on_one_slot():
    store = current_journal()
    first = await created_data(p.parrot, p.parrot.input_from("a"), {"thread": "t"}, None)
    await store.submit("first", first, outbox.Route(outbox.fleet_queue()))  # which is relayed last
    handles = [await p.parrot.start(text, thread="t") for text in "bc"]
    assert (await handles[-1].wait()).output == "a|a|b|a|a|b|c"


async def test_a_new_turn_supersedes_an_approval_without_waking_its_run(tmp_path):
    first = await p.careful.run(str(tmp_path / "paid"), thread="superseded")
    await p.parrot.run("never mind", thread="superseded")
    assert await kinds(first.id) == ["run.created", "run.started", "run.paused", "run.cancelled"]


async def test_a_run_can_start_others_and_wait_for_them_on_one_slot(workers):
    assert await p.starter("started") == [str(workers[0].pid)] * 2
    assert await current_journal().in_fleet("started-loaded") and not await current_journal().in_fleet(
        "started-private"
    )


async def test_each_run_has_a_clean_context():
    assert [await p.leaky("one"), await p.leaky("two")] == ["", ""]


async def test_temporal_sees_nothing_of_a_run_but_its_id(tmp_path):
    marker = "極秘-zebra"
    done = await p.big.run(marker, user="zebra-user", thread="zebra-thread")
    assert len(done.output.encode()) > 4_000_000
    prompted = await p.rationed.run(done.output)
    assert prompted.output == "Here." and await current_journal().in_fleet(prompted.id)
    paused = await p.careful.run(str(tmp_path / "zebra"))
    assert "zebra" in paused.pauses[0].arguments["path"]
    with pytest.raises(RunFailed, match="zebra") as failure:
        await p.broken.run(str(tmp_path / "tried"), marker)
    for run in (done, prompted, paused, failure.value.run):
        workflow = await workflow_of(run.id)
        await workflow.result()
        history = b"".join(each.SerializeToString() for each in (await workflow.fetch_history()).events)
        assert run.id.encode() in history and len(history) < 10_000
        assert b"zebra" not in history and run.name.encode() not in history


async def test_a_workflow_that_is_lost_is_started_again_for_its_deadline():
    run = await p.napper.run(1.5)
    await (await workflow_of(run.id)).terminate()
    await reaches(run.id, "completed")


async def test_a_long_lived_workflow_starts_afresh():
    run = await p.napper.run(3_600)
    workflow = await workflow_of(run.id)
    first = (await workflow.describe()).run_id
    for _ in range(ROUNDS * 40):
        await workflow.signal(SIGNAL)
        await asyncio.sleep(0.1)
        if (await workflow.describe()).run_id != first:
            break
    else:
        pytest.fail("its history grows without end")
    assert await kinds(run.id) == ["run.created", "run.started", "run.paused"]
    await runs.cancel(run.id)
    assert await workflow.result() == "cancelled"


async def test_a_run_that_always_interrupts_itself_is_given_up(tmp_path):
    with pytest.raises(RunFailed, match="interrupted 5 times"):
        await p.quitter.run(path := str(tmp_path / "tried"))
    assert len(marks(path)) == 5


async def test_a_listener_that_fails_ends_no_wait():
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: faults.append(context))
    faults = []
    assert (await p.parrot.run("hi", on_event=lambda event: 1 / 0)).output == "hi"
    assert faults


async def test_losing_the_journal_is_no_failure_of_the_run(tmp_path):
    run = await p.shaken.run(str(tmp_path / "tried"))
    assert run.output == "steady" and "run.failed" not in await kinds(run.id)
    history = await (await workflow_of(run.id)).fetch_history()
    assert "let the run go" in history.to_json() and "commit" not in history.to_json()


async def test_an_eval_scores_the_code_here_and_not_the_workers(workers):
    report = await evals.evaluate([{"input": "hi", "expected": str(os.getpid())}], p.looker)
    assert [trial.output for trial in report.trials] == [str(os.getpid())]
