import asyncio
import itertools

import pytest

from kajitori import Agent, Budget, Capability, Gate, UsageError, runs, tool, workflow
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo


def endless(**options):
    count = itertools.count(1)
    return ScriptedModel(lambda request: [f"Note {(n := next(count))}", call("echo", text=str(n))], **options)


async def test_the_default_budget_is_finite():
    run = await Agent(model=endless(), tools=[echo]).run("hi")
    assert (run.status, run.usage.steps, run.partial) == ("stopped", 50, "Note 50")


@pytest.mark.parametrize(
    ("budget", "more", "words"),
    [
        (Budget(steps=3), Budget(steps=6), "3 steps"),
        (Budget(tool_calls=2), Budget(tool_calls=5), "2 tool calls"),
        (Budget(tokens=450), Budget(tokens=2500), "450 tokens"),
        (Budget(usd=0.75), Budget(usd=1.5), "$0.75"),
    ],
)
async def test_a_limit_stops_the_run_and_more_resumes_it(budget, more, words):
    model = endless(usd_per_call=0.25)
    agent = Agent(model=model, tools=[echo], budget=budget)
    run = await agent.run("hi")
    assert (run.status, run.usage.steps) == ("stopped", 3)
    assert words in run.reason and run.partial == "Note 3"
    assert (await agent.resume(run.id)).usage.steps == 3
    further = await agent.resume(run.id, budget=more)
    assert further.usage.steps == len(model.requests) >= 6


async def test_a_tool_limit_in_the_middle_of_a_reply_keeps_the_rest_for_later():
    model = ScriptedModel([call("echo", text=letter) for letter in "abc"], "done")
    agent = Agent(model=model, tools=[echo])
    run = await agent.run("hi", budget=Budget(tool_calls=2))
    assert run.usage.tool_calls == 2 and run.partial.startswith("echo: ")
    assert (await agent.resume(run.id, budget=Budget(tool_calls=None))).usage.tool_calls == 3


async def test_time_running_out_cuts_a_model_call_short():
    run = await Agent(model=ScriptedModel("late", delay=60), budget=Budget(seconds=0.05)).run("hi")
    assert run.status == "stopped" and "0.05 seconds" in run.reason


@pytest.mark.slow
async def test_time_running_out_lets_an_effect_finish():
    async def pay() -> str:
        await asyncio.sleep(1)
        return "paid"

    agent = Agent(model=ScriptedModel(call("pay"), "done"), tools=[pay])
    run = await agent.run("hi", budget=Budget(seconds=0.5))
    assert (run.status, run.pauses, run.partial) == ("stopped", (), "pay: paid")
    assert (await agent.resume(run.id, budget=Budget(seconds=60))).output == "done"


@pytest.mark.slow
async def test_time_spent_paused_is_not_counted():
    agent = Agent(model=ScriptedModel(call("echo", text="x"), "done"), tools=[echo], use=[Gate(ask="echo")])
    run = await agent.run("hi", budget=Budget(seconds=1))
    await asyncio.sleep(1.1)
    assert (await agent.resume(run.id, "approve")).output == "done"


async def test_a_dollar_budget_on_an_unknown_price_is_refused():
    unpriced = ScriptedModel("x", usd_per_call=None, name="mystery")
    with pytest.raises(UsageError, match="price of mystery is unknown"):
        await Agent(model=[ScriptedModel("x"), unpriced], budget=Budget(usd=1)).run("hi")
    assert await runs.recent() == []
    assert (await Agent(model=unpriced).run("hi")).usage.usd is None


async def test_sub_agents_draw_on_one_budget():
    model = ScriptedModel(lambda request: "ok", delay=0.2)
    worker = Agent("worker", model=model)

    @workflow(budget=Budget(steps=3))
    async def team() -> list[str]:
        return [run.output for run in await asyncio.gather(*(worker.run(f"task {n}") for n in range(5)))]

    run = await team.run()
    assert (run.status, run.usage.steps, len(model.requests)) == ("stopped", 3, 3)
    run = await team.resume(run.id, budget=Budget(steps=5))
    assert (run.output, run.usage.steps) == (["ok"] * 5, 5)


@pytest.mark.parametrize("value", [-1, float("nan"), "5"])
def test_a_nonsensical_limit_is_refused(value):
    with pytest.raises(UsageError, match="Budget usd"):
        Budget(usd=value)


async def test_a_loop_gets_a_nudge_and_then_a_stop():
    model = ScriptedModel(lambda request: call("echo", text="same"))
    agent = Agent(model=model, tools=[echo])
    run = await agent.run("hi")
    assert ["three times" in request.messages[-1].text for request in model.requests] == [False] * 3 + [True]
    assert run.status == "stopped" and "kept calling echo" in run.reason
    assert (await agent.resume(run.id, model=ScriptedModel("done"))).output == "done"


async def test_two_calls_in_turn_are_a_loop_too():
    letters = itertools.cycle("ab")
    run = await Agent(model=ScriptedModel(lambda r: call("echo", text=next(letters))), tools=[echo]).run("hi")
    assert (run.status, run.usage.steps) == ("stopped", 7)


async def test_polling_that_makes_progress_is_no_loop():
    count = itertools.count()
    poll = tool(effect="read", name="poll")(lambda: next(count))
    model = ScriptedModel(*[call("poll")] * 6, [call("echo", text="die")] * 4, "done")
    run = await Agent(model=model, tools=[poll, echo]).run("hi")
    assert run.output == "done"
    assert not any("three times" in message.text for message in model.requests[-1].messages)


async def test_raising_one_limit_keeps_the_others():
    agent = Agent(model=endless(usd_per_call=0.25), tools=[echo], budget=Budget(steps=1, usd=0.5))
    run = await agent.resume((await agent.run("hi")).id, budget=Budget(steps=20))
    assert (run.usage.usd, run.budget) == (0.5, Budget(steps=20, usd=0.5))


async def test_concurrent_sub_agents_cannot_each_take_the_last_tool_call():
    done = []

    async def write() -> None:
        await asyncio.sleep(0.05)
        done.append(1)

    worker = Agent("worker", model=ScriptedModel(lambda request: call("write")), tools=[write])

    @workflow(budget=Budget(tool_calls=2))
    async def team() -> None:
        await asyncio.gather(*(worker.run(f"task {n}") for n in range(5)))

    assert (await team.run()).status == "stopped" and len(done) == 2


async def test_a_reply_that_is_lost_in_a_slow_hook_is_still_counted():
    class Slow(Capability):
        async def after_model(self, ctx, reply):
            await asyncio.sleep(60)

    agent = Agent(model=ScriptedModel("x", usd_per_call=1.0), use=[Slow()], budget=Budget(seconds=0.3))
    assert (await agent.run("hi")).usage.usd == 1.0
