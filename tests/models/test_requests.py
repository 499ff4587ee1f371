"""What we send: valid by the official SDKs' types, and the same again from its recipe."""

import collections.abc
import json
import types
import typing

import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat import CompletionCreateParams
from openai.types.responses import ResponseCreateParams

from kajitori.core.errors import UsageError
from kajitori.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from kajitori.core.model import Request
from kajitori.models import render, resolve
from kajitori.models.wire import body
from kajitori.testing import call
from tests.models.kit import (
    ANTHROPIC,
    CHAT,
    PIXEL,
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


def conforms(value, kind):
    """Stricter than pydantic, which lets unknown keys through and never looks inside an Iterable."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing_extensions.Required, typing.Annotated):
        return conforms(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, option) for option in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in arguments
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {
            key for key, hint in hints.items() if typing.get_origin(hint) is typing_extensions.Required
        }
        return (
            isinstance(value, dict)
            and required <= value.keys() <= hints.keys()
            and all(conforms(item, hints[key]) for key, item in value.items())
        )
    return isinstance(value, origin or kind)


SDK_TYPES = {
    "openai-chat/gpt-4o": CompletionCreateParams,
    "azure/gpt-5.5": CompletionCreateParams,
    "openai-responses/gpt-4o": ResponseCreateParams,
    "openai-responses/gpt-5.5": ResponseCreateParams,
    "anthropic/claude-haiku-4-5": MessageCreateParams,
    "anthropic/claude-opus-5-5": MessageCreateParams,
}


async def conversation(name):
    """One of everything, with reasoning as this model's own server gave it."""
    thought = (await complete(name)).message
    made_by_the_harness = Message(
        "assistant", (ToolCall("functions.clock:0" * 5, "clock", {}, malformed="{oops"),)
    )
    failed = Message("tool", (ToolResult("functions.clock:0" * 5, "clock", "", is_error=True),))
    return (
        Message("user", (Text("これは何?"), PIXEL)),
        user("And the time?"),
        made_by_the_harness,
        failed,
        Message("assistant", (Reasoning("Only thought", "another/model", {"signature": "x"}),)),
        Message("assistant", (Text("Noon."),)),
        user("Weather?"),
        thought,
        results(thought, images=(PIXEL,)),
        user("Quickly."),
    )


def opening(name):
    # OpenAI's own Chat Completions has no reasoning field, so it never gives one to send back.
    thinking = [] if SDK_TYPES.get(name) is CompletionCreateParams else [Reasoning("Hmm.", "")]
    return [*thinking, "Looking.", call("weather", city="京都"), call("clock")]


@both_ways
@pytest.mark.parametrize("name", SDK_TYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tool_choice": "required", "temperature": 0.2, "max_output_tokens": 500},
        {"tool_choice": "none", "reasoning_effort": "high"},
        {"tools": (), "instructions": "", "reasoning_effort": "none"},
    ],
    ids=["defaults", "required", "reasoning", "bare"],
)
async def test_a_request_is_valid_by_the_official_types(serve, name, stream, options):
    server = serve(opening(name), "Done")
    await complete(name, *await conversation(name), stream=stream, **options)
    sent = server.requests[-1]
    if (
        "haiku-4-5" in name
    ):  # this model takes a temperature, which the SDK has dropped along with newer models
        assert sent.pop("temperature", None) == options.get("temperature")
    assert conforms(sent, SDK_TYPES[name])
    assert "response_format" not in sent


@pytest.mark.parametrize("name", SDK_TYPES)
async def test_the_type_check_catches_an_unknown_key_at_any_depth(serve, name):
    server = serve("Done")
    await complete(name)
    sent = server.requests[0]
    assert not conforms(sent | {"surplus": 1}, SDK_TYPES[name])
    (sent.get("messages") or sent["input"])[-1]["surplus"] = 1
    assert not conforms(sent, SDK_TYPES[name])


