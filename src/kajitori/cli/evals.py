"""`kajitori eval`."""

from __future__ import annotations

import asyncio
import os
import time
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import Any

from kajitori import evals
from kajitori.cli import wording
from kajitori.cli.programs import program_for
from kajitori.cli.progress import Progress
from kajitori.cli.terminal import inert, say, show, show_bytes, show_json, show_table
from kajitori.core.errors import UsageError
from kajitori.core.events import Event, EventKind
from kajitori.core.model import Listener, ModelSettings
from kajitori.core.usage import Budget
from kajitori.evals import tables
from kajitori.evals.asserting import check_share, shortfalls
from kajitori.evals.baseline import read_baseline, worse_than
from kajitori.evals.results import Result
from kajitori.runtime.program import Runnable

_VERDICT = {"csv", "baseline", "save_baseline", "require"}
_TRIALS = {"model", "agent", "dir", "repeats", "jobs", "fresh", "temperature", "max_output_tokens"}
_TRIALS |= {"max_steps", "max_usd", "max_seconds"}
_FLAGS_OF = {
    "list": set[str](),
    "add": {"cases", "expected"},
    "show": _VERDICT,
    "suite": {"csv", "require", "judge", "archive", "labels"},
    "rescore": {"cases", "judge", *_VERDICT},
    "cases": {"judge", *_VERDICT, *_TRIALS},
}


class _Shown(Listener):
    def __init__(self, *, quiet: bool) -> None:
        self.bar = Progress(quiet=quiet, as_json=True)

    def notice(self, text: str) -> None:
        self._tell("notice", text=text)

    def progress(self, what: str, done: int, total: int, unit: str) -> None:
        self._tell("progress", what=what, done=done, total=total, unit=unit)

    def _tell(self, kind: EventKind, **data: Any) -> None:
        self.bar(Event("", 0, kind, "", time.time(), data))


async def eval_(arguments: Namespace) -> int:
    mode = _mode(arguments)
    if mode == "list":
        return await _list(arguments)
    if mode == "add":
        fields = await evals.add_case(arguments.add, arguments.cases, expected=arguments.expected)
        show_json(fields) if arguments.json else show(f"Added case {fields['id']} to {arguments.cases}.")
        return 0
    baseline = read_baseline(arguments.baseline) if arguments.baseline else None
    required = arguments.require if arguments.require is not None else 1.0 if mode == "suite" else 0.0
    check_share(required)
    _check_writable(arguments.save_baseline, arguments.cases)
    listener = _Shown(quiet=arguments.quiet)
    try:
        result = await _result(mode, arguments, listener)
    except asyncio.CancelledError:
        listener.notice("Interrupted. The same command goes on from here.")
        raise
    finally:
        listener.bar.clear()
    regressions = worse_than(result, baseline) if baseline else []
    problems = [*shortfalls(result, required), *(f"Regression: {each}" for each in regressions)]
    _print(result, arguments, {"regressions": regressions, "problems": problems})
    for line in problems:
        say(line)
    if baseline and not regressions:
        say(f"No regression from {arguments.baseline}.")
    if arguments.save_baseline and problems:
        say(f"{arguments.save_baseline} was not written.")
    elif arguments.save_baseline:
        evals.save_baseline(result, arguments.save_baseline)
        say(f"Wrote {arguments.save_baseline}")
        if failing := sum(rate == 0 for name in result.variants for rate in result.rates(name).values()):
            say(f"Cases that never passed, and that it therefore does not protect: {failing:,}.")
    return 1 if problems else 0


def _mode(arguments: Namespace) -> str:
    """Refuses a flag that would do nothing."""
    known = set(_FLAGS_OF).union(*_FLAGS_OF.values())
    given = {name for name in known if (value := getattr(arguments, name)) is not None and value is not False}
    mode = next((name for name in _FLAGS_OF if name in given), None)
    if mode is None or ("cases" in _FLAGS_OF[mode] and "cases" not in given):
        raise UsageError("Name a file of cases, as in: kajitori eval cases.yaml --model local")
    if idle := sorted(given - {mode} - _FLAGS_OF[mode]):
        one, other = (
            "a file of cases" if name == "cases" else f"--{name.replace('_', '-')}"
            for name in (idle[0], mode)
        )
        raise UsageError(f"There is no use for {one} with {other}. Leave one out.")
    if arguments.cases in ("digest", "research", "mail"):
        raise UsageError(f"For that agent's suite, write: kajitori eval --suite {arguments.cases}")
    if arguments.json and arguments.csv:
        raise UsageError("--json and --csv disagree. Leave one out.")
    return mode


