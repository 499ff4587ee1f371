"""`kajitori eval` scores agents and models on cases, and compares them."""

from __future__ import annotations

import os
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori import apps
from kajitori.core.errors import UsageError
from kajitori.core.model import Listener, ModelSettings
from kajitori.core.usage import Budget
from kajitori.terminal import wording
from kajitori.terminal.console import inert, say, show, show_bytes, show_json, show_table
from kajitori.terminal.flags import Parser, count, set_handler
from kajitori.terminal.progress import Progress

if TYPE_CHECKING:
    from kajitori.evals.results import Result
    from kajitori.runtime.program import Program


_VERDICT = {"csv", "baseline", "save_baseline", "require"}
_TRIALS = {
    "model",
    "agent",
    "dir",
    "repeats",
    "jobs",
    "fresh",
    "temperature",
    "max_output_tokens",
    "max_steps",
    "max_usd",
    "max_seconds",
}
_FLAGS_OF = {
    "list": set[str](),
    "add": {"cases", "expected"},
    "show": _VERDICT,
    "suite": {"csv", "require", "judge", "archive", "labels"},
    "rescore": {"cases", "judge", *_VERDICT},
    "cases": {"judge", *_VERDICT, *_TRIALS},
}


def configure(command: Parser) -> None:
    set_handler(command, eval_)
    command.epilog = (
        "Tools run for real, and no approval is given. "
        "exit codes: 0 done, 1 a regression, a shortfall or a check that could not be made, 2 bad usage"
    )
    command.add_argument("cases", nargs="?", metavar="CASES", help="a YAML, JSON, JSONL or CSV file")
    command.add_argument("--csv", action="store_true", help="print a row for each trial")
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    trials = command.add_argument_group("trials")
    trials.add_argument("--model", action="append", help="a model to try; repeat it to compare several")
    trials.add_argument("--agent", action="append", metavar="FILE.py:NAME", help="the same, for agents")
    trials.add_argument("--dir", metavar="FOLDER", help="files that the agent may list, search and read")
    trials.add_argument("--repeats", type=count, metavar="N", help="runs of each case (default: 1)")
    trials.add_argument("--jobs", type=count, metavar="N", help="trials at once (default: 1)")
    trials.add_argument("--fresh", action="store_true", help="start anew, though this eval was interrupted")
    trials.add_argument("--temperature", type=float, metavar="T", help="from 0 to 2")
    trials.add_argument(
        "--max-output-tokens", type=count, metavar="N", help="of one reply, with its reasoning"
    )
    trials.add_argument("--max-steps", type=count, metavar="N", help="model calls in one trial (default: 50)")
    trials.add_argument("--max-usd", type=float, metavar="DOLLARS", help="for one trial")
    trials.add_argument("--max-seconds", type=float, metavar="S", help="for one trial")

    verdict = command.add_argument_group("scores")
    verdict.add_argument("--judge", metavar="MODEL", help="grades `rubric` and `faithful`")
    verdict.add_argument("--baseline", metavar="FILE", help="exit with 1 on a regression from this")
    verdict.add_argument("--save-baseline", metavar="FILE", help="write one, unless the exit code is 1")
    verdict.add_argument(
        "--require", type=float, metavar="SHARE", help="exit with 1 if less passes, as in 0.9"
    )

    instead = command.add_argument_group("instead of running cases").add_mutually_exclusive_group()
    instead.add_argument(
        "--rescore",
        nargs="?",
        const="",
        metavar="EVAL",
        help="score an eval's runs again (default: the latest)",
    )
    instead.add_argument("--add", metavar="RUN", help="append a past run to CASES")
    instead.add_argument("--suite", choices=apps.SUITES, help="check a ready agent's past work")
    instead.add_argument("--list", action="store_true", help="list past evals")
    instead.add_argument("--show", metavar="EVAL", help="print one again")

    more = command.add_argument_group("for those")
    more.add_argument("--expected", metavar="TEXT", help="--add: the right answer, if the run's is not")
    more.add_argument(
        "--archive", metavar="PATH", help="--suite digest: its archive or YAML file (default: digest.yaml)"
    )
    more.add_argument("--labels", metavar="FILE", help="--suite digest: the right category of each URL")


async def eval_(arguments: Namespace) -> int:
    import asyncio

    from kajitori import evals
    from kajitori.evals.baseline import check_share, read_baseline, shortfalls, worse_than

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
    listener = Progress(quiet=arguments.quiet, as_json=True)
    try:
        result = await _result(mode, arguments, listener)
    except asyncio.CancelledError:
        listener.notice("Interrupted. The same command goes on from here.")
        raise
    finally:
        listener.clear()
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
    if arguments.cases in apps.SUITES:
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
    from kajitori import evals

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


def _agents(specs: list[str] | None) -> dict[str, Program[Any]] | None:
    """Returns the agents by their own names, unless two have the same."""
    from kajitori.cli.programs import program_for

    if not specs:
        return None
    if len(set(specs)) < len(specs):
        raise UsageError("The same --agent is given twice. To run it more often, use --repeats.")
    programs = [program_for(spec, None) for spec in specs]
    names = [program.name for program in programs]
    return dict(zip(names if len(set(names)) == len(names) else specs, programs, strict=True))


async def _suite(arguments: Namespace, listener: Listener) -> Result:
    if arguments.suite != "digest" and (arguments.archive or arguments.labels or arguments.judge):
        raise UsageError("--archive, --labels and --judge are for --suite digest. Leave them out.")
    result: Result = await apps.command_of(arguments.suite).suite(arguments, listener)
    return result


def _print(result: Result, arguments: Namespace, more: dict[str, Any]) -> None:
    from kajitori.evals import tables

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
    from kajitori import evals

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
