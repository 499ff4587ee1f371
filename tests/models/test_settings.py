"""Settings and schemas that a model would reject."""

# ruff: noqa: E501 (the tables read best with one case to a line)

import datetime
import enum
import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from kajitori.core.errors import ModelError
from kajitori.core.model import ToolSpec
from kajitori.models import render, resolve
from kajitori.models.wire import schemas
from kajitori.testing import faults
from tests.models.kit import (
    ANTHROPIC,
    CHAT,
    PIXEL,
    RESPONSES,
    Ears,
    asked,
    complete,
    every_wire,
    request,
    results,
    user,
)

HAIKU, OPUS = "anthropic/claude-haiku-4-5", "anthropic/claude-opus-5-5"
ADAPTIVE = {"type": "adaptive", "display": "summarized"}

KNOWN = [
    # model, settings, what is sent (None: left out), what the notice names
    ("openai/gpt-4o", {"temperature": 0.2, "max_output_tokens": 99}, {"temperature": 0.2, "max_tokens": 99}, None),
    ("openai/o3", {"temperature": 0.2}, {"temperature": None}, "temperature"),
    ("openai/gpt-5.5", {"max_output_tokens": 99}, {"max_tokens": None, "max_completion_tokens": 99}, None),
    ("openai/gpt-5.5", {"temperature": 0.2, "reasoning_effort": "none"}, {"temperature": 0.2}, None),
    ("openai/gpt-4o", {"reasoning_effort": "low"}, {"reasoning_effort": None}, "reasoning_effort"),
    ("azure/mine", {"max_output_tokens": 99}, {"max_completion_tokens": 99}, None),
    ("openrouter/a/b", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}, "reasoning_effort": None}, None),
    ("openai-responses/gpt-6-sol", {"temperature": 0.2}, {"temperature": None}, "temperature"),
    (RESPONSES, {"max_output_tokens": 5}, {"max_output_tokens": 16}, "max_output_tokens"),
    (HAIKU, {"temperature": 1.5}, {"temperature": 1.0}, "temperature"),
    (HAIKU, {"temperature": 0.2, "reasoning_effort": "low"}, {"temperature": None, "thinking": {"type": "enabled", "budget_tokens": 2048}}, "temperature"),
    (HAIKU, {"reasoning_effort": "high", "max_output_tokens": 2000}, {"thinking": {"type": "enabled", "budget_tokens": 1500}}, None),
    (HAIKU, {"reasoning_effort": "high", "max_output_tokens": 500}, {"thinking": None}, "reasoning_effort"),
    (HAIKU, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}, None),
    (HAIKU, {"tool_choice": "required", "reasoning_effort": "low"}, {"tool_choice": None}, None),
    ("anthropic/claude-sonnet-4-20250514", {"temperature": 0.2}, {"temperature": 0.2}, None),
    (OPUS, {"temperature": 0.2, "tool_choice": "required"}, {"temperature": None, "tool_choice": None}, "temperature"),
    (OPUS, {"reasoning_effort": "minimal"}, {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}, "'low'"),
]  # fmt: skip

LEARNT = [
    # model, settings, the provider's complaint, what is sent next, what the notice names
    (CHAT, {"temperature": 0.2}, "Unsupported value: 'temperature' does not support 0.2 with this model.", {"temperature": None}, "temperature"),
    (RESPONSES, {"temperature": 0.2}, "Unsupported parameter: 'temperature' is not supported with this model.", {"temperature": None}, "temperature"),
    (ANTHROPIC, {"temperature": 0.2}, "`temperature` is deprecated for this model.", {"temperature": None}, "temperature"),
    (CHAT, {"max_output_tokens": 99}, "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.", {"max_tokens": None, "max_completion_tokens": 99}, None),
    ("azure/old", {"max_output_tokens": 99}, "Unrecognized request argument supplied: max_completion_tokens", {"max_tokens": 99}, None),
    (CHAT, {"max_output_tokens": 99999}, "max_tokens is too large: 99999. This model supports at most 16384 completion tokens.", {"max_tokens": 16384}, "16384"),
    (ANTHROPIC, {}, "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens", {"max_tokens": 8192}, None),
    (CHAT, {"reasoning_effort": "low"}, "Unrecognized request argument supplied: reasoning_effort", {"reasoning_effort": None}, "reasoning_effort"),
    ("ollama/llama3", {"reasoning_effort": "low"}, '"llama3" does not support thinking', {"reasoning_effort": None}, "reasoning_effort"),
    (CHAT, {"reasoning_effort": "minimal"}, "Unsupported value: 'reasoning_effort' does not support 'minimal' with this model. Supported values are: 'none', 'low'.", {"reasoning_effort": "low"}, "'low'"),
    (CHAT, {}, "Function tools with reasoning_effort are not supported for gpt-5.6-luna in /v1/chat/completions.", {"reasoning_effort": "none"}, "turned off"),
    (RESPONSES, {"reasoning_effort": "low"}, "Your organization must be verified to generate reasoning summaries.", {"reasoning": {"effort": "low"}}, None),
    (RESPONSES, {"reasoning_effort": "low"}, "Unsupported parameter: 'reasoning.effort' is not supported with this model.", {"reasoning": None, "include": None}, "reasoning_effort"),
    (OPUS, {"reasoning_effort": "none"}, '"thinking.type.disabled" is not supported for this model. Use "thinking.type.adaptive".', {"output_config": {"effort": "low"}}, "'low'"),
    (ANTHROPIC, {"reasoning_effort": "low"}, '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".', {"thinking": ADAPTIVE}, None),
    (CHAT, {"tool_choice": "required"}, "deepseek-reasoner does not support this tool_choice", {"tool_choice": None}, None),
    (ANTHROPIC, {"tool_choice": "required"}, 'tool_choice: type "tool" and "any" are not supported for this model.', {"tool_choice": None}, None),
    (CHAT, {"stream": True}, "stream_options: Extra inputs are not permitted", {"stream_options": None, "stream": True}, None),
]  # fmt: skip


