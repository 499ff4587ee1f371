"""Resumes a run of a journal in PostgreSQL: in the fleet if it can be, and else by taking it out of the fleet."""

from __future__ import annotations

from typing import Any, TypeVar

from kajitori.agent import following, station, submission
from kajitori.core.events import FINAL, overridden
from kajitori.journal import outbox
from kajitori.journal.journal import Journal
from kajitori.runtime import commands
from kajitori.runtime.guarding import guards_of
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import ResumeOptions, Runnable, _overrides, check_is_last_turn
from kajitori.runtime.run import RunState

T = TypeVar("T")


async def resume_in_fleet(
    program: Runnable[T],
    journal: Journal,
    run_id: str,
    options: ResumeOptions,
    decision: commands.Decisions | None,
) -> RunHandle[T] | None:
    """None if the caller is to go on with it, having deps or a model object or other code than the workers."""
    row, database = await journal.row(run_id), journal.database
    own_queue = await database.submit(lambda connection: outbox.queue_of(connection, run_id))
    if row.status in FINAL or (queue := own_queue or outbox.fleet_queue()) is None:
        return None
    state, overrides = RunState(await journal.events(run_id)), _overrides(options)
    await check_is_last_turn(journal, row)
    if not (program._can_travel(options) and _is_all_recorded(state, overrides)):
        if own_queue:
            await _withdraw(program, journal, run_id, decision)
        return None
    route = outbox.Route(queue, urgent=station.here.get() is not None)
    heard = await following.heard_so_far(journal, run_id)
    # A decision wakes the run, which must not go on before the changes that come with it are there.
    async with submission.held_back(journal, run_id, must=not own_queue or _changes(state, overrides)):
        if decision is not None:
            await commands.decide(journal, run_id, decision, guards=guards_of(program))
        await submission.resubmit(journal, run_id, route, overrides)
    await submission.relay(journal, run_id)
    return RunHandle[T](journal, run_id, program._codec)._listen(options.get("on_event"), heard)


async def _withdraw(
    program: Runnable[Any], journal: Journal, run_id: str, decision: commands.Decisions | None
) -> None:
    run_ids = [run_id, *(row.id for row in await journal.descendants(run_id))]
    async with submission.held_back(journal, run_id, must=True):
        if decision is not None:  # first, so that one that is refused leaves the run where it was
            await commands.decide(journal, run_id, decision, guards=guards_of(program))
        await journal.database.submit(
            lambda connection: outbox.withdraw(connection, run_ids), "write", about=run_id
        )


def _is_all_recorded(state: RunState, overrides: dict[str, Any]) -> bool:
    has_named_model = {**state.overrides, **overrides}.get("model", ()) is not None
    return has_named_model and not state.created.data.get("deps")


def _changes(state: RunState, overrides: dict[str, Any]) -> bool:
    return overridden(state.overrides, overrides) != state.overrides
