"""This module finds where a provider's prompt cache can pay, whether pruning is worth breaking it, and what else broke
it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from kajitori.context.projection import Projection
from kajitori.core.model import Epoch, Profile
from kajitori.core.text import first_difference, shorten

_LOOKBACK_BLOCKS = 16  # Anthropic looks for an earlier entry only within 20 blocks of a breakpoint
_LEAST_PRUNED = 500
_COLD_SECONDS = 3_600


def cache_points(projection: Projection, profile: Profile) -> list[int]:
    """Returns the prefixes that outlast this request: the instructions, what pruning is done with, and the whole."""
    fixed = projection.instruction_tokens + projection.tool_tokens
    sizes = {
        0: fixed,
        projection.settled: fixed + projection.settled_tokens,
        len(projection.parts): projection.estimate,
    }
    if (
        projection.parts and projection.parts[0].kind == "log"
    ):  # which outlasts every epoch, and has the instructions before it
        logs = list(itertools.takewhile(lambda part: part.kind == "log", projection.parts))
        del sizes[0]
        sizes[len(logs)] = fixed + sum(part.tokens for part in logs)
    new = projection.parts[projection.sent :] if projection.sent else ()
    if sum([len(part.message.parts) for part in new]) > _LOOKBACK_BLOCKS:
        sizes[projection.sent] = projection.estimate - sum(part.tokens for part in new)
    return sorted([point for point, size in sizes.items() if size >= profile.cache_minimum])


def reason_to_prune(
    projection: Projection, profile: Profile, spare: int, steps_left: Callable[[], int] | None
) -> str | None:
    """Returns why to prune now, if it is time.

    Nobody knows how long a run will last, so this is rent or buy: pay once the rent has come to the price.
    """
    if spare < _LEAST_PRUNED:
        return None
    if not projection.sent:
        return "the cache was lost anyway"
    if time.time() - projection.sent_at > _COLD_SECONDS:
        return "the cache had expired" if profile.cache_read else None
    rewritten = projection.part_tokens - projection.settled_tokens - spare
    price = rewritten * (profile.cache_write - profile.cache_read)
    is_due = projection.carried * profile.cache_read >= price and profile.cache_read > 0
    if is_due and (steps_left is None or spare * profile.cache_read * steps_left() > price):
        return "carrying them had cost as much as writing the cache again"
    return None


def describe_change(before: Epoch, after: Epoch) -> str:
    changes = []
    if before.instructions != after.instructions:
        lines = itertools.zip_longest(
            before.instructions.split("\n"), after.instructions.split("\n"), fillvalue=""
        )
        old, new = next((pair for pair in lines if pair[0] != pair[1]), ("", ""))
        start = max(0, first_difference(old, new) - 30)
        changes.append(
            f"the instructions changed from {shorten(old[start:], 60)!r} to {shorten(new[start:], 60)!r}"
        )
    old_tools, new_tools = ({tool.name: tool for tool in epoch.tools} for epoch in (before, after))
    for verb, names in (
        ("added", [name for name in new_tools if name not in old_tools]),
        ("removed", [name for name in old_tools if name not in new_tools]),
        ("changed", [name for name, tool in new_tools.items() if old_tools.get(name, tool) != tool]),
    ):
        if names:
            changes.append(f"tools were {verb}: {shorten(', '.join(names), 120)}")
    return "; ".join(changes)
