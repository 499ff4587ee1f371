"""The sizes of the measures, and how their rounds become figures."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.command import Figures
from benchmarks.overhead.task import STEPS


@dataclass(frozen=True)
class Sizes:
    steps: int = STEPS
    long_steps: int = 1_000
    journal_steps: tuple[int, ...] = (0, 10, 100, 300, 1_000)
    concurrent_runs: int = 500
    concurrent_steps: int = 3
    latency: float = 0.2
    local_tokens: int = 48


SMOKE = Sizes(3, 8, (0, 2, 4), 4, 1, 0.01, 8)


def interleaved(names: Iterable[str], repeats: int) -> Iterator[str]:
    """Every name once a round, with every other round backwards, so that a drift favours nobody."""
    order = list(names)
    for _ in range(repeats):
        yield from order
        order.reverse()


def spread(name: str, values: Sequence[float]) -> Figures:
    """The median, and the distance between the quartiles if there is more than one value."""
    figures: Figures = {name: statistics.median(values)}
    if len(values) > 1:
        low, _, high = statistics.quantiles(values, n=4, method="inclusive")
        figures[f"{name}_iqr"] = high - low
    return figures


def ratio(name: str, ours: Sequence[float], theirs: Sequence[float]) -> Figures:
    """Taken within each round, where both met the same machine."""
    return spread(name, [one / other for one, other in zip(ours, theirs, strict=True)])


def ranked(names: Iterable[str], samples: Mapping[str, Sequence[float]]) -> list[str]:
    """Lowest median first."""
    return sorted(names, key=lambda name: statistics.median(samples[name]))
