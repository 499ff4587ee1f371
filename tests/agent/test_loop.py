import asyncio
import base64
import json
import threading
from datetime import date

import pytest
from pydantic import BaseModel, Field

from kajitori import (
    Agent,
    Image,
    ModelError,
    ModelSettings,
    NoOutput,
    RunFailed,
    ToolContext,
    ToolError,
    UsageError,
    runs,
    tool,
)
from kajitori.agent import tool_step
from kajitori.testing import ScriptedModel, call, faults
from tests.helpers import FORMATS, PNG, echo, events_of, results, until


class Invoice(BaseModel):
    total: int = Field(gt=0)
    due: date


async def test_a_tool_result_goes_back_to_the_model():
    model = ScriptedModel(call("echo", text="こんにちは"), "done")
    run = await Agent(model=model, instructions="Be brief.", tools=[echo]).run("hi")
    assert (run.status, run.output, run.usage.steps, run.usage.tool_calls) == ("completed", "done", 2, 1)
    assert results(model.requests[1])[0].text == "こんにちは"
    assert model.requests[1].epoch.instructions == "Be brief."


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (call("ecko", text="x"), "There is no tool 'ecko'. The tools are: echo"),
        (call("echo"), "text is required"),
        (call("echo", text=[1]), "text: Input should be a valid string"),
        (call("echo", text="x", loud=True), "there is no parameter loud"),
        (call("broken"), "KeyError: 'k'"),
        (call("refusing"), "Try order 7."),
        (call("exiting"), "SystemExit"),
    ],
)
async def test_a_mistake_goes_back_to_the_model_as_a_short_error(asked, told):
    def broken():
        return {}["k"]

    def refusing():
        raise ToolError("Try order 7.")

    def exiting():
        raise SystemExit(2)

    model = ScriptedModel(asked, "sorry")
    run = await Agent(model=model, tools=[echo, broken, refusing, exiting]).run("hi")
    (result,) = results(model.requests[1])
    assert run.output == "sorry"
    assert result.is_error and told in result.text and len(result.text) < 200


async def test_reads_run_together_and_effects_in_order():
    both, order = threading.Barrier(2, timeout=10), []

    @tool(effect="read")
    def look(n: int) -> str:
        both.wait()  # which also shows that a sync tool leaves the event loop free
        order.append("look")
        return f"saw {n}"

    @tool
    async def write(n: int) -> None:
        await asyncio.sleep(0.05 / n)
        order.append(n)

    calls = [call("write", n=1), call("write", n=2), call("look", n=1), call("look", n=2), call("write", n=3)]
    model = ScriptedModel(calls, "done")
    await Agent(model=model, tools=[look, write]).run("hi")
    assert order == [1, 2, "look", "look", 3]
    assert [result.text for result in results(model.requests[1])][2:4] == ["saw 1", "saw 2"]


@pytest.mark.parametrize(
    ("options", "error", "tries"),
    [
        ({"effect": "read"}, ConnectionResetError, 3),
        ({"idempotent": True}, ConnectionResetError, 3),
        ({"effect": "write"}, ConnectionResetError, 1),
        ({"effect": "read"}, FileNotFoundError, 1),
    ],
)
async def test_only_a_repeatable_tool_is_tried_again_and_only_for_the_network(
    monkeypatch, options, error, tries
):
    monkeypatch.setattr(tool_step, "RETRY_WAITS", (0, 0))
    keys = []

    @tool(**options)
    def flaky(context: ToolContext) -> str:
        keys.append(context.step_key)
        raise error

    run = await Agent(model=ScriptedModel(call("flaky"), "done"), tools=[flaky]).run("hi")
    assert keys == [f"{run.id}/t1.1"] * tries


async def test_a_read_that_times_out_is_an_error_and_its_thread_is_told():
    told = threading.Event()

    @tool(effect="read", timeout=0.05)
    def slow(context: ToolContext) -> None:
        if context.cancelled.wait(20):
            told.set()

    model = ScriptedModel(call("slow"), "done")
    await Agent(model=model, tools=[slow]).run("hi")
    assert "timed out after 0.05 seconds" in results(model.requests[1])[0].text
    await until(told.is_set)


async def test_an_effect_that_times_out_pauses_until_a_person_speaks():
    began = []

    @tool(timeout=0.05)
    async def pay(yen: int) -> str:
        began.append(yen)
        await asyncio.sleep(20)

    model = ScriptedModel(call("pay", yen=5), "paid")
    agent = Agent(model=model, tools=[pay])
    run = await agent.run("hi")
    assert (run.status, run.pauses[0].kind, run.pauses[0].arguments) == (
        "paused",
        "unknown_outcome",
        {"yen": 5},
    )
    assert (await agent.resume(run.id)).status == "paused"
    with pytest.raises(UsageError, match="happened or retry or failed"):
        await agent.resume(run.id, "approve")
    again = await agent.resume(run.id, "retry")
    assert began == [5, 5] and again.pauses[0].id != run.pauses[0].id
    assert (await agent.resume(run.id, "happened")).output == "paid"
    assert began == [5, 5] and "took effect" in results(model.requests[1])[0].text


