"""This module runs and scores one trial: a journalled run whose id follows from what it is a trial of."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_json

from kajitori.agent.agent import Agent
from kajitori.agent.workflow import Workflow
from kajitori.control.enforcement.packet import Packet
from kajitori.control.packet.lint import lint
from kajitori.control.packet.reading import load
from kajitori.core.errors import Blocked, KajitoriError, RunFailed, RunNotFound, UsageError
from kajitori.core.own_files import OwnFiles
from kajitori.core.threads import in_thread
from kajitori.evals import storage
from kajitori.evals.answers import answer_of
from kajitori.evals.cases import Case, digest
from kajitori.evals.judging import Judge
from kajitori.evals.results import Lint, Score, Trial
from kajitori.evals.scorers import scores_of, unanswered
from kajitori.evals.variants import Variant
from kajitori.journal.journal import current_journal
from kajitori.runtime.program import Program, RunInput, RunOptions
from kajitori.runtime.runtime import Runtime

MAX_COPIED_FILES = 20_000
MAX_COPIED_BYTES = 200_000_000


@dataclass(frozen=True, slots=True)
class PacketCase:
    source: Path | dict[str, Any]
    folder: Path
    lint: tuple[Lint, ...]
    fields: dict[str, Any]

    @property
    def refusal(self) -> str:
        """Such a packet may hold a secret, so it is not sent to a model here either."""
        failed = ", ".join(dict.fromkeys(finding.rule for finding in self.lint if finding.level == "fail"))
        return f"The packet fails its lint ({failed}), so it was not run." if failed else ""

    def copied_to(self, copy: Path) -> Packet:
        """A copy that is there already has the work of a trial that was interrupted."""
        if not copy.exists():
            draft = copy.with_suffix(".part")
            try:
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(self.folder, draft, symlinks=True, ignore=_left_out)
                draft.rename(copy)
            except OSError as error:
                raise KajitoriError(f"Cannot copy {self.folder} for a trial: {error!s:.300}") from None
        if isinstance(self.source, Path) and self.source.is_relative_to(self.folder):
            return Packet(copy / self.source.relative_to(self.folder), copy)
        return Packet(self.source, copy)


def _packet_case(case: Case, folder: Path | None, beside: Path) -> PacketCase:
    """It works in the case's folder, or else in the eval's, or else where the packet is written."""
    assert case.packet is not None
    source = case.packet.resolve() if isinstance(case.packet, Path) else case.packet
    root = (case.dir or folder or (source.parent if isinstance(source, Path) else beside)).resolve()
    loaded = load(source)
    findings = tuple(Lint(each.rule, each.level, each.line) for each in lint(loaded, folder=root))
    packet = PacketCase(source, root, findings, loaded.spec.to_data())
    if not (packet.refusal or case.has_checks or any(each.check for each in loaded.spec.goal.done_when)):
        raise UsageError("Neither this case nor its packet checks anything. Add a `check:` under done_when.")
    _check_size(root)
    return packet


def _left_out(folder: str, names: list[str]) -> list[str]:
    """A `.git` file leads to the real repository, which a commit in the copy would change."""
    paths = (Path(folder, name) for name in names)
    own = OwnFiles()
    return [
        path.name
        for path in paths
        if any(path in (home, home / "evals" / "work") for home in own.homes)
        or (path.name == ".git" and not _is_folder(path))
        or own.leads_to(path)
    ]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _check_size(root: Path) -> None:
    files = size = 0
    for folder, inner, names in os.walk(root):
        skipped = _left_out(folder, [*inner, *names])
        inner[:], names = ([name for name in each if name not in skipped] for each in (inner, names))
        files, size = files + len(names), size + sum(Path(folder, name).lstat().st_size for name in names)
        if files > MAX_COPIED_FILES or size > MAX_COPIED_BYTES:
            raise UsageError(
                f"Each trial of a packet works in a copy of {root}, which may hold {MAX_COPIED_FILES:,} files and "
                f"{MAX_COPIED_BYTES // 10**6} MB at most. Give the case a smaller `dir`."
            )


@dataclass(frozen=True, slots=True)
class Task:
    """A task is a case with its files found and its packet linted."""

    case: Case
    packet: PacketCase | None
    folder: Path | None

    def key(self, variant: str, repeat: int) -> str:
        """The checks are no part of it, so they can change and the run be scored again."""
        asked = self.packet.fields if self.packet else self.case.input
        return digest(variant, self.case.id, asked, self.case.dir, repeat)[:12]

    def blank(self, variant: str, repeat: int) -> Trial:
        lint = self.packet.lint if self.packet else None
        return Trial(variant, self.case.id, repeat, (), lint=lint, expected=_as_json_data(self.case.expected))


def task_of(case: Case, folder: Path | None, beside: Path, variants: list[Variant]) -> Task:
    """Raises `UsageError` if some variant could not take the case."""
    try:
        if case.dir and not case.dir.is_dir():
            raise UsageError(f"There is no folder {case.dir}.")
        task = Task(case, _packet_case(case, folder, beside) if case.packet else None, case.dir or folder)
        for variant in variants:
            if (task.packet or task.folder) and not isinstance(variant.program, Agent):
                raise UsageError(
                    f"A folder or a packet gives tools to an agent, and {variant.name} is a workflow."
                )
            if not task.packet:
                _run_input(variant.program, case.input)
    except ValueError as error:  # ours, or pydantic's about a workflow's argument
        raise UsageError(f"{case.place}: {error}") from None
    return task


async def run_trial(eval_id: str, variant: Variant, task: Task, repeat: int, judge: Judge) -> Trial:
    """What the journal has of it already is not done again."""
    trial, run_id = task.blank(variant.name, repeat), f"eval-{eval_id}-{task.key(variant.name, repeat)}"
    if task.packet and task.packet.refusal:
        return replace(trial, status="refused", scores=unanswered(task.case, task.packet.refusal))
    copy = storage.folder() / "work" / run_id
    try:
        await _work(variant, task, run_id, copy)
    except Blocked as error:
        return replace(
            trial, status="refused", scores=unanswered(task.case, str(error)), input=task.case.input
        )
    except RunNotFound:  # it was deleted while the eval was interrupted, which its score will say
        pass
    await in_thread(shutil.rmtree, copy, ignore_errors=True)
    return await scored(trial, task.case, run_id, judge)


async def scored(trial: Trial, case: Case, run_id: str, judge: Judge) -> Trial:
    try:
        answer = replace(await answer_of(run_id), expected=case.expected)
    except RunNotFound as error:
        return replace(trial, run_id=run_id, status="deleted", scores=(Score(None, str(error), "run"),))
    usage = answer.run.usage
    trial = replace(trial, run_id=run_id, status=answer.status, input=answer.input, output=answer.output)
    trial = replace(trial, usd=usage.usd, seconds=round(usage.seconds, 4), tokens=usage.tokens)
    return await storage.journalled(replace(trial, scores=await scores_of(case, answer, judge)))


async def _work(variant: Variant, task: Task, run_id: str, copy: Path) -> None:
    # Never in a fleet, whose workers would run their own version of the code, with their own keys.
    runtime = Runtime(journal := current_journal())
    try:
        events = await journal.events(run_id)
    except RunNotFound:
        events = []
    # Any other failure than that of a model which could not be reached is the trial's result.
    is_outage = [event.kind for event in events[-2:]] == ["model.failed", "run.failed"]
    if not events or is_outage or await runtime.was_cut_short(run_id):
        program, asked = await _equipped(variant.program, task, copy)
        # Each trial is a user of its own, so that it remembers nothing of another, or of a real user.
        options = cast(RunOptions, {**variant.options, "id": run_id, "user": run_id})
        with contextlib.suppress(RunFailed):
            if events:
                await runtime.resume(program, run_id, **variant.options)
            else:
                await runtime.run(program, _run_input(program, asked), **options)
    if (await journal.row(run_id)).status == "paused":  # or it would wait among the real approvals
        await runtime.cancel(run_id, reason="It was a trial of an eval, which answers no pause.")


async def _equipped(program: Program[Any], task: Task, copy: Path) -> tuple[Program[Any], Any]:
    """Returns the agent with the case's packet or files, and its input."""
    if not isinstance(program, Agent) or not (task.packet or task.folder):
        return program, task.case.input
    if task.packet:
        packet = await in_thread(task.packet.copied_to, copy)
        return program.with_capability(packet), packet.goal
    from kajitori.tools.files import Files

    equipped = program.with_capability(Files(str(task.folder)))
    # The options are for `runs replay` and `fork`.
    return equipped.with_origin(options={"dir": str(task.folder)}), task.case.input


def _run_input(program: Program[Any], asked: Any) -> RunInput:
    """A workflow gets a mapping of its parameters as keywords, and anything else as its first argument."""
    if isinstance(program, Agent):
        return program.input_from(str(asked) if isinstance(asked, int | float) else asked)
    assert isinstance(program, Workflow)
    if isinstance(asked, str):
        return program.input_from([program.parse(asked)], {})
    return program.input_from_json(_as_json_data(asked))


def _as_json_data(value: Any) -> Any:
    return json.loads(to_json(value, fallback=str))
