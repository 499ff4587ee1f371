import pytest

from kajitori import (
    Agent,
    Budget,
    Capability,
    Gate,
    Message,
    ModelSettings,
    Profile,
    Text,
    UsageError,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo, results

pytestmark = pytest.mark.both_stores


def build(sent, *script, description="Send it.", **options):
    @tool(effect="send", description=description)
    def mail(to: str) -> None:
        sent.append(to)

    options = {"instructions": "Help.", "tools": [echo, mail], **options}
    return Agent("support", model=ScriptedModel(*script), **options)


async def record(sent):
    agent = build(sent, [call("echo", text="a"), call("nope")], call("mail", to="x"), "done")
    run = await agent.run("hi")
    await agent.send(run.id, "Hurry.")
    return await agent.resume(run.id, "approve")


class Shout(Capability):
    async def before_finish(self, ctx, output):
        return output.upper()


class Remind(Capability):
    async def before_model(self, ctx):
        ctx.add("Remember.", reason="reminder")


async def test_a_replay_asks_no_model_has_no_effect_and_writes_nothing():
    sent = []
    run = await record(sent)
    events = await runs.events(run.id)
    replay = await build(sent).replay(run.id)  # whose script is empty
    assert (replay.same, replay.steps, sent) == (True, 6, ["x"])
    assert await runs.events(run.id) == events


@pytest.mark.parametrize(
    ("change", "place", "what", "now"),
    [
        ({"instructions": "Help kindly."}, "m1", "instructions", "Help kindly."),
        ({"tools": [echo]}, "m1", "the tools", "echo"),
        ({"description": "Post it."}, "m1", "the tool mail", "Post it."),
        ({"use": [Remind()]}, "m1", "last message", "Remember."),
        ({"use": [Gate(deny="mail")]}, "t2.1", "call differs", "not permitted"),
        ({"use": [Gate(ask=["echo"])]}, "t1.1", "decision", "needs approval"),
        ({"use": [Shout()]}, "", "output", "DONE"),
    ],
)
async def test_a_replay_names_the_first_difference(change, place, what, now):
    run = await record([])
    difference = (await build([], **change).replay(run.id)).difference
    assert difference.step == place and what in difference.what and now in difference.now


@pytest.mark.parametrize(
    ("script", "budget"),
    [
        ([call("mail", to="x")], Budget()),
        ([call("echo", text="a")], Budget(steps=1)),
        ([call("echo", text="a")] * 4, Budget()),
    ],
)
async def test_a_run_that_has_not_completed_replays_as_far_as_it_went(script, budget):
    run = await build([], *script).run("hi", budget=budget)
    assert run.status != "completed" and (await build([]).replay(run.id)).same


async def test_a_run_that_stopped_and_was_resumed_replays_whole():
    agent = build([], *[call("echo", text="a")] * 5, "done")
    run = await agent.resume((await agent.run("hi")).id)
    replay = await build([]).replay(run.id)
    assert (run.output, replay.same, replay.steps) == ("done", True, 11)


async def test_a_workflows_replay_reaches_into_its_sub_agents():
    done, text, instructions = [], "a", "Old."

    @workflow
    async def flow() -> None:
        await Agent("child", model=ScriptedModel("ok"), instructions=instructions).run("go")
        if text:
            await step(done.append, text)

    run = await flow.run()
    text = "b"
    assert "not recorded" in (await flow.replay(run.id)).difference.what
    text = ""
    assert (await flow.replay(run.id)).difference.recorded == "append"
    instructions = "New."
    difference = (await flow.replay(run.id)).difference
    assert difference.now == "New." and difference.run_id != run.id and done == ["a"]


async def test_a_fork_shares_the_past_and_goes_its_own_way_on_another_model(serve):
    sent = []
    run = await record(sent)
    server = serve("another ending")
    fork = await runs.fork(run.id, model="anthropic/other")
    assert fork.status == "queued"
    fork = await build(sent).resume(fork.id)
    assert (fork.output, fork.usage.steps, sent) == ("another ending", 1, ["x"])
    assert b"Hurry." in server.bodies[0] and await runs.request(fork.id, 3) == server.bodies[0]
    assert (await runs.get(run.id)).output == "done" and (await build([]).replay(fork.id)).same


async def test_a_fork_at_any_event_repeats_no_earlier_effect_and_inherits_no_approval():
    def reply(request):
        return "done" if len(results(request)) else call("mail", to="x")

    sent = []
    agent = build(sent, reply)
    run = await agent.resume((await agent.run("hi")).id, "approve")
    kinds = [event.kind for event in await runs.events(run.id)]
    began = kinds.index("tool.started") + 1
    forks = [await runs.fork(run.id, at, repeat_effects=at < began) for at in range(1, len(kinds) + 1)]
    outcomes = [await agent.resume(fork.id) for fork in forks]
    assert [fork.pauses[0].kind if fork.pauses else fork.status for fork in outcomes] == (
        ["approval"] * (began - 1) + ["unknown_outcome"] + ["completed"] * (len(kinds) - began)
    )
    assert sent == ["x"]
    with pytest.raises(UsageError, match="events 1 to"):
        await runs.fork(run.id, 99)


async def test_what_changed_between_executions_is_no_difference():
    class Mark(Capability):
        async def on_input(self, message, user):
            return Message("user", (Text(f"[{message.text}]"),))

    agent = build([], use=[Mark()])
    small = ScriptedModel(call("mail", to="x"), name="small", profile=Profile(100, small=True))
    run = await agent.run("hi", model=small)
    await agent.send(run.id, "Hurry.")
    with pytest.raises(UsageError, match="Pass a model again"):
        await agent.resume(run.id, "approve")
    await agent.resume(run.id, model=ScriptedModel("done"), settings=ModelSettings(temperature=1))
    assert (await agent.replay(run.id)).difference is None


async def test_a_keyed_effect_with_other_arguments_is_a_difference_and_a_default_fork_repeats_none():
    paid, yen = [], 10

    @workflow
    async def flow() -> None:
        await step(paid.append, yen, key="invoice")

    run = await flow.run()
    await flow.resume((await runs.fork(run.id)).id)
    yen = 1000
    assert "1000" in (await flow.replay(run.id)).difference.now and paid == [10]
