"""This module computes 95% intervals. The case is the unit: its repeats are alike, so they are averaged first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

_Z = 1.959964
_T_BY_FREEDOM = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


@dataclass(frozen=True, slots=True)
class Interval:
    """`low` and `high` are None where a single case allows no interval."""

    value: float
    low: float | None
    high: float | None
    cases: int

    @property
    def sign(self) -> int:
        """Is 1 if all of it is above zero, -1 if all of it is below, and 0 otherwise."""
        if self.low is None or self.high is None:
            return 0
        return 1 if self.low > 0 else -1 if self.high < 0 else 0


def share(cases: Sequence[Sequence[float]]) -> Interval | None:
    """Returns the mean of each case's pass rate, with Wilson's interval at an effective sample size.

    That size is the number of cases if a case's repeats always agree, and nears the number of trials as
    they become independent.
    """
    if not cases:
        return None
    means, count = [fmean(case) for case in cases], len(cases)
    rate, size = fmean(means), float(count)
    if count > 1 and 0 < rate < 1:
        spread = variance(means) / count * (_t(count - 1) / _Z) ** 2
        trials = count**2 / sum(1 / len(case) for case in cases)  # fewer, where cases differ in size
        size = max(size, min(trials, rate * (1 - rate) / spread if spread else trials))
    centre = (rate + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * math.sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Interval(rate, max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half)), count)


def share_difference(differences: Sequence[float]) -> Interval | None:
    """Returns the mean difference, with Agresti and Min's two made-up pairs: half a win, half a loss and a tie.

    Without them, two variants that agree on every case would seem to be known to be equal.
    """
    if not differences:
        return None
    value, size = fmean(differences), len(differences) + 2
    centre = sum(differences) / size
    spread = (sum(each**2 for each in differences) + 1) / size - centre**2
    half = _t(size - 1) * math.sqrt(spread / size)
    low, high = max(-1.0, min(value, centre - half)), min(1.0, max(value, centre + half))
    return Interval(value, low, high, len(differences))


def mean(values: Sequence[float], *, least: float = -math.inf) -> Interval | None:
    """Returns Student's interval, for cost and latency and their paired differences."""
    if not values:
        return None
    value, count = fmean(values), len(values)
    if count == 1:
        return Interval(value, None, None, 1)
    half = _t(count - 1) * math.sqrt(variance(values) / count)
    return Interval(value, max(least, value - half), value + half, count)


def _t(freedom: int) -> float:
    """Returns Student's 97.5th percentile. From 5 degrees of freedom, this series is within 0.002 of it."""
    terms = (_Z, 2.372272, 2.822499, 2.555849, 1.589534)
    return _T_BY_FREEDOM.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))


@dataclass(frozen=True, slots=True)
class Tally:
    passed: int
    trials: int


def chance_of_drop(before: Tally, now: Tally) -> float:
    """Returns, by Fisher's exact test, how often chance alone would leave this few of a case's passes to `now`."""
    passed, trials = before.passed + now.passed, before.trials + now.trials
    ways = sum(
        math.comb(passed, few) * math.comb(trials - passed, now.trials - few) for few in range(now.passed + 1)
    )
    return ways / math.comb(trials, now.trials)


def has_dropped(cases: Sequence[tuple[Tally, Tally]]) -> bool:
    """Applies Cochran, Mantel and Haenszel's test to these very cases: here each repeat is evidence."""
    shortfall = spread = 0.0
    for before, now in cases:
        trials = before.trials + now.trials
        rate = (before.passed + now.passed) / trials
        shortfall += rate * now.trials - now.passed
        spread += rate * (1 - rate) * before.trials * now.trials / (trials - 1)
    return shortfall - 0.5 > _Z * math.sqrt(spread)
