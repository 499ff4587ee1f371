"""This module finds the faults in a request's history that make real providers answer 400."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


class _Calls:
    """`_Calls` holds the calls that still wait for a result."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._seen: set[str] = set()

    def made(self, id: str) -> Iterator[str]:
        if not id or id in self._seen:
            yield f"Tool call ids must be unique and not empty; got {id!r}."
        self._seen.add(id)
        self._waiting.append(id)

    def answered(self, id: str) -> Iterator[str]:
        if id in self._waiting:
            self._waiting.remove(id)
        else:
            yield f"The tool result {id!r} answers no call in the message before it."

    def closed(self) -> Iterator[str]:
        if self._waiting:
            yield f"The tool call {self._waiting[0]!r} is not followed by its result."


def _empty(content: Any) -> Iterator[str]:
    if not content:
        yield "A message must not be empty."
    for block in content if isinstance(content, list) else ():
        if block.get("type") in ("text", "input_text", "output_text") and not block["text"]:
            yield "A text block must not be empty."


def chat(body: Json) -> Iterator[str]:
    calls = _Calls()
    yield from _empty(body["messages"])
    if "tool_choice" in body and not body.get("tools"):
        yield "A tool choice needs a list of tools."
    for message in body["messages"]:
        if message["role"] == "tool":
            yield from calls.answered(message["tool_call_id"])
            continue
        yield from calls.closed()
        yield from _empty(message.get("content") or message.get("tool_calls"))
        for call in message.get("tool_calls") or ():
            yield from calls.made(call["id"])
    yield from calls.closed()


def responses(body: Json) -> Iterator[str]:
    calls = _Calls()
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    yield from _empty(items)
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
        kind = item.get("type", "message")
        if kind == "function_call":
            yield from calls.made(item["call_id"])
        elif kind == "function_call_output":
            yield from calls.answered(item["call_id"])
        elif kind == "reasoning" and following.get("role") == "user":
            yield "A reasoning item must be followed by what it led to."
        elif kind == "message":
            yield from _empty(item["content"])
            if item["role"] != "assistant":
                yield from calls.closed()
    yield from calls.closed()


def anthropic(body: Json) -> Iterator[str]:
    calls = _Calls()
    yield from _empty(body["messages"])
    if "max_tokens" not in body:
        yield "max_tokens: Field required"
    for message in body["messages"]:
        content = message["content"]
        yield from _empty(content)
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_result":
                yield from calls.answered(block["tool_use_id"])
            elif block["type"] == "tool_use":
                yield from calls.made(block["id"])
            elif block["type"] == "text" and not block["text"].strip():
                yield "A text block must hold more than white space."
            elif block["type"] == "thinking" and not block.get("signature"):
                yield "A thinking block must have its signature."
            elif message["role"] == "user":
                yield from calls.closed()
        if message["role"] == "user":
            yield from calls.closed()
    yield from calls.closed()
