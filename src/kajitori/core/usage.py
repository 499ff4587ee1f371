"""What a run spends, and the most that it may spend."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class Usage:
    """One normal form for every provider.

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
        """The fields that are not zero. `Usage(**data)` reads them back."""
        return {name: value for name in _USAGE_FIELDS if (value := getattr(self, name)) != 0}


_USAGE_FIELDS = tuple(field.name for field in fields(Usage))


@dataclass(frozen=True, slots=True)
class Budget:
    """Limits on a whole run, its sub-agents included. None lifts a limit; a step is one model call."""

    steps: int | None = 50
    tool_calls: int | None = None
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        from kajitori.core.errors import UsageError  # errors imports this module

        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(
                    f"Budget {field.name} must be a number, zero or more, or None; got {value!r}."
                )
