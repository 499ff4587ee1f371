"""Breakpoints and cache keys: where they land, who gets them, and what they cost to encode."""

import copy
import json
from dataclasses import replace

import pytest

from kajitori.core.messages import Message, Reasoning, Text
from kajitori.core.model import Cache
from kajitori.models import render, resolve
from kajitori.models.wire import body, config
from kajitori.testing import faults
from tests.models.kit import ANTHROPIC, CHAT, RESPONSES, Ears, asked, request, results, user
from tests.models.test_requests import (
    SDK_TYPES,
    CompletionCreateParams,
    ResponseCreateParams,
    conforms,
    conversation,
    opening,
)

ROUTED = "openrouter/anthropic/claude-sonnet-4.6"
MARK = {"type": "ephemeral"}
HISTORY = (user(), asked(), results(asked()), Message("assistant", (Text("Sunny."),)), user("Thanks."))


def cached(*points, messages=HISTORY, key="thread-1", **options):
    return replace(request(*messages, **options), cache=Cache(key, points))


def marks(data, path=""):
    """The path of everything that carries a breakpoint."""
    children = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    own = [path] if isinstance(data, dict) and "cache_control" in data else []
    return own + [found for name, child in children for found in marks(child, f"{path}/{name}")]


@pytest.fixture
def send(serve):
    server = serve(lambda _: "Done")

    async def send(name, asking):
        reply = await resolve(name).complete(asking, Ears())
        assert render(json.loads(json.dumps(reply.recipe)), copy.deepcopy(asking)) == server.bodies[-1]
        return server.requests[-1]

    return send


async def test_each_point_marks_the_end_of_its_prefix(send):
    sent = await send(ANTHROPIC, cached(0, 2, 3))
    assert marks(sent) == ["/system/0", "/messages/1/content/0", "/messages/2/content/0"]


async def test_with_no_instructions_the_last_tool_is_marked(send):
    assert marks(await send(ANTHROPIC, cached(0, instructions=""))) == ["/tools/1"]
    assert marks(await send(ANTHROPIC, cached(0, messages=(), instructions="", tools=()))) == []


async def test_thinking_is_never_marked(send):
    thought = Reasoning("Hmm.", ANTHROPIC, {"signature": "x"}, signed=True)
    history = (user(), Message("assistant", (thought,)), Message("assistant", (Text("So."), thought)), user())
    sent = await send(ANTHROPIC, cached(1, 2, 3, messages=history))
    assert marks(sent) == ["/messages/0/content/0", "/messages/1/content/0"]
    assert sent["messages"][1]["content"][1]["type"] == "thinking"


async def test_breakpoints_in_extra_body_count_towards_the_four(send):
    system = [{"type": "text", "text": "Mine.", "cache_control": MARK}]
    sent = await send(ANTHROPIC, cached(0, 1, 3, 4, extra_body={"system": system, "cache_control": MARK}))
    assert marks(sent) == ["", "/system/0", "/messages/2/content/0", "/messages/3/content/0"]


async def test_no_breakpoint_is_shorter_lived_than_one_after_it(send):
    hour = MARK | {"ttl": "1h"}
    await send(ANTHROPIC, cached(0, 1))
    sent = await send(ANTHROPIC, cached(0, 1, extra_body={"cache_control": hour}))
    assert sent["system"][0]["cache_control"] == sent["messages"][0]["content"][0]["cache_control"] == hour


@pytest.mark.parametrize("system", ["Mine.", [{"type": "text", "text": "Mine."}]])
async def test_instructions_from_extra_body_are_marked_in_a_copy(send, system):
    sent = await send(ANTHROPIC, cached(0, extra_body={"system": system}))
    assert sent["system"] == [{"type": "text", "text": "Mine.", "cache_control": MARK}]
    assert marks(system) == []


async def test_openrouter_marks_only_text_and_only_for_claude(send):
    sent = await send(ROUTED, cached(0, 2, 3))
    assert marks(sent) == ["/messages/0/content/0", "/messages/1/content/0", "/messages/3/content/0"]
    assert sent["messages"][3]["content"][0]["text"] == "Sunny"


