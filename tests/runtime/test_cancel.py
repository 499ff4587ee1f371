import asyncio
import os
import sys

import pytest

from kajitori import Agent, RunBusy, runs, tool, workflow
from kajitori.sandbox import run_process
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, echo, events_of, until

pytestmark = pytest.mark.both_stores


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.skipif(os.name != "posix", reason="probes a process with a signal")
@pytest.mark.parametrize("from_another_process", [False, True])
async def test_a_cancel_ends_sub_agents_and_their_processes(tmp_path, from_another_process):
    pid = tmp_path / "pid"

    async def shell() -> None:
        code = (
            f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True); time.sleep(100)"
        )
        await run_process([sys.executable, "-c", code])

    child = Agent("child", model=ScriptedModel(call("shell"), usd_per_call=0.5), tools=[shell])

    @tool(idempotent=True)
    async def delegate() -> str:
        return (await child.run("work")).output

    parent = Agent("parent", model=ScriptedModel(call("delegate"), usd_per_call=0.25), tools=[delegate])
    handle = await parent.start("go")
    await until(lambda: pid.exists() and pid.read_text(encoding="utf-8"))
    with pytest.raises(RunBusy):
        await parent.resume(handle.id)

    await (
        asyncio.to_thread(cli, "runs", "cancel", handle.id)
        if from_another_process
        else parent.cancel(handle.id)
    )
    run = await handle.wait()
    await until(lambda: not is_alive(int(pid.read_text(encoding="utf-8"))))
    (started,) = await events_of(run.id, "child.started")
    assert (run.status, run.usage.usd, [pause.name for pause in run.pauses]) == ("cancelled", 0.75, ["shell"])
    assert (await runs.get(started.data["run"])).status == "cancelled"
    assert (await parent.resume(run.id)).status == "cancelled"


async def test_a_tool_that_swallows_the_cancel_does_not_revive_the_run():
    began = asyncio.Event()

    async def stubborn() -> str:
        began.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "carried on"

    model = ScriptedModel([call("stubborn"), call("echo", text="x")], "done")
    handle = await Agent(model=model, tools=[stubborn, echo]).start("go")
    await began.wait()
    run = await handle.cancel()
    assert (run.status, run.usage.tool_calls, len(model.requests)) == ("cancelled", 1, 1)


async def test_cancelling_a_paused_run_reaches_its_paused_sub_agent():
    child = Agent(
        "child", model=ScriptedModel(call("mail")), tools=[tool(effect="send", name="mail")(lambda: 1)]
    )

    @workflow
    async def flow() -> str:
        return (await child.run("go")).output

    run = await flow.run()
    await flow.cancel(run.id)
    assert (await runs.get(run.pauses[0].run_id)).status == "cancelled"


async def test_giving_up_on_run_leaves_it_resumable():
    async def hang(request):
        await asyncio.sleep(60)

    model = ScriptedModel(hang, "done")
    agent = Agent(model=model)
    task = asyncio.create_task(agent.run("hi", id="r"))
    await until(lambda: model.requests)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await runs.get("r")).status == "stopped"
    assert (await agent.resume("r")).output == "done"


async def test_closing_a_stream_stops_the_run():
    stream = Agent(model=ScriptedModel("slow", delay=60)).stream("hi", id="r")
    async for event in stream:
        if event.kind == "model.started":
            break
    await stream.aclose()
    assert (await runs.get("r")).status == "stopped"
