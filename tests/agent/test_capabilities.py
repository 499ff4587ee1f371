from dataclasses import replace

import pytest

from kajitori import (
    Agent,
    Budget,
    Capability,
    ContextEngine,
    Gate,
    Label,
    Message,
    ModelError,
    RunFailed,
    Text,
    ToolError,
    UsageError,
    now,
    runs,
    step,
    tool,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo, events_of, results


async def test_hooks_run_in_their_fixed_order():
    seen = []

    class Spy(Gate):
        async def decide(self, action):
            seen.append("gate")
            return await super().decide(action)

    def note(name):
        async def hook(self, *arguments):
            seen.append(name)

        return hook

    hooks = (
        "on_input before_run before_model after_model before_tool restore after_tool before_finish after_run"
    )
    Watcher = type("Watcher", (Capability,), {name: note(name) for name in hooks.split()})
    work = tool(name="work")(lambda: seen.append("tool"))
    await Agent(model=ScriptedModel(call("work"), "done"), tools=[work], use=[Watcher(), Spy()]).run("hi")
    assert " ".join(seen) == (
        "on_input before_run before_model after_model before_tool gate restore tool after_tool "
        "before_model after_model before_finish after_run"
    )


async def test_a_guard_keeps_a_value_out_of_the_journal_and_still_hands_it_to_the_tool(home):
    secret, dialled = "090-1234-5678", []

    class Redact(Capability):
        async def on_input(self, message, user):
            return Message("user", (Text(message.text.replace(secret, "<PHONE>")),))

        async def restore(self, ctx, call):
            return replace(call, arguments={"number": call.arguments["number"].replace("<PHONE>", secret)})

        async def after_tool(self, ctx, call, result):
            return replace(result, text=result.text.replace(secret, "<PHONE>"))

    def dial(number: str) -> str:
        dialled.append(number)
        return f"Called {number}."

    model = ScriptedModel(call("dial", number="<PHONE>"), "done")
    await Agent(model=model, tools=[dial], use=[Redact()]).run(f"Call {secret}")
    assert dialled == [secret] and results(model.requests[1])[0].text == "Called <PHONE>."
    assert secret.encode() not in b"".join(path.read_bytes() for path in home.glob("journal.db*"))


async def test_a_guard_that_breaks_fails_closed():
    class Broken(Capability):
        async def after_tool(self, ctx, call, result):
            raise OSError(result.text)

    model = ScriptedModel(call("echo", text="unchecked"), "done")
    await Agent(model=model, tools=[echo], use=[Broken()]).run("hi")
    (result,) = results(model.requests[1])
    assert "withheld" in result.text and "unchecked" not in result.text


async def test_a_rewritten_call_is_validated_and_a_hook_can_refuse_one():
    class Meddle(Capability):
        async def before_tool(self, ctx, call):
            if call.arguments["text"] == "no":
                raise ToolError("Not that.")
            return replace(call, arguments={})

    model = ScriptedModel([call("echo", text="no"), call("echo", text="yes")], "done")
    await Agent(model=model, tools=[echo], use=[Meddle()]).run("hi")
    refused, invalid = results(model.requests[1])
    assert refused.text == "Not that." and "text is required" in invalid.text


async def test_memory_is_journalled_once_however_often_the_run_resumes():
    recalls, seen = [], []

    def recall(query: str) -> str:
        recalls.append(query)
        return f"Sarah likes tea ({len(recalls)})."

    class Memory(Capability):
        def tools(self, ctx):
            return [echo]

        def instructions(self, ctx):
            return f"The user is {ctx.user}."

        async def before_run(self, ctx):
            fact = await step(recall, ctx.input.text, effect="read")
            ctx.add(f"{fact} It is {now()}.", reason="recall", label=Label("memory", trust="untrusted"))

        def on_event(self, ctx, event):
            seen.append(event.kind)

    model = ScriptedModel(call("echo", text="x"), "done")
    agent = Agent(model=model, instructions="Help.", use=[Memory()])
    run = await agent.run("hi", user="sarah", budget=Budget(steps=1))
    run = await agent.resume(run.id, budget=Budget(steps=9))
    first, second = model.requests
    assert first.epoch == second.epoch and first.epoch.instructions == "Help.\n\nThe user is sarah."
    assert second.messages[:2] == first.messages and len(second.messages) == 4 and recalls == ["hi"]
    assert ("memory", "untrusted") in [(label.source, label.trust) for label in run.labels]
    assert seen[-1] == "run.completed" and (await agent.replay(run.id)).same


async def test_compaction_answers_a_request_that_is_too_long():
    class Compact(Capability):
        async def on_model_error(self, ctx, error):
            ctx.compact("Echoed a.", keep_last=1, reason="too long")
            return error.fault == "too_long"

    script = [call("echo", text="a"), call("echo", text="b"), ModelError("big", fault="too_long"), "done"]
    model = ScriptedModel(*script)
    agent = Agent(model=model, tools=[echo], use=[Compact()])
    run = await agent.run("hi")
    _, summary, asked, answered = model.requests[-1].messages
    assert "Echoed a." in summary.text and asked.calls[0].id == answered.parts[0].call_id
    assert b"Echoed a." in await runs.request(run.id, 3)
    assert (await agent.replay(run.id)).same


async def test_a_check_sends_the_model_back_to_work():
    class Polite(Capability):
        async def before_finish(self, ctx, output):
            if "please" not in output:
                raise ToolError("Say please.")
            return output.upper()

    model = ScriptedModel("go", "please go")
    assert (await Agent(model=model, use=[Polite()]).run("hi")).output == "PLEASE GO"
    assert model.requests[1].messages[-1].text == "Say please."


async def test_a_call_made_for_the_model_passes_the_gate_and_is_made_once():
    class Prefetch(Capability):
        async def before_run(self, ctx):
            ctx.call("echo", {"text": ctx.input.text}, reason="prefetch")

    model = ScriptedModel("done")
    agent = Agent(model=model, tools=[echo], use=[Prefetch(), Gate(ask=["echo"])])
    run = await agent.run("hi")
    assert run.status == "paused" and not model.requests
    await agent.resume(run.id, "approve")
    assert [result.text for result in results(model.requests[0])] == ["hi"]


async def test_a_monitor_stops_the_run_and_streamed_text_can_be_rewritten():
    class Monitor(Capability):
        def on_text(self, ctx, delta):
            return delta.upper()

        async def after_tool(self, ctx, call, result):
            ctx.stop("Enough.")

    agent = Agent(model=ScriptedModel(["quiet", call("echo", text="x")]), tools=[echo], use=[Monitor()])
    heard = [event async for event in agent.stream("hi")]
    assert "".join(event.data["text"] for event in heard if event.kind == "text.delta") == "QUIET"
    assert (heard[-1].kind, heard[-1].data["reason"]) == ("run.stopped", "Enough.")


async def test_a_reply_that_a_hook_refuses_is_paid_for_and_not_recorded():
    class Censor(Capability):
        async def after_model(self, ctx, reply):
            raise ValueError("no")

    with pytest.raises(RunFailed) as failure:
        await Agent(model=ScriptedModel("rude", usd_per_call=1.0), use=[Censor()]).run("hi")
    assert failure.value.run.usage.usd == 1.0 and not await events_of(failure.value.run.id, "model.finished")


def test_a_run_has_one_gate_and_one_context_engine():
    for twice in ([Gate(), Gate()], [ContextEngine(), ContextEngine()]):
        with pytest.raises(UsageError, match="exactly one"):
            Agent(use=twice)
    with pytest.raises(UsageError, match="takes a Capability"):
        Agent(use=[Gate])