async def test_a_tool_gets_its_context_and_dependencies_are_never_stored(home):
    @tool(effect="read")
    def who(context: ToolContext[dict]) -> str:
        return f"{context.user} {context.thread} {len(context.deps['key'])}"

    model = ScriptedModel(call("who"), "done")
    await Agent(model=model, tools=[who]).run("hi", user="さら", thread="t", deps={"key": "sk-very-secret"})
    assert results(model.requests[1])[0].text == "さら t 14"
    assert model.requests[0].epoch.tools[0].parameters["properties"] == {}
    assert b"sk-very-secret" not in b"".join(path.read_bytes() for path in home.glob("journal.db*"))


async def test_an_invalid_answer_is_explained_and_asked_for_again():
    model = ScriptedModel(
        call("final_answer", total=0, due="soon"),
        "It is five.",
        call("final_answer", total=5, due="2026-04-10"),
    )
    run = await Agent(model=model, output=Invoice).run("hi")
    assert run.output == Invoice(total=5, due=date(2026, 4, 10))
    assert "total: Input should be greater than 0" in model.requests[1].messages[-1].text
    assert "calling final_answer" in model.requests[2].messages[-1].text


@pytest.mark.parametrize("reply", [call("final_answer", value=[1, 2]), "```json\n[1, 2]\n```"])
async def test_an_output_need_not_be_an_object(reply):
    assert (await Agent(model=ScriptedModel(reply), output=tuple[int, int]).run("hi")).output == (1, 2)


async def test_an_answer_beside_a_failed_call_is_not_accepted():
    answer = call("final_answer", value=1)
    model = ScriptedModel([answer, call("echo")], [call("final_answer", value=2), call("echo", text="x")])
    assert (await Agent(model=model, tools=[echo], output=int).run("hi")).output == 2


async def test_endless_invalid_answers_fail_the_run_with_the_cause():
    model = ScriptedModel(lambda request: call("final_answer", total=-len(request.messages)))
    with pytest.raises(RunFailed, match=r"4 invalid answers.*due is required") as failure:
        await Agent(model=model, output=Invoice).run("hi")
    assert failure.value.run.usage.steps == 4


@pytest.mark.parametrize("model", [*FORMATS, "ollama/m", "google/m"])
async def test_typed_output_works_beside_tools_with_no_response_format(serve, model):
    server = serve(call("echo", text="5"), call("final_answer", total=5, due="2026-04-10"))
    run = await Agent(model=model, tools=[echo], output=Invoice).run("hi")
    assert (run.output.total, run.usage.tool_calls) == (5, 1)
    assert not {"response_format", "text", "output_config", "format"} & server.requests[0].keys()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", FORMATS)
async def test_the_exact_request_is_rebuilt_from_the_journal(serve, model, streamed):
    server = serve("hello", [call("echo", text="あ" * 9000), call("nope")], "done")
    agent = Agent(
        model=model, instructions="指示", tools=[echo], settings=ModelSettings(max_output_tokens=99)
    )
    options = {"thread": "t", "on_event": (lambda event: None) if streamed else None}
    first = await agent.run(["look", Image.from_bytes(PNG)], **options)
    second = await agent.run("again", **options)
    rebuilt = [
        await runs.request(first.id, 1),
        await runs.request(second.id, 1),
        await runs.request(second.id, 2),
    ]
    assert rebuilt == server.bodies
    assert base64.b64encode(PNG) in rebuilt[0] and b"\\u" not in rebuilt[2]


async def test_a_refused_request_can_be_shown_too(serve):
    server = serve(faults.status(400, "No."))
    with pytest.raises(RunFailed) as failure:
        await Agent(model="anthropic/m").run("hi")
    assert await runs.request(failure.value.run.id, 1) == server.bodies[0]


async def test_call_ids_are_unique_within_a_run(serve):
    replies = [faults.quirks([call("echo", text=f"{n}a"), call("echo", text=f"{n}b")], q) for n, q in
               enumerate(["reused_ids", "reused_ids", "blank_ids"])]  # fmt: skip
    serve(*replies, "done")
    run = await Agent(model="openai-chat/m", tools=[echo]).run("hi")
    assert len({event.data["id"] for event in await events_of(run.id, "tool.finished")}) == 6


