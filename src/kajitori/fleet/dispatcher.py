"""The fleet's dispatcher hands runs to workers, through the outbox of a journal in PostgreSQL."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from kajitori.core.errors import UsageError
from kajitori.core.events import FINAL, overridden
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.fleet import client, remote_child, worker_context
from kajitori.journal import following, outbox
from kajitori.journal.journal import Journal
from kajitori.journal.rows import RunRow
from kajitori.runtime import opening
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.dispatcher import Decide, LocalDispatcher
from kajitori.runtime.program import (
    Program,
    ResumeOptions,
    RunInput,
    RunOptions,
    has_model_object,
    overrides_in,
)
from kajitori.runtime.run import Run, RunState


class RemoteProgram(Program[Any]):
    """This stands for the program of that name which the workers have loaded. Its output is plain JSON."""

    is_loadable = True
    codec = Codec(Any, "The output")

    def __init__(self, name: str) -> None:
        super().__init__(name, Budget(), "write")

    async def execute(self, attempt: Attempt) -> NoReturn:
        raise AssertionError("`Fleet.resume` leaves its runs to the workers, or refuses")


class Fleet(LocalDispatcher):
    """A fleet executes runs on the workers of a Temporal task queue, at `TEMPORAL_ADDRESS`.

    A run that no worker could make, having `deps` or a model object, executes in the caller's process.

    Args:
        queue: The task queue. With None, only the runs that are in a fleet already go on there.
    """

    def __init__(self, queue: str | None = outbox.DEFAULT_QUEUE) -> None:
        self.queue = None if queue is None else outbox.checked_queue(queue, "A task queue")

    def route(self, journal: Journal, program: Program[Any], options: ResumeOptions) -> outbox.Route | None:
        if not journal.database.has_fleet:
            raise UsageError("A Fleet needs a journal in PostgreSQL, which its workers share.")
        return _route(self.queue) if self.queue and _can_travel(program, options) else None

    async def resume(
        self, journal: Journal, program: Program[Any], row: RunRow, options: ResumeOptions, decide: Decide
    ) -> following.Heard | None:
        if row.status in FINAL:
            return await super().resume(journal, program, row, options, decide)
        own_queue, state = await journal.queue_of(row.id), await opening.given_so_far(journal, row.id)
        queue, overrides = own_queue or self.queue, overrides_in(options)
        is_recorded = not (
            has_model_object({**state.overrides, **overrides}) or state.created.data.get("deps")
        )
        if not (queue and is_recorded and _can_travel(program, options)):
            if isinstance(program, RemoteProgram):
                raise UsageError(
                    f"Run {row.id} is not one that the workers can take. Add --agent file.py:name."
                )
            return await super().resume(journal, program, row, options, decide)
        heard = await following.heard_so_far(journal, row.id)
        # A decision wakes the run, which must not go on before the changes that come with it are there.
        has_changes = overridden(state.overrides, overrides) != state.overrides
        async with journal.held_back(row.id, must=not own_queue or has_changes):
            await decide()
            await journal.resubmit(row.id, _route(queue), overrides)
        await self.notify(journal, row.id)
        return heard

    async def run_child(
        self, parent: Attempt, program: Program[Any], run_id: str, given: RunInput, options: RunOptions
    ) -> Run[Any] | None:
        return await remote_child.run(parent, program, run_id, given, options) if parent.is_retried else None

    async def is_abandoned(self, journal: Journal, row: RunRow) -> bool:
        """Knows too of the run that a worker was executing beside the run that started it, and lost with that run.

        Its lease may outlast that run's, and a worker that drained has left it stopped.
        """
        if worker_context.current.get() is None or await journal.in_fleet(row.id):
            return await super().is_abandoned(journal, row)
        deadline = time.monotonic() + journal.database.lease_seconds
        while row.status not in FINAL and await journal.is_owned(row.id):
            if time.monotonic() >= deadline or row.id in journal.database.watchers:
                return False
            await asyncio.sleep(0.1)
        return RunState(await journal.events(row.id)).was_cut_short

    async def notify(self, journal: Journal, run_id: str) -> None:
        """Tells Temporal now what the outbox holds for a run and its root. Workers relay whatever is left."""
        if self.queue and client.address() and (relay := _relay()):
            await relay(journal, run_id)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return worker_context.waiting_for_a_run()


def _route(queue: str) -> outbox.Route:
    return outbox.Route(queue, urgent=worker_context.current.get() is not None)


def _can_travel(program: Program[Any], options: ResumeOptions) -> bool:
    """Says whether a worker can have this very program, and all that it is given."""
    if options.get("deps") is not None or has_model_object(overrides_in(options)):
        return False
    worker = worker_context.current.get()
    return worker.has(program) if worker else program.is_loadable


@functools.cache
def _relay() -> Callable[[Journal, str], Awaitable[None]] | None:
    try:
        from kajitori.fleet.relay import relay_now
    except ImportError as error:
        logging.getLogger("kajitori.fleet").warning(
            "Runs reach the workers late without the temporal extra (%s): pip install 'kajitori[temporal]'.",
            error,
        )
        return None
    return relay_now
