"""This module advances one run until it rests.

Temporal may ask for that at any time, and twice: the journal decides.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from kajitori.core.errors import RunBusy, RunFailed, UsageError
from kajitori.core.events import FINAL, STATUS_AFTER, Event
from kajitori.durable.execution import Execution
from kajitori.fleet import remote_child, worker_context
from kajitori.fleet.attempts import Lacking, attempt_for, check_loaded
from kajitori.fleet.delivery import Rest
from kajitori.journal import outbox
from kajitori.journal.journal import Journal
from kajitori.journal.log import RunWriter
from kajitori.journal.outbox import PENDING
from kajitori.journal.rows import RunRow
from kajitori.runtime import commands
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Program
from kajitori.runtime.run import RunState
from kajitori.runtime.runtime import Runtime

MAX_TRIES = 5  # executions in a row that are cut short before they finish a step
MAX_ALL_TRIES = 50
SUSPECT_TRIES = 2
LACKING_SECONDS = 300.0  # for a deploy to bring the code of a run
_LONGEST_PUT_OFF = 30.0
_CLAIM_SECONDS = 0.5
_TRIAL_SECONDS = 30.0  # that a suspect is tried alone, since it may be waiting for another
_PROGRESS = ("model.finished", "tool.finished", "step.finished", "step.failed")
_log = logging.getLogger("kajitori.fleet")
_jitter = random.SystemRandom()
_WAIT = "greatest(0.05, extract(epoch FROM wake_at - now()))::float8"


@dataclass(frozen=True, slots=True)
class Ticket:
    asked: int
    is_due: bool
    wait: float | None
    """The seconds to the deadline of a run that is not due, by the database's clock."""
    resume_seq: int | None
    overrides: dict[str, Any]
    tries: int
    all_tries: int


class Tickets:
    """Each change is one statement, which the server orders by itself."""

    def __init__(self, journal: Journal) -> None:
        self._database = journal.database

    async def read(self, run_id: str) -> Ticket | None:
        """Returns None if the run has left the fleet, or was deleted."""
        query = f"""
            SELECT asked, {PENDING}, CASE WHEN wake_at IS NOT NULL THEN {_WAIT} END, resume_seq, overrides,
                tries, all_tries
            FROM outbox WHERE run = ?
        """
        for asked, is_due, wait, resume_seq, overrides, *tries in await self._rows(query, run_id):
            return Ticket(asked, is_due, wait, resume_seq, from_json(overrides or b"{}"), *tries)
        return None

    async def count_try(self, run_id: str, change: int = 1) -> None:
        query = """
            UPDATE outbox SET tries = greatest(0, tries + ?2), all_tries = greatest(0, all_tries + ?2),
                lacked_at = NULL
            WHERE run = ?1 RETURNING run
        """
        await self._rows(query, run_id, change)

    async def note_progress(self, run_id: str) -> None:
        await self._rows("UPDATE outbox SET tries = 0 WHERE run = ? RETURNING run", run_id)

    async def lacked_for(self, run_id: str) -> float:
        """Notes that this worker lacks the run's code, and returns for how many seconds all have."""
        query = """
            UPDATE outbox SET lacked_at = coalesce(lacked_at, now()) WHERE run = ?
            RETURNING extract(epoch FROM now() - lacked_at)::float8
        """
        return float(next((seconds for (seconds,) in await self._rows(query, run_id)), 0))

    async def leased_for(self, run_id: str) -> float:
        """Returns the seconds until its owner's lease runs out, unless that is renewed."""
        query = "SELECT extract(epoch FROM until - clock_timestamp())::float8 FROM leases WHERE name = ?"
        return float(max([0, *(seconds for (seconds,) in await self._rows(query, run_id))]))

    async def rest(self, run_id: str, asked: int, wait: float | None) -> None:
        """What was asked up to `asked` is dealt with. Whatever was asked since then stays due."""
        query = """
            UPDATE outbox SET served = ?2, tries = 0, all_tries = 0, lacked_at = NULL,
                wake_at = now() + make_interval(secs => ?3::float8),
                check_at = CASE WHEN asked > ?2 THEN check_at ELSE now() + make_interval(secs => ?3 + ?4) END,
                resume_seq = CASE WHEN asked > ?2 THEN resume_seq END,
                overrides = CASE WHEN asked > ?2 THEN overrides END
            WHERE run = ?1 AND served <= ?2 RETURNING run
        """
        await self._rows(query, run_id, asked, wait, self._database.lease_seconds)

    async def wake_next_turn(self, row: RunRow) -> None:
        """It has been put off while this one was at work."""
        query = f"""
            UPDATE outbox SET asked = asked + 1, check_at = now() WHERE run = (
                SELECT runs.id FROM runs JOIN outbox ON outbox.run = runs.id
                WHERE user = ? AND thread = ? AND n > ? AND status = 'queued' AND {PENDING} ORDER BY n LIMIT 1
            ) RETURNING run
        """
        await self._rows(query, row.user, row.thread, row.n)

    async def halted(self, run_ids: list[str]) -> dict[str, Any]:
        """Returns the sub-agents that their parents have stopped, with what is to be spared."""
        query = "SELECT run, halt FROM outbox WHERE run = ANY(?) AND halt IS NOT NULL"
        return dict(await self._rows(query, run_ids))

    async def note_polling(self, queue: str) -> None:
        """Notes this, so that whoever waits for a run can tell that there is a worker."""
        query = """
            INSERT INTO fleet_queues (queue, polled_at) VALUES (?, now())
            ON CONFLICT (queue) DO UPDATE SET polled_at = now() RETURNING queue
        """
        await self._rows(query, queue)

    async def _rows(self, query: str, *values: Any) -> list[Any]:
        return await self._database.submit(lambda connection: connection.execute(query, values).fetchall())


