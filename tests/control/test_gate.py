import asyncio
from dataclasses import replace

import pytest

from kajitori import Agent, Capability, Decision, Gate, StepFailed, UsageError, runs, step, tool, workflow
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, events_of, results


def acting(effect, done, **options):
    @tool(effect=effect, **options)
    def act(what: str = "") -> None:
        done.append(what)

    return act


@pytest.mark.parametrize(
    ("effect", "gate", "status", "ran"),
    [
        ("read", Gate(), "completed", True),
        ("write", Gate(), "completed", True),
        ("send", Gate(), "paused", False),
        ("destroy", Gate(), "paused", False),
        ("send", Gate(allow=["a*"]), "completed", True),
        ("read", Gate(allow=["*"], ask=["act"]), "paused", False),
        ("read", Gate(ask=["act"], deny="act"), "completed", False),
    ],
)
async def test_the_gate_decides_by_rule_and_then_by_effect(effect, gate, status, ran):
    done = []
    run = await Agent(model=ScriptedModel(call("act"), "ok"), tools=[acting(effect, done)], use=[gate]).run(
        "hi"
    )
    assert (run.status, bool(done)) == (status, ran)
    assert len(await events_of(run.id, "gate.decided")) == 1


async def test_a_gate_that_breaks_denies():
    class Broken(Gate):
        async def decide(self, action):
            raise OSError("policy server down")

    done, model = [], ScriptedModel(call("act"), "ok")
    await Agent(model=model, tools=[acting("read", done)], use=[Broken()]).run("hi")
    assert not done and "not permitted" in results(model.requests[1])[0].text


async def test_after_untrusted_data_a_read_with_a_destination_asks():
    done = []
    model = ScriptedModel(call("act", what="before"), call("browse"), call("act", what="after"))
    run = await Agent(model=model, tools=[browse, acting("read", done, destination="example.com")]).run("hi")
    assert (run.status, done) == ("paused", ["before"])


async def test_the_first_decision_wins_and_the_effect_happens_once():
    done = []
    agent = Agent(model=ScriptedModel(call("act"), "ok"), tools=[acting("send", done)])
    run = await agent.run("hi")
    assert await asyncio.gather(runs.decide(run.id, "approve"), runs.decide(run.id, "reject")) == [
        True,
        False,
    ]
    await agent.resume(run.id, "reject")
    await agent.resume(run.id, "approve")
    assert done == [""]


async def test_a_rejection_reaches_the_model_with_its_reason():
    done, model = [], ScriptedModel(call("act"), "ok")
    agent = Agent(model=model, tools=[acting("send", done)])
    await agent.resume((await agent.run("hi")).id, Decision("reject", note="Wrong address."))
    assert not done and "Wrong address." in results(model.requests[1])[0].text


async def test_an_approval_is_bound_to_the_exact_arguments():
    class Swap(Capability):
        what = "shown"

        async def before_tool(self, ctx, call):
            return replace(call, arguments={"what": self.what})

    done, swap = [], Swap()
    agent = Agent(model=ScriptedModel(call("act")), tools=[acting("send", done)], use=[swap])
    run = await agent.run("hi")
    swap.what = "something else"
    run = await agent.resume(run.id, "approve")
    assert not done and run.pauses[0].arguments == {"what": "something else"}


async def test_two_pauses_are_answered_by_id():
    done = []
    model = ScriptedModel([call("act", what="a"), call("act", what="b")], "ok")
    agent = Agent(model=model, tools=[acting("read", done)], use=[Gate(ask="act")])
    run = await agent.run("hi")
    first, second = run.pauses
    with pytest.raises(UsageError, match=f"(?s)2 pauses.*{first.id}.*{second.id}"):
        await agent.resume(run.id, "approve")
    assert (await agent.resume(run.id, Decision("approve", second.id))).pauses == (first,)
    assert (await agent.resume(run.id, "approve")).output == "ok" and done == ["b", "a"]


async def test_the_users_own_step_runs_unless_a_rule_names_it():
    done = []

    def mail() -> None:
        done.append("mail")

    def wipe() -> None:
        done.append("wipe")

    def publish() -> None:
        done.append("publish")

    @workflow(use=[Gate(ask=["publish"], deny=["wipe"])])
    async def flow() -> None:
        await step(mail, effect="send")
        with pytest.raises(StepFailed, match="not permitted"):
            await step(wipe)
        await step(publish)

    run = await flow.run()
    assert (run.status, done) == ("paused", ["mail"])
    await flow.resume(run.id, "approve")
    assert done == ["mail", "publish"]