def _check_writable(name: str | None, cases: str | None) -> None:
    if name is None:
        return
    path = Path(name).expanduser().absolute()
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(
            f"Cannot write {name}: it is a folder, or its folder does not exist or is read-only."
        )
    if cases and path.resolve() == Path(cases).expanduser().resolve():
        raise UsageError(f"{name} holds the cases. Give the baseline another name.")


async def _result(mode: str, arguments: Namespace, listener: Listener) -> Result:
    if mode == "show":
        return await evals.load(arguments.show)
    if mode == "suite":
        return await _suite(arguments, listener)
    if mode == "rescore":
        return await evals.rescore(
            arguments.cases, arguments.rescore, judge=arguments.judge, listener=listener
        )
    limits = {name: getattr(arguments, f"max_{name}") for name in ("steps", "usd", "seconds")}
    limits = {name: value for name, value in limits.items() if value is not None}
    settings = ModelSettings(arguments.temperature, arguments.max_output_tokens)
    return await evals.evaluate(
        arguments.cases,
        _agents(arguments.agent),
        models=arguments.model or (),
        repeats=1 if arguments.repeats is None else arguments.repeats,
        jobs=1 if arguments.jobs is None else arguments.jobs,
        judge=arguments.judge,
        folder=arguments.dir,
        fresh=arguments.fresh,
        budget=Budget(**limits) if limits else None,
        settings=settings if settings.to_data() else None,
        listener=listener,
    )


def _agents(specs: list[str] | None) -> dict[str, Runnable[Any]] | None:
    """By their own names, unless two have the same."""
    if not specs:
        return None
    if len(set(specs)) < len(specs):
        raise UsageError("The same --agent is given twice. To run it more often, use --repeats.")
    programs = [program_for(spec, None) for spec in specs]
    names = [program.name for program in programs]
    return dict(zip(names if len(set(names)) == len(names) else specs, programs, strict=True))


async def _suite(arguments: Namespace, listener: Listener) -> Result:
    if arguments.suite == "digest":
        from kajitori.apps.digest.suite import digest_suite

        archive = _archive(arguments.archive or "digest.yaml")
        return await digest_suite(archive, labels=arguments.labels, judge=arguments.judge, listener=listener)
    if arguments.archive or arguments.labels or arguments.judge:
        raise UsageError("--archive, --labels and --judge are for --suite digest. Leave them out.")
    if arguments.suite == "research":
        from kajitori.apps.research.suite import research_suite

        return await research_suite()
    from kajitori.apps.mail.suite import mail_suite

    return await mail_suite()


def _archive(given: str) -> str:
    """A digest's configuration stands for its archive."""
    from kajitori.apps.digest import Config

    if "://" in given or Path(given).expanduser().is_dir():
        return given if "://" in given else str(Path(given).expanduser())
    if not Path(given).expanduser().exists():
        raise UsageError(f"There is no {given}. Name a digest's YAML file, or its archive, with --archive.")
    return str(Config.read(given).archive)


def _print(result: Result, arguments: Namespace, more: dict[str, Any]) -> None:
    if arguments.json:
        show_json({**result.to_data(), **more})
    elif arguments.csv:
        show_bytes(tables.to_csv(result).encode())
    else:
        for lines in filter(None, [tables.failures(result), tables.remarks(result)]):
            show(inert("\n".join(lines)) + "\n")
        for number, table in enumerate(tables.tables(result)):
            show("\n" * bool(number), end="")
            show_table(table)
    if not arguments.quiet:
        costs = [trial.usd for trial in result.trials if trial.seconds is not None]
        total = None if None in costs else sum(filter(None, costs))
        spent = [f"their runs cost {wording.cost(total)}"] if costs else []
        spent += [f"the judge {result.judge} cost {wording.cost(result.judge_usd)}"] if result.judge else []
        say(", ".join([f"eval {result.id} {result.status}: {len(result.trials):,} trials", *spent]))


async def _list(arguments: Namespace) -> int:
    past = await evals.history()
    if arguments.json:
        show_json(past)
    elif not past:
        say("There is no eval yet. Try: kajitori eval cases.yaml")
    else:
        rows = [["ID", "WHEN", "NAME", "STATUS", "PASSED"]]
        for each in past:
            passed = ", ".join(f"{one['name']} {one['passed']}/{one['trials']}" for one in each["variants"])
            when = f"{datetime.fromisoformat(each['created_at']).astimezone():%Y-%m-%d %H:%M}"
            rows.append([each["id"], when, each["name"], each["status"], passed])
        show_table(rows)
    return 0
