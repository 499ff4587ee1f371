"""Resumes a run of a journal in PostgreSQL: in the fleet if it can be, and else by taking it out of the fleet."""

from __future__ import annotations

from typing import Any, TypeVar

from kajitori.agent import commands, following, station, submission
from kajitori.agent.guarding import guards_of
from kajitori.agent.handle import RunHandle
from kajitori.agent.run import RunState
from kajitori.agent.runnable import ResumeOptions, Runnable, _overrides, check_is_last_turn
from kajitori.core.events import FINAL, overridden
from kajitori.journal import outbox
from kajitori.journal.store import Store

T = TypeVar("T")


async def resume_in_fleet(
    program: Runnable[T],
    store: Store,
    run_id: str,
    options: ResumeOptions,
    decision: commands.Decisions | None,
) -> RunHandle[T] | None:
    """None if the caller is to go on with it, having deps or a model object or other code than the workers."""
    row, database = await store.row(run_id), store.database
    own_queue = await database.submit(lambda connection: outbox.queue_of(connection, run_id))
    if row.status in FINAL or (queue := own_queue or outbox.fleet_queue()) is None:
        return None
    state, overrides = RunState(await store.events(run_id)), _overrides(options)
    await check_is_last_turn(store, row)
    if not (program._can_travel(options) and _is_all_recorded(state, overrides)):
        if own_queue:
            await _withdraw(program, store, run_id, decision)
        return None
    route = outbox.Route(queue, urgent=station.here.get() is not None)
    heard = await following.heard_so_far(store, run_id)
    # A decision wakes the run, which must not go on before the changes that come with it are there.
    async with submission.held_back(store, run_id, must=not own_queue or _changes(state, overrides)):
        if decision is not None:
            await commands.decide(store, run_id, decision, guards=guards_of(program))
        await submission.resubmit(store, run_id, route, overrides)
    await submission.relay(store, run_id)
    return RunHandle[T](store, run_id, program._codec)._listen(options.get("on_event"), heard)


async def _withdraw(
    program: Runnable[Any], store: Store, run_id: str, decision: commands.Decisions | None
) -> None:
    run_ids = [run_id, *(row.id for row in await store.descendants(run_id))]
    async with submission.held_back(store, run_id, must=True):
        if decision is not None:  # first, so that one that is refused leaves the run where it was
            await commands.decide(store, run_id, decision, guards=guards_of(program))
        await store.database.submit(
            lambda connection: outbox.withdraw(connection, run_ids), "write", about=run_id
        )


def _is_all_recorded(state: RunState, overrides: dict[str, Any]) -> bool:
    has_named_model = {**state.overrides, **overrides}.get("model", ()) is not None
    return has_named_model and not state.created.data.get("deps")


def _changes(state: RunState, overrides: dict[str, Any]) -> bool:
    return overridden(state.overrides, overrides) != state.overrides
