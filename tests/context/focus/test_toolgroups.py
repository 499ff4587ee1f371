import pytest

from kajitori import Agent, Capability, Files, Plan, ToolGroup, UsageError, tool
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, echo, events_of, results


@tool(effect="send")
def mail() -> str:
    """Send the mail."""
    return "Sent."


GROUPS = [ToolGroup("text", "Repeat things.", [echo]), ToolGroup("net", "Reach out.", [browse, mail])]


def load(group):
    return call("load_tools", group=group)


def offered(request):
    return [
        spec.name for spec in request.epoch.tools if spec.name in ("load_tools", "echo", "browse", "mail")
    ]


async def test_each_load_starts_one_epoch_and_the_order_is_that_of_use():
    model = ScriptedModel(load("net"), load("Text"), load("net"), call("echo", text="hi"), "Done.")
    agent = Agent(model=model, use=GROUPS)
    run = await agent.run("Go.")
    assert "Reach out. (browse, mail)" in model.requests[0].epoch.instructions
    assert [offered(request) for request in model.requests[:3]] == [
        ["load_tools"],
        ["load_tools", "browse", "mail"],
        ["load_tools", "echo", "browse", "mail"],
    ]
    assert len(await events_of(run.id, "epoch")) == 3
    assert not any(result.is_error for result in results(model.requests[-1]))
    assert (await agent.replay(run.id)).difference is None


async def test_a_loaded_tool_passes_the_gate_and_stays_through_resume_compaction_and_turns():
    class Forgets(Capability):
        async def before_model(self, ctx):
            if ctx.turn == 2:
                ctx.compact("Mail went out.", keep_last=0, reason="test")

    model = ScriptedModel(load("net"), call("mail"), "Done.", "Again.")
    agent = Agent(model=model, use=[*GROUPS, Forgets()])
    run = await agent.run("Go.", thread="t")
    assert run.status == "paused"
    run = await agent.resume(run.id, "approve")
    await agent.run("More.", thread="t")
    assert offered(model.requests[2]) == offered(model.requests[3]) == ["load_tools", "browse", "mail"]
    assert (await agent.replay(run.id)).difference is None


async def test_the_model_is_told_how_to_reach_a_tool_that_is_not_loaded():
    model = ScriptedModel(call("echo", text="hi"), load("txet"), "Done.")
    await Agent(model=model, use=GROUPS).run("Go.")
    assert 'load_tools with group="text"' in model.requests[1].messages[-1].text
    unknown = results(model.requests[2])[-1]
    assert unknown.is_error and "txet" in unknown.text and offered(model.requests[2]) == ["load_tools"]


async def test_a_resume_among_the_calls_of_one_reply_does_not_change_their_tools():
    model = ScriptedModel([load("text"), call("mail"), call("echo", text="hi")], "Done.")
    agent = Agent(model=model, tools=[mail], use=GROUPS[:1])
    run = await agent.resume((await agent.run("Go.")).id, "approve")
    assert (
        results(model.requests[1])[-1].is_error and "Call echo again" in model.requests[1].messages[-1].text
    )
    assert (await agent.replay(run.id)).difference is None


def named(name):
    return tool(name=name, description="Another.")(lambda: "other")


@pytest.mark.parametrize(
    ("tools", "use"),
    [
        ([], [*GROUPS, ToolGroup("more", "More.", [named("mail")])]),
        ([named("mail")], GROUPS),
        ([named("load_tools")], GROUPS),
        ([named("a.b")], [ToolGroup("more", "More.", [named("a_b")])]),
        ([], [ToolGroup("more", "More.", [named("read_file")]), Files(".")]),
        ([named("finish_step")], [Plan()]),
    ],
)
def test_a_name_that_could_come_to_mean_another_tool_is_refused(tools, use):
    with pytest.raises(UsageError, match="two tools called"):
        Agent(tools=tools, use=use)


async def test_one_tool_may_be_in_two_groups():
    model = ScriptedModel(load("more"), load("text"), call("echo", text="a"), "ok")
    await Agent(model=model, use=[*GROUPS, ToolGroup("more", "More.", [echo])]).run("Go.")
    assert offered(model.requests[-1]) == ["load_tools", "echo"]
