"""This module holds what an eval found: its trials, and the figures that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from statistics import fmean
from typing import Any, Literal

from kajitori.evals import statistics
from kajitori.evals.statistics import Interval


@dataclass(frozen=True, slots=True)
class Score:
    """A score is one check of one trial. `passed` is None if it could not be made, and `why` then says why not."""

    passed: bool | None
    why: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Lint:
    """This is a finding in a case's packet, without its words, which may quote the packet."""

    rule: str
    level: str
    line: int


@dataclass(frozen=True, slots=True)
class Trial:
    """A trial is one variant on one case, once.

    `status` is the run's, or else `refused` (by the packet's lint or an input guard) or `deleted`.
    `usd` is None if it is unknown, and `lint` is None if the case is no packet.
    """

    variant: str
    case: str
    repeat: int
    scores: tuple[Score, ...]
    run_id: str | None = None
    status: str = "completed"
    usd: float | None = None
    seconds: float | None = None
    tokens: int | None = None
    lint: tuple[Lint, ...] | None = None
    input: Any = None
    expected: Any = None
    output: Any = None
    record: str | None = field(default=None, repr=False)
    """The run in the journal that holds the words of its scores."""

    @property
    def passed(self) -> bool | None:
        """Is None if nothing failed and a check could not be made."""
        verdicts = [score.passed for score in self.scores]
        return False if False in verdicts else None if None in verdicts or not verdicts else True

    def to_data(self) -> dict[str, Any]:
        data = {name: value for name, value in asdict(self).items() if name != "record"}
        lint = None if self.lint is None else list(data["lint"])
        return {**data, "scores": list(data["scores"]), "lint": lint, "passed": self.passed}


@dataclass(frozen=True, slots=True)
class Figures:
    """These describe a variant. `usd` and `seconds` are for a trial; `clean` and `faulty` split packets by lint."""

    name: str
    trials: int
    passed: int
    errors: int
    unfinished: int
    quality: Interval | None
    scores: dict[str, Interval | None]
    usd: Interval | None
    seconds: Interval | None
    clean: Interval | None
    faulty: Interval | None


@dataclass(frozen=True, slots=True)
class Comparison:
    """A comparison is `variant` minus `against`, case by case. `better` and `worse` count cases."""

    variant: str
    against: str
    quality: Interval | None
    usd: Interval | None
    seconds: Interval | None
    better: int
    worse: int

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        sign = self.quality.sign if self.quality else 0
        return "better" if sign > 0 else "worse" if sign < 0 else "unclear"


@dataclass(frozen=True, slots=True)
class Result:
    """A result holds an eval's trials. An `unfinished` one is at work or was interrupted, and has only some."""

    id: str
    name: str
    created_at: datetime
    variants: tuple[str, ...]
    cases: tuple[str, ...]
    repeats: int = 1
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    status: Literal["unfinished", "completed"] = "completed"
    kind: Literal["cases", "suite"] = "cases"
    judge: str | None = None
    judge_usd: float | None = 0.0

    def figures(self, variant: str | None = None) -> Figures:
        """Returns a variant's figures, by default the first one's."""
        variant = variant or self.variants[0]
        own = self._of(variant)
        names = dict.fromkeys(score.name for trial in own for score in trial.scores)
        return Figures(
            name=variant,
            trials=len(own),
            passed=sum(trial.passed is True for trial in own),
            errors=sum(any(score.passed is None for score in trial.scores) for trial in own),
            unfinished=sum(trial.status != "completed" for trial in own),
            quality=_share(own),
            scores={name: _share(own, name) for name in names},
            usd=statistics.mean([*_costs(own).values()], least=0),
            seconds=statistics.mean([*_means(own, lambda trial: trial.seconds).values()], least=0),
            clean=_share(trial for trial in own if trial.lint == ()),
            faulty=_share(trial for trial in own if trial.lint),
        )

    def rates(self, variant: str) -> dict[str, float]:
        """Returns each case's share of repeats that passed, of those that could be scored."""
        return _means(self._of(variant), lambda trial: trial.passed)

    @property
    def comparisons(self) -> list[Comparison]:
        """Compares each variant with the first."""
        return [self._compare(variant, self.variants[0]) for variant in self.variants[1:]]

    def summary(self) -> dict[str, Any]:
        """Returns the eval as `history` lists it."""
        return {
            "id": self.id,
            "name": self.name,
            "kind": self.kind,
            "status": self.status,
            "created_at": self.created_at.isoformat(),
            "case_count": len(self.cases),
            "repeats": self.repeats,
            "judge": self.judge,
            "judge_usd": self.judge_usd,
            "variants": [asdict(self.figures(variant)) for variant in self.variants],
        }

    def to_data(self) -> dict[str, Any]:
        """Returns the eval as `--json` prints it."""
        trials = [trial.to_data() for trial in self.trials]
        told = {trial["case"]: trial for trial in reversed(trials) if trial["input"] is not None}
        linted = {trial["case"]: trial["lint"] for trial in trials}
        cases = [
            {
                "id": case,
                "input": told.get(case, {}).get("input"),
                "expected": told.get(case, {}).get("expected"),
                "lint": linted.get(case),
            }
            for case in self.cases
        ]
        comparisons = [{**asdict(each), "verdict": each.verdict} for each in self.comparisons]
        return {**self.summary(), "comparisons": comparisons, "cases": cases, "trials": trials}

    def _of(self, variant: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.variant == variant]

    def _compare(self, variant: str, against: str) -> Comparison:
        own, other = self._of(variant), self._of(against)
        quality = differences(self.rates(variant), self.rates(against))
        seconds = differences(*(_means(each, lambda trial: trial.seconds) for each in (own, other)))
        return Comparison(
            variant,
            against,
            statistics.share_difference(quality),
            statistics.mean(differences(_costs(own), _costs(other))),
            statistics.mean(seconds),
            better=sum(each > 0 for each in quality),
            worse=sum(each < 0 for each in quality),
        )


def differences(own: dict[str, float], other: dict[str, float]) -> list[float]:
    """Subtracts the rates of the cases that both have."""
    return [value - other[case] for case, value in own.items() if case in other]


def _by_case(trials: Iterable[Trial], measure: Callable[[Trial], float | None]) -> dict[str, list[float]]:
    cases: dict[str, list[float]] = {}
    for trial in trials:
        if (value := measure(trial)) is not None:
            cases.setdefault(trial.case, []).append(float(value))
    return cases


def _means(trials: Iterable[Trial], measure: Callable[[Trial], float | None]) -> dict[str, float]:
    return {case: fmean(values) for case, values in _by_case(trials, measure).items()}


def _costs(trials: list[Trial]) -> dict[str, float]:
    """Returns nothing if any run's cost is unknown: the mean of the rest would pass for the whole."""
    is_unknown = any(trial.usd is None and trial.seconds is not None for trial in trials)
    return {} if is_unknown else _means(trials, lambda trial: trial.usd)


def _share(trials: Iterable[Trial], scorer: str | None = None) -> Interval | None:
    def verdict(trial: Trial) -> bool | None:
        if scorer is None:
            return trial.passed
        return next((score.passed for score in trial.scores if score.name == scorer), None)

    return statistics.share([*_by_case(trials, verdict).values()])
