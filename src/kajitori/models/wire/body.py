"""This module puts a request's body together, and marks in each format's own terms what is worth caching.

Each epoch and each message is encoded once, and after that only joined.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.messages import Message, Prefix
from kajitori.core.model import Epoch, Request
from kajitori.core.text import dump
from kajitori.models.wire import anthropic, chat, responses
from kajitori.models.wire.config import WireConfig, call_id

# A format's `head` ends with the list that its history goes in, and `encode` gives a message's items.
_FORMATS = {
    "chat": (chat.head, chat.encode, "messages"),
    "responses": (responses.head, responses.encode, "input"),
    "anthropic": (anthropic.head, anthropic.encode, "messages"),
}
Json = dict[str, Any]

_MOST_BREAKPOINTS = 4
_FIELD = "cache_control"
_KEY = re.compile(r".{1,64}")


class Body:
    """A body is left in its pieces, since one copy of a long history costs more than all the rest of a step."""

    __slots__ = ("_pieces", "_size")

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces, self._size = pieces, sum(map(len, pieces))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def chunks(self, size: int) -> Iterator[bytes]:
        """Yields chunks of this size on average. A message is never split."""
        count = max(1, len(self._pieces) * size // self._size)
        for start in range(0, len(self._pieces), count):
            yield b"".join(self._pieces[start : start + count])


def build(config: WireConfig, request: Request) -> tuple[Body, tuple[str, ...]]:
    """Returns the body, and a note on each setting that had to be changed."""
    key = config.key
    messages = request.messages
    points = request.cache.points if request.cache and takes_breakpoints(config) else ()
    if "no_user_after_tool" in config.quirks and config.wire == "chat":
        points = tuple(len([*chat.bridged(messages[:point])]) for point in points)
        messages = [*chat.bridged(messages)]
    pieces = _pieces(config, messages)
    marks_head = False
    if points:
        marked = _breakpoints(config, messages, points, allowance(request.epoch))
        marks_head = marked.pop(0, None) is not None
        for point, piece in marked.items():
            pieces[point - 1] = piece
    variant = anthropic.variant(config, request) if config.wire == "anthropic" else None
    head_key = (key, request.tool_choice, request.stream, variant, marks_head)
    if (head := request.epoch.encoded.get(head_key)) is None:
        head = request.epoch.encoded[head_key] = _head(config, request, marks_head)
    start, notes = head
    if start.endswith(b"[") and (first := next((at for at, x in enumerate(pieces) if x), None)) is not None:
        pieces[first] = pieces[first][1:]
    return Body([start, *pieces, b"]", key_field(config, request), b"}"]), notes


def _pieces(config: WireConfig, messages: Sequence[Message]) -> list[bytes]:
    """Encodes only the latest messages of a history. The rest are not new, and are not even looked at."""
    known = messages.encoded.setdefault(config.key, []) if isinstance(messages, Prefix) else []
    for message in messages[len(known) :]:
        known.append(message.encoded.get(config.key) or _encode(config, message))
    return known[: len(messages)]


def _breakpoints(
    config: WireConfig, messages: Sequence[Message], points: Sequence[int], allowed: Allowance
) -> dict[int, bytes]:
    """Returns where each point lands, with the marked piece that ends there. The longest prefixes come first."""
    marked: dict[int, bytes] = {}
    for point in reversed(points):
        if len(marked) == allowed.count:
            break
        point, piece = min(point, len(messages)), b""
        while point > 0 and not (piece := _marked(config, messages[point - 1], allowed)):
            point -= 1
        marked[point] = piece
    return marked


def _head(config: WireConfig, request: Request, marked: bool) -> tuple[bytes, tuple[str, ...]]:
    make, _, history = _FORMATS[config.wire]
    notes: list[str] = []
    body = _merge(make(config, request, notes), request.epoch.settings.sent_extra_body())
    try:
        body[history] = list(body.pop(history))
        if marked:
            mark_head(config, body, allowance(request.epoch).marker)
        return dump(body)[:-2], tuple(notes)
    except TypeError as error:
        raise UsageError(f"extra_body must be plain JSON data: {error}.") from None


def _merge(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in extra.items():
        if isinstance(value, Mapping):
            value = _merge(known if isinstance(known := body.get(name), dict) else {}, value)
        body[name] = value
    return body


def _encode(config: WireConfig, message: Message) -> bytes:
    piece = message.encoded[config.key] = _piece(_FORMATS[config.wire][1](config, message))
    return piece


def _marked(config: WireConfig, message: Message, allowed: Allowance) -> bytes:
    """Returns the message with a breakpoint, or nothing if it cannot carry one."""
    piece: bytes | None = message.encoded.get(key := (config.key, allowed.ttl))
    if piece is None:
        items = _FORMATS[config.wire][1](config, message)
        piece = message.encoded[key] = _piece(mark_items(config, items, allowed.marker))
    return piece


def _piece(items: list[dict[str, Any]]) -> bytes:
    """Returns a message's items, each after a comma."""
    return b"," + dump(items)[1:-1] if items else b""


