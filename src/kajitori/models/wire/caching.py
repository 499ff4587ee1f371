"""Says in each format's own terms what is worth caching: with breakpoints, or with a key."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kajitori.core.model import Epoch, Request
from kajitori.core.text import dump
from kajitori.models.wire.recipe import Recipe, call_id

Json = dict[str, Any]

_MOST_BREAKPOINTS = 4
_FIELD = "cache_control"
_KEY = re.compile(r".{1,64}")


@dataclass(frozen=True, slots=True)
class Allowance:
    """What `extra_body` leaves to us: how many breakpoints, and the lifetime that they must have."""

    count: int
    ttl: str | None

    @property
    def marker(self) -> Json:
        return {_FIELD: {"type": "ephemeral", **({"ttl": self.ttl} if self.ttl else {})}}


def takes_breakpoints(recipe: Recipe) -> bool:
    routed = recipe.dialect == "openrouter" and recipe.model.lstrip("~").startswith("anthropic/")
    return (recipe.wire == "anthropic" or routed) and "no_breakpoints" not in recipe.quirks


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


def mark_head(recipe: Recipe, body: Json, marker: Json) -> None:
    """Marks the end of the tools and instructions. Lists are replaced, since `extra_body` may own them."""
    if recipe.wire != "anthropic":
        body["messages"] = mark_items(recipe, body["messages"], marker) or body["messages"]
    elif name := next((name for name in ("system", "tools") if body.get(name)), None):
        *others, last = _blocks(body[name])
        body[name] = [*others, last if _FIELD in last else {**last, **marker}]


def mark_items(recipe: Recipe, items: list[Json], marker: Json) -> list[Json]:
    """The items with a breakpoint on the last block that may carry one, or none of them if no block may."""
    kinds = ("text", "image", "tool_use", "tool_result") if recipe.wire == "anthropic" else ("text",)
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


def key_field(recipe: Recipe, request: Request) -> bytes:
    """It follows the history, so that conversations which share an epoch also share its encoding."""
    if (
        request.cache is None
        or not request.cache.key
        or recipe.dialect not in ("openai", "azure")  # a server that imitates them may reject the field
        or "no_cache_key" in recipe.quirks
        or "prompt_cache_key" in (request.epoch.settings.extra_body or ())
    ):
        return b""
    return b',"prompt_cache_key":' + dump(call_id(request.cache.key, _KEY, 64))
