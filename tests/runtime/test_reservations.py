"""Budgets of dollars and tokens hold however many model calls want to start at once."""

import asyncio
import itertools

import pytest

from kajitori import (
    Agent,
    Budget,
    Capability,
    ContextEngine,
    Decision,
    ModelSettings,
    ask_person,
    parallel,
    runs,
    workflow,
)
from kajitori.core.messages import Message, Text
from kajitori.core.model import Profile, Reply
from kajitori.core.usage import Usage
from kajitori.testing import ModelServer, ScriptedModel, call
from tests.helpers import echo, until

pytestmark = pytest.mark.both_stores


class OwnModel:
    """Its price is known only from its replies. Calls after the first `free` wait until `together` have come."""

    name, profile = "own", Profile()

    def __init__(self, usd, together=0, free=0):
        self.usd, self.together, self.free, self.calls = usd, together, free, 0

    def is_priced(self):
        return True

    async def complete(self, request, listener):
        self.calls += 1
        if self.calls > self.free:
            await until(lambda: self.calls >= self.together)
        await asyncio.sleep(0.02)
        return Reply(Message("assistant", (Text("ok"),)), Usage(10, 500, usd=self.usd), self.name)


def priced(usd, reply="ok"):
    return ScriptedModel(lambda request: reply, usd_per_call=usd, delay=0.02)


def fanning(agent, count, budget=None):
    @workflow(name="fan", budget=budget)
    async def fan(label: str = "") -> int:
        found = await asyncio.gather(
            *(agent.run(f"{label} {n}") for n in range(count)), return_exceptions=True
        )
        return sum(not isinstance(each, Exception) and each.status == "completed" for each in found)

    return fan


@pytest.mark.slow
@pytest.mark.parametrize("model", [priced, OwnModel])
async def test_a_fan_out_overshoots_by_one_call_at_most_and_goes_on_with_more(model):
    fan = fanning(Agent(model=model(0.3)), 40, Budget(usd=2))
    run = await fan.run()
    assert (run.status, run.usage.steps) == ("stopped", 7) and "$2" in run.reason
    run = await fan.resume(run.id, budget=Budget(usd=12))
    assert (run.output, run.usage.steps) == (40, 40)


async def test_tokens_are_reserved_too():
    agent = Agent(model=OwnModel(0), settings=ModelSettings(max_output_tokens=500))
    run = await fanning(agent, 40, Budget(tokens=3_000)).run()
    assert (run.status, run.usage.steps) == ("stopped", 6) and "3,000 tokens" in run.reason


async def test_a_hosted_models_list_price_is_reserved(monkeypatch):
    with ModelServer(lambda body: "word " * 200) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        agent = Agent(model="anthropic/claude-sonnet-4-5")
        one = (await agent.run("hi")).usage.usd
        run = await fanning(agent, 40, Budget(usd=one * 10)).run()
    assert run.status == "stopped" and one * 10 <= run.usage.usd * 1.001 <= one * 11.1


async def test_nested_workflows_keep_their_own_budgets_and_the_one_above():
    inner = fanning(Agent(model=priced(0.25)), 10, Budget(usd=1))

    @workflow(budget=Budget(usd=3))
    async def outer() -> None:
        await parallel(inner.run, "abcdef")

    run = await outer.run()
    assert (run.status, run.usage.usd) == ("stopped", 3)
    assert (await inner.run()).usage.usd == 1


async def test_sub_agents_that_a_model_calls_together_are_held_to_its_budget():
    helper = Agent("helper", model=priced(0.5)).as_tool(width=32)
    lead = ScriptedModel([call("helper", goal=f"part {n}") for n in range(30)])
    run = await Agent(model=lead, tools=[helper], budget=Budget(usd=2)).run("go")
    assert (run.status, run.usage.usd) == ("stopped", 2)


