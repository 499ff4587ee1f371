"""Reasoning goes back to the model that made it, and a turn that has lost it still goes through."""

import json

import pytest

from kajitori.core.messages import Message, Reasoning, ToolCall
from kajitori.core.model import Request
from kajitori.models import resolve
from kajitori.testing import call, faults
from tests.models.kit import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    Ears,
    asked,
    both_ways,
    complete,
    every_wire,
    request,
    results,
    user,
)

THINKS = [Reasoning("京都の天気を調べる。", ""), "One moment.", call("weather", city="京都")]


def stream_of(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [
        {"choices": [{"finish_reason": "stop"}]}
    ]
    return faults.raw("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())


@every_wire
@both_ways
async def test_reasoning_returns_to_its_model_and_to_no_other(serve, name, stream):
    server, ears = serve(THINKS, "Done", "Done", "Done", "Done"), Ears()
    said = (await complete(name, stream=stream, ears=ears)).message
    assert ears.thought == (THINKS[0].text if stream else "")
    for other in (CHAT, RESPONSES, ANTHROPIC, f"{name}-mini"):
        await complete(other, user(), said, results(said))
        assert (THINKS[0].text.encode() in server.bodies[-1]) == (other == name)


async def test_geminis_signature_stays_with_its_call_when_ids_change(serve):
    signed = {"google": {"thought_signature": "c2ln+/=="}}
    first = {"id": "", "function": {"name": "clock", "arguments": "{}"}, "extra_content": signed}
    second = {"id": "", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    server = serve(stream_of({"tool_calls": [first]}, {"tool_calls": [second]}), "Done")
    reply = await complete("google/gemini-3.5-flash", stream=True)
    renamed = [
        ToolCall(f"id_{p.name}", p.name, p.arguments) if isinstance(p, ToolCall) else p
        for p in reply.message.parts
    ]
    said = Message("assistant", tuple(renamed))
    await complete("google/gemini-3.5-flash", user(), said, results(said))
    sent = server.requests[1]["messages"][2]["tool_calls"]
    assert [call.get("extra_content") for call in sent] == [signed, None]


async def test_openrouters_fragments_are_joined_with_their_late_signature(serve):
    block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "AAAA", "index": 1}
    fragments = [block | {"text": "Let me "}, block | {"text": "see."}, block | {"signature": "c2ln"}, sealed]
    server = serve(stream_of(*[{"reasoning_details": [one]} for one in fragments], {"content": "Hi"}), "Done")
    said = (await complete("openrouter/anthropic/claude", stream=True)).message
    await complete("openrouter/anthropic/claude", user(), said, user())
    joined = block | {"text": "Let me see.", "signature": "c2ln"}
    assert server.requests[1]["messages"][2]["reasoning_details"] == [joined, sealed]


async def test_gemini_gets_the_stand_in_for_a_lost_signature(serve):
    server = serve("Done")
    await complete("google/gemini-3.5-flash", user(), asked(), results(asked()))
    extra = server.requests[0]["messages"][2]["tool_calls"][0]["extra_content"]
    assert extra == {"google": {"thought_signature": "skip_thought_signature_validator"}}


async def test_deepseek_gets_an_empty_field_for_lost_reasoning(serve):
    complaint = "The `reasoning_content` in the thinking mode must be passed back to the API."
    server = serve(faults.status(400, complaint), "Done")
    await complete(CHAT, user(), asked(), results(asked()))
    assert server.requests[1]["messages"][2]["reasoning_content"] == ""


async def test_anthropic_thinks_only_in_a_turn_that_opened_with_thinking(serve):
    name = "anthropic/claude-haiku-4-5"
    server, model, ears = serve(lambda _: THINKS), resolve(name), Ears()
    epoch = request(reasoning_effort="low").epoch
    own = (await model.complete(Request(epoch, [user()]), ears)).message
    lost = [user(), asked("a"), results(asked("a"))]
    kept = [user(), own, results(own), asked("b"), results(asked("b"))]
    for history in (
        lost,
        kept,
        [*lost, user("Faster")],
        [*lost, Message("assistant", own.parts[1:2]), user()],
    ):
        await model.complete(Request(epoch, history), ears)
    assert ["thinking" in sent for sent in server.requests] == [True, False, True, False, True]
    assert len(ears.notices) == 1


async def test_responses_items_keep_their_ids_only_beside_their_reasoning(serve):
    server = serve(THINKS, "Done", "Done")
    said = (await complete(RESPONSES, reasoning_effort="low")).message
    await complete(RESPONSES, user(), said, results(said))
    await complete(RESPONSES, user(), Message("assistant", said.parts[1:]), results(said))
    first, kept, lost = server.requests
    assert (first["store"], first["include"]) == (False, ["reasoning.encrypted_content"])
    assert [item["id"].partition("_")[0] for item in kept["input"][1:4]] == ["rs", "msg", "fc"]
    assert not any("id" in item for item in lost["input"])


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        (ANTHROPIC, "messages.1.content.0: Invalid `signature` in `thinking` block"),
        (RESPONSES, "The encrypted content for item rs_1 could not be verified."),
    ],
)
async def test_a_rejected_signature_is_dropped_from_that_request_only(serve, name, complaint):
    server, model, ears = serve(THINKS, faults.status(400, complaint), "Done", "Done"), resolve(name), Ears()
    said = (await model.complete(request(), ears)).message
    for _ in range(2):
        await model.complete(request(user(), said, results(said)), ears)
    assert [THINKS[0].text.encode() in body for body in server.bodies[1:]] == [True, False, True]
    assert "earlier reasoning" in ears.notices[0]
