"""This module has another worker execute a sub-agent, and follows that for its parent."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from kajitori.core.errors import JournalError, RunBusy, RunNotFound
from kajitori.core.events import FINAL, Event
from kajitori.core.usage import LIMITS, Budget, Usage
from kajitori.durable.execution import STOPPED_BY_PARENT, Ending, Execution
from kajitori.durable.scope import current
from kajitori.fleet import worker_context
from kajitori.fleet.shared_budget import share_budget
from kajitori.journal import following, outbox
from kajitori.journal.journal import Journal
from kajitori.journal.log import Log
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.opening import created_data
from kajitori.runtime.program import (
    OnEvent,
    Program,
    RunInput,
    RunOptions,
    given_models,
    has_model_object,
    overrides_in,
)
from kajitori.runtime.run import Run, RunState, load

_UNFINISHED = (STOPPED_BY_PARENT.cause, worker_context.HANDOVER.cause)


async def run(
    parent: Attempt, program: Program[Any], run_id: str, given: RunInput, options: RunOptions
) -> Run[Any] | None:
    """Returns the child once it rests in the fleet, or None if its parent's process is to execute it."""
    worker, journal = worker_context.current.get(), parent.journal
    if worker is None:
        return None
    may_leave = worker.spreads and _can_leave(worker, program, options, parent)
    if not (may_leave or await journal.in_fleet(run_id)):
        return None
    for above in parent.line:
        await above.log.flush()  # its worker reads their budgets and labels from the journal
    route = outbox.Route(worker.queue, urgent=True)
    is_new = may_leave and await journal.submit(
        run_id, await created_data(program, given, options, parent), route
    )
    child = _RemoteChild(parent, run_id, route, overrides_in(options), options.get("on_event"))
    return await child.drive(is_new=is_new)


def _can_leave(
    worker: worker_context.WorkerContext, program: Program[Any], options: RunOptions, parent: Attempt
) -> bool:
    """Says whether another worker can make the same child, with the same runs above it."""
    has_named_model = not has_model_object(overrides_in(options))
    return (
        options.get("deps") is None
        and (has_named_model or given_models(options) == parent.models)
        and worker.has(program)
        and all(_can_stand_in(worker, above) for above in parent.line)
    )


def _can_stand_in(worker: worker_context.WorkerContext, attempt: Attempt) -> bool:
    has_named_model = not has_model_object(attempt.state.overrides)
    inherits = attempt.parent is not None and attempt.models == attempt.parent.models
    return worker.has(attempt.program) and (has_named_model or inherits)


class _HaltWatcher(Execution):
    """This stands among the parent's children, to learn when they are halted."""

    def __init__(self, run_id: str) -> None:
        super().__init__(Log(run_id, []))
        self.halted: asyncio.Future[None] = self.loop.create_future()

    def halt(self, ending: Ending) -> None:
        self.ending = ending
        if not self.halted.done():
            self.halted.set_result(None)


