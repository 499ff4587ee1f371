"""This module recovers tool calls that a model wrote in its own markup, when its server failed to parse them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from kajitori.core.messages import Message, Part, Text, ToolCall
from kajitori.core.model import Request

_Schema = dict[str, Any]
_Tools = Mapping[str, _Schema]

_TAG = r"(?:\w+:)?"  # some models put their tags in a namespace
_WRAPPER = rf"{_TAG}(?:function_calls|tool_calls?)"
_START = re.compile(rf"<(?:{_WRAPPER}>|{_TAG}invoke\s|function=)")
_WRAPPERS = re.compile(rf"(?:\s|</?{_WRAPPER}>)*")
_INVOKE = re.compile(rf"""<{_TAG}invoke\s+name=["']([^"'<>]+)["']\s*>(.*?)</{_TAG}invoke>""", re.S)
_FUNCTION = re.compile(r"""<function=["']?([^"'<>\s]+)["']?>(.*?)</function>""", re.S)
_JSON = re.compile(rf"(\{{.*?\}})\s*(?=</{_WRAPPER}>|\Z)", re.S)
_PARAMETER = re.compile(
    rf"""\s*<{_TAG}parameter(?:=|\s+name=)["']?([^"'<>\s]+)["']?[^<>]*>(.*?)</{_TAG}parameter>\s*""", re.S
)
_FENCE = re.compile(r"^[ \t>]*(`{3,}|~{3,})(.*)$", re.M)
_NAME = r"([\w.:-]{1,128})"
_CALL = re.compile(
    rf"""<(?:\w{{1,32}}:)?invoke\s{{1,9}}name=["']{_NAME}["']"""
    rf"""|<function=["']?{_NAME}["']?>"""
    rf"""|<tool_call>\s{{0,99}}\{{[^<]{{0,2000}}?"name"\s{{0,9}}:\s{{0,9}}"{_NAME}\""""
)
_MAX_STARTS = 32  # each try may scan to the end, so a reply of nothing but tags would take quadratic time


def recover(message: Message, request: Request) -> Message:
    """Returns the message with the markup that ends it turned into calls, or the same object if there is none."""
    if not request.epoch.tools or request.tool_choice == "none" or message.calls:
        return message
    text = message.text
    tools = {tool.name: tool.parameters for tool in request.epoch.tools}
    for start in itertools.islice(_START.finditer(text), _MAX_STARTS):
        before = text[: start.start()]
        found = _calls(text, start.start(), tools)
        if not found or _is_quoted(before):
            continue
        if _is_echo([call for call, _ in found], [markup for _, markup in found], request, tools):
            return message
        parts: list[Part] = [part for part in message.parts if not isinstance(part, Text)]
        if before.strip():
            parts.append(Text(before.rstrip()))
        return Message(message.role, (*parts, *[call for call, _ in found]))
    return message


def leaked_calls(text: str) -> list[str]:
    """Returns the tools that the text calls in a model's own markup, outside code and quotations. 32 at most."""
    matches = itertools.islice(_CALL.finditer(text), _MAX_STARTS)
    return [match[1] or match[2] or match[3] for match in matches if not _is_quoted(text[: match.start()])]


def _calls(text: str, position: int, tools: _Tools) -> list[tuple[ToolCall, str]]:
    """Returns each call with its markup, provided that there is nothing else from `position` to the end."""
    found = []
    while (position := _past_wrappers(text, position)) < len(text):
        read = _call(text, position, tools)
        if read is None:
            return []
        found.append((read[0], text[position : read[1]]))
        position = read[1]
    return found


def _past_wrappers(text: str, position: int) -> int:
    match = _WRAPPERS.match(text, position)
    return match.end() if match else position


def _call(text: str, position: int, tools: _Tools) -> tuple[ToolCall, int] | None:
    name: Any
    if match := _INVOKE.match(text, position) or _FUNCTION.match(text, position):
        name = match[1]
        arguments = _arguments(match[2], tools.get(name, {}))
    elif (match := _JSON.match(text, position)) and (data := _object(match[1])):
        name = data.get("name")
        arguments = _object(data.get("arguments", data.get("parameters", {})))
    else:
        return None
    if arguments is None or not isinstance(name, str) or name not in tools:
        return None
    return ToolCall("", name, arguments), match.end()


def _object(value: Any) -> dict[str, Any] | None:
    try:
        value = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _arguments(body: str, schema: _Schema) -> dict[str, Any] | None:
    if body.lstrip().startswith("{"):
        return _object(body)
    arguments, position, body = {}, 0, body.strip()
    while position < len(body):
        match = _PARAMETER.match(body, position)
        if match is None:
            return None
        value = match[2].removeprefix("\n").removesuffix("\n")
        arguments[match[1]] = _typed(value, set(_types(schema.get("properties", {}).get(match[1]), schema)))
        position = match.end()
    return arguments


def _types(schema: Any, root: _Schema, depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > 8:
        return
    kind = schema.get("type", [])
    yield from [kind] if isinstance(kind, str) else kind
    if any(isinstance(value, str) for value in schema.get("enum", [schema.get("const")])):
        yield "string"
    target = root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2])
    for option in (target, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _types(option, root, depth + 1)


def _typed(value: str, types: set[str]) -> Any:
    """Converts a value by its schema, which decides whether `42` is a number, since markup has only text."""
    if "null" in types and value.strip() in ("null", "None"):
        return None
    if "string" in types:
        return value
    if "boolean" in types and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    try:
        return from_json(value, allow_inf_nan=False)
    except ValueError:
        return value


def _is_quoted(before: str) -> bool:
    """Tells whether what follows is inside a code fence, inline code or a block quote."""
    fence = ""
    for match in _FENCE.finditer(before):
        if not fence:
            fence = "" if match[1][0] == "`" and "`" in match[2] else match[1]
        elif match[1].startswith(fence) and not match[2].strip():
            fence = ""
    line = before.rpartition("\n")[2]
    return bool(fence) or len(re.findall("`+", line)) % 2 == 1 or line.lstrip().startswith(">")


def _is_echo(calls: list[ToolCall], markups: list[str], request: Request, tools: _Tools) -> bool:
    """Tells whether a tool result spells one of these calls. A model that quotes a file has not chosen to act."""
    squeezed = [_squeeze(markup) for markup in markups]
    for message in request.messages:
        if message.role != "tool" or "<" not in (text := message.text):
            continue
        plain = _squeeze(text)
        if any(markup in plain for markup in squeezed):
            return True
        for start in itertools.islice(_START.finditer(text), _MAX_STARTS):
            read = _call(text, _past_wrappers(text, start.start()), tools)
            if read and read[0] in calls:
                return True
    return False


def _squeeze(text: str) -> str:
    """Drops spacing and escapes, which differ when the result held the markup inside a JSON string."""
    return re.sub(r"(?:\\+[nrt]|[\\\s])+", "", text)
