import asyncio
import json
import secrets

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from kajitori import Agent, Budget, ContextEngine, Gate, RunFailed, runs, step, tool, workflow
from kajitori.control.guards import Guards, PersonalData
from kajitori.core.errors import KajitoriError, ModelError, UsageError
from kajitori.core.messages import Message, Text
from kajitori.core.model import ModelSettings, Profile, Reply
from kajitori.core.usage import Usage
from kajitori.telemetry import conventions, export, instrument
from kajitori.testing import ScriptedModel, call, faults
from tests.helpers import echo, events_of
from tests.telemetry.receiver import CLIENT, INTERNAL

PRIVATE = "極秘の見積"


@tool(effect="destroy")
def wipe(what: str) -> str:
    """Wipe it."""
    return "Wiped."


@tool(effect="read")
def broken(text: str) -> str:
    """Fail."""
    raise ValueError(f"no {text}")


def team():
    """Sub-agents side by side under tools, and one under a step."""
    both = asyncio.Barrier(2)

    async def meet(request):
        await both.wait()
        return "Found."

    a, b = (Agent(name, model=ScriptedModel(meet, name=f"{name}-model", usd_per_call=0.25)) for name in "ab")
    script = [call("a", goal="x"), call("b", goal="y")], "Done."
    lead = Agent("lead", model=ScriptedModel(*script), tools=[a.as_tool(), b.as_tool()])
    writer = Agent("writer", model=ScriptedModel("Text.", usd_per_call=0.5))

    async def draft() -> str:
        return (await writer.run("Write.")).output

    @workflow
    async def brief() -> str:
        await lead.run("Go.")
        return await step(draft, effect="read")

    return brief


def asking():
    helper = Agent("helper", model=ScriptedModel(call("wipe", what="x"), "Gone."), tools=[wipe])
    return Agent("lead", model=ScriptedModel(call("helper", goal="x"), "Done."), tools=[helper.as_tool()])


def application():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


async def test_sub_agents_nest_under_the_tool_or_step_that_started_them(receiver):
    with instrument():
        await team().run()
    assert receiver.tree() == [
        "invoke_workflow brief",
        "  invoke_agent lead",
        "    chat scripted",
        "    execute_tool a",
        "      invoke_agent a",
        "        chat a-model",
        "    execute_tool b",
        "      invoke_agent b",
        "        chat b-model",
        "    chat scripted",
        "  step draft",
        "    invoke_agent writer",
        "      chat scripted",
    ]
    by_id = {span.id: span for span in receiver.spans}
    for span in by_id.values():
        assert span.kind == (CLIENT if span.name.startswith("chat") else INTERNAL)
        assert not span.parent or by_id[span.parent].start <= span.start <= span.end <= by_id[span.parent].end
    assert receiver.named("invoke_workflow brief")[0].attributes["kajitori.usage.usd"] == 1.0
    assert receiver.named("invoke_agent lead")[0].attributes["kajitori.usage.usd"] == 0.5
    known = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
    used = {name for span in by_id.values() for name in span.attributes if name.startswith("gen_ai.")}
    assert used - known == {"gen_ai.usage.cost"}


