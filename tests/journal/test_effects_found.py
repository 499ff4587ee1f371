"""Faults that the property test of `benchmarks.effects` has found, each shrunk to a few steps."""

import asyncio
import contextlib

import pytest

from kajitori import Agent, Decision, RunFailed, ask_person, runs, step, tool, workflow
from kajitori.durable import recovery
from kajitori.testing import ScriptedModel, call
from tests.effects.service import serving

pytestmark = pytest.mark.both_stores
YES = Decision("answer", result=True)
done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(recovery, "MARGIN", 0.0)
    with serving() as running:
        yield running


async def mail(to: str, text: str = "Hello") -> None:
    done.append(to)


async def notify(to: str, text: str = "Hello") -> None:
    done.append(to)


def flow_of(*parts, name="flow"):
    """A part is an async function of no arguments, or a step as a tuple of its function and arguments."""

    async def flow() -> None:
        for part in parts:
            await (step(*part) if isinstance(part, tuple) else part())

    return workflow(name=name)(flow)


def together(*parts):
    return lambda: asyncio.gather(*(step(*part) if isinstance(part, tuple) else part() for part in parts))


def question():
    return ask_person("Go on?", bool)


async def answering(flow, run, choose):
    """Resumes with `choose(pause)` for every pause but the question, until no other is left."""
    run = await flow.resume(run.id)
    for _ in range(10):
        if not (pauses := [pause for pause in run.pauses if pause.kind != "input"]):
            return run
        run = await flow.resume(run.id, [Decision(choose(pause), pause.id) for pause in pauses])
    raise AssertionError(run.reason)


def by_the_ledger(pause):
    return "happened" if pause.kind == "diverged" or pause.arguments["to"] in done else "retry"


async def test_new_effects_side_by_side_go_on_once_a_removed_one_is_dismissed():
    run = await flow_of((mail, "aiko"), question).run()
    run = await answering(flow_of(together((mail, "bruno"), (mail, "chen")), question), run, by_the_ledger)
    assert run.status == "paused" and sorted(done) == ["aiko", "bruno", "chen"]


@pytest.mark.slow
@pytest.mark.parametrize("then", ["pay", "invoice"])
async def test_a_timeout_that_the_code_has_handled_is_raised_alike_on_resume(service, then):
    async def pay():
        try:
            async with asyncio.timeout(0.2):
                await step(service.post, "pay", timeout=0.6, reconcile=service.find)
        except TimeoutError:
            await step(service.post, then, timeout=0.6, reconcile=service.find)

    service.faults, flow = ["drop"], flow_of(pay, question)
    run = await flow.resume((await flow.run()).id, YES)
    assert run.status == "completed" and service.ledger == [then]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["timeout", "sibling"])
async def test_a_cancelled_effect_that_did_not_happen_is_done_when_the_failed_run_goes_on(service, by):
    async def refuse() -> None:
        while not service.keys:
            await asyncio.sleep(0.01)
        if by == "sibling" and not done:
            raise ConnectionRefusedError

    async def pay():
        async with (
            asyncio.timeout(0.2 if by == "timeout" and not done else None),
            asyncio.TaskGroup() as group,
        ):
            group.create_task(step(refuse))
            group.create_task(step(service.post, "pay", timeout=0.6, reconcile=service.find))

    service.faults, flow = ["drop"], flow_of(pay)
    with pytest.raises(RunFailed):
        await flow.run(id="june")
    done.append("mended")
    assert (await flow.resume("june")).status == "completed" and service.ledger == ["pay"]


async def test_a_timeout_that_expires_while_an_effect_is_being_recorded_takes_no_fallback():
    limits = []

    async def charge() -> None:
        await asyncio.sleep(0.05)  # after which a commit yields to the event loop
        done.append("charge")
        limits[-1].reschedule(0)

    async def pay():
        try:
            async with asyncio.timeout(None) as limit:
                limits.append(limit)
                await step(charge)
        except TimeoutError:
            await step(mail, "invoice")

    assert (await flow_of(pay).run()).status == "completed" and done == ["charge"]