class _RemoteChild:
    def __init__(
        self,
        parent: Attempt,
        run_id: str,
        route: outbox.Route,
        overrides: dict[str, Any],
        listener: OnEvent | None,
    ) -> None:
        self._parent, self._journal, self._listener = parent, parent.journal, listener
        self._run_id, self._route, self._overrides = run_id, route, overrides

    async def drive(self, *, is_new: bool) -> Run[Any]:
        """Waits until it rests or its parent stops. One that an earlier attempt left at work is just followed."""
        share_budget(self._parent)
        heard = {} if is_new else await following.heard_so_far(self._journal, self._run_id)
        must_submit = not (is_new or await self._journal.is_owned(self._run_id))
        while True:
            if must_submit and (await self._journal.row(self._run_id)).status not in FINAL:
                await self._parent.log.flush()  # which raises if the parent has gone to another worker
                await self._journal.resubmit(self._run_id, self._route, self._overrides)
            await self._attend(heard)
            state = RunState(await self._journal.events(self._run_id))
            # Otherwise a halt that an earlier execution asked for has only now taken hold.
            if state.status not in ("queued", "running") and state.ended.get("cause") not in _UNFINISHED:
                break
            must_submit, heard = True, await following.heard_so_far(self._journal, self._run_id)
        run = await load(self._journal, self._run_id)
        await self._parent.meter.catch_up()
        cause: Any = run.cause
        if cause in LIMITS and not _is_spent(run.budget, run.usage, cause):
            for meter in self._parent.meter.line:
                if _is_spent(meter.budget, meter.spent, cause):
                    await self._parent.meter.stop(meter, cause)
        return run

    async def _attend(self, heard: following.Heard) -> None:
        above, watcher = self._parent.execution, _HaltWatcher(self._run_id)
        above.children.add(watcher)
        if above.ending:
            watcher.halt(above.ending.passed_on())
        rested = asyncio.create_task(self._deliver_and_follow(heard))
        try:
            with worker_context.waiting_for_a_run():
                await asyncio.wait([rested, watcher.halted], return_when=asyncio.FIRST_COMPLETED)
                if watcher.ending and self._must_halt():
                    await stop(self._journal, self._run_id, watcher.ending.spares)
                    await asyncio.shield(rested)
                elif rested.done():
                    rested.result()
        except asyncio.CancelledError:
            if self._must_halt():
                await stop(self._journal, self._run_id, "nothing")
                await rested
                await self._report_doubts()
            raise
        finally:
            above.children.discard(watcher)
            rested.cancel()
        if above.ending:
            await above.end(above.ending)

    async def _deliver_and_follow(self, heard: following.Heard) -> None:
        await self._parent.runtime.dispatcher.notify(self._journal, self._run_id)
        await following.follow(self._journal, self._run_id, self._hear, heard)

    def _hear(self, event: Event) -> None:
        if event.kind != "run.created":  # as on one machine, where `child.started` stands for it
            self._parent.log.tell(event)
        if self._listener:
            self._listener(event)

    def _must_halt(self) -> bool:
        """Says no if the parent is only changing workers. A cancel reaches it as a command."""
        endings = [above.execution.ending for above in self._parent.line if above.execution.ending]
        return not any(
            ending.status == "cancelled" or ending.is_handover or isinstance(ending.error, JournalError)
            for ending in endings
        )

    async def _report_doubts(self) -> None:
        """The parent's code has given up on it, and must not go on as if its effects were known."""
        scope, left = current.get(), await load(self._journal, self._run_id)
        assert scope is not None
        # It may not have been executed since it was answered, and so still list the pause.
        doubts = [
            pause
            for pause in left.pauses
            if pause.kind == "unknown_outcome" and not await self._journal.answered(pause.id)
        ]
        self._parent.execution.cut_off(scope, doubts)


def _is_spent(budget: Budget | None, usage: Usage, limit: str) -> bool:
    allowed, used = getattr(budget, limit, None), getattr(usage, limit)
    return allowed is not None and (used is None or used >= allowed)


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
    """Stops those that the run began and has not seen end. A fork's base keeps its own."""
    unfinished: set[str] = set()
    for event in events:
        if event.kind == "child.started" and event.run_id == run_id:
            unfinished.add(event.data["run"])
        elif event.kind == "child.finished":
            unfinished.discard(event.data["run"])
    await asyncio.gather(*(stop(journal, child, spares) for child in unfinished))


async def _record_stop(journal: Journal, run_id: str) -> None:
    """Records the stop for a worker that has died. No other will take up a run that is halted."""
    lease = await journal.claim(run_id)
    try:
        if RunState(lease.events).status == "running":
            await Execution(lease).record_afterwards(
                "run.stopped", STOPPED_BY_PARENT.reason, STOPPED_BY_PARENT.cause
            )
    finally:
        lease.release()
