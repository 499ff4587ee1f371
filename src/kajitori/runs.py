"""These functions read and steer the runs in the journal, with no need of the code that made them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from kajitori.agent.summaries import hand_off
from kajitori.agent.turns import Turns
from kajitori.context import explanation
from kajitori.context.explanation import Call
from kajitori.context.handoff import Handoff
from kajitori.control.audit import AuditLog, audit
from kajitori.core.errors import UsageError
from kajitori.core.events import APPROVALS, Event, Pause, Status
from kajitori.core.usage import Usage
from kajitori.defaults import current_runtime
from kajitori.durable.keys import step_name
from kajitori.durable.step_index import StepIndex
from kajitori.journal import scanning, transfer
from kajitori.journal.journal import current_journal
from kajitori.memory.erasure import erase_again, erase_runs
from kajitori.runtime import commands
from kajitori.runtime.program import Models, OnEvent, Program
from kajitori.runtime.rehearsal import Conflict, unfinished
from kajitori.runtime.requests import requests_in, sent_body
from kajitori.runtime.run import Run, RunState, load

if TYPE_CHECKING:
    from kajitori.tools.workspace.undoing import UndoneFile

__all__ = [
    "Conflict",
    "approvals",
    "audit_log",
    "cancel",
    "check",
    "decide",
    "delete",
    "events",
    "explain",
    "export",
    "fork",
    "get",
    "handoff",
    "import_",
    "recent",
    "request",
    "scan",
    "send",
    "step_name",
    "undo",
    "verify",
]


async def get(run_id: str) -> Run[Any]:
    """Returns a run as it stands now, with its output as plain JSON."""
    return await current_runtime().get(run_id)


async def recent(
    limit: int = 20, *, status: Status | None = None, user: str | None = None, thread: str | None = None
) -> list[Run[Any]]:
    """Returns the latest runs, newest first. Sub-agents' runs are found through their parent's events."""
    journal = current_journal()
    return [
        await load(journal, row.id)
        for row in await journal.newest(limit, status=status, user=user, thread=thread)
    ]


async def events(run_id: str, after: int = 0) -> list[Event]:
    """Returns a run's events, in order. A fork's events start with those of its base."""
    return await current_journal().events(run_id, max(0, after))


def scan(path: str | os.PathLike[str] | None = None, *, deleted: bool = False) -> Iterator[list[Event]]:
    """Yields the events of every run, sub-agents' too, oldest first. A fork has only its own, so each comes once.

    `path` is another home folder, its `journal.db`, or an export. It is only read. This one is not async.
    With `deleted`, an erased run that spent anything comes too: its name, and events with only `model` and `usage`.
    """
    return scanning.scan(path, deleted)


async def request(run_id: str, number: int) -> bytes:
    """Returns the body of the run's model call of that number, counted from 1, rebuilt with the same content."""
    return await sent_body(current_journal(), run_id, number)


async def explain(run_id: str, call: int | None = None) -> list[Call]:
    """Returns what each model call was sent and what it cost. The one numbered `call` also lists its parts."""
    journal = current_journal()
    own = await journal.events(run_id)
    return explanation.explain(await journal.earlier_turns(RunState(own).started.get("previous")), own, call)


async def handoff(run_id: str, *, model: Models | None = None, on_event: OnEvent | None = None) -> Handoff:
    """Has the run's own model, or the one named, write where its work stands. That is input for a new run."""
    return (await hand_off(current_runtime(), run_id, {"model": model, "on_event": on_event})).output


async def verify(run_id: str) -> int | None:
    """Returns the number of the first event that is not as it was written, or None if all are."""
    journal = current_journal()
    return await journal.first_tampered(await journal.row(run_id))


async def send(run_id: str, text: str) -> None:
    """Says something to a run, whose model reads it before its next call."""
    await current_runtime().send(run_id, text)


async def decide(run_id: str, decision: commands.Decisions) -> bool:
    """Answers a pause without resuming the run. It returns False if someone had answered first."""
    return await current_runtime().decide(run_id, decision)