@pytest.mark.slow
async def test_a_retry_resets_the_streamed_text(serve):
    serve(faults.disconnect("Hel"), "Hello")
    heard = [event async for event in Agent(model="openai-chat/m").stream("hi")]
    reset = [event.kind for event in heard].index("reset")
    before, after = (
        [e.data for e in part if e.kind == "text.delta"] for part in (heard[:reset], heard[reset:])
    )
    assert {delta["attempt"] for delta in before} == {1}
    assert "".join(delta["text"] for delta in after) == heard[-1].data["output"] == "Hello"
    assert [event for event in heard if event.seq] == await runs.events(heard[0].run_id)


async def test_a_cut_answer_is_not_a_success(serve):
    serve(faults.cut("The answer is"), "42")
    agent = Agent(model="openai-chat/m")
    run = await agent.run("hi")
    assert run.status == "stopped" and "output limit" in run.reason and run.partial.startswith("The")
    with pytest.raises(NoOutput, match="partial"):
        _ = run.output
    assert (await agent.resume(run.id)).output == "42"


async def test_half_a_call_is_never_run_and_is_still_counted(serve):
    serve(faults.cut(call("echo", text="a long argument")))
    with pytest.raises(RunFailed, match="limit") as failure:
        await Agent(model="anthropic/m", tools=[echo]).run("hi")
    assert failure.value.run.usage.tool_calls == 0 and failure.value.run.usage.output_tokens > 0


async def test_a_failed_run_resumes_without_repeating_what_it_did():
    written = []
    model = ScriptedModel(call("write"), ModelError("down"), "done")
    agent = Agent(model=model, tools=[tool(name="write")(lambda: written.append(1))])
    with pytest.raises(RunFailed, match="down") as failure:
        await agent.run("hi")
    assert (await agent.resume(failure.value.run.id)).output == "done"
    assert written == [1]


async def test_keys_never_reach_the_journal(serve, home):
    key = "sk-ant-0123456789abcdef"
    serve(faults.status(401, f"Incorrect key: {key}"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunFailed) as failure:
        patch.setenv("ANTHROPIC_API_KEY", key)
        await Agent(model="anthropic/m").run("hi")
    assert "Incorrect key" in str(failure.value) and key not in str(failure.value)
    assert key.encode() not in b"".join(path.read_bytes() for path in home.glob("journal.db*"))


async def test_a_message_sent_to_a_working_run_is_read_before_its_next_call():
    release = asyncio.Event()

    async def wait() -> None:
        await release.wait()

    model = ScriptedModel(call("wait"), "done")
    handle = await Agent(model=model, tools=[wait]).start("hi")
    await until(lambda: model.requests)
    await handle.send("Make it blue.")
    release.set()
    await handle.wait()
    assert [message.role for message in model.requests[1].messages] == ["user", "assistant", "tool", "user"]
    with pytest.raises(UsageError, match="completed"):
        await handle.send("Too late.")


async def test_a_message_that_comes_during_the_last_reply_is_not_lost():
    async def slow(request):
        await runs.send("r1", "In Japanese, please.")
        return "Hello"

    run = await Agent(model=ScriptedModel(slow, "こんにちは")).run("hi", id="r1")
    assert run.output == "こんにちは"


async def test_start_is_idempotent():
    model = ScriptedModel("once", delay=0.05)
    agent = Agent(model=model)
    handles = await asyncio.gather(*(agent.start("hi", id="job-1") for _ in range(3)))
    assert [(await handle.wait()).output for handle in handles] == ["once"] * 3
    assert (await agent.run("hi", id="job-1")).output == "once" and len(model.requests) == 1
    for handle in handles:
        assert [event.kind async for event in handle.events()][-1] == "run.completed"
    with pytest.raises(UsageError, match="another agent or user"):
        await agent.run("hi", id="job-1", user="someone else")
    with pytest.raises(UsageError, match="another input"):
        await agent.run("something else", id="job-1")


async def test_run_sync_works_inside_a_running_loop():
    assert Agent(model=ScriptedModel("hello")).run_sync("hi").output == "hello"


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("  ", {}, "empty"),
        (42, {}, "got int"),
        ("x" * 10_000_001, {}, "at most"),
        ("hi", {"id": "../x"}, "id is"),
        ("hi", {"thread": ""}, "thread="),
        ("hi", {"tread": "t"}, "no option 'tread'"),
        ("hi", {"budget": 5}, "takes a Budget"),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_bad_input_is_refused_before_anything_is_recorded(given, options, message):
    with pytest.raises(UsageError, match=message):
        await Agent(model=ScriptedModel("x")).run(given, **options)
    assert await runs.recent() == []


async def test_settings_reach_the_provider_and_a_run_may_override_them(serve):
    server = serve("ok")
    agent = Agent(model="openai-chat/m", settings=ModelSettings(temperature=0.2, extra_body={"seed": 1}))
    await agent.run("hi", settings=ModelSettings(temperature=0.7))
    assert (server.requests[0]["temperature"], json.loads(server.bodies[0])["seed"]) == (0.7, 1)