@both_ways
@pytest.mark.parametrize("name", [*SDK_TYPES, "google/gemini-3.5-flash", "openrouter/a/b", "ollama/qwen3"])
async def test_a_recipe_rebuilds_the_bytes_that_were_sent(serve, monkeypatch, name, stream):
    server = serve(opening(name), "Done")
    history = await conversation(name)
    options = {"stream": stream, "temperature": 1, "reasoning_effort": "low", "extra_body": {"a": {"b": [1]}}}
    reply = await complete(name, *history, **options)
    for variable in server.env:
        monkeypatch.delenv(variable)
    stored = [Message.from_data(json.loads(json.dumps(message.to_data()))) for message in history]
    recipe = json.dumps(reply.recipe)
    assert render(json.loads(recipe), request(*stored, **options)) == server.bodies[-1]
    assert reply.sent_bytes == len(server.bodies[-1])
    assert "127.0.0.1" not in recipe and "scripted-key" not in recipe


def test_a_recipe_from_a_newer_version_is_refused():
    with pytest.raises(UsageError, match="Upgrade"):
        render({"wire": "chat", "version": 99}, request())


def test_no_recipe_gives_a_neutral_form():
    shown = json.loads(render(None, request(user("見積"), temperature=0.5)))
    assert shown["messages"] == [user("見積").to_data()]
    assert (shown["instructions"], shown["settings"]) == ("Be brief.", {"temperature": 0.5})


@every_wire
async def test_a_step_encodes_only_what_is_new_and_leaves_the_prefix_alone(serve, monkeypatch, name):
    server, model, first = serve(lambda _: "Done"), resolve(name), request()
    before = await model.complete(first, Ears())
    encoded = []
    monkeypatch.setattr(body, "dump", lambda data, dump=body.dump: encoded.append(data) or dump(data))
    after = await model.complete(Request(first.epoch, [*first.messages, asked(), results(asked())]), Ears())
    assert len(encoded) == 2
    assert server.bodies[1].startswith(server.bodies[0][:-2])
    assert before.recipe == after.recipe


@every_wire
async def test_japanese_is_sent_as_it_is_and_half_a_surrogate_pair_is_mended(serve, name):
    server = serve("Done")
    await complete(name, user("見積 \ud83d"), asked(), results(asked()))
    assert "見積 \ufffd".encode() in server.bodies[0]
    assert b"\\u" not in server.bodies[0]


@pytest.mark.parametrize(
    ("name", "kind"), [(CHAT, "image_url"), (RESPONSES, "input_image"), (ANTHROPIC, "image")]
)
async def test_images_go_as_images_from_the_user_and_from_tools(serve, name, kind):
    server = serve("Done")
    await complete(name, Message("user", (PIXEL,)), asked(), results(asked(), "", (PIXEL,)))
    assert (
        server.bodies[0].count(f'"type":"{kind}"'.encode())
        == server.bodies[0].count(PIXEL.data.encode())
        == 2
    )


@every_wire
async def test_a_large_body_is_sent_whole(serve, name):
    server = serve("Done")
    reply = await complete(name, user("x" * 1_500_000))
    assert len(server.bodies[0]) == reply.sent_bytes > 1_500_000


async def test_extra_body_is_merged_last_and_into_objects(serve):
    server = serve("Done")
    await complete(
        RESPONSES, reasoning_effort="low", extra_body={"reasoning": {"summary": "detailed"}, "store": True}
    )
    assert server.requests[0]["reasoning"] == {"effort": "low", "summary": "detailed"}
    assert server.requests[0]["store"] is True


async def test_extra_body_that_is_not_json_is_the_callers_mistake(serve):
    serve()
    with pytest.raises(UsageError, match="extra_body"):
        await complete(CHAT, extra_body={"a": object()})


async def test_anthropic_gets_a_tool_list_when_only_the_history_has_calls(serve):
    server = serve("Done", "Done")
    await complete(ANTHROPIC, user(), asked(), results(asked()), tools=())
    await complete(ANTHROPIC, tools=())
    assert server.requests[0]["tools"] and server.requests[0]["tool_choice"] == {"type": "none"}
    assert "tools" not in server.requests[1]


@pytest.mark.parametrize(
    ("name", "id"), [(ANTHROPIC, "functions.weather:0"), (CHAT, "x" * 41), (RESPONSES, "x" * 65)]
)
async def test_an_id_that_the_provider_would_refuse_is_mapped(serve, name, id):
    server = serve("Done")
    reply = await complete(
        name, user(), asked(id), results(asked(id)), asked("kept_1"), results(asked("kept_1"))
    )
    assert reply.message.text == "Done"  # so each result still matched its call
    assert id.encode() not in server.bodies[0]
    assert server.bodies[0].count(b'"kept_1"') == 2
