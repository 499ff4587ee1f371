"""A worker takes runs from Temporal, outlives restarts of Temporal and PostgreSQL, and drains when told to."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    PollerBehaviorSimpleMaximum,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    UnsandboxedWorkflowRunner,
    WorkerTuner,
)
from temporalio.worker import Worker as Poller

from kajitori.core.errors import KajitoriError, RunNotFound
from kajitori.durable.execution import INTERRUPTED, STOPPED_BY_PARENT
from kajitori.fleet import client, relay, schedules, worker_context
from kajitori.fleet.advancing import Advancer, Tickets
from kajitori.fleet.delivery import ADVANCE, Delivery, Order, Rest, journal_tag
from kajitori.fleet.dispatcher import Fleet
from kajitori.journal.journal import Journal
from kajitori.runtime.attempt import Attempt, at_work
from kajitori.runtime.program import Program
from kajitori.runtime.runtime import Runtime

_LOOK_SECONDS = 0.2
_CHECK_SECONDS = 1.0
_STALE_SECONDS = 5.0  # without a good check, after which a server counts as down
_REPORT_SECONDS = 5.0  # for Temporal to be told of the runs that were handed over
_EFFECT_SECONDS = 60.0  # of effects that overlap without a gap, before no more of them may start
_WORKFLOW_TASKS = 8
# Few, since each that a frozen worker has open swallows a task until that times out.
_POLLS = PollerBehaviorSimpleMaximum(2)
_HEARTBEATS = 4  # in the time that a lease lasts
_log = logging.getLogger("kajitori.fleet")


class Worker:
    def __init__(
        self,
        journal: Journal,
        programs: Mapping[str, Program[Any]],
        queue: str,
        *,
        concurrency: int,
        spread: bool,
    ) -> None:
        self._programs, self._queue, self._concurrency, self._spread = programs, queue, concurrency, spread
        self._journal, self._runtime = journal, Runtime(journal, Fleet(queue))
        self._tickets, self._advancer = Tickets(self._journal), Advancer(self._runtime, programs)
        self._slots = Slots(concurrency)
        self._poller: Poller | None = None
        self._advancing: set[asyncio.Task[Rest]] = set()
        self._reached = {"postgres": 0.0, "temporal": 0.0}  # until when each counts as up
        self._stopping, self._hurrying = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Drains. Called again, it cuts short whatever is still at work."""
        self._advancer.is_draining = True
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    def report(self) -> dict[str, Any]:
        reached = {name: time.monotonic() < until for name, until in self._reached.items()}
        is_draining = self._stopping.is_set()
        return {
            "ready": all(reached.values()) and self._poller is not None and not is_draining,
            "draining": is_draining,
            **reached,
            "queue": self._queue,
            "concurrency": self._concurrency,
            "running": len(self._advancer.attempts),
            "waiting": self._slots.lent,
            "rested": self._advancer.rested,
        }

    async def serve(self, drain_seconds: float) -> None:
        chores = [
            asyncio.create_task(_keep_doing(chore, pause))
            for chore, pause in (
                (self._check_postgres, _CHECK_SECONDS),
                (self._check_temporal, _CHECK_SECONDS),
                (self._poll, _LOOK_SECONDS),
                (self._relay, _LOOK_SECONDS),
                (self._pass_on_halts, _LOOK_SECONDS),
            )
        ]
        try:
            await self._stopping.wait()
            polling = asyncio.create_task(self._poller.shutdown()) if self._poller else None
            await self._drain(drain_seconds)
            if polling:
                await asyncio.wait([polling], timeout=_REPORT_SECONDS)
        finally:
            for chore in chores:
                chore.cancel()

    async def _drain(self, seconds: float) -> None:
        await self._until_idle(seconds)
        told: set[Attempt] = set()
        overdue = time.monotonic() + _EFFECT_SECONDS
        while self._is_busy():
            for attempt in self._attempts():
                if attempt not in told:
                    told.add(attempt)
                    worker_context.hand_over(attempt)
                if self._hurrying.is_set() or time.monotonic() > overdue:
                    attempt.execution.halt(worker_context.HANDOVER)
                if self._hurrying.is_set():
                    attempt.execution.halt(INTERRUPTED)
            if self._hurrying.is_set():
                return await self._until_idle(_REPORT_SECONDS, is_hurried=True)
            await asyncio.sleep(0.02)
        return None

    async def _until_idle(self, seconds: float, *, is_hurried: bool = False) -> None:
        deadline = time.monotonic() + seconds
        while self._is_busy() and time.monotonic() < deadline and self._hurrying.is_set() == is_hurried:
            await asyncio.sleep(0.02)

    def _is_busy(self) -> bool:
        return bool(self._advancing or self._attempts())

    def _attempts(self) -> list[Attempt]:
        """Returns the attempts that were delivered, and those that their code has started beside them."""
        return list({*self._advancer.attempts.values(), *(each for each in at_work() if each.parent is None)})

    async def _check_postgres(self) -> None:
        if self.report()["ready"]:
            await self._tickets.note_polling(self._queue)
        else:
            await self._journal.database.submit(lambda connection: connection.execute("SELECT 1").fetchone())
        self._reached["postgres"] = time.monotonic() + _STALE_SECONDS

    async def _check_temporal(self) -> None:
        try:
            temporal = await client.connect()
            await temporal.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=temporal.namespace), timeout=timedelta(seconds=3)
            )
        except BaseException:
            self._reached["temporal"] = 0
            raise
        self._reached["temporal"] = time.monotonic() + _STALE_SECONDS

    def _reaches_both(self) -> bool:
        return time.monotonic() < min(self._reached.values())

    async def _poll(self) -> None:
        """Temporal's worker rides out an outage by itself. If it does give up, another takes its place."""
        if not self._reaches_both() or self._stopping.is_set():
            return
        self._slots = Slots(self._concurrency)
        self._poller = self._make_poller(await client.connect())
        try:
            await self._poller.run()
        finally:
            self._poller = None

    def _make_poller(self, temporal: Client) -> Poller:
        unused = FixedSizeSlotSupplier(1)
        return Poller(
            temporal,
            task_queue=self._queue,
            workflows=[Delivery, *schedules.WORKFLOWS],
            activities=[self._advance, *schedules.activities(self._runtime, self._programs)],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,  # so a paused run costs no memory, and no workflow waits for a dead worker
            workflow_task_poller_behavior=_POLLS,
            activity_task_poller_behavior=_POLLS,
            tuner=WorkerTuner.create_composite(
                workflow_supplier=FixedSizeSlotSupplier(_WORKFLOW_TASKS),
                activity_supplier=self._slots,
                local_activity_supplier=unused,
                nexus_supplier=unused,
            ),
            max_heartbeat_throttle_interval=timedelta(
                seconds=self._journal.database.lease_seconds / _HEARTBEATS
            ),
            graceful_shutdown_timeout=timedelta(days=1),  # `_drain` decides
        )

    async def _relay(self) -> None:
        while self._reaches_both():
            if await relay.relay_leftovers(self._journal, await client.connect(), self._queue) < relay.BATCH:
                return

    async def _pass_on_halts(self) -> None:
        if children := {run_id: each for run_id, each in self._advancer.attempts.items() if each.parent}:
            for run_id, spares in (await self._tickets.halted(list(children))).items():
                children[run_id].execution.halt(replace(STOPPED_BY_PARENT, spares=spares))

    @activity.defn(name=ADVANCE)
    async def _advance(self, order: Order) -> Rest:
        """The run has a task of its own, and goes on if Temporal gives up on this: its lease is what counts."""
        slot = Slot(self._slots)
        task = asyncio.create_task(self._advance_alone(order, slot), context=contextvars.Context())
        self._advancing.add(task)
        task.add_done_callback(self._advancing.discard)
        beat = min(order.heartbeat_seconds, self._journal.database.lease_seconds) / _HEARTBEATS
        try:
            while not task.done():
                try:
                    await asyncio.wait([task], timeout=beat)
                    activity.heartbeat()
                except asyncio.CancelledError:
                    if self._stopping.is_set() and not self._poller:
                        raise  # the process is ending
        finally:
            slot.give_up()
        if not (task.cancelled() or task.exception()):
            return task.result()
        # No error's text goes to Temporal, since it may quote the run.
        raise ApplicationError(
            "The worker let the run go. Its log says why.", category=ApplicationErrorCategory.BENIGN
        )

    async def _advance_alone(self, order: Order, slot: Slot) -> Rest:
        worker_context.current.set(
            worker_context.WorkerContext(self._queue, self._programs, self._spread, slot.lent)
        )
        try:
            if order.journal != journal_tag(self._journal.database.key):
                raise KajitoriError(
                    "It belongs to another journal. Give each KAJITORI_DB a TEMPORAL_TASK_QUEUE of its own."
                )
            with self._runtime.as_current():
                return await self._advancer.advance(order.run_id)
        except RunNotFound:
            return Rest("gone")
        except Exception as error:
            is_ours = isinstance(error, KajitoriError)
            _log.warning("Run %s is let go, to be tried again: %s", order.run_id, error, exc_info=not is_ours)
            raise


