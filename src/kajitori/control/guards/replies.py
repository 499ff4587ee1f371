"""Walks the places in a model's reply where text can be: its words, its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from kajitori.core.messages import Message, Part, Reasoning, Text, ToolCall
from kajitori.core.prompts import prompt

Words = Callable[[str], Awaitable[str]]
Value = Callable[[str, str], Awaitable[str]]
"""From an argument's value and the words that lead up to it to the value that is kept."""


async def rewritten(message: Message, words: Words, value: Value) -> Message:
    """The text parts are screened as one, as a stream shows them, so that a value cannot hide between two."""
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


async def map_values(item: Any, lead: str, value: Value) -> Any:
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
