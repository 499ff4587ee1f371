"""Puts a request's body together. Each epoch and each message is encoded once, and after that only joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.messages import Message
from kajitori.core.model import Request
from kajitori.core.text import dump
from kajitori.models.wire import anthropic, chat, responses
from kajitori.models.wire.recipe import Recipe

# A format's `head` ends with the list that its history goes in, and `encode` gives a message's items.
_FORMATS = {
    "chat": (chat.head, chat.encode, "messages"),
    "responses": (responses.head, responses.encode, "input"),
    "anthropic": (anthropic.head, anthropic.encode, "messages"),
}


def build(recipe: Recipe, request: Request) -> tuple[bytes, tuple[str, ...]]:
    """The body, and a note on each setting that had to be changed."""
    key = recipe.key
    variant = anthropic.variant(recipe, request) if recipe.wire == "anthropic" else None
    head_key = (key, request.tool_choice, request.stream, variant)
    if (head := request.epoch.encoded.get(head_key)) is None:
        head = request.epoch.encoded[head_key] = _head(recipe, request)
    start, notes = head
    messages: Iterable[Message] = request.messages
    if "no_user_after_tool" in recipe.quirks and recipe.wire == "chat":
        messages = chat.bridged(request.messages)
    pieces = [
        piece for message in messages if (piece := message.encoded.get(key) or _encode(recipe, message))
    ]
    if pieces and start.endswith(b"["):
        pieces[0] = pieces[0][1:]
    return b"".join([start, *pieces, b"]}"]), notes


def _head(recipe: Recipe, request: Request) -> tuple[bytes, tuple[str, ...]]:
    make, _, history = _FORMATS[recipe.wire]
    notes: list[str] = []
    body = _merge(make(recipe, request, notes), request.epoch.settings.extra_body or {})
    try:
        body[history] = list(body.pop(history))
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
    """The message's items, each after a comma."""
    items = _FORMATS[recipe.wire][1](recipe, message)
    piece = message.encoded[recipe.key] = b"," + dump(items)[1:-1] if items else b""
    return piece