def insisting(below, limits):
    """Code that calls `below` once more after a timeout, which the test sets off through `limits`."""

    async def insist():
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    limits.append(limit)
                    await below()
                    return

    return insist


async def test_a_sub_workflow_that_is_called_again_after_a_timeout_goes_on():
    limits = []

    async def wait() -> None:
        if len(limits) == 1:
            limits[0].reschedule(0)
            await asyncio.sleep(60)

    below = flow_of((mail, "aiko"), lambda: step(wait, effect="read"), name="below")

    flow = flow_of(insisting(below, limits), question)
    assert (await flow.resume((await flow.run()).id, YES)).status == "completed" and done == ["aiko"]


async def test_a_paused_run_asks_nobody_about_an_effect_that_its_service_has_yet_to_be_asked_about(service):
    def pay():
        return step(service.post, "pay", timeout=5, reconcile=find)

    def find(what):
        return service.find(what) if done else 1 / 0

    service.faults = ["close"]
    run = await flow_of(pay).run()
    done.append("mended")
    changed = flow_of(lambda: ask_person("Still wanted?", bool), pay)
    assert [pause.kind for pause in (await changed.resume(run.id)).pauses] == ["input"]
    assert (await changed.resume(run.id, YES)).status == "completed" and service.ledger == ["pay"]


async def test_an_added_effect_whose_reply_is_lost_is_still_no_divergence(service):
    run, changed = (
        await flow_of((mail, "aiko"), question).run(),
        flow_of((service.post, "pay"), (mail, "aiko")),
    )
    service.faults = ["close"]
    assert [pause.kind for pause in (await changed.resume(run.id)).pauses] == ["unknown_outcome"]
    assert "diverges" not in [conflict.kind for conflict in await runs.check(changed)]
    assert (await changed.resume(run.id, "happened")).status == "completed"
    assert (done, service.ledger) == (["aiko"], ["pay"])


async def test_a_run_is_not_taken_for_idle_while_a_sub_agents_result_is_read():
    writer = Agent("writer", model=ScriptedModel(lambda request: "Draft"))

    async def write_and_mail():
        await writer.run("Write")
        await step(mail, "aiko")

    run = await flow_of(together(write_and_mail, question)).run()
    changed = flow_of((notify, "audit"), together(write_and_mail, question))
    assert (await changed.resume(run.id, YES)).status == "completed" and done == ["aiko", "audit"]


async def test_a_renamed_sub_workflow_that_is_said_to_have_happened_is_not_run_again():
    run = await flow_of(flow_of((mail, "aiko"), name="greet"), question).run()
    changed = flow_of(flow_of((mail, "aiko"), name="welcome"), question)
    run = await answering(changed, run, lambda pause: "happened")
    assert (await changed.resume(run.id, YES)).status == "completed" and done == ["aiko"]


@pytest.mark.parametrize(
    "ahead", [lambda *parts: parts, lambda *parts: [together(*parts)]], ids=["ahead", "beside"]
)
async def test_a_closer_look_alike_that_is_let_through_does_not_hide_a_renamed_effect(ahead):
    run = await flow_of((mail, "aiko"), question).run()
    await answering(flow_of(*ahead((mail, "aika"), (notify, "aiko")), question), run, by_the_ledger)
    assert done == ["aiko", "aika"]


async def test_one_new_step_without_arguments_does_not_hide_a_renamed_one():
    def named(name, to):
        async def function() -> None:
            done.append(to)

        function.__name__ = name
        return lambda: step(function, key=name)

    run = await flow_of(named("greet", "aiko"), question).run()
    changed = flow_of(named("audit", "log"), named("welcome", "aiko"), question)
    is_new = lambda pause: (pause.kind, pause.name) == ("unknown_outcome", "audit")  # noqa: E731
    await answering(changed, run, lambda pause: "retry" if is_new(pause) else "happened")
    assert done == ["aiko", "log"]


async def test_going_back_to_a_step_that_had_failed_does_not_repeat_its_replacement(service):
    def post_again(to):
        return service.post(to)

    def post(to):
        return service.post(to)

    service.faults, old = [503], flow_of((post, "pay"), question)
    with pytest.raises(RunFailed):
        await old.run(id="june")
    run = await flow_of((post_again, "pay"), question).resume("june")
    await answering(old, run, lambda pause: "happened")
    assert service.ledger == ["pay"]