async def _keep_doing(chore: Callable[[], Awaitable[None]], pause: float) -> None:
    """Says what goes wrong once, and not at each try."""
    complaint = ""
    while True:
        try:
            await chore()
            complaint = ""
        except Exception as error:
            is_known = isinstance(error, KajitoriError | RPCError | TimeoutError | RuntimeError)
            if not complaint:
                _log.warning(
                    "%s The worker keeps trying.", complaint := relay.why(error), exc_info=not is_known
                )
            await asyncio.sleep(_CHECK_SECONDS)
        await asyncio.sleep(pause)


class Slots(CustomSlotSupplier):
    """Temporal asks for a slot before it polls, so a full worker leaves the queue to the others."""

    def __init__(self, size: int) -> None:
        self.lent = 0
        self._size, self._given = size, 0
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while self._given >= self._size + self.lent:
            self._changed.clear()
            await self._changed.wait()
        self._given += 1
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return None  # that would let a run jump the queue

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None: ...

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._take_back)

    def lend(self, count: int) -> None:
        self.lent += count
        self._changed.set()

    def _take_back(self) -> None:
        self._given -= 1
        self._changed.set()


class Slot:
    """One run's slot is lent once however many others the run waits for."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._waits = 0
        self._is_held = True

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        self._change(1, self._is_held)
        try:
            yield
        finally:
            self._change(-1, self._is_held)

    def give_up(self) -> None:
        """A task that the run has left behind may go on waiting, and has nothing to lend."""
        self._change(0, False)

    def _change(self, waits: int, is_held: bool) -> None:
        was_lent = self._is_held and self._waits > 0
        self._waits, self._is_held = self._waits + waits, is_held
        self._slots.lend((is_held and self._waits > 0) - was_lent)
