"""This module writes an eval as rows of text: for a terminal, a failed assertion, or a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Callable

from kajitori.core.text import shorten
from kajitori.evals.answers import as_text
from kajitori.evals.results import Lint, Result, Trial
from kajitori.evals.statistics import Interval

Table = list[list[str]]
_COLUMNS = ("variant", "case", "repeat", "passed", "status", "run_id", "usd", "seconds", "tokens")
_MOST_FAILURES = 20


def tables(result: Result) -> list[Table]:
    """Returns the variants, their rates by scorer and by lint where those say more, and the comparisons."""
    figures = [result.figures(variant) for variant in result.variants]
    main = [["variant", "passed", "rate (95% interval)", "cost a trial", "seconds a trial"]]
    for each in figures:
        spent = [_mean(each.usd, _dollars), _mean(each.seconds, "{:.2f}".format)]
        unscored = sum(trial.variant == each.name and trial.passed is None for trial in result.trials)
        passed = f"{each.passed}/{each.trials - unscored}" + (f", {unscored} unscored" if unscored else "")
        main.append([each.name, passed, _percent(each.quality), *spent])
    found = [[row[:3] for row in main] if result.kind == "suite" else main]
    scorers = list(dict.fromkeys(name for each in figures for name in each.scores))
    parts = [[name, *(_percent(each.scores.get(name)) for each in figures)] for name in scorers]
    if len(parts) > 1:
        found.append([["check", *result.variants], *parts])
    if any(trial.lint is not None for trial in result.trials):
        clean, faulty = ([_counted(getattr(each, kind)) for each in figures] for kind in ("clean", "faulty"))
        found.append([["packet", *result.variants], ["clean", *clean], ["faulty", *faulty]])
    if result.comparisons:
        paired = [[f"against {result.variants[0]}", "rate, points", "cases", "cost", "seconds", "verdict"]]
        for pair in result.comparisons:
            points = _change(pair.quality, lambda value: f"{value * 100:+z.0f}")
            spent = [_change(pair.usd, _more_dollars), _change(pair.seconds, "{:+z.2f}".format)]
            paired.append(
                [pair.variant, points, f"{pair.better} up, {pair.worse} down", *spent, pair.verdict]
            )
        found.append(paired)
    return found


def failures(result: Result) -> list[str]:
    """Returns lines on the trials that did not pass, those that could not be scored first."""
    bad = [trial for trial in result.trials if not trial.passed or _has_error(trial)]
    bad.sort(key=lambda trial: not _has_error(trial))
    lines = [line for trial in bad[:_MOST_FAILURES] for line in _described(trial, result)]
    more = len(bad) - _MOST_FAILURES
    return [*lines, f"And {more:,} more."] if more > 0 else lines


def remarks(result: Result) -> list[str]:
    """Returns what a table of rates would hide."""
    lines = [caution] if (caution := judge_caution(result)) else []
    for variant in result.variants:
        own = [trial for trial in result.trials if trial.variant == variant]
        if ended := Counter(trial.status for trial in own if trial.status != "completed"):
            lines.append(
                f"{variant}: no answer in " + ", ".join(f"{n} {status}" for status, n in ended.items()) + "."
            )
        if errors := sum(map(_has_error, own)):
            lines.append(
                f"{variant}: in {errors} of the trials a check could not be made, and is not counted."
            )
    linted = {trial.case: trial.lint for trial in result.trials if trial.lint}
    lines += [f"{case}: lint: {_lint(findings)}" for case, findings in list(linted.items())[:20]]
    return lines


def judge_caution(result: Result) -> str | None:
    if (result.judge or "").partition("?")[0].partition("/")[0] != "local":
        return None
    return (
        f"The judge is {result.judge}, and a small local model's verdicts are often wrong. "
        "For scores that matter, name a stronger one with --judge, or judge= in Python."
    )


def to_csv(result: Result) -> str:
    """Returns a row for each trial, with a byte-order mark so that Excel reads it as UTF-8."""
    scorers = list(dict.fromkeys(score.name for trial in result.trials for score in trial.scores))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, [*_COLUMNS, *scorers, "lint", "why", "input", "output"]))
    for trial in result.trials:
        verdicts = {score.name: "error" if score.passed is None else score.passed for score in trial.scores}
        why = " ".join(dict.fromkeys(score.why for score in trial.scores if not score.passed))
        texts = ["" if value is None else as_text(value) for value in (trial.input, trial.output)]
        own = [getattr(trial, name) for name in _COLUMNS]
        writer.writerow(
            map(_inert, [*own, *map(verdicts.get, scorers), _lint(trial.lint or ()), why, *texts])
        )
    return "\ufeff" + file.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{cell}" if is_formula else cell


def _has_error(trial: Trial) -> bool:
    return any(score.passed is None for score in trial.scores)


def _described(trial: Trial, result: Result) -> list[str]:
    head = ["ERROR" if trial.passed is None else "FAIL", trial.case]
    head += [f"on {trial.variant}"] * (len(result.variants) > 1)
    head += [f"#{trial.repeat}"] * (result.repeats > 1 or result.kind == "suite")
    head += [f"[{trial.status}]"] * (trial.status != "completed")
    head += [f"(run {trial.run_id})"] * (trial.run_id not in (None, trial.case))
    said = {"input": trial.input, "output": trial.output, "lint": _lint(trial.lint or ())}
    lines = [
        f"  {name}: {shorten(as_text(value), 160)}" for name, value in said.items() if value not in (None, "")
    ]
    whys: dict[str, list[str]] = {}
    for score in trial.scores:
        if not score.passed:
            whys.setdefault(score.why or "It did not pass.", []).append(score.name)
    return [" ".join(head), *lines, *(f"  {', '.join(names)}: {why}" for why, names in whys.items())]


def _lint(findings: tuple[Lint, ...]) -> str:
    return ", ".join(f"{each.rule} ({each.level}, line {each.line})" for each in findings)


def _percent(share: Interval | None) -> str:
    return f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})" if share else "-"


def _counted(share: Interval | None) -> str:
    return f"{_percent(share)} of {share.cases}" if share else "-"


def _dollars(usd: float) -> str:
    digits = 6 if abs(usd) < 0.001 else 4
    return f"{'-' * (usd < 0)}${abs(usd):.{digits}f}" if round(usd, digits) else "$0"


def _more_dollars(usd: float) -> str:
    return "+" * (round(usd, 6) > 0) + _dollars(usd)


def _mean(found: Interval | None, written: Callable[[float], str]) -> str:
    return written(found.value) if found else "unknown"


def _change(found: Interval | None, written: Callable[[float], str]) -> str:
    if found is None or found.low is None or found.high is None or written(found.low) == written(found.high):
        return _mean(found, written)
    return f"{written(found.value)} ({written(found.low)} to {written(found.high)})"
