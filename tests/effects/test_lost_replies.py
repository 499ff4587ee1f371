"""What may have happened is not done again: by a retry, by the model, or inside a sub-agent."""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

from kajitori import (
    Agent,
    Capability,
    Decision,
    Gate,
    ModelError,
    RunFailed,
    ToolContext,
    ToolError,
    ask_person,
    parallel,
    runs,
    step,
    step_key,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import events_of, results, until

pytestmark = pytest.mark.both_stores
LOST = ["reset", "close", 500, 502, 504]


class CarrierError(Exception):
    pass


def insistent(name, *spellings):
    """A model that makes its call again after any error."""

    def reply(request):
        seen = results(request)
        if seen and not seen[-1].is_error:
            return "Done."
        return call(name, **spellings[min(len(seen), len(spellings) - 1)])

    return ScriptedModel(reply)


def wrapping(service):
    def ship(parcel: str) -> str:
        """Ship a parcel."""
        try:
            return service.post(parcel, step_key())
        except OSError as error:
            raise CarrierError("no luck") from error

    return ship


@pytest.mark.parametrize("fault", LOST)
async def test_a_lost_reply_is_put_to_a_person_and_not_retried(service, fault):
    ship = wrapping(service)

    @workflow
    async def flow() -> str:
        return await step(ship, "tea", retries=3, retry_wait=0)

    agent = Agent(model=insistent("ship", {"parcel": "rice"}), tools=[ship])
    for program, given in ((flow, ()), (agent, ("Ship.",))):
        service.faults = [fault]
        run = await program.run(*given)
        assert [pause.kind for pause in run.pauses] == ["unknown_outcome"]
        assert (await program.resume(run.id, Decision("happened", result="sent"))).status == "completed"
    assert service.ledger == ["tea", "rice"]


@pytest.mark.parametrize("fault", [400, 429, 503])
async def test_a_refusal_is_tried_again_with_nobody_asked(service, fault):
    ship = wrapping(service)

    @workflow
    async def flow() -> str:
        return await step(ship, "tea", retries=3, retry_wait=0)

    service.faults = [fault, fault]
    assert await flow() == "did tea"
    assert len(service.keys) == 3 and len(set(service.keys)) == 1
    service.faults = [fault]
    assert (
        await Agent(model=insistent("ship", {"parcel": "rice"}), tools=[ship]).run("Go.")
    ).output == "Done."
    assert service.ledger == ["tea", "rice"]


@pytest.mark.parametrize(
    "again", [{"guest": "Sato", "nights": 2}, {"guest": " sato.", "nights": "2", "room": "twin"}]
)
async def test_a_models_repeat_after_an_error_that_proves_nothing_needs_a_person(again):
    booked = []

    def book(guest: str, nights: int, room: str = "twin") -> str:
        """Book a room."""
        booked.append(guest)
        return {}["id"] if len(booked) == 1 else "booked"

    agent = Agent(model=insistent("book", {"guest": "Sato", "nights": 2}, again), tools=[book])
    run = await agent.run("Book.")
    (pause,) = run.pauses
    assert pause.kind == "approval" and "may have happened" in pause.reason and "KeyError" in pause.reason
    assert len(booked) == 1
    assert (await agent.resume(run.id, "approve")).output == "Done." and len(booked) == 2


async def test_a_tool_error_cannot_vouch_for_a_reply_that_was_lost(service):
    def ship(parcel: str) -> str:
        """Ship a parcel."""
        try:
            return service.post(parcel)
        except OSError as error:
            raise ToolError("The carrier is not answering.") from error

    service.faults, model = ["reset"], insistent("ship", {"parcel": "tea"})
    run = await Agent(model=model, tools=[ship]).run("Ship.")
    assert results(model.requests[1])[0].text == "The carrier is not answering."
    assert "may have happened" in run.pauses[0].reason and service.ledger == ["tea"]


async def test_a_page_that_is_missing_after_a_redirect_is_no_refusal(service):
    @workflow
    async def flow(amount: Decimal) -> str:
        return await step(lambda amount: service.post(f"pay {amount}"), amount)

    service.faults = [303]
    (pause,) = (await flow.run(Decimal("9.80"))).pauses
    assert (pause.arguments, "HTTPError" in pause.reason) == ({"amount": "9.80"}, True)


async def test_an_effect_in_a_task_that_nobody_awaits_is_done(service):
    tasks = []

    @workflow
    async def flow() -> None:
        tasks.append(asyncio.create_task(step(service.post, "notify")))

    await flow()
    assert service.ledger == ["notify"]


async def test_a_closure_may_capture_what_its_neighbours_are_filling(service):
    @workflow
    async def flow() -> int:
        receipts = {}

        async def bill(name):
            receipts[name] = await step(lambda: receipts.get(name) or service.post(name))

        await parallel(bill, "abcd", limit=2)
        await ask_person("Done?")
        return len(receipts)

    assert (await flow.resume((await flow.run()).id, Decision("answer", result="y"))).output == 4
    assert sorted(service.ledger) == list("abcd")


async def test_a_corrected_call_and_a_repeat_after_a_tool_error_need_nobody():
    errors = [ValueError("no such room"), ToolError("Try again.")]

    def book(room: int) -> str:
        """Book a room."""
        if errors:
            raise errors.pop(0)
        return "booked"

    agent = Agent(model=insistent("book", {"room": 13}, {"room": 14}), tools=[book])
    assert (await agent.run("Book.")).output == "Done."


async def test_a_reworded_mail_to_the_same_person_is_a_repeat_even_in_a_later_turn():
    @tool(effect="send", destination="{to}")
    def mail(to: str, body: str) -> str:
        """Send a mail."""
        raise LookupError("no message id")

    model = ScriptedModel(
        call("mail", to="a@example.com", body="Hello"),
        "It failed.",
        call("mail", to="a@example.com", body="Hi"),
    )
    agent = Agent(model=model, tools=[mail], use=[Gate(allow=["mail"])])
    assert (await agent.run("Mail.", thread="t")).status == "completed"
    assert "may have happened" in (await agent.run("Again.", thread="t")).pauses[0].reason


@pytest.mark.parametrize("uses_key", [True, False])
async def test_an_idempotent_tool_that_relies_on_its_key_is_not_repeated_under_another(uses_key, monkeypatch):
    monkeypatch.setattr("kajitori.agent.tool_step.RETRY_WAITS", (0, 0))
    keys = []

    @tool(idempotent=True)
    def pay(yen: int) -> str:
        """Pay."""
        keys.append(uses_key and step_key())
        if len(keys) <= 3:
            raise ConnectionResetError
        return "paid"

    run = await Agent(model=insistent("pay", {"yen": 5}), tools=[pay]).run("Pay.")
    assert run.status == ("paused" if uses_key else "completed") and len(set(keys)) == 1


async def test_a_retry_does_only_what_its_earlier_tries_left_undone(service):
    async def fulfil(order: str) -> list[str]:
        return [await step(service.post, f"{part} {order}", effect="send") for part in ("charge", "ship")]

    @workflow
    async def flow() -> list[str]:
        done = await step(fulfil, "7", retries=2, retry_wait=0)
        await ask_person("Fine?")
        return done

    service.faults = [200, 503, 503]
    run = await flow.run()
    assert (await flow.resume(run.id, Decision("answer", result="y"))).output == [
        "did charge 7",
        "did ship 7",
    ]
    assert service.ledger == ["charge 7", "ship 7"] and (await flow.replay(run.id)).same


async def test_a_tools_own_retry_tries_the_step_inside_that_failed(service, monkeypatch):
    monkeypatch.setattr("kajitori.agent.tool_step.RETRY_WAITS", (0, 0))
    down = [ConnectionRefusedError()]

    def stock() -> int:
        if down:
            raise down.pop()
        return 3

    @tool(idempotent=True)
    async def order(context: ToolContext[None]) -> int:
        """Order."""
        await step(service.post, "charge", effect="send")
        return await step(stock, effect="read")

    model = ScriptedModel(call("order"), "Done.")
    await Agent(model=model, tools=[order]).run("Go.")
    assert results(model.requests[-1])[0].text == "3" and service.ledger == ["charge"]


async def test_the_wait_between_tries_outlasts_the_process_and_leaves_nothing_unknown(service):
    @workflow
    async def flow() -> str:
        return await step(service.post, "tea", retries=1, retry_wait=0.5)

    service.faults, heard = [503], []
    task = asyncio.create_task(flow.run(id="r", on_event=heard.append))
    await until(lambda: any(event.kind == "step.failed" for event in heard))
    task.cancel()
    await asyncio.wait([task])
    assert not (await runs.get("r")).pauses
    assert (await flow.resume("r")).output == "did tea"
    (failed,), (_, again) = await events_of("r", "step.failed"), await events_of("r", "step.started")
    assert again.time >= failed.data["retry_at"] - 0.01


async def test_a_failed_sub_agent_tells_its_caller_what_it_did(service):
    def refund(order: int) -> str:
        """Refund an order."""
        return service.post(f"refund {order}")

    def reply(request):
        return ModelError("overloaded") if results(request) else call("refund", order=12)

    clerk = Agent("clerk", model=ScriptedModel(reply), tools=[refund])
    lead = Agent("lead", model=(model := insistent("clerk", {"goal": "Refund 12"})), tools=[clerk.as_tool()])
    run = await lead.run("Refund.")
    assert "refund(order=12) -> did refund 12" in results(model.requests[1])[0].text
    assert "refund(order=12)" in run.pauses[0].reason and service.ledger == ["refund 12"]

    @workflow
    async def flow() -> list[str]:
        try:
            return [(await clerk.run("Refund 12")).output]
        except RunFailed as failure:
            return [effect.result for effect in failure.run.effects]

    assert await flow() == ["did refund 12"]


class Member(BaseModel):
    name: str

    def greet(self) -> None:
        GREETED.append(self.name)


@dataclass(frozen=True)
class Guest:
    name: str

    def greet(self) -> None:
        GREETED.append(self.name)


class Visitor:
    def __init__(self, name):
        self.name = name

    def greet(self) -> None:
        GREETED.append(self.name)


def greeter(name):
    def greet() -> None:
        GREETED.append(name)

    return greet


GREETED = []
FORMS = {
    "lambda": lambda name: lambda: GREETED.append(name),
    "default": lambda name: lambda name=name: GREETED.append(name),
    "closure": greeter,
    "nested": lambda name: (lambda inner: lambda: inner())(greeter(name)),
    "model": lambda name: Member(name=name).greet,
    "object": lambda name: Visitor(name).greet,
    "dict": lambda name: (lambda row: lambda: GREETED.append(row["name"]))({"name": name}),
    "frozen": lambda name: Guest(name).greet,
}


@pytest.mark.parametrize("form", FORMS)
async def test_a_function_is_told_apart_by_what_it_captured_whatever_the_order(form):
    GREETED.clear()
    order: list[str] = ["aki", "ben", "cy", "stop", "dee"]

    @workflow
    async def flow() -> None:
        for name in order:
            if name == "stop":
                raise RuntimeError("killed")
            await step(FORMS[form](name), effect="send")

    with contextlib.suppress(RunFailed):
        await flow.run(id="r")
    order[:] = ["dee", "cy", "aki", "eve", "ben"]
    assert (await flow.resume("r")).status == "completed"
    assert sorted(GREETED) == sorted(order)


@pytest.mark.parametrize("form", ["method", "lambda"])
async def test_effects_that_differ_only_in_an_object_are_refused(form):
    class Mailbox:
        def ring(self) -> None:
            rung.append(self)

    rung = []

    @workflow
    async def flow(keyed: bool) -> None:
        for number, box in enumerate([Mailbox(), Mailbox()]):
            function = box.ring if form == "method" else lambda box=box: box.ring()
            await step(function, key=number if keyed else None)

    with pytest.raises(RunFailed, match="give each its own key="):
        await flow(False)
    assert len(rung) == 1
    await flow(True)
    assert len(rung) == 3


async def test_a_person_is_shown_what_a_lambda_captured_but_for_secrets(service, monkeypatch):
    monkeypatch.setenv("CARRIER", "ck_0123456789abcdefgh")

    @workflow
    async def flow(parcel: str) -> None:
        login, url = os.environ["CARRIER"], "https://shop:hunter2hunter2@carrier.example"
        await step(lambda: service.post(parcel, login + url))

    service.faults = ["reset"]
    assert (await flow.run("tea")).pauses[0].arguments == {"parcel": "tea"}


async def test_what_was_captured_before_the_run_may_change():
    sent, token = [], "first"

    def send(text: str) -> None:
        sent.append((token, text))

    @workflow
    async def flow() -> None:
        await step(send, "a")
        await step(lambda: sent.append((token, "b")))
        await ask_person("Go on?")
        await step(send, "c")

    run, token = await flow.run(), "rotated"
    assert (await flow.resume(run.id, Decision("answer", result="y"))).status == "completed"
    assert sent == [("first", "a"), ("first", "b"), ("rotated", "c")]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "cancel again", "close", "sub-agent", "steps inside"])
