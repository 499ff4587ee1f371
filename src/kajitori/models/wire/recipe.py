"""All that decides the bytes of a request apart from the request itself, and settings fitted to it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from kajitori.core.errors import UsageError
from kajitori.core.messages import Image, Message, Reasoning
from kajitori.core.model import Effort, ModelSettings
from kajitori.models.providers import WireName

# Journals rebuild old requests from recipes. A change to the bytes that any recipe gives needs a new number.
VERSION = 1

Quirk = Literal[
    "no_temperature",
    "reasons",  # takes a temperature only with reasoning off
    "no_effort",
    "no_effort_none",
    "no_effort_minimal",
    "no_effort_with_tools",
    "no_required",
    "no_tool_choice",
    "no_stream_options",
    "no_summary",
    "no_include",
    "no_reasoning_back",
    "bad_signature",  # one conversation's reasoning, not the model's trait
    "max_completion_tokens",
    "thinking_budget",
    "phases",
    "plain_schemas",
    "needs_signature",
    "needs_reasoning_content",
    "short_ids",
    "no_user_after_tool",
    "no_breakpoints",
    "no_cache_key",
]
_EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True)
class Recipe:
    """`name` is our model string and `model` the provider's own. `dialect` names the kind of server."""

    wire: WireName
    name: str
    model: str
    dialect: str
    quirks: frozenset[Quirk] = frozenset()
    output_limit: int | None = None

    @cached_property
    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"wire": self.wire, "version": VERSION, "name": self.name, "model": self.model}
        data |= {"dialect": self.dialect, "quirks": sorted(self.quirks), "output_limit": self.output_limit}
        return {name: value for name, value in data.items() if value}

    @cached_property
    def key(self) -> str:
        """For the `encoded` caches. A string remembers its hash, and this is looked up once per message."""
        return repr(self.data)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Recipe:
        if data.get("version") != VERSION or data.get("wire") not in get_args(WireName):
            raise UsageError(
                f"This request was written by renderer {data.get('wire')} {data.get('version')}, "
                "which this version of kajitori does not have. Upgrade kajitori to show it."
            )
        quirks = frozenset(data.get("quirks", ()))
        return cls(
            data["wire"], data["name"], data["model"], data["dialect"], quirks, data.get("output_limit")
        )

    def own_reasoning(self, message: Message) -> Iterator[Reasoning]:
        return (part for part in message.parts if isinstance(part, Reasoning) and self.returns(part))

    def returns(self, part: Reasoning) -> bool:
        """Whether this reasoning goes back: only to the model that made it, and only if that takes it."""
        if part.origin != self.name or not isinstance(part.data, dict) or "no_reasoning_back" in self.quirks:
            return False
        return not (part.signed and "bad_signature" in self.quirks)

    def fit(self, settings: ModelSettings, notes: list[str]) -> ModelSettings:
        """The nearest settings that the model accepts. Each change adds a line to `notes`."""
        effort, temperature, limit = (
            settings.reasoning_effort,
            settings.temperature,
            settings.max_output_tokens,
        )
        if effort and "no_effort" in self.quirks:
            notes.append("takes no reasoning_effort, so it was left out")
            effort = None
        elif effort and f"no_effort_{effort}" in self.quirks:
            effort = next(
                e for e in _EFFORTS[_EFFORTS.index(effort) :] if f"no_effort_{e}" not in self.quirks
            )
            notes.append(f"has no reasoning_effort {settings.reasoning_effort!r}, so {effort!r} was sent")
        if temperature is not None:
            temperature = float(temperature)
            if "no_temperature" in self.quirks or ("reasons" in self.quirks and effort != "none"):
                notes.append("takes no temperature, so it was left out")
                temperature = None
        if limit and self.output_limit and limit > self.output_limit:
            notes.append(
                f"writes {self.output_limit} tokens at most, so max_output_tokens was lowered to that"
            )
            limit = self.output_limit
        return replace(settings, temperature=temperature, max_output_tokens=limit, reasoning_effort=effort)


def call_id(given: str, allowed: re.Pattern[str], length: int = 24) -> str:
    """An id that the provider allows. Any other maps to the same one for a call and for its result."""
    if allowed.fullmatch(given):
        return given
    return hashlib.sha256(given.encode("utf-8", "surrogatepass")).hexdigest()[:length]


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"
