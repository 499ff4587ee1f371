"""This module defines what the logs show. Times are in ISO 8601, in the time zone of the analysis."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from kajitori.apps.logs.records import Skipped
from kajitori.apps.logs.spending import FIELDS, Spending, total, weight

By = Literal["day", "project", "model", "session"]
BREAKDOWNS: tuple[By, ...] = ("day", "project", "model", "session")
LONG_CONTEXT = 100_000  # tokens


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
    """That came before the next compaction, and so had it in their prompts."""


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
        """Days in order, and the others dearest first."""
        groups: dict[str, list[Spending]] = {}
        for cell in self.cells:
            groups.setdefault(getattr(cell, what), []).append(cell.spent)
        sums = {name: total(groups[name]) for name in sorted(groups)}
        if what == "day":
            return sums
        return dict(sorted(sums.items(), key=lambda item: weight(item[1]), reverse=True))