@dataclass(frozen=True, slots=True)
class Allowance:
    """This says what `extra_body` leaves to us: how many breakpoints, and the lifetime that they must have."""

    count: int
    ttl: str | None

    @property
    def marker(self) -> Json:
        return {_FIELD: {"type": "ephemeral", **({"ttl": self.ttl} if self.ttl else {})}}


def takes_breakpoints(config: WireConfig) -> bool:
    routed = config.dialect == "openrouter" and config.model.lstrip("~").startswith("anthropic/")
    return (config.wire == "anthropic" or routed) and "no_breakpoints" not in config.quirks


def allowance(epoch: Epoch) -> Allowance:
    known: Allowance | None = epoch.encoded.get(Allowance)
    if known is None:
        extra = epoch.settings.extra_body or {}
        # One at the top level lands on the last block, and may not outlive any breakpoint before it.
        last = extra.get(_FIELD)
        ttl = str(last["ttl"]) if isinstance(last, Mapping) and last.get("ttl") else None
        known = epoch.encoded[Allowance] = Allowance(max(0, _MOST_BREAKPOINTS - _count(extra)), ttl)
    return known


def _count(data: Any) -> int:
    if isinstance(data, Mapping):
        own = isinstance(found := data.get(_FIELD), Mapping) and found.get("type") == "ephemeral"
        return own + sum(map(_count, data.values()))
    return sum(map(_count, data)) if isinstance(data, list | tuple) else 0


def mark_head(config: WireConfig, body: Json, marker: Json) -> None:
    """Marks the end of the tools and instructions. Lists are replaced, since `extra_body` may own them."""
    if config.wire != "anthropic":
        body["messages"] = mark_items(config, body["messages"], marker) or body["messages"]
    elif name := next((name for name in ("system", "tools") if body.get(name)), None):
        *others, last = _blocks(body[name])
        body[name] = [*others, last if _FIELD in last else {**last, **marker}]


def mark_items(config: WireConfig, items: list[Json], marker: Json) -> list[Json]:
    """Returns the items with a breakpoint on the last block that may carry one, or none of them if no block may."""
    kinds = ("text", "image", "tool_use", "tool_result") if config.wire == "anthropic" else ("text",)
    for at in reversed(range(len(items))):
        blocks = _blocks(items[at].get("content"))
        for position in reversed(range(len(blocks))):
            if blocks[position].get("type") in kinds:
                if _FIELD not in blocks[position]:
                    blocks[position] = {**blocks[position], **marker}
                return [*items[:at], {**items[at], "content": blocks}, *items[at + 1 :]]
    return []


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else [*(content or ())]


def key_field(config: WireConfig, request: Request) -> bytes:
    """Returns the cache key's field. It follows the history, so conversations in one epoch share its encoding."""
    if (
        request.cache is None
        or not request.cache.key
        or config.dialect not in ("openai", "azure")  # a server that imitates them may reject the field
        or "no_cache_key" in config.quirks
        or "prompt_cache_key" in (request.epoch.settings.extra_body or ())
    ):
        return b""
    return b',"prompt_cache_key":' + dump(call_id(request.cache.key, _KEY, 64))
