"""Code that changes while a run waits repeats no effect and reuses no answer, and `runs check` says so first."""

import asyncio
import json
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from kajitori import (
    Agent,
    Capability,
    Decision,
    Gate,
    RunFailed,
    ask_person,
    parallel,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, results

pytestmark = pytest.mark.both_stores
YES = Decision("answer", result=True)
done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


def post(channel: str, text: str) -> int:
    done.append(text)
    return len(done)


def announce(room: str, words: str) -> int:
    return post(room, words)


def note(text: str) -> None:
    done.append(text)


def named(function, **options):
    return workflow(name="flow", **options)(function)


async def kinds(*programs):
    before = list(done), [await runs.events(run.id) for run in await runs.recent()]
    found = [conflict.kind for conflict in await runs.check(*programs)]
    assert before == (done, [await runs.events(run.id) for run in await runs.recent()])
    return found


def posting(function=post, *arguments, ahead=None):
    async def flow() -> int:
        if ahead:
            await ahead()
        number = await step(function, *(arguments or ("#ops", "We are live")), effect="send")
        await ask_person("Close the ticket?", bool)
        return number

    return named(flow)


CHANGES = {
    "reworded": (post, "#ops", "We are live!"),
    "renamed": (announce, "#ops", "We are live"),
    "both": (announce, "general", "公開しました"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("answers", [["same"], ["happened", "happened"]])
async def test_no_answer_to_a_divergence_repeats_the_effect(change, answers):
    run, new = await posting().run(), posting(*CHANGES[change])
    assert await kinds(posting()) == [] and "diverges" in await kinds(new)
    run = await new.resume(run.id, YES)
    assert run.pauses[0].choices == ("same", "happened")
    assert list(run.pauses[0].replacement["arguments"].values()) == list(CHANGES[change][1:])
    for answer in answers:
        run = await new.resume(run.id, answer)
    assert (run.output, done) == (1, ["We are live"])


@pytest.mark.parametrize("into", ["step", "workflow"])
async def test_an_effect_that_has_moved_into_something_new_is_not_repeated(into):
    async def launch() -> int:
        return await step(post, "#ops", "We are live", effect="send")

    async def flow() -> int:
        return await (step(launch) if into == "step" else workflow(launch)())

    run = await posting().run()
    await named(flow).resume(run.id)
    assert (await named(flow).resume(run.id, "happened")).pauses[0].name == "launch"
    if into == "step":
        assert (await named(flow).resume(run.id, "retry")).pauses[0].name == "post"
        await named(flow).resume(run.id, "happened")
        assert (await named(flow).resume(run.id, "retry")).output == 1  # the rest of `launch`
    assert done == ["We are live"]


async def test_what_a_person_called_the_same_stays_so():
    run, new = await posting().run(), posting(*CHANGES["reworded"])
    await new.resume(run.id)
    assert (await new.resume(run.id, "same")).pauses[0].kind == "input"
    assert await kinds(new) == []
    assert (await new.resume(run.id, YES)).output == 1


async def test_each_of_several_reworded_effects_is_paired_with_its_own():
    def greeting(word):
        async def flow() -> list[int]:
            sent = await asyncio.gather(*(step(post, name, f"{word} {name}") for name in ("aiko", "bruno")))
            await ask_person("Done?", bool)
            return sent

        return named(flow)

    run = await greeting("Hello").run()
    run = await greeting("Hi").resume(run.id, YES)
    assert all(
        pause.arguments["channel"] == pause.replacement["arguments"]["channel"] for pause in run.pauses
    )
    run = await greeting("Hi").resume(run.id, [Decision("same", pause.id) for pause in run.pauses])
    assert run.status == "completed" and len(done) == 2


async def test_a_sub_agent_with_a_new_prompt_can_go_on_as_the_same():
    def reply(request):
        seen = results(request)
        return [call("note", text="booked"), call("wipe"), "Done."][len(seen)]

    wipe = tool(effect="destroy", name="wipe")(lambda: None)
    clerk = Agent("clerk", model=ScriptedModel(reply), tools=[note, wipe])

    def booking(prompt):
        async def flow() -> str:
            return (await clerk.run(prompt)).output

        return named(flow)

    run = await booking("Book").run()
    assert await kinds(booking("Book")) == [] and await kinds(booking("Book it")) != []
    await booking("Book it").resume(run.id)
    await booking("Book it").resume(run.id, "same")
    assert (await booking("Book it").resume(run.id, "approve")).output == "Done." and done == ["booked"]


async def reads():
    assert await step(str, 5, effect="read") == "5"


async def writes():
    await step(note, "audit")


async def sends_another():
    await step(post, "#sales", "audit", effect="send")


async def lambda_step():
    await step(lambda: note("audit"))


@pytest.mark.parametrize("ahead", [reads, writes, sends_another, lambda_step])
async def test_a_new_step_ahead_of_the_others_is_no_divergence(ahead):
    run, new = await posting().run(), posting(ahead=ahead)
    assert await kinds(new) == []
    assert (await new.resume(run.id, YES)).output == 1
    assert done == ["We are live"] + ["audit"] * (ahead is not reads)


async def test_a_new_effect_that_decides_whether_the_old_one_is_needed_is_not_taken_for_an_addition():
    async def flow() -> int:
        return await step(announce, "#ops", "Live") or await step(post, "#ops", "We are live")

    run = await posting().run()
    assert "diverges" in await kinds(named(flow))
    assert (await named(flow).resume(run.id)).pauses[0].kind == "diverged" and len(done) == 1


def drafting(prompt, polishes=False, where="here", **options):
    writer = Agent("writer", model=ScriptedModel(lambda request: f"Draft for {request.messages[0].text}"))

    @workflow
    async def confirm() -> bool:
        return await ask_person("Publish it?", bool)

    async def flow() -> None:
        draft = (await writer.run(prompt)).output
        if polishes:
            draft = await step(str.upper, draft, effect="read")
        if where == "gate":
            await step(note, "cleared")
        elif not await (confirm() if where == "below" else confirm.function()):
            return
        await ask_person("Now?", bool)
        await step(post, "#news", draft)

    return named(flow, **options)


@pytest.mark.parametrize("new", [("Tea.",), ("Tea", True)])
@pytest.mark.parametrize("was_answered", [False, True])
async def test_a_yes_for_one_draft_does_not_send_another(new, was_answered):
    run = await drafting("Tea").run()
    if was_answered:
        await drafting("Tea").resume(run.id, YES)
    assert await kinds(drafting("Tea")) == [] and "loses_answer" in await kinds(drafting(*new))
    (pause,) = (await drafting(*new).resume(run.id, YES)).pauses
    assert pause.reason.startswith("Publish it?") and "has been done anew" in pause.reason
    assert (await drafting(*new).resume(run.id)).pauses == (pause,) and await kinds(drafting(*new)) == []
    for _ in range(2):
        assert not done
        run = await drafting(*new).resume(run.id, YES)
    assert run.status == "completed" and done in (["Draft for Tea."], ["DRAFT FOR TEA"])


async def test_a_question_that_first_comes_after_a_change_is_asked_once():
    run = await drafting("Tea").run()
    await drafting("Rice").resume(run.id)
    assert (await drafting("Rice").resume(run.id, YES)).pauses[0].reason == "Now?"
    assert (await drafting("Rice").resume(run.id, YES)).status == "completed"


async def test_putting_the_code_back_brings_the_first_answer_back():
    run = await drafting("Tea").run()
    await drafting("Rice").resume(run.id, YES)
    assert (await drafting("Tea").resume(run.id)).pauses[0].reason.startswith("Now?")
    await drafting("Tea").resume(run.id, YES)
    assert done == ["Draft for Tea"]


@pytest.mark.parametrize("was_answered", [False, True])
async def test_an_answer_inside_a_sub_workflow_is_confirmed(was_answered):
    old, new = drafting("Tea", where="below"), drafting("Rice", where="below")
    run = await old.run()
    if was_answered:
        await old.resume(run.id, YES)
    (pause,) = (await new.resume(run.id, YES)).pauses
    assert pause.kind == "hold" and "writer has been done anew" in pause.reason
    with pytest.raises(RunFailed, match="no longer holds"):
        await new.resume(run.id, "reject")
    assert not done


async def test_an_approval_of_a_step_is_asked_again_after_a_new_draft():
    old, new = (drafting(prompt, where="gate", use=[Gate(ask=["note"])]) for prompt in ("Tea", "Rice"))
    run = await new.resume((await old.run()).id, "approve")
    assert "writer has been done anew" in run.pauses[0].reason and not done
    assert (await new.resume(run.id, "approve")).pauses[0].reason == "Now?"


def transferring(unit, by):
    class Money(BaseModel):
        amount: int
        currency: str = unit

    def transfer(amount: int, currency: str = unit) -> None:
        """Transfer money."""
        done.append((amount, currency))

    def nested(money: Money) -> None:
        """Transfer money."""
        done.append((money.amount, money.currency))

    async def flow() -> None:
        await step(transfer, 98)

    if by == "step":
        return named(flow, use=[Gate(ask=["transfer"])])
    made = tool(name="transfer", effect="destroy")(nested if by == "nested" else transfer)
    given = {"money": {"amount": 98}} if by == "nested" else {"amount": 98}
    model = ScriptedModel(lambda request: "Done." if results(request) else call("transfer", **given))
    return Agent(model=model, tools=[made])


@pytest.mark.parametrize("by", ["tool", "nested", "step"])
async def test_an_approval_shows_and_binds_the_defaults(by):
    old, new = transferring("EUR", by), transferring("GBP", by)
    run = await (old.run() if by == "step" else old.run("Go"))
    assert "EUR" in json.dumps(run.pauses[0].arguments)
    assert await kinds(old) == [] and await kinds(new) == ["loses_answer"]
    (pause,) = (await new.resume(run.id, "approve")).pauses
    assert "EUR" in pause.reason and "GBP" in pause.reason and not done
    assert (await new.resume(run.id, "approve")).status == "completed" and done == [(98, "GBP")]


async def test_a_rejection_stands_when_a_default_changes():
    run = await transferring("EUR", "tool").run("Go")
    assert (await transferring("GBP", "tool").resume(run.id, "reject")).status == "completed" and not done


async def test_a_default_that_differs_each_time_runs_as_it_was_shown():
    @tool(effect="destroy")
    def close(reference: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)] = ...) -> None:
        """Close."""
        done.append(reference)

    agent = Agent(model=ScriptedModel(call("close"), "Done."), tools=[close])
    run = await agent.run("Go")
    assert (await agent.resume(run.id, "approve")).status == "completed"
    assert done == [run.pauses[0].arguments["reference"]]


async def test_a_steps_key_does_not_hide_a_change_of_its_data_from_an_approval():
    @dataclass
    class Invoice:
        yen: int
        api_token: str

    def paying(invoice):
        async def flow() -> None:
            await step(lambda invoice: done.append(invoice.yen), invoice, key="invoice", effect="send")

        return named(flow, use=[Gate(ask=["<lambda>"])])

    run = await paying(Invoice(100, "s3cret")).run()
    assert run.pauses[0].arguments == {"invoice": {"yen": 100, "api_token": "<hidden>"}}
    assert (await paying(Invoice(9_000, "s3cret")).resume(run.id, "approve")).status == "paused" and not done
    assert b"s3cret" not in await runs.export(run.id)


async def test_the_check_needs_deps_only_for_hooks_that_use_them():
    class Tenant(Capability):
        async def before_run(self, ctx):
            assert ctx.deps["tenant"]

    def support(*use):
        wipe = tool(effect="destroy", name="wipe")(lambda: None)
        model = ScriptedModel(call("wipe"))
        return Agent(model=model, instructions=lambda ctx: ctx.deps["tenant"], tools=[wipe], use=use)

    await support().run("Go", deps={"tenant": "acme"})
    assert await kinds(support()) == []
    assert "runs.check(deps=" in (await runs.check(support(Tenant())))[0].reason
    assert await runs.check(support(Tenant()), deps={"tenant": "acme"}) == []


async def test_the_check_sees_an_effect_in_a_hook_that_has_changed():
    def support(text):
        class Notify(Capability):
            async def before_approval(self, ctx, pause):
                await step(note, text)

        wipe = tool(effect="destroy", name="wipe")(lambda: None)
        return Agent(model=ScriptedModel(call("wipe")), tools=[wipe], use=[Notify()])

    await support("Please look").run("Go")
    assert await kinds(support("Please look")) == [] and await kinds(support("Look!")) == ["diverges"]


async def test_the_check_sees_a_result_that_no_longer_fits_and_a_tool_that_is_gone():
    async def flow() -> None:
        await step(post, "#ops", "We are live", returns=list[str])

    await posting().run()
    await transferring("EUR", "tool").run("Go")
    assert await kinds(named(flow), Agent(model=ScriptedModel())) == ["fails", "loses_answer"]


APP = """
from kajitori import ask_person, step, workflow

def mail(text: str) -> None:
    open(__file__ + ".log", "a").write(text)

@workflow
async def {name}(who: str) -> bool:
    await step(mail, "{text} " + who, effect="send")
    return await ask_person("Go on?", bool)
"""


def test_the_check_gates_a_deploy(tmp_path):
    def release(folder, name="welcome", text="Hello"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "app.py").write_text(APP.format(name=name, text=text), encoding="utf-8")
        return tmp_path / folder / "app.py"

    cli("run", "Aiko", "--agent", release("v1"), "--id", "r", expect=3)
    assert "checked: 1" in cli("runs", "check", "--agent", release("v2")).err
    found = json.loads(cli("runs", "check", "--agent", release("v3", text="Hi"), "--json", expect=1).out)
    assert [(each["id"], each["kind"]) for each in found] == [("r", "diverges")]
    assert "no longer has" in cli("runs", "check", "--agent", release("v4", name="greet"), expect=1).out
    assert [path.parent.name for path in tmp_path.glob("*/app.py.log")] == ["v1"]
    assert "same" in cli("runs", "resume", "r", "--agent", tmp_path / "v3/app.py", expect=3).err
    cli("runs", "resume", "r", "same", "--agent", tmp_path / "v3/app.py", expect=3)
    assert (
        cli("runs", "resume", "r", "--answer", "true", "--agent", tmp_path / "v3/app.py").out.strip()
        == "true"
    )


@pytest.mark.parametrize("together", [False, True])
async def test_a_reworded_effect_is_paired_with_its_own_though_another_is_added_ahead(together):
    async def flow() -> list[int]:
        calls = [("#sales", "Hello"), ("#ops", "We are live!")]
        return await parallel(lambda each: step(post, *each, effect="send"), calls, limit=1 + together)

    run = await named(flow).resume((await posting().run()).id)
    assert [pause.replacement["arguments"]["channel"] for pause in run.pauses] == ["#ops"]
    assert (await named(flow).resume(run.id, "same")).output == [2, 1] and done == ["We are live", "Hello"]


async def test_two_new_effects_cannot_both_be_the_same_as_one_and_neither_is_done_unasked():
    async def flow() -> None:
        await asyncio.gather(step(post, "#ops", "Hello"), step(post, "#ops", "We are live!"))

    run = await named(flow).resume((await posting().run()).id)
    run = await named(flow).resume(run.id, [Decision("same", pause.id) for pause in run.pauses])
    assert [pause.kind for pause in (await named(flow).resume(run.id)).pauses] == ["unknown_outcome"]
    assert (await named(flow).resume(run.id, "happened")).status == "completed" and done == ["We are live"]


def sender(channel):
    def send(to: str) -> str:
        done.append(channel)
        return channel

    return send


@dataclass
class Line:
    channel: str

    def send(self, to: str) -> str:
        done.append(self.channel)
        return self.channel


class Mail:
    @staticmethod
    def send(to: str) -> str:
        return sender("mail")(to)


class Sms:
    @staticmethod
    def send(to: str) -> str:
        return sender("sms")(to)


@pytest.mark.parametrize("made", ["functions", "closures", "objects"])
async def test_a_namesake_that_is_added_ahead_is_not_taken_for_the_recorded_step(made):
    def notifying(*channels):
        kinds = {"functions": {"mail": Mail.send, "sms": Sms.send}.get, "closures": sender}
        senders = [kinds.get(made, lambda channel: Line(channel).send)(channel) for channel in channels]

        async def flow() -> list[str]:
            sent = [await step(send, "aiko") for send in senders]
            await ask_person("Done?", bool)
            return sent

        return named(flow)

    run, new = await notifying("mail").run(), notifying("sms", "mail")
    assert await kinds(new) == []
    assert (await new.resume(run.id, YES)).output == ["sms", "mail"] and done == ["mail", "sms"]


class Order(BaseModel):
    yen: int


class LaterOrder(BaseModel):
    yen: int
    note: str = ""


async def test_a_function_may_move_a_model_gain_a_field_and_an_argument_get_its_name():
    def billing(later):
        def bill(order: BaseModel, to: str) -> None:
            done.append(order.yen)

        bill.__qualname__ = f"{later}.bill"

        async def flow() -> None:
            await (step(bill, LaterOrder(yen=5), to="aiko") if later else step(bill, Order(yen=5), "aiko"))
            await ask_person("Done?", bool)

        return named(flow)

    assert (await billing(True).resume((await billing(False).run()).id, YES)).status == "completed"
    assert done == [5]


@pytest.mark.parametrize("form", ["lambda", "method"])
async def test_an_approval_binds_what_a_keyed_step_has_captured(form):
    @dataclass
    class Invoice:
        amount: Decimal

        def pay(self) -> None:
            done.append(self.amount)

    def paying(text):
        async def flow() -> None:
            invoice = Invoice(Decimal(text))
            await step(invoice.pay if form == "method" else lambda: invoice.pay(), key="inv-1")

        return named(flow, use=[Gate(ask=["pay", "<lambda>"])])

    run = await paying("5.50").run()
    assert list(run.pauses[0].arguments.values()) == [{"amount": "5.50"}]
    assert await kinds(paying("550")) == ["loses_answer"]
    assert (await paying("550").resume(run.id, "approve")).status == "paused" and not done