@pytest.mark.parametrize(("name", "settings", "sent", "noticed"), KNOWN)
async def test_a_known_model_gets_only_what_it_takes(serve, name, settings, sent, noticed):
    server, ears = serve("Hi"), Ears()
    await complete(name, ears=ears, **settings)
    assert {key: server.requests[0].get(key) for key in sent} == sent
    assert [noticed in notice for notice in ears.notices] == ([True] if noticed else [])


@pytest.mark.parametrize(("name", "settings", "complaint", "sent", "noticed"), LEARNT)
async def test_a_refusal_is_learnt_from_once(serve, name, settings, complaint, sent, noticed):
    server, ears = serve(faults.status(400, complaint), "Hi", "Hi"), Ears()
    model, same = resolve(name), request(**settings)
    reply = await model.complete(same, ears)
    await model.complete(same, ears)
    assert {key: server.requests[1].get(key) for key in sent} == sent
    assert server.bodies[1] == server.bodies[2] == render(reply.recipe, request(**settings))
    assert [noticed in notice for notice in ears.notices] == ([True] if noticed else [])


async def test_a_refusal_that_no_change_answers_is_reported_and_not_learnt(serve):
    server = serve(lambda _: faults.status(400, "Unsupported parameter: 'temperature'."))
    model = resolve(CHAT)
    for _ in range(2):
        with pytest.raises(ModelError, match="Unsupported parameter"):
            await model.complete(request(temperature=0.2), Ears())
    assert ["temperature" in sent for sent in server.requests] == [True, False, True, False]


async def test_mistrals_rules_for_a_history_are_learnt(serve):
    server = serve(
        faults.status(400, "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9."),
        faults.status(400, "Unexpected role 'user' after role 'tool'"),
        "Hi",
    )
    await complete(
        CHAT, user(), asked(), results(asked(), images=(PIXEL,)), asked("b"), results(asked("b")), user()
    )
    sent = server.requests[-1]["messages"]
    assert [message["role"][0] for message in sent] == list("suatauatau")
    assert len(sent[3]["tool_call_id"]) == 9


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Node(BaseModel):
    title: str
    children: list["Node"] = []


class Order(BaseModel, extra="forbid"):
    colour: Colour = Field(description="The paint.")
    tree: Node | None = None
    kind: Literal["order"]
    size: Literal[1, 2]
    count: Annotated[int, Field(gt=0)]
    day: datetime.date
    pair: tuple[int, str]
    either: int | str


ORDER = ToolSpec(
    "order", "", {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Order.model_json_schema()
)


@pytest.mark.parametrize(
    "name", ["google/gemini-3.5-flash", "openrouter/google/gemini-3.5-flash", "ollama/qwen3"]
)
async def test_gemini_gets_a_schema_with_no_references(serve, name):
    server, before = serve("Hi"), json.dumps(ORDER.parameters)
    await complete(name, tools=[ORDER, ToolSpec("clock", "", {"type": "object", "properties": {}})])
    order, clock = (tool["function"] for tool in server.requests[0]["tools"])
    assert "parameters" not in clock
    assert order["parameters"].keys() == {"type", "properties", "required"}
    children = {"type": "array", "items": {"type": "object", "description": "A Node, as above."}}
    assert order["parameters"]["properties"] == {
        "colour": {"type": "string", "enum": ["red", "blue"], "description": "The paint."},
        "tree": {
            "type": "object",
            "properties": {
                "title": {"type": "string"},
                "children": children | {"description": "(default: [])"},
            },
            "required": ["title"],
            "nullable": True,
        },
        "kind": {"type": "string", "enum": ["order"]},
        "size": {"type": "integer", "description": "(enum: [1,2])"},
        "count": {"type": "integer", "description": "(exclusiveMinimum: 0)"},
        "day": {"type": "string", "description": '(format: "date")'},
        "pair": {
            "type": "array",
            "minItems": 2,
            "maxItems": 2,
            "items": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
        },
        "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    }
    assert json.dumps(ORDER.parameters) == before


@every_wire
async def test_other_providers_get_a_schema_with_one_object_at_the_top(serve, name):
    union = {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"type": "integer"}}}]}
    server = serve("Hi")
    await complete(
        name,
        tools=[
            ToolSpec("a", "", {}),
            ToolSpec("b", "", Node.model_json_schema()),
            ToolSpec("c", "", union),
            ORDER,
        ],
    )
    tools = [tool.get("function", tool) for tool in server.requests[0]["tools"]]
    empty, node, either, order = (tool.get("parameters") or tool["input_schema"] for tool in tools)
    assert empty == {"type": "object", "properties": {}}
    assert (
        "$ref" not in node and list(node["properties"]) == ["title", "children"] and "Node" in node["$defs"]
    )
    assert either == {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    assert "$schema" not in order and order["properties"]["pair"]["items"] == {}


def test_inlining_does_not_grow_without_bound():
    step = {f"T{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/T{n + 1}"})} for n in range(40)}  # noqa: RUF024
    assert len(json.dumps(schemas.plain({"$ref": "#/$defs/T0", "$defs": step}))) < 100_000
