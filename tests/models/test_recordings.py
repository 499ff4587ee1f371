"""Real providers' responses, played through a real socket."""

import json

import pytest

from kajitori.core.errors import ModelError
from kajitori.core.messages import Message, Reasoning, ToolCall
from kajitori.testing import faults
from tests.conftest import DATA
from tests.models.kit import ANTHROPIC, CHAT, RESPONSES, Ears, both_ways, calls, complete, results, user

MODELS = {"openai-chat": CHAT, "openai-responses": RESPONSES, "anthropic": ANTHROPIC}
FILES = sorted(
    path.relative_to(DATA / "wire").as_posix()
    for path in DATA.glob("wire/*/*")
    if ".expected" not in path.name
)
FAULTS = {
    "anthropic/error-401.json": "auth",
    "anthropic/error-context-length.json": "too_long",
    "openai-chat/deepseek-error-context-length.json": "too_long",
    "openai-chat/groq-error-mid-stream.sse": "transient",
    "openai-chat/groq-error-tool-use-failed.json": "transient",
    "openai-chat/mistral-error-401.json": "auth",
    "openai-chat/openai-error-404.json": "invalid",
    "openai-chat/openrouter-error-429.json": "transient",
    "openai-chat/openrouter-error-mid-stream.sse": "invalid",
    "openai-responses/openai-error-400.json": "invalid",
    "openai-responses/openai-error-401.json": "auth",
    "openai-responses/openai-error-mid-stream.sse": "auth",
}


def recording(data, file):
    path = data / "wire" / file
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    return MODELS[path.parent.name], faults.raw(path.read_bytes(), status=expected["status"]), expected


@both_ways
@pytest.mark.parametrize("file", FILES or ["none found"])
async def test_a_recording_parses_to_its_text_calls_and_usage(data, serve, file, stream):
    name, item, expected = recording(data, file)
    serve(item)
    ears = Ears()
    if expected.get("error"):
        with pytest.raises(ModelError) as caught:
            await complete(name, stream=stream)
        assert expected["error"] in str(caught.value)
        assert caught.value.fault == FAULTS[file]
        return
    reply = await complete(name, stream=stream, ears=ears)
    assert reply.message.text == expected["text"]
    assert ears.shown == (expected["text"] if stream else "")
    assert calls(reply) == [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (
        expected["input_tokens"],
        expected["output_tokens"],
    )
    assert reply.stop == ("length" if "length-stop" in file else "end")


def opaque(node):
    """Every value that a provider wants back untouched."""
    for key, value in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        if (
            key in ("signature", "thought_signature", "encrypted_content", "data", "reasoning_content")
            and value
        ):
            yield value
        yield from opaque(value)


@pytest.mark.parametrize(
    "file",
    [
        "anthropic/thinking-tool.json",
        "anthropic/thinking-tool-stream.sse",
        "anthropic/redacted-thinking.json",
        "openai-chat/gemini-tool-empty-id.json",
        "openai-chat/deepseek-reasoning-tool-cache.json",
        "openai-chat/openrouter-cache-stream.sse",
        "openai-responses/openai-reasoning-tool-cache.json",
        "openai-responses/openai-reasoning-text-tool-stream.sse",
    ],
)
async def test_recorded_reasoning_returns_to_its_maker_only(data, serve, file):
    name, item, _ = recording(data, file)
    lines = [line[5:] for line in item.body.split(b"\n") if line.startswith(b"data: {")] or [item.body]
    wanted = list(opaque([json.loads(line) for line in lines]))[-1]
    server = serve(item, "Done", "Done")
    stored = json.loads(json.dumps((await complete(name)).message.to_data()))
    parts = [
        ToolCall("renamed", part.name, part.arguments) if isinstance(part, ToolCall) else part
        for part in Message.from_data(stored).parts
    ]
    said = Message("assistant", tuple(parts))
    history = user(), said, results(said) if said.calls else user("Go on")
    await complete(name, *history)
    await complete(f"{name}-2", *history)
    assert list(opaque(server.requests[1])) == [wanted]
    assert list(opaque(server.requests[2])) == []
    assert any(isinstance(part, Reasoning) and part.signed for part in parts) == ("deepseek" not in file)


@pytest.mark.parametrize(
    ("file", "usd"),
    [
        ("anthropic/cache-read-write.json", (3 * 3 + 1111 * 0.3 + 418 * 3.75 + 33 * 15) / 1e6),
        ("openai-responses/openai-reasoning-tool-cache.json", (134 * 0.05 + 1408 * 0.005 + 30 * 0.4) / 1e6),
        ("openai-chat/gemini-tool-empty-id.json", (35 * 1.25 + (109 - 35) * 10) / 1e6),
        ("openai-chat/openrouter-cache-length-stop.json", 0.00256995),
        ("openai-responses/openrouter-raw-reasoning-stream.sse", 1.13e-05),
        ("openai-chat/ollama-parallel-tools.json", None),
    ],
)
async def test_a_recording_costs_what_it_was_billed(data, serve, price_day, file, usd):
    name, item, _ = recording(data, file)
    serve(item)
    assert (await complete(name)).usage.usd == (usd and pytest.approx(usd))