async def test_a_model_call_has_the_conventions_attributes_and_metrics(receiver):
    name = "google/gemini-x"
    reply = Reply(Message("assistant", (Text("Hi"),)), Usage(100, 20, 60, 30, 5, 0.125), name, "length")
    settings = ModelSettings(temperature=0, max_output_tokens=20)
    agent = Agent("poet", model=ScriptedModel(reply, name=name), settings=settings)
    with instrument():
        run = await agent.run("Go.", thread="t-1")
    labels = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "gemini-x",
    }
    assert receiver.named("chat gemini-x")[0].attributes == labels | {
        "gen_ai.response.model": "gemini-x",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 20,
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 30,
        "gen_ai.usage.reasoning.output_tokens": 5,
        "gen_ai.usage.cost": 0.125,
        "gen_ai.conversation.id": "t-1",
        "session.id": "t-1",
        "kajitori.run.id": run.id,
        "kajitori.step": "m1",
        "kajitori.outcome": "completed",
    }
    tokens = receiver.points("gen_ai.client.token.usage")
    assert [(each, point.sum) for each, point in tokens] == [
        (labels | {"gen_ai.token.type": "input"}, 100),
        (labels | {"gen_ai.token.type": "output"}, 20),
    ]
    assert tokens[0][1].explicit_bounds[::13] == [1, 67108864]
    ((each, duration),) = receiver.points("gen_ai.client.operation.duration")
    assert (each, duration.count, duration.explicit_bounds[::13]) == (labels, 1, [0.01, 81.92])
    assert receiver.points("kajitori.cost")[0][1].as_double == 0.125


async def test_an_unknown_price_is_left_out(receiver):
    with instrument():
        await Agent(model=ScriptedModel("Hi", usd_per_call=None)).run("Go.")
    assert (
        len(receiver.spans) == 2
        and b"cost" not in receiver.everything
        and b"usage.usd" not in receiver.everything
    )


async def test_retries_are_events_and_a_fallback_is_a_span(receiver):
    busy = ModelError("busy", fault="transient", retry_after=0, usage=Usage(7, 0))
    models = [ScriptedModel(busy, busy, busy, name="first"), ScriptedModel("Hi", name="second")]
    with instrument():
        run = await Agent("a", model=models).run("Go.")
    assert receiver.tree() == ["invoke_agent a", "  chat first [failed]", "  chat second"]
    root, first, second = receiver.spans
    assert [said["attempt"] for _, said in first.events] == [1, 2, 3]
    assert first.events[-1][1]["then"] == "trying second"
    assert (first.failed, first.attributes["error.type"], second.failed) == (True, "ModelError", False)
    assert first.attributes["gen_ai.usage.input_tokens"] == 21
    assert root.attributes["kajitori.usage.input_tokens"] == run.usage.input_tokens


async def test_a_retry_and_an_error_are_not_judged_by_their_words(receiver):
    class Rambling(ScriptedModel):
        async def complete(self, request, listener):
            listener.failed(self.name, ModelError("It answered 404 times."), "trying harder")
            raise Oops

    class Oops(Exception): ...

    with instrument(), pytest.raises(RunFailed):
        await Agent("a", model=Rambling(name="only")).run("Go.")
    root, chat = receiver.spans
    assert [said["error.type"] for _, said in chat.events] == ["ModelError"]
    assert root.attributes["error.type"] == "Oops"


def test_what_the_release_stored_of_a_failure_is_read_from_its_sentences():
    assert conventions.model_error({"error": "api.example answered 429: Slow down."}) == "429"
    assert conventions.run_error({"reason": "KeyError: 'x'"}) == "KeyError"
    thens = ["trying openai/m", "trying again with a penalty on repetition", "try 2 of 3 in 1.0 s", None]
    assert [conventions.fallback_of({"then": then}) for then in thens] == ["openai/m", "", "", ""]


async def test_a_providers_status_is_the_type_of_its_error(receiver, serve):
    serve(faults.status(429, retry_after=0), faults.status(401))
    with instrument(), pytest.raises(RunFailed):
        await Agent(model="openai-chat/m").run("Go.")
    (chat,) = receiver.named("chat m")
    assert [said["error.type"] for name, said in chat.events if name.endswith("failed")] == ["429", "401"]
    assert (chat.attributes["error.type"], chat.attributes["gen_ai.provider.name"]) == ("401", "openai")