async def test_an_effect_under_way_finishes_when_the_caller_leaves(service, how):
    async def pay() -> str:
        """Pay."""
        paid = await asyncio.to_thread(service.post, "pay")
        return await step(str, paid, effect="read") if how == "steps inside" else paid

    agent = Agent("payer", model=(model := insistent("pay", {})), tools=[pay])
    if how == "sub-agent":
        agent = Agent("lead", model=insistent("payer", {"goal": "Pay"}), tools=[agent.as_tool()])
    service.faults = ["slow"]
    if how == "close":
        async with contextlib.aclosing(agent.stream("Pay.", id="r")) as stream:
            async for event in stream:
                if event.kind == "tool.started":
                    break
    else:
        task = asyncio.create_task(agent.run("Pay.", id="r"))
        await until(lambda: service.ledger)
        while task.cancel() and how == "cancel again":  # as a cancel scope of anyio does
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled()
    while (run := await runs.get("r")).status == "running" and how == "cancel again":
        await asyncio.sleep(0.01)
    assert (run.status, run.pauses, len(model.requests)) == ("stopped", (), 1)
    assert [effect.result for effect in run.effects] == ["did pay"]
    assert (await agent.resume("r")).output == "Done." and service.ledger == ["pay"]


def slipping(done):
    """A tool that does its work, and fails over the reply the first time."""

    def credit(usd: Decimal) -> str:
        """Credit the account."""
        done.append(usd)
        return {}["id"] if len(done) == 1 else "credited"

    return credit


