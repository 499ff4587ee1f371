"""Stops the sub-agents that are at work on other workers, or were until their workers died."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

from kajitori.core.errors import RunBusy, RunNotFound
from kajitori.core.events import Event
from kajitori.durable.execution import STOPPED_BY_PARENT, Execution
from kajitori.journal import following, outbox
from kajitori.journal.journal import Journal
from kajitori.runtime.run import RunState


async def stop(journal: Journal, run_id: str, spares: str) -> None:
    """Returns once neither it nor any run under it is at work, and each has said what it has left unknown."""
    if await journal.is_owned(run_id):
        await journal.database.submit(lambda connection: outbox.halt(connection, run_id, spares))
        await following.follow(journal, run_id)
    with contextlib.suppress(RunNotFound):  # its parent died before it was recorded
        if (await journal.row(run_id)).status == "running":
            with contextlib.suppress(RunBusy):  # a later execution of its parent has gone on with it
                await _record_stop(journal, run_id)
        await stop_children(journal, run_id, await journal.events(run_id), spares)


async def stop_children(journal: Journal, run_id: str, events: Iterable[Event], spares: str) -> None:
    """Those that the run began and has not seen end. A fork's inherited events name its base's, which are left."""
    unfinished: set[str] = set()
    for event in events:
        if event.kind == "child.started" and event.run_id == run_id:
            unfinished.add(event.data["run"])
        elif event.kind == "child.finished":
            unfinished.discard(event.data["run"])
    await asyncio.gather(*(stop(journal, child, spares) for child in unfinished))


async def _record_stop(journal: Journal, run_id: str) -> None:
    """For a worker that has died. No other will take up a run that is halted."""
    lease = await journal.claim(run_id)
    try:
        if RunState(lease.events).status == "running":
            await Execution(lease).record_afterwards(
                "run.stopped", STOPPED_BY_PARENT.reason, STOPPED_BY_PARENT.cause
            )
    finally:
        lease.release()