async def approvals(*, user: str | None = None) -> list[tuple[Run[Any], Pause]]:
    """Returns what waits for an approval that nobody has given or refused, oldest first, each with the run to
    resume.
    """
    journal = current_journal()
    paused = [await load(journal, row.id) for row in await journal.newest(-1, status="paused", user=user)]
    return [
        (run, pause)
        for run in reversed(paused)
        for pause in run.pauses
        if pause.kind in APPROVALS and not await journal.answered(pause.id)
    ]


async def audit_log(
    run_id: str | None = None, *, user: str | None = None, since: datetime | None = None
) -> AuditLog:
    """Returns every decision of the gate and every effect, of one run with its sub-agents or of the whole journal."""
    return await audit(current_journal(), run_id=run_id, user=user, since=since and since.astimezone())


async def cancel(run_id: str) -> Run[Any]:
    """Ends a run for good, in whichever process it is."""
    return await current_runtime().cancel(run_id)


async def undo(
    run_id: str, *, paths: Sequence[str] = (), dry_run: bool = False, force: bool = False, redo: bool = False
) -> list[UndoneFile]:
    """Takes back what a run and its sub-agents changed in their workspaces. Raises `RunBusy` if it is at work.

    Args:
        paths: Only these files and folders, from the workspace's folder.
        dry_run: Only say what would change.
        force: Also where somebody else has changed a file since. Without it, that is merged or skipped.
        redo: Take back the undo, which has kept a copy of all that it replaced.
    """
    from kajitori.tools.workspace import undoing

    return await undoing.undo(current_journal(), run_id, paths, dry_run=dry_run, force=force, redo=redo)


async def fork(
    run_id: str,
    at: int | None = None,
    *,
    model: str | list[str] | None = None,
    id: str | None = None,
    repeat_effects: bool = False,
) -> Run[Any]:
    """Makes a queued run that shares this one's events up to `at`. Resume it to set it to work.

    By default it branches just before the last model call, or a workflow's last step, and never
    before an effect. One that would do an effect again raises `WouldRepeat`, unless `repeat_effects` is set.
    """
    return await current_runtime().fork(run_id, at, model=model, id=id, repeat_effects=repeat_effects)


async def check(*programs: Program[Any], deps: Any = None) -> list[Conflict]:
    """Returns what would go wrong if these agents and workflows resumed their unfinished runs. It has no effects."""
    journal, by_name = current_journal(), {program.name: program for program in programs}
    return [
        conflict
        for row in await unfinished(journal)
        if row.name in by_name
        for conflict in await current_runtime().rehearse(by_name[row.name], row.id, deps=deps)
    ]


async def export(run_id: str) -> bytes:
    """Returns JSON Lines of the run, its sub-agents, the base of a fork, and the earlier turns of its thread."""
    return await transfer.export_runs(current_journal(), run_id)


async def import_(content: bytes) -> Run[Any]:
    """Adds an exported run to this journal. All of an export or none of it. Importing it again changes nothing."""
    return await get(await transfer.import_runs(current_journal(), content, _check_readable))


async def delete(run_id: str, *, forks: bool = False) -> list[str]:
    """Erases all that a run and its sub-agents said, and the summaries and memories made from it, for good.

    Returns the ids of the runs that were erased. Doing it again finishes one that was interrupted.
    """
    journal = current_journal()
    row = await journal.row(run_id, deleted=True)
    if row.erased:
        await erase_again(journal, row)
        return [row.id]
    if row.parent:
        raise UsageError(f"Run {run_id} is part of run {row.parent}. Delete that one.")
    doomed = await journal.reach([row], "parent = ? OR base = ?")
    # Its branches are forks, and go with it.
    own = {each.id for each in await journal.reach([row], "parent = ?")}
    if not forks and (branches := [each.id for each in doomed[1:] if each.base and each.id not in own]):
        raise UsageError(
            f"Run {run_id} has forks that share its text: {', '.join(branches)}. "
            "Delete them first, or with it (--forks)."
        )
    return await erase_runs(journal, doomed)


def _check_readable(history: list[Event]) -> None:
    """Runs every fold, so that a damaged file fails now and not in a later `runs list`."""
    RunState(history).to_run(Usage()).to_data()
    StepIndex(history)
    Turns(history)
    for _ in requests_in((), history):
        pass