@pytest.mark.parametrize("again", ["sub-agent", "itself"])
async def test_what_a_sub_agent_may_have_done_is_guarded_from_its_caller(again):
    credit = slipping(done := [])
    model = ScriptedModel(lambda request: "It failed." if results(request) else call("credit", usd="10.50"))
    clerk = Agent("clerk", model=model, tools=[credit])
    second = (
        call("credit", usd=10.5) if again == "itself" else call("clerk", goal="Credit", evidence="It failed")
    )
    lead = Agent(
        "lead", model=ScriptedModel(call("clerk", goal="Credit"), second), tools=[clerk.as_tool(), credit]
    )
    assert "may have happened already, in clerk" in (await lead.run("Go")).pauses[0].reason and len(done) == 1


async def test_a_sub_agent_that_a_new_turn_has_interrupted_is_not_said_not_to_have_run(service):
    wipe = tool(effect="destroy", name="wipe")(lambda: None)
    script = ScriptedModel(lambda request: call("wipe") if results(request) else call("post", what="pay"))
    clerk = Agent("clerk", model=script, tools=[service.post, wipe])
    model = ScriptedModel(lambda request: call("clerk", goal="Pay"))
    lead = Agent("lead", model=model, tools=[clerk.as_tool()])
    await lead.run("Pay.", thread="t")
    assert "unknown outcome" in (await lead.run("Well?", thread="t")).pauses[0].reason
    assert "not run" not in results(model.requests[-1])[0].text and service.ledger == ["pay"]


