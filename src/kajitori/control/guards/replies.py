"""This module takes guards to each place in a reply where text can be: its stream, words, reasoning and tool calls."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from kajitori.control.guards.spans import Span
from kajitori.core.messages import Message, Part, Reasoning, Text, ToolCall
from kajitori.core.prompts import prompt

Words = Callable[[str], Awaitable[str]]
Screen = Callable[[str, str], Awaitable[str]]
"""A screen takes a text and the words that lead up to it, and returns the text that goes on."""
_LOOK = 160  # more than a value that crosses a line break can need to become recognisable
_CONTEXT = 400
_BREAK = re.compile(r"\n|[。！？]|(?<![A-Za-z])[a-z]++[.!?] ")
_MAY_BREAK = re.compile(r"\n|[。！？]|[.!?] ")
_MAY_GO_ON = re.compile(r"\d|-----")


async def rewritten(message: Message, words: Words, value: Screen) -> Message:
    """Screens a reply. Its text parts go as one, as a stream shows them, so that a value cannot hide between two."""
    text = await words(message.text) if message.text else ""
    is_changed = text != message.text
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Text) and is_changed:
            parts += [Text(text)] if text.strip() else []
            text = ""
        elif isinstance(part, Reasoning) and part.text and (thought := await words(part.text)) != part.text:
            parts.append(Reasoning(thought, part.origin))  # the provider's own copy holds the old text
        elif isinstance(part, ToolCall):
            malformed = part.malformed and await value(part.malformed, "")
            parts.append(
                replace(part, arguments=await map_values(part.arguments, "", value), malformed=malformed)
            )
        else:
            parts.append(part)
    if not any(isinstance(part, Text | ToolCall) for part in parts):
        parts.append(Text(prompt(__file__, "emptied")))
    return Message(message.role, tuple(parts))


async def map_values(item: Any, lead: str, value: Screen) -> Any:
    if isinstance(item, dict):
        return {
            (key if key.isidentifier() and key.islower() and len(key) < 20 else await value(key, "")): (
                await map_values(each, f"{key}: ", value)
            )
            for key, each in item.items()
        }
    if isinstance(item, list):
        return [await map_values(each, lead, value) for each in item]
    if isinstance(item, str):
        return item and await value(item, lead)
    if isinstance(item, int) and not isinstance(item, bool):
        return item if (kept := await value(str(item), lead)) == str(item) else kept
    return item


class Whole:
    """This filter holds a stream back until it has ended, for a guard that has to see all of a text."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._held: list[str] = []

    async def feed(self, delta: str) -> str:
        self._held.append(delta)
        return ""

    async def close(self) -> str:
        return await self._screen("".join(self._held), "") if self._held else ""


class BySentence:
    """This filter passes a stream on by sentence, for rules that look only a little way around a value."""

    def __init__(self, find: Callable[[str], list[Span]], screen: Screen) -> None:
        self._find, self._screen = find, screen
        self._before = self._held = ""
        self._tried = 0

    async def feed(self, delta: str) -> str:
        self._held += delta
        # Trying less often as more is held keeps the work linear where no cut ever comes.
        if len(self._held) < self._tried * 9 // 8 - 100 or not _MAY_BREAK.search(
            self._held[-len(delta) - 1 :]
        ):
            return ""
        shown = await self._release(self._cut())
        self._tried = len(self._held)
        return shown

    async def close(self) -> str:
        return await self._release(len(self._held))

    def _cut(self) -> int:
        text, lead = self._before + self._held, len(self._before)
        cuts = [match.end() for match in _BREAK.finditer(text) if match.end() > lead]
        spans = self._find(text) if cuts else []
        for cut in reversed(cuts):
            if any(span.start < cut < span.end for span in spans):
                continue
            start = max(0, cut - _LOOK)
            is_open = _MAY_GO_ON.search(text, start, cut) or any(
                span.kind == "private_key" and start < span.end <= cut for span in spans
            )
            if not is_open or len(text) - cut >= _LOOK:
                return cut - lead
        return 0

    async def _release(self, size: int) -> str:
        text, before = self._held[:size], self._before
        self._held, self._before = self._held[size:], (before + text)[-_CONTEXT:]
        return await self._screen(text, before) if text else ""


class Chain:
    def __init__(self, filters: Sequence[BySentence]) -> None:
        self._filters = filters

    async def feed(self, delta: str) -> str:
        for each in self._filters:
            delta = delta and await each.feed(delta)
        return delta

    async def close(self) -> str:
        rest = ""
        for each in self._filters:
            rest = (rest and await each.feed(rest)) + await each.close()
        return rest