async def test_a_run_goes_on_after_a_look_alike_is_said_to_have_failed(service):
    service.faults, flow = [503], flow_of((service.post, "bruno"))
    with pytest.raises(RunFailed):
        await flow.run(id="june")
    await flow_of((mail, "bruno"), question).resume("june")
    await flow.resume("june")
    await flow.resume("june", "happened")
    with pytest.raises(RunFailed):
        await flow.resume("june", "failed")
    await flow.resume("june")
    assert (await flow.resume("june", "retry")).status == "completed" and service.ledger == ["bruno"]


@pytest.mark.parametrize("inside", ["step", "workflow"])
async def test_an_effect_that_finishes_beside_a_question_does_not_void_its_answer(inside):
    async def confirm() -> None:
        await question()

    async def later():
        await step(asyncio.sleep, 0.2, effect="read")
        await step(str, "a result")

    below = flow_of(confirm, name="below") if inside == "workflow" else lambda: step(confirm, idempotent=True)
    flow = flow_of(together(below, later))
    assert (await flow.resume((await flow.run()).id, YES)).status == "completed"


async def test_an_unknown_outcome_holds_a_task_group_on_every_resume_until_it_is_settled(service):
    async def hang(to: str) -> None:
        done.append(to)
        await asyncio.sleep(60)

    async def refuse() -> None:
        while len(done) < 2:
            await asyncio.sleep(0.01)
        raise ConnectionRefusedError

    async def pay():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(step(refuse))
                group.create_task(step(hang, "aiko"))
                group.create_task(step(hang, "bruno"))
        except ExceptionGroup:
            await step(mail, "fallback")

    flow = flow_of(pay)
    run = await flow.run()
    second = next(pause for pause in run.pauses if pause.arguments == {"to": "bruno"})
    run = await flow.resume(run.id, Decision("happened", second.id))
    assert [pause.arguments for pause in run.pauses] == [{"to": "aiko"}] and "fallback" not in done


async def test_an_effect_that_is_cancelled_again_and_again_is_still_reconciled(service):
    async def pay():
        task = asyncio.create_task(step(service.post, "pay", timeout=0.5, reconcile=service.find))
        while not service.keys:
            await asyncio.sleep(0.01)
        while not task.done():
            await asyncio.sleep(0.02)
            task.cancel()

    service.faults = ["drop"]
    assert (await flow_of(pay).run()).status == "completed" and not service.ledger


async def test_a_run_that_is_stopped_as_it_starts_over_asks_nobody_about_a_settled_effect(service):
    async def pay():
        async with asyncio.timeout(0.1):
            await step(service.post, "pay", timeout=5, reconcile=service.find)

    def leave(event):
        if event.kind == "step.finished":
            task.cancel()

    service.faults, flow = ["late"], flow_of(pay)
    task = asyncio.create_task(flow.run(id="june", on_event=leave))
    await asyncio.wait([task])
    assert not (await runs.get("june")).pauses
    assert (await flow.resume("june")).status == "completed" and service.ledger == ["pay"]


async def test_same_holds_although_a_siblings_question_about_that_effect_is_answered_happened():
    run = await flow_of((mail, "aiko"), question).run()
    changed = flow_of(together((mail, "aika"), (notify, "sato", "A new text")), question)

    def choose(pause):
        if pause.kind == "unknown_outcome":
            return "retry"
        return "same" if pause.replacement["name"] == "notify" else "happened"

    await answering(changed, run, choose)
    assert done == ["aiko", "aika"]


@pytest.mark.slow
async def test_a_sub_workflow_is_reconciled_under_a_timeout_that_is_shorter_than_the_wait_for_a_no(service):
    below = flow_of(lambda: step(service.post, "pay", timeout=1.5, reconcile=service.find), name="below")

    async def pay():
        async with asyncio.timeout(0.4):
            await below()

    service.faults, flow = ["drop"], flow_of(pay)
    with contextlib.suppress(RunFailed):  # the time may run out once more, just after the effect
        assert (await flow.run(id="june")).status == "completed"
    assert (await flow.resume("june")).status == "completed" and service.ledger == ["pay"]