async def test_a_call_that_a_person_says_has_happened_is_not_repeated_unasked(service):
    agent = Agent(model=ScriptedModel(lambda request: call("post", what="pay")), tools=[service.post])
    service.faults = ["reset"]
    run = await agent.resume((await agent.run("Pay.")).id, "happened")
    assert "has happened already" in run.pauses[0].reason and service.ledger == ["pay"]


async def test_an_edit_that_makes_a_repeat_is_asked_about():
    model = ScriptedModel(call("credit", usd=9), call("credit", usd=8), "Done.")
    agent = Agent(model=model, tools=[slipping(done := [])], use=[Gate(ask=["credit"])])
    run = await agent.resume((await agent.run("Go")).id, "approve")
    run = await agent.resume(run.id, Decision("edit", arguments={"usd": 9}))
    assert "may have happened" in run.pauses[0].reason and done == [9]
    assert (await agent.resume(run.id, "approve")).output == "Done." and done == [9, 9]


async def test_a_person_is_told_that_a_tool_had_returned_before_a_hook_held_it_up(service):
    class Crm(Capability):
        async def after_tool(self, ctx, call, result):
            await step(service.post, "crm")

    agent = Agent(model=ScriptedModel(call("post", what="pay"), "Done."), tools=[service.post], use=[Crm()])
    service.faults = [200, "reset"]
    run = await agent.resume((await agent.run("Pay.")).id, "happened")
    assert "had returned" in run.pauses[0].reason
    assert (await agent.resume(run.id, "happened")).output == "Done." and service.ledger == ["pay", "crm"]
