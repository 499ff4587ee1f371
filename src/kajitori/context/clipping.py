"""The last resort, for a message that is too large by itself: cutting its middle out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kajitori.context.parts import Part
from kajitori.context.projection import Projection
from kajitori.context.summary import verbatim

_LEAST_CHARACTERS = 100


def clipping(projection: Projection, part: Part, tokens: int) -> dict[str, Any] | None:
    """The event that brings a part down to `tokens`, or as near as can be. None if it cannot shrink."""
    rules = verbatim(part.said, max(0, tokens) // 4)[0]
    characters = max(part.tokens * 4, _LEAST_CHARACTERS)
    while True:
        shown = part.clipped(characters).text
        lost = [rule for rule in rules if rule not in shown]
        size = replace(part, message=part.clipped(characters, lost)).tokens
        if size <= tokens or characters == _LEAST_CHARACTERS:
            break
        characters = max(
            _LEAST_CHARACTERS, min(characters * 9 // 10, characters * max(0, tokens) * 2 // size)
        )
    if size >= part.tokens:
        return None
    from_end = next(n for n, other in enumerate(reversed(projection.parts), 1) if other is part)
    reason = f"{part.handle} was too large for the window"
    return {
        "from_end": from_end,
        "characters": characters,
        "rules": lost,
        "tokens": part.tokens - size,
        "reason": reason,
    }
