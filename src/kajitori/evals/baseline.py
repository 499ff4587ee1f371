"""This module holds an eval to a pass rate, or to a baseline: each case's rate in an eval that was accepted."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from kajitori.core import saving
from kajitori.core.errors import UsageError
from kajitori.evals import statistics, tables
from kajitori.evals.results import Result, differences
from kajitori.evals.statistics import Tally
from kajitori.text import read_text

MAX_BYTES = 50_000_000
_CHANCE = 0.025  # of a false alarm from any one of the cases
_Path = str | os.PathLike[str]
_Rates = Annotated[dict[str, Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)]


class Baseline(BaseModel, frozen=True):
    version: Literal[1]
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    variants: Annotated[dict[str, _Rates], Field(min_length=1)]


def save_baseline(result: Result, path: _Path) -> None:
    """Writes an eval's pass rates to a file, for later ones to be held to.

    It holds the names of variants and the ids of cases, and no input or output.
    """
    if result.status != "completed" or any(trial.passed is None for trial in result.trials):
        raise UsageError(f"Some trials of eval {result.id} have no score, so it cannot be a baseline.")
    rates = {variant: result.rates(variant) for variant in result.variants}
    if hopeless := next((variant for variant, its in rates.items() if not any(its.values())), None):
        raise UsageError(f"No case passed on {hopeless}, so nothing could be a regression from this eval.")
    baseline = Baseline(version=1, repeats=result.repeats, variants=rates)
    content = json.dumps(baseline.model_dump(), ensure_ascii=False, indent=1, sort_keys=True) + "\n"
    try:
        saving.save_shared(Path(path).expanduser(), content.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def read_baseline(path: _Path) -> Baseline:
    try:
        return Baseline.model_validate_json(read_text(path, MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",) and first["type"] != "missing":
            raise UsageError(
                f"{path} is a baseline of another format. Upgrade kajitori, or save it anew."
            ) from None
        raise UsageError(f"{path} is no baseline: {first['msg']}. Make one with --save-baseline.") from None


def regressions(result: Result, baseline: _Path) -> list[str]:
    """Returns a sentence for each way in which the eval is worse than the baseline in that file.

    That is: a variant or a case is missing; a case that always passed now never does; or the pass rate of
    one case, or of all, has fallen by more than chance.
    """
    return worse_than(result, read_baseline(baseline))


def worse_than(result: Result, baseline: Baseline) -> list[str]:
    found = []
    for name, before in baseline.variants.items():
        # With one variant on each side, a change of model is the change that is being tested.
        variant = result.variants[0] if len(result.variants) == len(baseline.variants) == 1 else name
        if variant not in result.variants:
            found.append(f"{variant}: This variant is in the baseline, and was not run.")
            continue
        now = result.rates(variant)
        pairs = {
            case: (_tally(rate, baseline.repeats), _tally(now[case], result.repeats))
            for case, rate in before.items()
            if case in now
        }
        for case, rate in before.items():
            if case not in now:
                fate = "could not be scored" if case in result.cases else "is missing"
                found.append(f"{variant}: Case {case} is in the baseline, and {fate}.")
            elif rate == 1 and now[case] == 0:
                found.append(f"{variant}: Case {case} passed in the baseline, and now fails.")
            elif statistics.chance_of_drop(*pairs[case]) < _CHANCE / len(pairs):
                found.append(
                    f"{variant}: Case {case} fell from {rate:.0%} to {now[case]:.0%}, beyond chance."
                )
        change = statistics.share_difference(differences(now, before))
        if change and (change.sign < 0 or statistics.has_dropped([*pairs.values()])):
            found.append(f"{variant}: The pass rate fell by {-change.value * 100:.0f} points, beyond chance.")
    return found


def _tally(rate: float, repeats: int) -> Tally:
    return Tally(round(rate * repeats), repeats)


def assert_passes(result: Result, at_least: float | None = None, *, baseline: _Path | None = None) -> None:
    """Raises `AssertionError`, which names the trials at fault.

    Every variant must pass `at_least` that share: by default all, or none if there is a baseline to keep to.
    A check that could not be made fails it too.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    at_least = at_least if at_least is not None else 0.0 if baseline else 1.0
    if found := [*shortfalls(result, at_least), *(regressions(result, baseline) if baseline else ())]:
        raise AssertionError("\n".join([*found, "", *tables.failures(result), f"Eval {result.id}"]))


def shortfalls(result: Result, at_least: float) -> list[str]:
    check_share(at_least)
    found = [] if result.status == "completed" else ["The eval is unfinished."]
    for figures in map(result.figures, result.variants):
        if figures.errors:
            found.append(
                f"{figures.name}: {figures.errors} of {figures.trials} trials could not be fully scored."
            )
        if figures.trials and figures.unfinished == figures.trials:
            found.append(f"{figures.name}: No run completed.")
        elif figures.quality and round(figures.quality.value, 9) < at_least:
            found.append(f"{figures.name}: {figures.quality.value:.1%} passed, and {at_least:.1%} must.")
    return found


def check_share(share: float) -> None:
    if not 0 <= share <= 1:
        raise UsageError(f"The share that must pass is from 0 to 1, such as 0.9; got {share:g}.")