class Advancer:
    def __init__(self, runtime: Runtime, programs: Mapping[str, Program[Any]]) -> None:
        self.attempts: dict[str, Attempt] = {}
        self.is_draining = False
        self.rested = 0
        self._runtime, self._journal, self._programs = runtime, runtime.journal, programs
        self._tickets = Tickets(runtime.journal)
        # Runs that died together are tried one at a time, so that only the one that kills is given up.
        self._suspect: str | None = None
        self._trial_ends = 0.0
        self._noting: set[asyncio.Task[None]] = set()

    async def advance(self, run_id: str) -> Rest:
        """Raises `JournalError` if the database or the run is lost, having recorded no failure."""
        # Read before the run's mail is, so that whatever is posted later is asked for again.
        first = await self._tickets.read(run_id)
        if first is None:
            return Rest("gone")
        row = await self._journal.row(run_id)
        if not first.is_due:
            return Rest(row.status, first.wait)
        if row.status == "cancelled":  # whoever cancelled it may have died before its sub-agents
            await commands.cancel_descendants(self._journal, run_id, commands.CANCELLED)
        if row.status in FINAL:
            return await self._rest(row, first.asked, row.status, None)
        if ahead := await self._turns_ahead(row):
            return Rest(row.status, min(float(ahead), _LONGEST_PUT_OFF))
        if (lease := await self._claim(run_id)) is None:
            return Rest(row.status, 0 if self.is_draining else await self._tickets.leased_for(run_id))
        try:
            return await self._with_lease(row, lease, first.asked)
        finally:
            lease.release()
            self._acquit(run_id)

    async def _with_lease(self, row: RunRow, lease: RunWriter, asked: int) -> Rest:
        state, ticket = RunState(lease.events), await self._tickets.read(row.id)
        if ticket is None or not ticket.is_due:
            return Rest(state.status, ticket.wait if ticket else None)
        if "cancel" in lease.inbox and state.status not in FINAL:  # by a process that did not see it through
            reason = lease.inbox["cancel"].data["reason"]
            lease.release()
            await commands.cancel(self._journal, row.id, reason)
            return await self._rest(row, asked, "cancelled", None)
        if not await self._may_go_on(state, lease.events, ticket):
            return await self._rest(row, asked, state.status, _next_deadline(state), lease.events)
        try:
            attempt = await self._attempt(row, lease, ticket)
        except UsageError as error:
            await Execution(lease).record_afterwards("run.failed", str(error))
            _log.warning("Run %s has failed: %s", row.id, error)
            return await self._rest(row, asked, "failed", None, lease.events)
        if attempt is None:
            return Rest(state.status, _jitter.uniform(0.5, 2.0))
        return await self._drive(row, attempt, asked)

    async def _may_go_on(self, state: RunState, events: list[Event], ticket: Ticket) -> bool:
        if state.status in FINAL:
            return False
        if state.was_cut_short:
            return True
        if ticket.resume_seq is not None and _last_seq(events, *STATUS_AFTER) <= ticket.resume_seq:
            return True
        if state.status != "paused":
            return False
        for pause in state.pauses:
            if pause.has_expired or await self._journal.answered(pause.id):
                return True
            if pause.run_id != state.created.run_id and await self._is_cancelled(pause.run_id):
                return True
        return False

    async def _is_cancelled(self, run_id: str) -> bool:
        """Says whether it is, or is about to be: the wake comes with the command, before the run has acted on it."""
        is_told = any(command.kind == "cancel" for command in await self._journal.waiting(run_id))
        return is_told or (await self._journal.row(run_id)).status == "cancelled"

    async def _attempt(self, row: RunRow, lease: RunWriter, ticket: Ticket) -> Attempt | None:
        """Returns None if the run is to be tried again soon. Raises `UsageError` if it cannot go on."""
        if ticket.tries >= MAX_TRIES or ticket.all_tries >= MAX_ALL_TRIES:
            raise UsageError(
                f"Its worker died or was interrupted {ticket.all_tries} times while executing it, so it is not "
                "tried again. Look for the cause in the workers' logs, and then resume it."
            )
        try:
            await check_loaded(self._journal, self._programs, row)
        except Lacking as lacking:
            if (seconds := await self._tickets.lacked_for(row.id)) > LACKING_SECONDS:
                raise
            if not seconds:
                _log.warning(
                    "Run %s is left to another worker: this one has not loaded %r.", row.id, lacking.name
                )
            return None
        if ticket.tries >= SUSPECT_TRIES:
            if self._suspect and time.monotonic() < self._trial_ends:
                return None
            self._suspect, self._trial_ends = row.id, time.monotonic() + _TRIAL_SECONDS
        await self._tickets.count_try(row.id)
        is_new = ticket.resume_seq is not None and _last_seq(lease.events, "run.started") <= ticket.resume_seq
        attempt = await attempt_for(
            self._runtime, self._programs, row, lease, ticket.overrides if is_new else {}
        )
        if ticket.all_tries:
            self._watch_for_progress(attempt)
        return attempt

    async def _drive(self, row: RunRow, attempt: Attempt, asked: int) -> Rest:
        began = time.time()
        self.attempts[row.id] = attempt
        try:
            with contextlib.suppress(RunFailed):
                await attempt.drive()
        finally:
            if self.attempts.get(row.id) is attempt:
                del self.attempts[row.id]
        state = attempt.state
        if state.is_interrupted:
            if attempt.ending and attempt.ending.is_handover:  # which is not the run's fault
                await self._tickets.count_try(row.id, -1)
            return Rest(state.status, 0)
        return await self._rest(
            row, asked, state.status, _next_deadline(state, after=began), attempt.log.events
        )

    async def _rest(
        self, row: RunRow, asked: int, status: str, wait: float | None, events: Sequence[Event] = ()
    ) -> Rest:
        if status != "cancelled":
            # An earlier execution may have left sub-agents at work, which this one never got as far as.
            with worker_context.waiting_for_a_run():
                await remote_child.stop_children(self._journal, row.id, events, "effects")
        wait = None if row.parent else wait  # a sub-agent's deadlines are its root's too
        await self._tickets.rest(row.id, asked, wait)
        if row.thread:
            await self._tickets.wake_next_turn(row)
        self.rested += 1
        return Rest(status, wait)

    async def _turns_ahead(self, row: RunRow) -> int:
        """A run waits for its turn in Temporal, where it holds no slot."""
        if not (row.thread and row.status == "queued"):
            return 0
        query = f"""
            SELECT count(*) FROM runs WHERE user = ? AND thread = ? AND n < ?
                AND status NOT IN ('completed', 'cancelled') AND {outbox.AT_WORK}
        """
        values = (row.user, row.thread, row.n)
        return int(await self._journal.database.submit(lambda db: db.execute(query, values).fetchone()[0]))

    async def _claim(self, run_id: str) -> RunWriter | None:
        """Returns None if another's lease lasts. That is waited out in Temporal, where it holds no slot."""
        deadline = time.monotonic() + _CLAIM_SECONDS
        while not self.is_draining and time.monotonic() < deadline:
            try:
                return await self._journal.claim(run_id)
            except RunBusy:
                await asyncio.sleep(0.05)
        return None

    def _watch_for_progress(self, attempt: Attempt) -> None:
        run_id, listeners = attempt.log.run_id, attempt.log.listeners

        def hear(event: Event) -> None:
            if event.kind in _PROGRESS:
                listeners.remove(hear)
                self._acquit(run_id)
                self._noting.add(task := asyncio.create_task(self._tickets.note_progress(run_id)))
                task.add_done_callback(self._noting.discard)

        listeners.append(hear)

    def _acquit(self, run_id: str) -> None:
        if self._suspect == run_id:
            self._suspect = None


def _last_seq(events: list[Event], *kinds: str) -> int:
    return next((event.seq for event in reversed(events) if event.kind in kinds), 0)


def _next_deadline(state: RunState, after: float = 0.0) -> float | None:
    """Returns seconds from now.

    A deadline that an execution has had its chance to act on would wake the run for ever.
    """
    now, waits = time.time(), []
    for pause in state.pauses if state.status == "paused" else ():
        if not pause.expires_at:
            continue
        if (at := datetime.fromisoformat(pause.expires_at).timestamp()) > after:
            waits.append(max(0.0, at - now))
        elif pause.run_id != state.created.run_id:
            # The sub-agent's worker may have a slower clock. Each such wait is twice the last.
            waits.append(max(1.0, now - at))
    return min(waits, default=None)