async def test_compactions_are_events_and_their_cost_is_in_the_trace(receiver):
    script = [call("echo", text=f"{n} " + "word " * 300) for n in range(12)]
    summariser = ScriptedModel(lambda request: "No summary.", name="cheap", usd_per_call=0.5)
    model = ScriptedModel(*script, "Done.", profile=Profile(window=6_000))
    agent = Agent("a", model=model, tools=[echo], use=[ContextEngine(model=summariser, prune=False)])
    with instrument():
        run = await agent.run("Go.")
    compactions = [name for name, _ in receiver.spans[0].events if name == "kajitori.compaction"]
    assert len(compactions) == len(await events_of(run.id, "compaction")) > 0
    assert sum(span.attributes.get("gen_ai.usage.cost", 0) for span in receiver.spans) == run.usage.usd > 0
    assert "  chat cheap" in [line.partition(" [")[0] for line in receiver.tree()]


async def test_a_paused_run_stays_one_trace_and_nothing_is_counted_twice(receiver):
    lead = asking()
    with instrument():
        run = await lead.run("Go.")
        run = await lead.resume(run.id, "approve")
        assert (await lead.replay(run.id)).difference is None
    assert receiver.tree() == [
        "invoke_agent lead [paused]",
        "  chat scripted",
        "  execute_tool helper [paused]",
        "    invoke_agent helper [paused]",
        "      chat scripted",
        "  invoke_agent lead",
        "    execute_tool helper",
        "      invoke_agent helper",
        "        execute_tool wipe",
        "        chat scripted",
        "    chat scripted",
    ]
    assert not any(span.failed for span in receiver.spans)
    assert [point.count for _, point in receiver.points("gen_ai.execute_tool.duration")] == [1, 1]
    paused, resumed = receiver.named("invoke_agent helper")
    assert (paused.events[0][1]["then"], paused.events[-1][1]["kinds"]) == ("ask", ["approval"])
    assert [said["choice"] for name, said in resumed.events if name == "kajitori.pause.decided"] == [
        "approve"
    ]
    assert sum(point.sum for _, point in receiver.points("gen_ai.client.token.usage")) == run.usage.tokens


async def test_a_cancel_of_a_paused_run_shows_when_it_is_sent_afterwards(receiver):
    run = await asking().run("Go.")
    await runs.cancel(run.id)
    await export(run.id)
    assert receiver.tree()[-2:] == ["    invoke_agent helper [cancelled]", "  invoke_agent lead [cancelled]"]


async def test_a_run_that_began_untraced_has_no_orphans(receiver):
    lead = asking()
    run = await lead.run("Go.")
    with instrument():
        await lead.resume(run.id, "approve")
    assert receiver.tree()[:2] == ["invoke_agent lead", "  execute_tool helper"]


async def test_a_fork_is_a_trace_of_its_own_steps(receiver):
    agent = Agent("a", model=ScriptedModel(call("echo", text="x"), "One.", "Two."), tools=[echo])
    fork = await runs.fork((await agent.run("Go.")).id)
    with instrument(content=True):
        await agent.resume(fork.id)
    assert receiver.tree() == ["invoke_agent a", "  chat scripted"]


@pytest.mark.parametrize("make", [team, asking])
async def test_a_past_run_is_sent_as_it_was_live(receiver, make):
    program = make()
    with instrument(content=True):
        run = await (program.run() if make is team else program.run("Go."))
        await program.resume(run.id, "approve" if run.pauses else None)
    live = receiver.spans
    receiver.posts.clear()
    assert await export(run.id, content=True) == (live[0].trace, len(live))
    assert receiver.spans == live and all(post.path == "/v1/traces" for post in receiver.posts)


async def test_a_long_past_run_arrives_whole_or_says_that_it_did_not(receiver):
    async def nothing(n: int) -> None: ...

    @workflow
    async def long() -> None:
        for n in range(400):
            await step(nothing, n, effect="read")

    run = await long.run()
    await export(run.id)
    assert len(receiver.tree()) == 401
    receiver.status = 401
    with pytest.raises(KajitoriError, match="did not take the trace"):
        await export(run.id)


