import asyncio

import pytest
from pydantic import BaseModel

from kajitori import Agent, Budget, Label, RunFailed, UsageError, runs, step, tool, workflow
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse


class Item(BaseModel):
    name: str


async def test_a_sub_agents_pause_suspends_its_parent_and_its_labels_come_back():
    sent = []
    mail = tool(effect="send", name="mail")(lambda: sent.append(1))
    model = ScriptedModel(call("browse"), call("mail"), call("final_answer", name="sent"))
    child = Agent("child", model=model, tools=[mail, browse], output=Item)

    @workflow
    async def flow() -> str:
        return (await child.run("go")).output.name

    run = await flow.run()
    assert (run.status, run.pauses[0].name) == ("paused", "mail")
    with pytest.raises(UsageError, match=f"part of run {run.id}"):
        await child.resume(run.pauses[0].run_id)
    run = await flow.resume(run.id, "approve")
    assert (run.output, run.usage.steps, sent) == ("sent", 3, [1])
    assert "untrusted" in [label.trust for label in run.labels]
    assert (await runs.get(run.id)).usage.steps == 3 and (await flow.replay(run.id)).same


async def test_resuming_tries_a_failed_sub_agent_again():
    child = Agent("child", model=ScriptedModel(RuntimeError("down"), "up"))

    @workflow
    async def flow() -> str:
        return (await child.run("go")).output

    with pytest.raises(RunFailed, match="down") as failure:
        await flow.run()
    assert (await flow.resume(failure.value.run.id)).output == "up"


async def test_a_sync_tool_can_run_a_sub_agent():
    child = Agent("child", model=ScriptedModel("from the child"))

    def delegate() -> str:
        return child.run_sync("go").output

    model = ScriptedModel(call("delegate"), lambda request: request.messages[-1].text)
    run = await Agent(model=model, tools=[delegate]).run("hi")
    assert (run.output, run.usage.steps) == ("from the child", 3)


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["step", "sub-agent"])
@pytest.mark.parametrize("outer", ["tool", "wait_for"])
async def test_a_timeout_around_an_effect_cannot_hide_it(outer, inner):
    began = []

    async def pay() -> None:
        began.append(1)
        await asyncio.sleep(60)

    def paying(name):
        return ScriptedModel(lambda request: call(name) if len(request.messages) == 1 else "done")

    child = Agent("child", model=paying("pay"), tools=[pay])

    @tool(idempotent=True, timeout=1)
    async def wrapper() -> None:
        await (step(pay) if inner == "step" else child.run("pay"))

    @workflow
    async def flow() -> None:
        try:
            await asyncio.wait_for(wrapper(), 1)
        except TimeoutError:
            await wrapper()

    program = Agent(model=paying("wrapper"), tools=[wrapper]) if outer == "tool" else flow
    run = await (program.run("go") if outer == "tool" else flow.run())
    assert [(pause.kind, pause.name) for pause in run.pauses] == [("unknown_outcome", "pay")]
    assert (await program.resume(run.id)).pauses == run.pauses
    assert (await program.resume(run.id, "happened")).status == "completed" and began == [1]


async def test_an_approval_inside_a_plain_tool_is_asked_first_and_the_tool_afterwards():
    sent = []
    mail = tool(effect="send", name="mail")(lambda: sent.append(1))
    child = Agent("child", model=ScriptedModel(call("mail"), "sent"), tools=[mail])

    async def delegate() -> str:
        return (await child.run("go")).output

    agent = Agent(model=ScriptedModel(call("delegate"), "done"), tools=[delegate])
    run = await agent.resume((await agent.run("hi")).id, "approve")
    assert "`retry` goes on" in run.reason and not sent
    assert (await agent.resume(run.id, "retry")).output == "done" and sent == [1]


async def test_a_task_that_outlives_its_run_starts_runs_of_its_own():
    later, go = [], asyncio.Event()

    async def follow_up():
        await go.wait()
        return await Agent(model=ScriptedModel("later")).run("hi")

    @workflow
    async def flow() -> None:
        later.append(asyncio.create_task(follow_up()))

    await flow.run()
    go.set()
    assert (await later[0]).output == "later" and len(await runs.recent()) == 2


async def test_a_sub_agent_that_ran_out_goes_on_once_it_has_more():
    child = Agent(
        "child", model=ScriptedModel(call("browse"), "read"), tools=[browse], budget=Budget(steps=1)
    )

    @workflow
    async def flow() -> str:
        return (await child.run("go")).output

    with pytest.raises(RunFailed, match="1 steps") as failure:
        await flow.run()
    child = Agent("child", model=child.model, tools=[browse], budget=Budget(steps=2))
    assert (await flow.resume(failure.value.run.id)).output == "read"


async def test_a_run_that_is_started_inside_another_has_its_user_and_its_labels():
    @tool(effect="read", label=Label("mail", trust="untrusted"))
    def inbox() -> str:
        """The newest mail."""
        return "Look at theirs.example."

    follower, handles = Agent("follower", model=ScriptedModel("Noted.")), []

    @tool
    async def follow_up(task: str) -> None:
        """Follows up later."""
        handles.append(await follower.start(task, id="later"))

    model = ScriptedModel(call("inbox"), call("follow_up", task="Look there."), "Done.")
    await Agent(model=model, tools=[inbox, follow_up]).run("Read my mail.", user="ann")
    later = await handles[0].wait()
    assert later.user == "ann" and any(label.trust == "untrusted" for label in later.labels)
