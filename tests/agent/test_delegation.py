import asyncio

import pytest
from pydantic import BaseModel

from kajitori import Agent, Budget, Decision, ModelError, UsageError, runs, tool
from kajitori.context.explanation import explain
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, events_of, results, until


def lead(worker, *goals, budget=None, **options):
    model = ScriptedModel([call(worker.name, goal=goal) for goal in goals], "Done.")
    return Agent("lead", model=model, tools=[worker.as_tool(**options)], budget=budget), model


def once(first, then="Summary."):
    return ScriptedModel(lambda request: first if len(request.messages) == 1 else then)


@pytest.mark.parametrize(("effect", "width"), [("read", 8), ("write", 8), ("write", 2)])
async def test_eight_run_together_and_the_parent_sees_only_their_summaries(effect, width):
    barrier, active = asyncio.Barrier(width), [0]

    @tool(effect=effect, timeout=30)
    async def dig() -> str:
        active.append(active[-1] + 1)
        await barrier.wait()
        active.append(active[-1] - 1)
        return "raw material"

    agent, model = lead(Agent("worker", model=once(call("dig")), tools=[dig]), *"abcdefgh", width=width)
    run = await agent.run("The lead's own task")
    assert [result.text for result in results(model.requests[1])] == ["Summary."] * 8
    assert max(active) == width and run.usage.steps == 18 and (await agent.replay(run.id)).same


async def test_a_worker_gets_the_contract_and_nothing_else_on_its_callers_model():
    contract = call(
        "worker", goal="Count.", evidence="Three so far", limits="No guessing", expected="A number"
    )
    model = ScriptedModel(contract, "4", "Done.")
    await Agent(model=model, tools=[Agent("worker", instructions="You count.").as_tool()]).run(
        "A private task"
    )
    (given,) = model.requests[1].messages
    assert all(term in given.text for term in contract.arguments.values()) and "private" not in given.text
    assert "You count." in model.requests[0].epoch.tools[0].description


class Finding(BaseModel):
    text: str


async def test_a_result_is_typed_and_capped():
    long, short = (call("final_answer", text=text) for text in ("word " * 500, "brief"))
    for script, expected in (((long, short), '{"text":"brief"}'), ((long, long), '…"}')):
        agent, model = lead(Agent("worker", model=ScriptedModel(*script), output=Finding), "a", max_tokens=50)
        await agent.run("hi")
        (result,) = results(model.requests[1])
        assert result.text.endswith(expected) and len(result.text) < 250


async def test_depth_is_limited():
    agent = Agent("level", model=ScriptedModel("The bottom."))
    for _ in range(3):
        passes_on = ScriptedModel(call("level", goal="down"), lambda request: request.messages[-1].text)
        agent = Agent("level", model=passes_on, tools=[agent.as_tool(depth=2)])
    assert "2 levels deep" in (await agent.run("hi")).output


async def test_a_workers_failure_is_told_and_its_labels_and_events_cross():
    heard = []
    agent, model = lead(
        Agent("worker", model=ScriptedModel(call("browse"), ModelError("down")), tools=[browse]), "a"
    )
    run = await agent.run("hi", on_event=heard.append)
    assert "worker is failed" in results(model.requests[1])[0].text
    assert (
        any(label.trust == "untrusted" for label in run.labels)
        and len({event.run_id for event in heard}) == 2
    )


@pytest.mark.parametrize("ending", ["Summary.", ModelError("down")])
async def test_a_result_is_as_untrusted_as_what_its_own_worker_read(ending):
    reader = Agent("reader", model=ScriptedModel(call("browse"), ending), tools=[browse])
    thinker = Agent("thinker", model=ScriptedModel("A thought."))
    model = ScriptedModel(call("thinker", goal="a"), call("reader", goal="b"), "Done.")
    run = await Agent(model=model, tools=[thinker.as_tool(), reader.as_tool()]).run("hi")
    last = explain([], await runs.events(run.id), 3)[-1]
    assert [part.trust for part in last.parts if part.kind == "results"] == ["trusted", "untrusted"]


async def test_the_budget_is_shared():
    agent, _ = lead(Agent("worker", model=once("Summary.")), *"abcd", budget=Budget(steps=3))
    run = await agent.run("hi")
    assert (run.status, run.usage.steps) == ("stopped", 3)
    assert (await agent.resume(run.id, budget=Budget(steps=10))).usage.steps == 6


async def test_two_workers_ask_at_once_and_each_effect_happens_once():
    sent, drafts = [], []
    mail = tool(name="mail", effect="send")(lambda: sent.append(1))
    draft = tool(name="draft")(lambda: drafts.append(1))
    agent, _ = lead(Agent("worker", model=once([call("draft"), call("mail")]), tools=[draft, mail]), "a", "b")
    run = await agent.run("hi")
    with pytest.raises(UsageError, match="2 pauses"):
        await agent.resume(run.id, "approve")
    first, second = run.pauses
    assert await runs.decide(run.id, Decision("approve", first.id))
    assert not await runs.decide(run.id, Decision("approve", first.id))
    assert (await agent.resume(run.id)).pauses == (second,)
    assert (await agent.resume(run.id, "reject")).output == "Done." and (len(sent), len(drafts)) == (1, 2)


async def test_a_cancel_ends_the_workers_and_keeps_their_usage():
    began = []

    @tool(effect="read")
    async def hang() -> None:
        began.append(1)
        await asyncio.sleep(600)

    handle = await lead(Agent("worker", model=once(call("hang")), tools=[hang]), "a", "b")[0].start("hi")
    await until(lambda: len(began) == 2)
    run = await handle.cancel()
    children = [await runs.get(event.data["run"]) for event in await events_of(run.id, "child.started")]
    assert {each.status for each in (run, *children)} == {"cancelled"} and run.usage.steps == 3
