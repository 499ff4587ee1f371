"""This module holds a run before its next effect if a copy or a fork of it may have had that effect already."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING

from kajitori.core.events import PastEffect, listed
from kajitori.durable.step_index import StepIndex
from kajitori.journal.journal import Journal
from kajitori.journal.log import Command
from kajitori.journal.rows import RunRow
from kajitori.runtime.admission import ask_to_go_on
from kajitori.runtime.run import effects_of

if TYPE_CHECKING:
    from kajitori.runtime.attempt import Attempt

_CAUSES = {
    "restored": "was restored from a backup, and may have gone on after that was taken",
    "copied": "was copied to PostgreSQL, and may have gone on there",
}
_ADVICE = "Its next effects could be repeats. Approve to let it go on, or reject to cancel it."


async def hold_if_copied(attempt: Attempt) -> None:
    """Returns once there is no doubt, or a person has answered each. An answer holds for the rest of the run."""
    log = attempt.log
    if marks := _marks(log.inbox.values()):
        await _hold(attempt, f"This run {_CAUSES[marks[-1].data['cause']]}.", marks[-1].id)
        for mark in marks:
            if mark.id in log.inbox:  # else an effect beside this one has taken it out
                log.append("value", mark.id, {"value": True, "command": mark.id})
    if not attempt.state.created.data.get("repeats"):
        async for other, since in _relatives(attempt.journal, await attempt.journal.row(log.run_id)):
            shares = f"Run {other.id} shares its start with this one through a fork, and"
            if effects := await _effects_since(attempt.journal, other, since):
                await _hold(attempt, f"{shares} has since done: {listed(effects)}.", other.id)
            elif marks := _marks(await attempt.journal.waiting(other.id)):
                await _hold(attempt, f"{shares} {_CAUSES[marks[-1].data['cause']]}.", other.id)
            elif await attempt.journal.is_owned(other.id):
                await _hold(attempt, f"{shares} is at work.", other.id)
    attempt.execution.before_effect = None


def _marks(commands: Iterable[Command]) -> list[Command]:
    return [command for command in commands if command.kind == "copy"]


async def _hold(attempt: Attempt, why: str, about: str) -> None:
    execution = attempt.execution
    pause = execution.pause("hold", "", attempt.program.name, f"{why} {_ADVICE}", about)
    await ask_to_go_on(execution, pause)


async def _relatives(journal: Journal, own: RunRow) -> AsyncIterator[tuple[RunRow, float]]:
    """Yields the related runs, each with the time from which its effects count.

    A fork has been checked against its base's earlier ones.
    """
    top, seen = own, {own.id}
    while top.base and (base := await journal.row(top.base)).id not in seen:
        yield base, top.created
        seen.add(base.id)
        if base.status == "completed":  # it had no work left, so its other forks share none with this one
            break
        top = base
    for row in await journal.descendants(top.id, forks=True):
        if row.parent is None and row.id not in seen:
            yield row, row.created


async def _effects_since(journal: Journal, other: RunRow, since: float) -> list[PastEffect]:
    recorded = StepIndex(await journal.events(other.id))
    records = []
    for record in recorded.steps.values():
        last = record.ended or record.started
        if last and last.run_id == other.id and "kept" not in last.data:
            is_under_way = record.is_open and last.kind == "child.started"
            records += [record] if last.time > since or is_under_way else []
    return await effects_of(journal, recorded, records)
