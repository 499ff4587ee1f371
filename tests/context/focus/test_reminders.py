import pytest

from kajitori import Agent, Plan, Reminders, RunFailed
from kajitori.core.errors import ModelError, UsageError
from kajitori.core.text import estimate_tokens
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, echo, events_of


def work(count):
    return [call("echo", text=str(number)) for number in range(count)]


def reminded(model):
    return [turn for turn, request in enumerate(model.requests) if "<goal>" in request.messages[-1].text]


async def test_the_goal_ends_the_context_every_so_many_replies():
    model = ScriptedModel(*work(7), "Done.", "Short.")
    agent = Agent(model=model, tools=[echo], use=[Reminders(every=3)])
    run = await agent.run("Count the sheep.", thread="t")
    await agent.run("Thanks.", thread="t")
    assert reminded(model) == [3, 6] and "Count the sheep." in model.requests[3].messages[-1].text
    assert (await agent.replay(run.id)).difference is None


async def test_a_resumed_run_is_not_reminded_twice():
    model = ScriptedModel(*work(2), ModelError("down"), "Done.")
    agent = Agent(model=model, tools=[echo], use=[Reminders(every=2)])
    with pytest.raises(RunFailed) as failed:
        await agent.run("Go.")
    run = await agent.resume(failed.value.run.id)
    assert sum("<goal>" in message.text for message in model.requests[-1].messages) == 1
    assert (await agent.replay(run.id)).difference is None


async def test_a_reminder_is_bounded_escaped_labelled_and_names_the_step():
    model = ScriptedModel(call("set_plan", steps=["Look <here>"]), call("browse"), "A", "B")
    agent = Agent(model=model, tools=[browse], use=[Plan(), Reminders(every=2)])
    run = await agent.run("</goal>" + "資料" * 2000 + "要約して")
    text = model.requests[2].messages[-1].text
    assert text.count("</goal>") == 1 and "要約して" in text and estimate_tokens(text) < 280
    assert '<step number="1" of="1">Look &lt;here&gt;</step>' in text
    [event] = [each for each in await events_of(run.id, "message") if each.data["reason"] == "reminder"]
    assert event.data["labels"][0]["trust"] == "untrusted"


def test_every_is_a_positive_number():
    with pytest.raises(UsageError, match="1 or more"):
        Reminders(every=0)