async def failing_everywhere():
    calls = [
        call("echo", text=PRIVATE),
        call("broken", text=PRIVATE),
        call("wipe", what=PRIVATE),
        call(PRIVATE),
    ]
    model = ScriptedModel([PRIVATE, *calls], ModelError(PRIVATE))
    agent = Agent(
        "a", model=model, instructions=PRIVATE, tools=[echo, broken, wipe], use=[Gate(deny=["wipe"])]
    )

    def fail(text: str) -> None:
        raise KeyError(text)

    @workflow
    async def flow(text: str) -> None:
        with pytest.raises(RunFailed):
            await agent.run(text)
        await step(fail, text)

    with pytest.raises(RunFailed):
        await flow.run(PRIVATE, user=PRIVATE)


async def test_errors_are_named_and_no_content_is_sent_or_logged(receiver, caplog):
    caplog.set_level("INFO", "kajitori")
    with instrument():
        await failing_everywhere()
    assert {span.name: span.attributes["error.type"] for span in receiver.spans if span.failed} == {
        "invoke_workflow flow": "KeyError",
        "invoke_agent a": "RunFailed",
        "execute_tool broken": "ToolError",
        "execute_tool wipe": "ToolError",
        "execute_tool unknown": "ToolError",
        "chat scripted": "ModelError",
        "step fail": "KeyError",
    }
    (denied,) = receiver.named("execute_tool wipe")
    assert (denied.attributes["kajitori.outcome"], denied.events[0][1]["then"]) == ("refused", "deny")
    assert PRIVATE.encode() not in receiver.everything and PRIVATE not in str(caplog.messages)
    lines = [json.loads(record.message) for record in caplog.records if record.name == "kajitori"]
    assert {(line["trace_id"], line["span_id"]) for line in lines} == {
        (s.trace, s.id) for s in receiver.spans
    }
    assert (lines[-1]["event"], lines[-1]["level"]) == ("run.failed", "error")


