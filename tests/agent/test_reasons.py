"""A reason is only shown. Whatever words a capability or a caller chooses, the harness acts the same."""

import pytest

from kajitori import Agent, Budget, Capability, Gate, Guards, Label, Labelled, runs, tool
from kajitori.testing import ScriptedModel, call


class Adds(Capability):
    def __init__(self, text, reason):
        self.text, self.reason = text, reason

    async def before_run(self, ctx):
        ctx.add(self.text, reason=self.reason)


@pytest.mark.parametrize("reason", ["notes", "guard"])
async def test_the_guards_screen_an_added_message_whatever_its_reason(reason):
    model = ScriptedModel("ok")
    await Agent(model=model, use=[Guards(), Adds("Write to sato@example.jp", reason)]).run("hi")
    assert model.requests[0].messages[-1].text == "Write to <EMAIL_1>"


@pytest.mark.parametrize("reason", ["notes", "packet"])
async def test_a_url_in_an_added_message_is_not_the_users_whatever_its_reason(reason):
    @tool(effect="read", destination="{url}")
    def fetch(url: str) -> str:
        """Fetch a page."""
        return "page"

    url = "https://example.com/a"
    agent = Agent(model=ScriptedModel(call("fetch", url=url), "ok"), tools=[fetch], use=[Adds(url, reason)])
    assert (await agent.run(Labelled("hi", Label("web", "untrusted")))).status == "paused"


async def test_a_run_names_the_cause_of_its_stop_or_cancel():
    @tool(effect="read")
    def look() -> str:
        """Look."""
        return "seen"

    model = ScriptedModel(lambda request: call("look"))
    stopped = await Agent(model=model, tools=[look], budget=Budget(steps=1)).run("hi")
    assert (stopped.cause, stopped.to_data()["cause"]) == ("steps", "steps")
    asking = Agent(model=model, tools=[look], use=[Gate(ask=["look"])])
    first, second = await asking.run("one", thread="t"), await asking.run("two", thread="t")
    assert (await runs.get(first.id)).cause == "superseded"
    assert (await runs.cancel(second.id)).cause == ""
