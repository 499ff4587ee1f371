"""This module writes a conversation as a ChatML prompt, and reads the reply as the model writes it.

Each prompt starts with the one before it and its reply. A tool's signature has half the tokens of its JSON Schema.
"""

from __future__ import annotations

import json
import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from kajitori.core.errors import ModelError
from kajitori.core.messages import Image, Message, Part, Text, ToolCall, ToolResult
from kajitori.core.model import Epoch, Request, ToolSpec

START, END = "<|im_start|>", "<|im_end|>"
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
# The runtime tokenises each piece of a prompt alone, so a special token cut in two is plain text. Cutting
# everything shaped like one needs no list of them, which differs by model.
_INSIDE_TAG = re.compile(r"(?<=<)(?=[^\s<>]{1,64}>|\|)")
_FORMATS = {"date": "YYYY-MM-DD", "time": "hh:mm:ssZ", "date-time": "YYYY-MM-DDThh:mm:ssZ"}
_LIMITS = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems")
_OPENING = re.compile(rf"\s*{OPEN_CALL}\s*")
_CLOSING = re.compile(rf"\s*{CLOSE_CALL}\s*")
_LOOP_CHARACTERS = 600
_LOOP_TURNS = 6


class _Pieces(list[str]):
    """The pieces are strings that join to the prompt. Only `markup` can yield a special token."""

    def markup(self, text: str) -> None:
        self[-1] += text

    def plain(self, text: str) -> None:
        joined = self[-1] + text
        # A tag can also form across two texts, the first of which ends in its opening part.
        start = len(self[-1]) if self[-1].rfind("<") <= self[-1].rfind(">") else self[-1].rfind("<")
        cuts = [0, *(match.start() for match in _INSIDE_TAG.finditer(joined, start + 1)), len(joined)]
        self[-1:] = [joined[begin:end] for begin, end in pairwise(cuts)]


def system(epoch: Epoch, thinks: bool) -> list[str]:
    """Returns the system turn, less the token that opens it."""
    pieces = _Pieces(["system\n"])
    head = [_text("system.md")] if thinks else []
    pieces.plain("\n\n".join(filter(None, [*head, epoch.instructions.strip()])))
    if epoch.tools:
        before, after = _text("tools.md").split("{signatures}")
        pieces.markup(before if pieces == ["system\n"] else "\n\n" + before)
        pieces.plain("\n".join(map(signature, epoch.tools)))
        pieces.markup(after)
    pieces.markup(END)
    return pieces


def conversation(request: Request, thinks: bool) -> list[str]:
    """Returns what follows the system turn, up to where the model speaks."""
    pieces = _Pieces([""])
    assistant = f"\n{START}assistant\n" + ("<think>\n\n</think>\n" if thinks else "")
    for message in request.messages:
        pieces.markup(assistant if message.role == "assistant" else f"\n{START}user\n")
        if message.role == "tool":
            _results(pieces, message)
        else:
            _speech(pieces, message)
        pieces.markup(END)
    pieces.markup(assistant)
    return pieces


def _speech(pieces: _Pieces, message: Message) -> None:
    if any(isinstance(part, Image) for part in message.parts):
        raise ModelError("The local model cannot see images. Leave them out, or choose another with --model.")
    pieces.plain(message.text)
    for index, call in enumerate(message.calls):
        pieces.markup(f"\n{OPEN_CALL}\n" if index else f"{OPEN_CALL}\n")
        pieces.plain(as_json({"name": call.name, "arguments": call.arguments}))
        pieces.markup(f"\n{CLOSE_CALL}")


def _results(pieces: _Pieces, message: Message) -> None:
    """Adds tool results. Each is a user turn to this model, which without a heading reads it as a new question."""
    for index, result in enumerate(part for part in message.parts if isinstance(part, ToolResult)):
        heading = "Error from" if result.is_error else "Result of"
        pieces.plain(("\n\n" if index else "") + f"{heading} {result.name}:\n{result.text}")
        if result.images:
            pieces.plain(f"\n[{len(result.images)} image(s) left out: you cannot see images.]")


@cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").strip()


def signature(tool: ToolSpec) -> str:
    root = tool.parameters
    arguments = _shape(root, root, ("#",)) if root.get("properties") or "$ref" in root else "{}"
    description = (
        f', "description": {as_json(" ".join(tool.description.split()))}' if tool.description else ""
    )
    return f'{{"name": {as_json(tool.name)}{description}, "parameters": {arguments}}}'


