"""This module counts what a run spends, and the most that it may spend."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from kajitori.core.errors import UsageError


@dataclass(frozen=True, slots=True)
class Usage:
    """`Usage` holds the tokens, dollars, calls and seconds that were spent. One normal form for every provider.

    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning.
    `usd` is None when any part of the price is unknown.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float | None = 0.0
    steps: int = 0
    tool_calls: int = 0
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
            self.steps + other.steps,
            self.tool_calls + other.tool_calls,
            self.seconds + other.seconds,
        )

    def to_data(self) -> dict[str, Any]:
        """Returns the fields that are not zero. `Usage(**data)` reads them back."""
        return {name: value for name in _USAGE_FIELDS if (value := getattr(self, name)) != 0}


_USAGE_FIELDS = tuple(each.name for each in fields(Usage))


class Tally:
    """`Tally` is a sum of usages that is added to in place, since a frozen one is slow to make at every step."""

    def __init__(self, start: Usage = Usage()) -> None:
        self.counts: dict[str, Any] = {name: getattr(start, name) for name in _USAGE_FIELDS}

    def add(self, amounts: Mapping[str, Any]) -> None:
        counts = self.counts
        for name, amount in amounts.items():
            counts[name] = None if amount is None or counts[name] is None else counts[name] + amount

    @property
    def usage(self) -> Usage:
        return Usage(**self.counts)


LIMITS = ("steps", "tool_calls", "tokens", "usd", "seconds")
_UNSAID: Any = object()


@dataclass(frozen=True, slots=True, init=False)
class Budget:
    """A budget limits a whole run, its sub-agents included. A step is one model call, and 50 are allowed by default.

    Given to `run` or `resume`, it changes only the limits that it names. None lifts a limit.
    """

    steps: int | None
    tool_calls: int | None
    tokens: int | None
    usd: float | None
    seconds: float | None
    _named: dict[str, float | None] = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        steps: int | None = _UNSAID,
        tool_calls: int | None = _UNSAID,
        tokens: int | None = _UNSAID,
        usd: float | None = _UNSAID,
        seconds: float | None = _UNSAID,
    ) -> None:
        given = zip(LIMITS, (steps, tool_calls, tokens, usd, seconds), strict=True)
        named = {limit: value for limit, value in given if value is not _UNSAID}
        for limit, value in named.items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(f"Budget {limit} must be a number, zero or more, or None; got {value!r}.")
        for name, setting in {**dict.fromkeys(LIMITS), "steps": 50, **named, "_named": named}.items():
            object.__setattr__(self, name, setting)

    def to_data(self) -> dict[str, Any]:
        return {limit: getattr(self, limit) for limit in LIMITS}

    def named_limits(self) -> dict[str, float | None]:
        """Returns only the limits that were passed to the constructor, without the defaults."""
        return dict(self._named)

    def changed(self, limits: Mapping[str, Any]) -> Budget:
        return Budget(**{**self.to_data(), **limits})