async def test_content_is_sent_on_request(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    with instrument():
        await failing_everywhere()
    first, second = (span.attributes for span in receiver.named("chat scripted"))
    text = {"type": "text", "content": PRIVATE}
    assert json.loads(first["gen_ai.input.messages"]) == [{"role": "user", "parts": [text]}]
    assert json.loads(first["gen_ai.system_instructions"]) == [text]
    (said,) = json.loads(first["gen_ai.output.messages"])
    assert (said["finish_reason"], said["parts"][1]["arguments"]) == ("tool_call", {"text": PRIVATE})
    assert [each["role"] for each in json.loads(second["gen_ai.input.messages"])] == ["tool"] * 4
    assert receiver.named("execute_tool echo")[0].attributes["gen_ai.tool.call.result"] == PRIVATE
    assert all(
        PRIVATE in span.message for span in receiver.spans if span.name in ("step fail", "invoke_agent a")
    )

    receiver.posts.clear()
    with instrument(content=False):
        await failing_everywhere()
    assert receiver.spans and PRIVATE.encode() not in receiver.everything
    with pytest.raises(UsageError, match="content="):
        instrument(content="false")


async def test_content_is_bounded_and_holds_placeholders_and_no_keys(receiver, monkeypatch):
    issued, shapeless = "sk-" + "ant-api03-" + "aB3dE5" * 15, secrets.token_hex(10)
    monkeypatch.setenv("SHOP_API_KEY", shapeless)
    calls = [call("echo", text=f"{n}\n{issued} {shapeless} " + "あ" * 9_000) for n in range(8)]
    model = ScriptedModel(calls, "Done.")
    agent = Agent("a", model=model, tools=[echo], use=[Guards(PersonalData())], budget=Budget())
    with instrument(content=True):
        await agent.run("I am sarah@example.com.")
    assert b"<EMAIL_1>" in receiver.everything and b"[SECRET]" in receiver.everything
    assert not any(value.encode() in receiver.everything for value in ("sarah@", issued[:30], shapeless))
    assert len(receiver.named("execute_tool echo")[0].attributes["gen_ai.tool.call.result"]) == 4_000
    messages = receiver.named("chat scripted")[1].attributes["gen_ai.input.messages"]
    assert json.loads(messages) and len(messages.encode()) <= 48_000


async def test_the_applications_providers_are_used_and_its_spans_nest_both_ways(receiver):
    (provider, exporter), measured = application(), InMemoryMetricReader()
    tracer = provider.get_tracer("shop")

    @tool(effect="destroy")
    def erase() -> str:
        """Erase."""
        with tracer.start_as_current_span("DELETE"):
            return "Erased."

    agent = Agent("a", model=ScriptedModel(call("erase"), "Done."), tools=[erase])
    with instrument(tracer_provider=provider, meter_provider=MeterProvider([measured])):
        with tracer.start_as_current_span("POST /ask") as first:
            run = await agent.run("Go.")
            assert trace.get_current_span() is first
        with tracer.start_as_current_span("POST /approve") as second:
            await agent.resume(run.id, "approve")
    spans = [span for span in exporter.get_finished_spans() if span.name != "POST /approve"]
    names = {span.context.span_id: span.name for span in spans}
    assert {span.context.trace_id for span in spans} == {first.context.trace_id}
    assert [(span.name, names[span.parent.span_id]) for span in spans if span.parent] == [
        ("chat scripted", "invoke_agent a"),
        ("invoke_agent a", "POST /ask"),
        ("DELETE", "execute_tool erase"),
        ("execute_tool erase", "invoke_agent a"),
        ("chat scripted", "invoke_agent a"),
        ("invoke_agent a", "invoke_agent a"),
    ]
    assert spans[-1].links[0].context.span_id == second.context.span_id
    assert measured.get_metrics_data().resource_metrics and not receiver.posts


async def test_a_failing_provider_does_not_fail_the_run(caplog):
    class Failing(TraceIdRatioBased):
        def should_sample(self, context, trace_id, name, *rest):
            if name.startswith(("chat", "execute_tool")):
                raise RuntimeError(PRIVATE)
            return super().should_sample(context, trace_id, name, *rest)

    with instrument(tracer_provider=TracerProvider(Failing(1), shutdown_on_exit=False)):
        run = await Agent(model=ScriptedModel(call("echo", text="x"), "Done."), tools=[echo]).run("Go.")
    assert run.output == "Done."
    assert caplog.messages == [f"Telemetry of run {run.id} is incomplete: RuntimeError. The run goes on."]


async def test_the_sampler_keeps_or_drops_whole_runs_and_metrics_count_them_all(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    agent = Agent("a", model=ScriptedModel(lambda request: "Hi"))
    with instrument():
        for _ in range(40):
            await agent.run("Go.")
    roots, chats = receiver.named("invoke_agent a"), receiver.named("chat scripted")
    assert 0 < len(roots) < 40 and [span.id for span in roots] == [span.parent for span in chats]
    assert receiver.points("gen_ai.client.operation.duration")[0][1].count == 40


@pytest.mark.parametrize(
    "thread", ["mei@shop.example", "support:Sato", "090-1234-5678", "佐藤さんの離婚相談"]
)
async def test_a_thread_that_names_a_person_is_sent_only_as_content(thread):
    async def session(content=False):
        provider, exporter = application()
        with instrument(tracer_provider=provider, content=content):
            await Agent(model=ScriptedModel("Hi.")).run("Go.", user="sato", thread=thread)
        spans = exporter.get_finished_spans()
        assert content or not any(
            thread in str(value) for span in spans for value in span.attributes.values()
        )
        (found,) = {
            span.attributes[name] for span in spans for name in ("session.id", "gen_ai.conversation.id")
        }
        return found

    assert await session() == await session() != thread == await session(content=True)