def test_a_bridging_message_does_not_shift_a_breakpoint():
    recipe = config.assume("chat", ROUTED, "anthropic/claude-sonnet-4.6", "openrouter")
    asking = cached(4, messages=(*HISTORY[:3], user("Go on.")))
    built, _ = body.build(replace(recipe, quirks=frozenset({"no_user_after_tool"})), asking)
    sent = json.loads(bytes(built))
    assert (len(sent["messages"]), marks(sent)) == (6, ["/messages/5/content/0"])


@pytest.mark.parametrize("name", [CHAT, RESPONSES, "openrouter/openai/gpt-5", "ollama/qwen3", "google/g"])
async def test_other_servers_get_neither_breakpoints_nor_a_key(send, name):
    assert await send(name, cached(0, 5)) == await send(name, request(*HISTORY))


@pytest.mark.parametrize("name", [ANTHROPIC, ROUTED, "azure/gpt-5.5"])
async def test_marks_leave_nothing_behind_in_later_requests(send, name):
    marked = cached(0, 1, 3, 5)
    before = await send(name, replace(marked, cache=None))
    assert await send(name, marked) != before
    assert await send(name, replace(marked, cache=None)) == before


async def test_a_step_encodes_again_only_the_message_that_is_newly_marked(serve, monkeypatch):
    serve(lambda _: "Done")
    model, first = resolve(ANTHROPIC), cached(0, 1, messages=(user(),))
    await model.complete(first, Ears())
    encoded = []
    monkeypatch.setattr(body, "dump", lambda data, dump=body.dump: encoded.append(data) or dump(data))
    longer = [*first.messages, asked(), results(asked())]
    await model.complete(replace(first, messages=longer, cache=Cache("thread-1", (0, 1, 3))), Ears())
    assert [len(marks(items)) for items in encoded] == [0, 0, 1]


@pytest.mark.parametrize("name", [name for name in SDK_TYPES if name.startswith(("anthropic", "azure"))])
async def test_a_request_is_valid_by_the_official_types_wherever_the_point_is(serve, name):
    server = serve(opening(name), *["Done"] * 11)
    history = await conversation(name)
    for point in range(len(history) + 1):
        await resolve(name).complete(cached(point, messages=history), Ears())
        sent = server.requests[-1]
        assert conforms(sent, SDK_TYPES[name])
        assert len(marks(sent)) + ("prompt_cache_key" in sent) == 1


@pytest.mark.parametrize(
    ("wire", "kind"), [("chat", CompletionCreateParams), ("responses", ResponseCreateParams)]
)
def test_openai_gets_the_key_of_each_conversation(wire, kind):
    recipe, first = config.assume(wire, "openai/gpt-5.5", "gpt-5.5", "openai"), cached(5)
    for key in ("thread-1", "thread-2"):
        sent = json.loads(render(recipe.data, replace(first, cache=Cache(key, (5,)))))
        assert sent["prompt_cache_key"] == key and conforms(sent, kind)
    assert len(json.loads(render(recipe.data, cached(5, key="k" * 65)))["prompt_cache_key"]) == 64
    own = render(recipe.data, cached(5, extra_body={"prompt_cache_key": "mine"}))
    assert own.count(b"prompt_cache_key") == 1 and b'"mine"' in own


@pytest.mark.parametrize(("name", "field"), [("azure/x", "prompt_cache_key"), (ANTHROPIC, "cache_control")])
async def test_a_server_that_refuses_the_field_is_not_sent_it_again(serve, name, field):
    server = serve(faults.status(400, f"Unrecognized request argument supplied: {field}"), "Done", "Done")
    model = resolve(name)
    reply = await model.complete(cached(0, 5), Ears())
    await model.complete(cached(0, 5), Ears())
    assert [field.encode() in sent for sent in server.bodies] == [True, False, False]
    assert render(reply.recipe, cached(0, 5)) == server.bodies[1]
