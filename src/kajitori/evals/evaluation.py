"""This module runs an eval, takes an interrupted one over, or scores the runs of an earlier one again."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import filter as matching
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from filelock import FileLock, Timeout

from kajitori.control.packet.problems import nearest
from kajitori.core.errors import KajitoriError, RunNotFound, UsageError
from kajitori.core.model import Listener, Model, ModelSettings
from kajitori.core.own_files import OwnFiles
from kajitori.core.threads import in_thread
from kajitori.core.usage import Budget
from kajitori.defaults import current_runtime
from kajitori.evals import storage, tables
from kajitori.evals.case_files import CaseFile, Cases, read_cases
from kajitori.evals.cases import Case, digest
from kajitori.evals.judging import Judge
from kajitori.evals.results import Result, Trial
from kajitori.evals.scorers import unanswered
from kajitori.evals.trials import Task, run_trial, scored, task_of
from kajitori.evals.variants import Agents, Variant, variants_of
from kajitori.journal.journal import current_journal
from kajitori.models.local import LocalModel
from kajitori.runtime import entry, sync
from kajitori.runtime.program import ResumeOptions, check_options

MAX_REPEATS = 100
MAX_TRIALS = 100_000
MAX_JOBS = 64
RECORDED = "recorded"
_SAVE_EVERY = 5.0  # seconds, so that Studio shows an eval at work
_Work = Callable[[], Awaitable[Trial]]


class Options(TypedDict, total=False):
    models: Sequence[str | Model]
    """Each is a variant, and not a fallback."""
    repeats: int
    judge: str | Model | None
    """By default, the default model. A hosted model is not judged by the local one unless that is named."""
    folder: str | os.PathLike[str] | None
    """Files that the agent may list, search and read."""
    jobs: int
    """How many trials run at once."""
    fresh: bool
    """Start anew, even if the same eval was interrupted."""
    budget: Budget | None
    settings: ModelSettings | None
    deps: Any
    listener: Listener
    """Hears of progress and gets the notices, which are otherwise given as warnings."""


class _Warner(Listener):
    def notice(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


async def evaluate(cases: Cases, agents: Agents | None = None, **options: Unpack[Options]) -> Result:
    """Runs each case on each variant, and scores the runs. Tools run for real, and no approval is given.

    Raises `UsageError` for a mistake in the cases, before any model is called.
    """
    check_options(options, Options)
    entry.refuse_while_loading()
    if current_runtime().is_inside_a_run:
        raise UsageError(
            "An eval cannot run inside a run: its trials would share that run's memory and budget."
        )
    file, judge = read_cases(cases), Judge(options.get("judge"))
    repeats = _bounded_option(options, "repeats", MAX_REPEATS)
    jobs = _bounded_option(options, "jobs", MAX_JOBS)
    listener, folder = options.get("listener") or _Warner(), _folder(options.get("folder"))
    for notice in file.notices:
        listener.notice(notice)
    if past := sum(bool(case.run) for case in file.cases):
        if agents is not None or options.get("models") or repeats > 1 or past < len(file.cases):
            raise UsageError(
                "A case with `run` scores a past run as it is. Keep such cases in a file of their own, "
                "and give no agent, model or repeats."
            )
        work = [await _recorded(Task(case, None, None), judge) for case in file.cases]
        return await _run_trials(_empty_result(file, [RECORDED], 1, judge), "", work, judge, jobs, listener)

    shared = cast(ResumeOptions, {name: options.get(name) for name in ("budget", "settings", "deps")})
    variants = variants_of(agents, options.get("models") or (), file.instructions, shared)
    if (count := len(file.cases) * len(variants) * repeats) > MAX_TRIALS:
        raise UsageError(f"An eval has {MAX_TRIALS:,} trials at most; this one would have {count:,}.")
    if options.get("judge") is None:
        _refuse_weak_judge(judge, file.cases, variants)
    for variant in variants:
        current_runtime().check_start(variant.program, variant.options)
    tasks = [task_of(case, folder, file.folder, variants) for case in file.cases]
    for caution in _misspelt_tools(file.cases, variants):
        listener.notice(caution)
    plan = digest(file.name, file.folder, folder, [await variant.fingerprint() for variant in variants])
    earlier = None if options.get("fresh") else await _interrupted(plan, variants, tasks, listener)
    result = _empty_result(file, [variant.name for variant in variants], repeats, judge)
    with _claimed(result, earlier, listener) as result:
        await _load_models(variants, listener)
        # The variants take turns, so that a change in the machine's or a provider's load falls on all alike.
        work = [
            partial(run_trial, result.id, variant, task, repeat, judge)
            for repeat in range(1, repeats + 1)
            for task in tasks
            for variant in variants
        ]
        return await _run_trials(result, plan, work, judge, jobs, listener)


def evaluate_sync(cases: Cases, agents: Agents | None = None, **options: Unpack[Options]) -> Result:
    """Does what `evaluate` does, for code that is not async."""
    return sync.wait_for(evaluate(cases, agents, **options))


async def rescore(
    cases: Cases, id: str | None = None, *, judge: str | Model | None = None, listener: Listener | None = None
) -> Result:
    """Scores the runs of an earlier eval, by default the latest of these cases, with today's checks.

    No model is called, unless a `judge` is given for the verdicts that nobody has given yet.
    """
    file = read_cases(cases)
    for notice in file.notices:
        (listener or _Warner()).notice(notice)
    earlier = storage.find(id) if id else _latest(file.name)
    judging = Judge(judge) if judge else Judge.remembering(earlier.judge)
    by_case: dict[str, list[Trial]] = {}
    for trial in earlier.trials:
        by_case.setdefault(trial.case, []).append(trial)
    work: list[_Work] = []
    for case in file.cases:
        task, trials = task_of(case, None, file.folder, []), by_case.get(case.id, [])
        is_same = all(_is_of(task, trial) for trial in trials)
        if not trials or not is_same:
            raise UsageError(f"{case.place}: Eval {earlier.id} has no run of this input. Run the eval again.")
        work += [partial(_rescored, task, trial, judging) for trial in trials]
    if listener:
        began = f"{earlier.created_at.astimezone():%Y-%m-%d %H:%M}"
        listener.notice(f"Scoring the runs of eval {earlier.id} ({began}) again. No agent runs.")
    result = _empty_result(file, earlier.variants, earlier.repeats, judging)
    return await _run_trials(result, "", work, judging, 1, listener or _Warner())


def _is_of(task: Task, trial: Trial) -> bool:
    """Says whether the trial's run was asked what the case asks now."""
    if trial.run_id is None:
        return True
    if task.case.run:
        return trial.run_id.startswith(task.case.run)
    return trial.run_id.endswith(task.key(trial.variant, trial.repeat))