def resolve(reference: str, root: dict[str, Any]) -> Any:
    """Returns what a `$ref` within the same schema points at, or None."""
    head, *path = reference.split("/")
    node: Any = root if head == "#" else None
    for key in path:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _shape(schema: Any, root: dict[str, Any], inside: tuple[str, ...]) -> str:
    if not isinstance(schema, dict):
        return "any"
    if isinstance(reference := schema.get("$ref"), str):
        if reference in inside:
            return "object"
        return _shape(resolve(reference, root), root, (*inside, reference))
    if "const" in schema:
        return as_json(schema["const"])
    if "enum" in schema:
        return "|".join(map(as_json, schema["enum"]))
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return "|".join(_shape(option, root, inside) for option in options)
    if properties := schema.get("properties"):
        required = schema.get("required", ())
        fields = [
            f"{as_json(name)}: {_shape(field, root, inside)}{_notes(field, name in required)}"
            for name, field in properties.items()
        ]
        return f"{{{', '.join(fields)}}}"
    if items := schema.get("prefixItems"):
        return f"[{', '.join(_shape(item, root, inside) for item in items)}]"
    if schema.get("items"):
        return f"[{_shape(schema['items'], root, inside)}, ...]"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"{{string: {_shape(values, root, inside)}}}"
    kind = schema.get("type", "any")
    return "|".join(kind) if isinstance(kind, list) else str(kind)


def _notes(field: Any, required: bool) -> str:
    field = field if isinstance(field, dict) else {}
    notes = []
    if not required:
        default = field.get("default")
        notes.append("optional" if default in (None, "") else f"default {as_json(default)}")
    for part in (field, *field.get("anyOf", ())):
        if isinstance(part, dict):
            if name := part.get("format"):
                notes.append(_FORMATS.get(name, f"format {name}"))
            notes += [f"{key} {part[key]}" for key in (*_LIMITS, *_SIZES) if key in part]
    if description := field.get("description"):
        notes.append(" ".join(str(description).split()).removesuffix("."))
    return f" ({'; '.join(notes)})" if notes else ""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Transcript:
    def __init__(self, has_tools: bool) -> None:
        self.written = ""
        self._has_tools = has_tools
        self._passed = 0

    def add(self, delta: str, last: bool = False) -> str:
        """Returns the text that is now known not to be the start of a call."""
        self.written += delta
        end = self._text_end()
        if self._has_tools and not last and end == len(self.written):
            tag = self.written.rfind("<", self._passed)
            if tag >= 0 and OPEN_CALL.startswith(self.written[tag:]):
                end = tag
        text, self._passed = self.written[self._passed : end], end
        return text

    def is_looping(self) -> bool:
        """Tells whether the text repeats itself, which greedy decoding can do for ever.

        A standing penalty would also spoil repeats that are meant.
        """
        recent = self.written[-64:]
        previous = self.written.rfind(recent, 0, len(self.written) - 1)
        period = len(self.written) - len(recent) - previous
        span = max(_LOOP_CHARACTERS, period * _LOOP_TURNS)
        tail = self.written[-span:]
        return previous >= 0 and len(tail) == span and tail[period:] == tail[:-period]

    def parts(self, finished: bool = True, must_call: bool = False) -> tuple[Part, ...]:
        """Raises `ValueError` unless the calls are whole, and all that the model meant to make."""
        position = self._text_end()
        if not finished and self._has_tools and (must_call or position < len(self.written)):
            raise ValueError("the reply was cut among its calls")
        text = self.written[:position]
        parts: list[Part] = [Text(text)] if text.strip() else []
        while position < len(self.written):
            if not (opening := _OPENING.match(self.written, position)):
                raise ValueError("text follows a call")
            data, position = json.JSONDecoder(strict=False).raw_decode(self.written, opening.end())
            closing = _CLOSING.match(self.written, position)
            match data:
                case {"name": str(name), "arguments": dict(arguments)} if closing:
                    parts.append(ToolCall("", name, arguments))
                    position = closing.end()
                case _:
                    raise ValueError("a call is incomplete")
        return tuple(parts)

    def _text_end(self) -> int:
        start = self.written.find(OPEN_CALL, self._passed) if self._has_tools else -1
        return len(self.written) if start < 0 else start