def uneven_branches():
    """The first fails once, while the others are in an effect, and between two steps."""
    failures = [ConnectionRefusedError()]

    async def refuse() -> None:
        await asyncio.sleep(0.05)
        if failures:
            raise failures.pop()

    async def mail_slowly(to: str) -> None:
        await asyncio.sleep(0.2)
        done.append(to)

    async def later():
        await asyncio.sleep(0.6)
        await step(mail, "chen")

    async def first_and_second():
        await step(mail_slowly, "aiko", timeout=5, reconcile=lambda to: to in done or None)
        await step(mail, "bruno")

    async def everything() -> None:
        """Do it all."""
        await asyncio.gather(step(refuse), first_and_second(), later())

    return everything


@pytest.mark.slow
async def test_branches_that_a_failed_try_has_left_behind_repeat_nothing_in_the_next():
    everything = uneven_branches()
    assert (await flow_of(lambda: step(everything, retries=1, retry_wait=0)).run()).status == "completed"
    assert sorted(done) == ["aiko", "bruno", "chen"]


@pytest.mark.slow
async def test_branches_that_a_tools_failed_try_has_left_behind_repeat_nothing_in_the_next():
    agent = Agent(
        model=ScriptedModel(call("everything"), "Done."), tools=[tool(idempotent=True)(uneven_branches())]
    )
    assert (await agent.run("Go")).output == "Done." and sorted(done) == ["aiko", "bruno", "chen"]


async def test_a_timeout_that_expires_as_a_sub_workflow_finishes_does_not_run_it_again():
    below, limits = flow_of((mail, "aiko"), name="below"), []

    def expire(event):
        if event.kind == "child.finished":
            limits[0].reschedule(0)

    assert (await flow_of(insisting(below, limits)).run(on_event=expire)).status == "completed" and done == [
        "aiko"
    ]


async def test_an_effect_that_is_added_before_a_question_is_no_divergence():
    async def number() -> int:
        done.append("number")
        return 7

    async def confirm():
        assert await question()

    flow = flow_of((mail, "aiko"), confirm, (mail, "bruno"), confirm)
    run = await flow.resume((await flow.run()).id, YES)
    changed = flow_of((mail, "aiko"), (number,), confirm, (mail, "bruno"), confirm)
    assert [pause.kind for pause in (await changed.resume(run.id)).pauses] == ["input"]
    await changed.resume(run.id, YES)
    assert (await changed.resume(run.id, YES)).status == "completed" and done == ["aiko", "bruno", "number"]


async def test_a_resumed_run_gets_a_sub_workflows_result_before_one_that_finished_later():
    below, finished, order = flow_of((mail, "aiko"), name="below"), asyncio.Event(), []

    async def first():
        await below()
        order.append("below")
        finished.set()

    async def wait() -> None:
        await finished.wait()

    async def second():
        await step(wait, effect="read")
        order.append("step")

    flow = flow_of(together(first, second), question)
    await flow.resume((await flow.run()).id, YES)
    assert order == ["below", "step"] * 2


async def test_an_open_question_beside_an_added_effect_is_no_divergence():
    async def confirm():
        if await question():
            await step(mail, "chen")

    def changed(*ahead):
        async def branch():
            for part in (*ahead, (mail, "aiko")):
                await step(*part)

        return flow_of(together(confirm, branch))

    run, new = await changed().run(), changed((notify, "audit"), (notify, "log"))
    assert [pause.kind for pause in (await new.resume(run.id)).pauses] == ["input"]
    assert done == ["aiko", "audit", "log"]


async def test_a_reworded_effect_beside_a_failed_one_is_not_repeated_when_the_run_goes_on(service):
    service.faults = [503]
    with pytest.raises(RunFailed) as failure:
        await flow_of(together((service.post, "pay"), (mail, "aiko", "Hello"))).run()
    changed = flow_of((service.post, "pay"), (mail, "aiko", "Hello!"))
    assert (await answering(changed, failure.value.run, by_the_ledger)).status == "completed"
    assert (done, service.ledger) == (["aiko"], ["pay"])
