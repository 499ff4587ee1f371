"""Requests in OpenAI's Chat Completions format, which most other servers also speak."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from kajitori.core.messages import Image, Message, Part, Text, ToolResult
from kajitori.core.model import Request, ToolSpec
from kajitori.core.text import dump
from kajitori.models.wire import schemas
from kajitori.models.wire.recipe import Recipe, call_id, data_url

_ID = re.compile(r".{1,40}")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
# Google's documented stand-in for the signature of a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_BRIDGE = Message("assistant", (Text("OK."),))


def head(recipe: Recipe, request: Request, notes: list[str]) -> dict[str, Any]:
    epoch, quirks = request.epoch, recipe.quirks
    settings = recipe.fit(epoch.settings, notes)
    body: dict[str, Any] = {"model": recipe.model}
    if epoch.tools:
        body["tools"] = [_tool(recipe, tool) for tool in epoch.tools]
        softened = request.tool_choice == "required" and "no_required" in quirks
        if request.tool_choice != "auto" and not softened and "no_tool_choice" not in quirks:
            body["tool_choice"] = request.tool_choice
    if settings.temperature is not None:
        body["temperature"] = settings.temperature
    if settings.max_output_tokens:
        name = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        body[name] = settings.max_output_tokens
    effort = settings.reasoning_effort
    if epoch.tools and "no_effort_with_tools" in quirks and effort != "none":
        notes.append("cannot reason and call tools over Chat Completions, so reasoning was turned off")
        effort = "none"
    if effort and recipe.dialect == "openrouter":
        body["reasoning"] = {"effort": effort}
    elif effort:
        body["reasoning_effort"] = effort
    if request.stream:
        body["stream"] = True
        if "no_stream_options" not in quirks:
            body["stream_options"] = {"include_usage": True}
    body["messages"] = [{"role": "system", "content": epoch.instructions}] if epoch.instructions else []
    return body


def _tool(recipe: Recipe, tool: ToolSpec) -> dict[str, Any]:
    parameters = (schemas.plain if "plain_schemas" in recipe.quirks else schemas.standard)(tool.parameters)
    function: dict[str, Any] = {"name": tool.name, "description": tool.description}
    if "properties" in parameters:  # Gemini rejects an object without any
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def bridged(messages: Sequence[Message]) -> Iterator[Message]:
    """For a server that wants the assistant to speak between a tool result and the user."""
    previous = None
    for message in messages:
        if message.role == "user" and previous and previous.role == "tool" and not _images(previous):
            yield _BRIDGE
        yield (previous := message)


def encode(recipe: Recipe, message: Message) -> list[dict[str, Any]]:
    if message.role == "assistant":
        return _assistant(recipe, message)
    if message.role == "user":
        return _user(message.parts)
    items = [
        {"role": "tool", "tool_call_id": _id(recipe, part.call_id), "content": part.text or "(no output)"}
        for part in message.parts
        if isinstance(part, ToolResult)
    ]
    if images := _images(message):
        if "no_user_after_tool" in recipe.quirks:
            items += _assistant(recipe, _BRIDGE)
        items += _user(images)
    return items


def _images(message: Message) -> list[Part]:
    """A tool message can hold only text, so its images follow in a user message."""
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolResult) and part.images:
            parts += [Text(f"From the result of {part.name}:"), *part.images]
    return parts


def _user(parts: Sequence[Part]) -> list[dict[str, Any]]:
    if not any(isinstance(part, Image) for part in parts):  # a string is the one form every server takes
        text = "\n\n".join([part.text for part in parts if isinstance(part, Text)])
        return [{"role": "user", "content": text}] if text else []
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            content.append({"type": "text", "text": part.text})
        elif isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": data_url(part)}})
    return [{"role": "user", "content": content}]


def _assistant(recipe: Recipe, message: Message) -> list[dict[str, Any]]:
    text = message.text
    calls: list[dict[str, Any]] = [
        {
            "id": _id(recipe, call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": dump(call.arguments).decode()},
        }
        for call in message.calls
    ]
    if not text and not calls:
        return []
    item: dict[str, Any] = {"role": "assistant", "content": text or None}
    for reasoning in recipe.own_reasoning(message):
        data = reasoning.data
        if data.get("field") == "content":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
            item["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
        elif "field" in data:
            item[data["field"]] = reasoning.text
        item |= data.get("message", {})
        for call, extra in zip(calls, data.get("calls", ()), strict=False):
            if extra:
                call["extra_content"] = extra
    if calls:
        item["tool_calls"] = calls
        if "needs_signature" in recipe.quirks and not any("extra_content" in x for x in (item, *calls)):
            calls[0]["extra_content"] = _UNSIGNED
    if "needs_reasoning_content" in recipe.quirks:
        item.setdefault("reasoning_content", "")
    return [item]


def _id(recipe: Recipe, given: str) -> str:
    return call_id(given, _SHORT_ID, 9) if "short_ids" in recipe.quirks else call_id(given, _ID)