async def _rescored(task: Task, trial: Trial, judge: Judge) -> Trial:
    blank = replace(task.blank(trial.variant, trial.repeat), lint=trial.lint)
    if trial.run_id is None:
        return replace(
            blank, status=trial.status, scores=unanswered(task.case, "It was refused, and never ran.")
        )
    return await scored(blank, task.case, trial.run_id, judge)


async def _recorded(task: Task, judge: Judge) -> _Work:
    try:
        row = await current_journal().find(task.case.run or "")
    except RunNotFound as error:
        raise UsageError(f"{task.case.place}: {error}") from None
    return partial(scored, task.blank(RECORDED, 1), task.case, row.id, judge)


async def _run_trials(
    result: Result, plan: str, work: Sequence[_Work], judge: Judge, jobs: int, listener: Listener
) -> Result:
    done: dict[int, Trial] = {}
    waiting, saved = iter(enumerate(work)), time.monotonic()

    def so_far() -> Result:
        return replace(result, trials=tuple(done[index] for index in sorted(done)), judge_usd=judge.usd)

    async def worker() -> None:
        nonlocal saved
        for index, trial in waiting:
            done[index] = await trial()
            listener.progress("trials", len(done), len(work), "items")
            if time.monotonic() - saved > _SAVE_EVERY + len(done) / 1_000:
                storage.save(so_far(), plan)
                saved = time.monotonic()

    if caution := tables.judge_caution(result):
        listener.notice(caution)
    if result.judge:
        await judge.load_model(listener)
    storage.save(result, plan)
    workers = [asyncio.create_task(worker()) for _ in range(jobs)]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()
        await asyncio.wait(workers)
    finished = replace(so_far(), status="completed")
    storage.save(finished, plan)
    return finished


def _empty_result(file: CaseFile, variants: Sequence[str], repeats: int, judge: Judge) -> Result:
    cases = tuple(case.id for case in file.cases)
    result = Result(storage.new_id(), file.name, datetime.now(UTC), tuple(variants), cases, repeats)
    is_judged = any(case.needs_judge for case in file.cases)
    return replace(result, status="unfinished", judge=judge.name if is_judged else None)


async def _interrupted(
    plan: str, variants: Sequence[Variant], tasks: Sequence[Task], listener: Listener
) -> Result | None:
    """Returns the latest eval of this plan, if it is unfinished and its trials still say what they would say now."""
    latest = next((result for result, its in storage.stored() if its == plan), None)
    if latest is None or latest.status != "unfinished":
        return None
    if path := await in_thread(_changed_file, latest.created_at, variants, tasks):
        listener.notice(f"Starting anew: {path} has changed since the unfinished eval {latest.id} began.")
        return None
    return latest


