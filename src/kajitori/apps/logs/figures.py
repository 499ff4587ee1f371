"""This module defines and sums what the logs show. Times are in ISO 8601, in the time zone of the analysis."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from kajitori.apps.logs.records import Call, Skipped
from kajitori.models import Rates, rates

By = Literal["day", "project", "model", "session"]
BREAKDOWNS: tuple[By, ...] = ("day", "project", "model", "session")
LONG_CONTEXT = 100_000  # tokens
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


class Cell(NamedTuple):
    """A Cell is the finest grain, of which every breakdown is a sum. `agent` is empty for the main one."""

    day: str
    project: str
    session: str
    agent: str
    model: str
    spent: Spending


@dataclass(slots=True)
class ToolFigures:
    calls: int = 0
    errors: int = 0
    result_characters: int = 0


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    maximum: int


class SubAgent(NamedTuple):
    id: str
    type: str
    session: str
    spent: Spending


@dataclass(frozen=True, slots=True)
class Compaction:
    session: str
    agent: str
    time: str
    trigger: str
    after_call: int
    of_calls: int
    tokens_before: int | None
    tokens_after: int | None


@dataclass(frozen=True, slots=True)
class Leak:
    session: str
    time: str
    tool: str


@dataclass(frozen=True, slots=True, order=True)
class Result:
    characters: int
    tool: str
    session: str
    time: str
    later_calls: int
    """It counts the calls before the next compaction, which had the result in their prompts."""


class Growth(NamedTuple):
    """Growth is the size of the main agent's prompt at each call of a session."""

    session: str
    sizes: list[int]

    @property
    def per_call(self) -> int:
        """Returns the mean rise from one call to the next. A fall, as at a compaction, is left out."""
        rises = [after - before for before, after in pairwise(self.sizes) if after >= before]
        return round(sum(rises) / len(rises)) if rises else 0


@dataclass(slots=True)
class Waste:
    calls: int = 0
    tokens: int = 0
    usd: float = 0.0


@dataclass
class Figures:
    timezone: str
    files: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    list_cost: list[float] = field(default_factory=lambda: [0.0] * len(FIELDS))
    """The list price of each of the four counts, over the models that have one."""
    tools: dict[str, ToolFigures] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)
    turns: int = 0
    sub_agents: list[SubAgent] = field(default_factory=list)
    reminders: int = 0
    reminder_characters: int = 0
    compactions: list[Compaction] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    largest_results: list[Result] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)
    expired: Waste = field(default_factory=Waste)
    """Context that was written to the cache again after a pause, and what that cost above reading it."""
    long_context: Waste = field(default_factory=Waste)
    """The part of prompts beyond `LONG_CONTEXT`, at the price of a cache read."""

    @functools.cached_property
    def total(self) -> Spending:
        return total(cell.spent for cell in self.cells)

    def by(self, what: By) -> dict[str, Spending]:
        """Returns the sums by name: days in order, and the others dearest first."""
        groups: dict[str, list[Spending]] = {}
        for cell in self.cells:
            groups.setdefault(getattr(cell, what), []).append(cell.spent)
        sums = {name: total(groups[name]) for name in sorted(groups)}
        if what == "day":
            return sums
        return dict(sorted(sums.items(), key=lambda item: weight(item[1]), reverse=True))