async def test_summaries_are_reserved():
    class Summarising(Capability):
        async def before_model(self, ctx):
            if ctx.turn == 3:
                ctx.summarise("to be billed")

    notes = call(
        "write_notes", goal="Echo", facts=["It echoed"], decisions=[], failed=[], open_items=[], files=[]
    )
    engine, count = ContextEngine(model=priced(1, notes), window=4_000), itertools.count()
    model = ScriptedModel(lambda request: call("echo", text=f"{next(count)} " * 60))
    agent = Agent(model=model, tools=[echo], use=[engine, Summarising()])
    run = await fanning(agent, 12, Budget(usd=2)).run()
    assert (run.status, run.usage.usd) == ("stopped", 2)


async def test_an_ample_budget_leaves_a_fan_out_as_wide_as_it_was():
    async def together(request):
        await until(lambda: len(quoted.requests) == 30)
        return "ok"

    quoted = ScriptedModel(together, usd_per_call=0.1)
    assert await fanning(Agent(model=quoted), 30, Budget(usd=3, tokens=1_000_000))() == 30
    assert await fanning(Agent(model=OwnModel(0.1, together=30, free=1)), 30, Budget(usd=10))() == 30
    assert await fanning(Agent(model=OwnModel(0.1, together=30)), 30)() == 30


async def test_calls_that_wait_for_dollars_still_get_the_steps_that_they_reserved():
    run = await fanning(Agent(model=OwnModel(0.1)), 30, Budget(steps=10, usd=1.5)).run()
    assert (run.status, run.usage.steps) == ("stopped", 10)


async def test_failed_and_cancelled_calls_give_back_what_they_reserved():
    count = itertools.count()

    async def reply(request):
        if (number := next(count)) == 0:
            await asyncio.Event().wait()
        return RuntimeError("down") if number < 4 else "ok"

    agent = Agent(model=(model := ScriptedModel(reply, usd_per_call=1)))

    @workflow(budget=Budget(usd=1.5))  # the call that is cut off costs a dollar, and is not reserved as well
    async def trying() -> int:
        stuck = asyncio.create_task(agent.run("stuck"))
        await until(lambda: model.requests)
        rest = asyncio.create_task(fanning(agent, 4)())
        stuck.cancel()
        return await rest

    assert await trying() == 1


async def test_a_hook_or_a_model_may_run_a_sub_agent_or_wait_for_a_person():
    checker = Agent("checker", model=OwnModel(0.1))

    class Checking(Capability):
        async def after_model(self, ctx, reply):
            await checker.run("check")

        async def before_finish(self, ctx, output):
            if ctx.input.text.endswith("0"):
                await ask_person("Fine?")

    async def reply(request):
        return (await checker.run("think")).output

    fan = fanning(Agent(model=ScriptedModel(reply), use=[Checking()]), 4, Budget(usd=0.85))
    run = await fan.run()
    assert run.status == "paused"
    assert (await fan.resume(run.id, Decision("answer", result="yes"))).output == 4


async def test_a_cancel_reaches_calls_that_wait():
    model = OwnModel(0.1, together=100)
    handle = await fanning(Agent(model=model), 5, Budget(usd=1)).start()
    await until(lambda: model.calls)
    assert (await handle.cancel()).status == "cancelled" and model.calls == 1


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr("kajitori.agent.workflow.DEFAULT_STEPS", 5)


async def test_a_workflow_has_a_finite_default_that_can_be_raised_or_lifted(few_steps):
    fan = fanning(Agent(model=priced(0)), 9, Budget(seconds=600))
    run = await fan.run()
    assert (run.status, run.usage.steps) == ("stopped", 5)
    assert (await fan.resume(run.id, budget=Budget(steps=7))).usage.steps == 7
    assert (await fan.resume(run.id, budget=Budget(steps=None))).output == 9


async def test_the_default_is_for_a_whole_run_and_not_for_workflows_inside_it(few_steps):
    @workflow(budget=Budget(steps=None))
    async def outer() -> int:
        return await fanning(Agent(model=priced(0)), 9)()

    assert await outer() == 9


async def test_a_run_that_began_with_no_limit_on_steps_goes_on_without_one(few_steps):
    agent = Agent(model=priced(1))
    run = await fanning(agent, 9, Budget(steps=None, usd=6)).run()
    assert (await fanning(agent, 9).resume(run.id)).output == 9
    assert (await runs.get(run.id)).budget.steps is None