@contextlib.contextmanager
def _claimed(new: Result, interrupted: Result | None, listener: Listener) -> Iterator[Result]:
    """Yields the interrupted eval if no live process has it, and else the new one."""
    earlier = [replace(new, id=interrupted.id)] if interrupted else []
    for result in (*earlier, new):
        lock = FileLock(storage.folder() / f"{result.id}.lock", thread_local=False)
        try:
            storage.folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            lock.acquire(blocking=False)
        except Timeout:
            continue
        except OSError as error:
            raise KajitoriError(f"Cannot keep evals in {storage.folder()}: {error.strerror}.") from None
        try:
            if result is not new:
                listener.notice(
                    f"Going on with eval {result.id}, which was interrupted. --fresh starts anew."
                )
            yield result
            with contextlib.suppress(OSError):  # it has finished, so nobody will want its lock again
                os.unlink(lock.lock_file)
        finally:
            lock.release()
        return


async def _load_models(variants: Sequence[Variant], listener: Listener) -> None:
    """Loads local models, or the first trial's latency would include a download."""
    for variant in variants:
        for model in variant.models[:1]:
            if isinstance(model, LocalModel):
                await model.load(listener)


def _latest(name: str) -> Result:
    for result, _ in storage.stored():
        if (result.name, result.status, result.kind) == (name, "completed", "cases"):
            return result
    raise UsageError(f"There is no finished eval of {name} to score again. To see them: kajitori eval --list")


def _bounded_option(options: Options, name: str, most: int) -> int:
    value = options.get(name, 1)
    if not (isinstance(value, int) and 1 <= value <= most):
        raise UsageError(f"{name} is from 1 to {most}; got {value!r:.40}.")
    return value


def _folder(given: str | os.PathLike[str] | None) -> Path | None:
    if given is not None and not Path(given).expanduser().is_dir():
        raise UsageError(f"There is no folder {given}.")
    return None if given is None else Path(given).expanduser().absolute()


def _refuse_weak_judge(judge: Judge, cases: Sequence[Case], variants: Sequence[Variant]) -> None:
    """Raises if a judge that nobody has named is the local model only for want of another."""
    if judge.name.partition("/")[0] != "local" or os.environ.get("KAJITORI_MODEL", "").strip():
        return
    models = [model for variant in variants for model in variant.models[:1]]
    is_hosted = models and not any(isinstance(each, LocalModel) for each in models)
    if is_hosted and any(case.needs_judge for case in cases):
        raise UsageError(
            "These cases need a judge, and the small local model's verdicts are often wrong. "
            "Name one with --judge, or judge= in Python. To use the local model all the same: --judge local"
        )


def _misspelt_tools(cases: Sequence[Case], variants: Sequence[Variant]) -> list[str]:
    """A misspelt forbidden tool is never called. It is no error, since a capability may bring that tool."""
    known = [tool.name for variant in variants for tool in getattr(variant.program, "tools", ())]
    places = {call.name: case.place for case in reversed(cases) for call in case.forbidden_tools}
    return [
        f"{place}: forbidden_tools has {name}, which is none of the agent's own tools. Did you mean {close}?"
        for name, place in places.items()
        if not matching(known, name) and (close := nearest(name, known, 0.8))
    ]


def _changed_file(since: datetime, variants: Sequence[Variant], tasks: Sequence[Task]) -> Path | None:
    """Returns some code, or a document that the cases give, which was written, moved or deleted after that time."""
    folders = {task.packet.folder if task.packet else task.folder for task in tasks}
    documents = (path for folder in folders if folder for path in _files_under(folder))
    for path in chain(_code_files(variants), documents):
        with contextlib.suppress(OSError):  # a file that has gone shows in its folder's time
            status = path.stat()
            if max(status.st_mtime, status.st_ctime) > since.timestamp():
                return path
    return None


def _code_files(variants: Sequence[Variant]) -> Iterator[Path]:
    """Yields every loaded module, and those beside an agent's file, which a tool may import only when it is called."""
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield Path(file)
    for variant in variants:
        if variant.source:
            yield from variant.source.parent.glob("*.py")


def _files_under(root: Path) -> Iterator[Path]:
    own = OwnFiles()
    for folder, inner, names in os.walk(root.resolve()):
        inner[:] = [
            name
            for name in inner
            if name not in (".git", "__pycache__") and Path(folder, name) not in own.homes
        ]
        yield from (Path(folder, name) for name in names if not own.names(Path(folder, name)))
        yield Path(folder)
