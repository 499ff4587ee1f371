"""This module sums tokens and dollars."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from kajitori.apps.logs.records import Call
from kajitori.models import Rates, rates

FIELDS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Prices:
    """Prices are list prices as they stood in the hour of each call. A look-up is slow, so each is remembered."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, float, str, float], Rates | None] = {}

    def of(self, call: Call, above: float = -1) -> Rates | None:
        key = (call.model, call.time // 3600, call.tier, above)
        if key not in self._known:
            at = datetime.fromtimestamp(call.time, UTC)
            self._known[key] = rates(call.model, at=at, prompt_tokens=int(above) + 1, tier=call.tier)
        found = self._known[key]
        return self.of(call, found.up_to) if found and call.prompt > found.up_to else found


@dataclass(slots=True)
class Spending:
    """Spending is the tokens and cost of some model calls.

    The four counts do not overlap. `cost_usd` and `saved_usd` are None if any part of them is unknown.
    """

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    known_cost_usd: float = 0.0
    unpriced_calls: int = 0
    saved_usd: float | None = 0.0
    """What the same prompts would have cost with no cache, less what they did."""

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens

    @property
    def cost_usd(self) -> float | None:
        return None if self.unpriced_calls else self.known_cost_usd

    @property
    def cache_ratio(self) -> float | None:
        """Returns cache reads over raw input."""
        return self.cache_read_input_tokens / self.input_tokens if self.input_tokens else None

    def to_data(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in ("calls", *FIELDS, "unpriced_calls")}
        for name in ("cache_ratio", "cost_usd", "known_cost_usd", "saved_usd"):
            value = getattr(self, name)
            data[name] = value and round(value, 6)
        return data


def weight(spending: Spending) -> tuple[float, int]:
    return spending.known_cost_usd, spending.tokens


def total(parts: Iterable[Spending]) -> Spending:
    whole = Spending()
    for part in parts:
        whole.calls += part.calls
        whole.input_tokens += part.input_tokens
        whole.output_tokens += part.output_tokens
        whole.cache_creation_input_tokens += part.cache_creation_input_tokens
        whole.cache_read_input_tokens += part.cache_read_input_tokens
        whole.known_cost_usd += part.known_cost_usd
        whole.unpriced_calls += part.unpriced_calls
        if whole.saved_usd is not None:
            whole.saved_usd = None if part.saved_usd is None else whole.saved_usd + part.saved_usd
    return whole


def spending_of(calls: list[Call], listed: Rates | None) -> tuple[Spending, list[float]]:
    """Returns the sum of calls that have the same rates, and the list price of each of its four counts."""
    fresh = output = written = for_an_hour = read = 0
    for call in calls:
        fresh += call.input
        output += call.output
        written += call.cache_write
        for_an_hour += call.cache_write_1h
        read += call.cache_read
    spent = Spending(len(calls), fresh, output, written, read)
    parts = [0.0] * len(FIELDS)
    if listed:
        writing = (written - for_an_hour) * listed.cache_write + for_an_hour * listed.cache_write_1h
        millionths = (fresh * listed.input, output * listed.output, writing, read * listed.cache_read)
        parts = [each / 1e6 for each in millionths]
        spent.saved_usd = (written + read) * listed.input / 1e6 - parts[2] - parts[3]
    if calls[0].usd == "by list":
        spent.known_cost_usd, spent.unpriced_calls = sum(parts), 0 if listed else len(calls)
    else:  # our own journal has what was charged
        spent.known_cost_usd = sum(call.usd for call in calls if isinstance(call.usd, float))
        spent.unpriced_calls = sum(call.usd == "unknown" for call in calls)
    if (spent.unpriced_calls or not listed) and (written or read) and spent.cost_usd != 0:
        spent.saved_usd = None
    return spent, parts
