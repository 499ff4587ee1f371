import asyncio

import pytest

from kajitori import Agent, Budget, Gate, UsageError, runs, tool
from kajitori.testing import ScriptedModel, call
from tests.helpers import FORMATS, browse, echo, events_of, results, until

pytestmark = pytest.mark.both_stores


def texts(request):
    return [message.text for message in request.messages]


async def test_a_thread_continues_for_its_user_alone_and_is_never_copied():
    model = ScriptedModel(lambda request: f"reply {len(request.messages)}")
    agent = Agent(model=model)
    await agent.run("first words", thread="t", user="a")
    await agent.run("other user", thread="t", user="b")
    second = await agent.run("second", thread="t", user="a")
    assert texts(model.requests[1]) == ["other user"]
    assert texts(model.requests[2]) == ["first words", "reply 1", "second"]
    assert "first words" not in str(await runs.events(second.id))


async def test_turns_queue_in_order():
    model = ScriptedModel(lambda request: f"re: {request.messages[-1].text}", delay=0.03)
    agent = Agent(model=model)
    handles = [await agent.start(str(n), thread="t") for n in range(3)]
    assert (await runs.get(handles[2].id)).status == "queued"
    await asyncio.gather(*(handle.wait() for handle in handles))
    assert texts(model.requests[2]) == ["0", "re: 0", "1", "re: 1", "2"]


async def test_a_queued_turn_can_be_cancelled():
    agent = Agent(model=ScriptedModel("slow", delay=60))
    first, second = await agent.start("a", thread="t"), await agent.start("b", thread="t")
    assert (await second.cancel()).status == "cancelled"
    assert (await first.cancel()).status == "cancelled"


async def test_a_new_turn_supersedes_a_waiting_approval():
    sent = []
    send = tool(effect="send", name="send")(lambda: sent.append(1))
    model = ScriptedModel(call("send"), "never mind")
    agent = Agent(model=model, tools=[send])
    first = await agent.run("send it", thread="t")
    await agent.run("actually, no", thread="t")
    assert (await agent.resume(first.id, "approve")).status == "cancelled" and not sent
    (decided,) = await events_of(first.id, "pause.decided")
    assert decided.data["decision"]["choice"] == "reject"
    assert "not run" in results(model.requests[1])[0].text


@pytest.mark.parametrize("model", FORMATS)
async def test_a_cancel_in_mid_tool_leaves_a_history_that_providers_accept(serve, model):
    began = []

    async def pay() -> None:
        began.append(1)
        await asyncio.sleep(60)

    server = serve([" ", call("echo", text=""), call("pay"), call("echo", text="b")], call("pay"))
    agent = Agent(model=model, tools=[pay, echo])
    handle = await agent.start("pay", thread="t")
    await until(lambda: began)
    cancelled = await handle.cancel()
    before = await runs.events(handle.id)
    assert [pause.name for pause in cancelled.pauses] == ["pay"]

    second = await agent.run("go on", thread="t")  # the server answers 400 to a broken history
    assert b"may or may not" in server.bodies[1] and b"was not run" in server.bodies[1]
    assert await runs.events(handle.id) == before
    assert "unknown outcome" in second.reason and began == [1], "the model may not repeat it unasked"


async def test_labels_pass_down_a_thread_even_past_a_deleted_turn():
    fetch = tool(effect="read", destination="the web", name="fetch")(lambda: "page")
    model = ScriptedModel(call("fetch"), call("browse"), "read it", "fine", call("fetch"))
    agent = Agent(model=model, tools=[browse, fetch], use=[Gate()], budget=Budget(steps=5))
    first = await agent.run("one", thread="t")
    await agent.run("two", thread="t")
    await runs.delete(first.id)
    third = await agent.run("three", thread="t")
    assert first.status == "completed" and third.status == "paused" and "has read web" in third.reason
    assert texts(model.requests[-1]) == ["two", "fine", "three"]


async def test_a_turn_cannot_be_resumed_once_its_thread_has_gone_on():
    agent = Agent(model=ScriptedModel(call("echo", text="x"), "done"), tools=[echo])
    first = await agent.run("one", thread="t", budget=Budget(tool_calls=0))
    second = await agent.run("two", thread="t")
    with pytest.raises(UsageError, match=second.id):
        await agent.resume(first.id, budget=Budget(tool_calls=1))


@pytest.mark.sqlite_only  # its two journals are two folders
async def test_an_import_does_not_take_over_a_thread(tmp_path, home, monkeypatch):
    model = ScriptedModel(lambda request: "ok")
    agent = Agent(model=model)
    await agent.run("mine", thread="t")
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path))
    theirs = await runs.export((await agent.run("theirs", thread="t")).id)
    monkeypatch.setenv("KAJITORI_HOME", str(home))
    await runs.import_(theirs)
    await agent.run("next", thread="t")
    assert texts(model.requests[-1]) == ["mine", "ok", "next"]
