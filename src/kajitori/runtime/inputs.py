"""This module checks what a caller hands to a run, before anything is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kajitori.context.handoff import Handoff
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import Image, Message, Text
from kajitori.core.text import mend
from kajitori.core.tools import Labelled

Item = str | Image | Handoff | Labelled
Input = Item | Sequence[Item]
MAX_INPUT_CHARACTERS = 10_000_000
MAX_INPUT_IMAGES = 100


def to_message(given: Input) -> Message:
    parts: list[Text | Image] = []
    for item in _items(given):
        item = item.value if isinstance(item, Labelled) else item
        item = item.to_markdown() if isinstance(item, Handoff) else item
        if not isinstance(item, str | Image):
            raise UsageError(
                f"Input is a string, an Image, a Handoff or a list of those; got {type(item).__name__}."
            )
        if isinstance(item, Image) or item.strip():
            parts.append(
                Text(("\n\n" if parts and isinstance(parts[-1], Text) else "") + mend(item))
                if isinstance(item, str)
                else item
            )
    if not parts:
        raise UsageError("The input is empty. Say what the agent should do.")
    if sum(len(part.text) for part in parts if isinstance(part, Text)) > MAX_INPUT_CHARACTERS:
        raise UsageError(f"Input may have {MAX_INPUT_CHARACTERS:,} characters at most. Let a tool read it.")
    if sum(isinstance(part, Image) for part in parts) > MAX_INPUT_IMAGES:
        raise UsageError(f"Input may have {MAX_INPUT_IMAGES} images at most.")
    return Message("user", tuple(parts))


def labels_of(given: Input) -> list[Label]:
    labels = [Label("user")]
    for item in _items(given):
        labels += (
            item.labels if isinstance(item, Handoff) else [item.label] if isinstance(item, Labelled) else []
        )
    return labels


def untrusted_parts(given: Input) -> list[int]:
    """Returns the places of the untrusted parts in the input's message."""
    kept = [item for item in _items(given) if not _is_blank(item)]
    return [
        place for place, item in enumerate(kept) if any(each.trust == "untrusted" for each in labels_of(item))
    ]


def _is_blank(item: Item) -> bool:
    value = item.value if isinstance(item, Labelled) else item
    return isinstance(value, str) and not value.strip()


def own_words(given: Input) -> list[str] | None:
    """Returns what the user said, if the input also holds text that is someone else's."""
    words: list[str] = []
    for item in _items(given):
        item = item.value if isinstance(item, Labelled) and item.label.trust == "trusted" else item
        words += item.said if isinstance(item, Handoff) else [item] if isinstance(item, str) else []
    is_mixed = any(isinstance(item, Handoff | Labelled) for item in _items(given))
    return [text for text in words if text.strip()] if is_mixed else None


def _items(given: Input) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]
