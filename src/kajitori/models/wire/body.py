"""Puts a request's body together. Each epoch and each message is encoded once, and after that only joined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.messages import Message, Prefix
from kajitori.core.model import Request
from kajitori.core.text import dump
from kajitori.models.wire import anthropic, caching, chat, responses
from kajitori.models.wire.recipe import Recipe

# A format's `head` ends with the list that its history goes in, and `encode` gives a message's items.
_FORMATS = {
    "chat": (chat.head, chat.encode, "messages"),
    "responses": (responses.head, responses.encode, "input"),
    "anthropic": (anthropic.head, anthropic.encode, "messages"),
}


class Body:
    """Left in its pieces, since one copy of a long history costs more than all the rest of a step."""

    __slots__ = ("_pieces", "_size")

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces, self._size = pieces, sum(map(len, pieces))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def chunks(self, size: int) -> Iterator[bytes]:
        """Of this size on average. A message is never split."""
        count = max(1, len(self._pieces) * size // self._size)
        for start in range(0, len(self._pieces), count):
            yield b"".join(self._pieces[start : start + count])


def build(recipe: Recipe, request: Request) -> tuple[Body, tuple[str, ...]]:
    """The body, and a note on each setting that had to be changed."""
    key = recipe.key
    messages = request.messages
    points = request.cache.points if request.cache and caching.takes_breakpoints(recipe) else ()
    if "no_user_after_tool" in recipe.quirks and recipe.wire == "chat":
        points = tuple(len([*chat.bridged(messages[:point])]) for point in points)
        messages = [*chat.bridged(messages)]
    pieces = _pieces(recipe, messages)
    marks_head = False
    if points:
        marked = _breakpoints(recipe, messages, points, caching.allowance(request.epoch))
        marks_head = marked.pop(0, None) is not None
        for point, piece in marked.items():
            pieces[point - 1] = piece
    variant = anthropic.variant(recipe, request) if recipe.wire == "anthropic" else None
    head_key = (key, request.tool_choice, request.stream, variant, marks_head)
    if (head := request.epoch.encoded.get(head_key)) is None:
        head = request.epoch.encoded[head_key] = _head(recipe, request, marks_head)
    start, notes = head
    if start.endswith(b"[") and (first := next((at for at, x in enumerate(pieces) if x), None)) is not None:
        pieces[first] = pieces[first][1:]
    return Body([start, *pieces, b"]", caching.key_field(recipe, request), b"}"]), notes


def _pieces(recipe: Recipe, messages: Sequence[Message]) -> list[bytes]:
    """Only the latest messages of a history are new, so the rest are not even looked at."""
    known = messages.encoded.setdefault(recipe.key, []) if isinstance(messages, Prefix) else []
    for message in messages[len(known) :]:
        known.append(message.encoded.get(recipe.key) or _encode(recipe, message))
    return known[: len(messages)]


def _breakpoints(
    recipe: Recipe, messages: Sequence[Message], points: Sequence[int], allowed: caching.Allowance
) -> dict[int, bytes]:
    """Where each point lands, with the marked piece that ends there. The longest prefixes come first."""
    marked: dict[int, bytes] = {}
    for point in reversed(points):
        if len(marked) == allowed.count:
            break
        point, piece = min(point, len(messages)), b""
        while point > 0 and not (piece := _marked(recipe, messages[point - 1], allowed)):
            point -= 1
        marked[point] = piece
    return marked


def _head(recipe: Recipe, request: Request, marked: bool) -> tuple[bytes, tuple[str, ...]]:
    make, _, history = _FORMATS[recipe.wire]
    notes: list[str] = []
    body = _merge(make(recipe, request, notes), request.epoch.settings.sent_extra_body())
    try:
        body[history] = list(body.pop(history))
        if marked:
            caching.mark_head(recipe, body, caching.allowance(request.epoch).marker)
        return dump(body)[:-2], tuple(notes)
    except TypeError as error:
        raise UsageError(f"extra_body must be plain JSON data: {error}.") from None


def _merge(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in extra.items():
        if isinstance(value, Mapping):
            value = _merge(known if isinstance(known := body.get(name), dict) else {}, value)
        body[name] = value
    return body


def _encode(recipe: Recipe, message: Message) -> bytes:
    piece = message.encoded[recipe.key] = _piece(_FORMATS[recipe.wire][1](recipe, message))
    return piece


def _marked(recipe: Recipe, message: Message, allowed: caching.Allowance) -> bytes:
    """The message with a breakpoint, or nothing if it cannot carry one."""
    piece: bytes | None = message.encoded.get(key := (recipe.key, allowed.ttl))
    if piece is None:
        items = _FORMATS[recipe.wire][1](recipe, message)
        piece = message.encoded[key] = _piece(caching.mark_items(recipe, items, allowed.marker))
    return piece


def _piece(items: list[dict[str, Any]]) -> bytes:
    """A message's items, each after a comma."""
    return b"," + dump(items)[1:-1] if items else b""
