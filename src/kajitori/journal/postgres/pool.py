"""This module does jobs on threads with a connection each, and again when the server has gone and come back."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import psycopg

from kajitori.core.errors import JournalError
from kajitori.journal.database import Connection, Mode
from kajitori.journal.postgres.connection import PostgresConnection, Receipt, describe

CONNECTIONS = 4
PATIENCE_SECONDS = 60.0
_IDLE_SECONDS = 30.0
_RETRY_SECONDS = 0.2


class Job(NamedTuple):
    work: Callable[[Connection], Any]
    mode: Mode
    about: str
    idempotent: bool
    idle_seconds: float
    done: Callable[[Any, Exception | None], None]

    @property
    def writes(self) -> bool:
        return self.mode in ("write", "fsync")

    @property
    def keeps_order(self) -> bool:
        return self.writes or bool(self.about)


class _Doubt(NamedTuple):
    """A doubt is a commit that was sent and not answered, and what its work had returned."""

    receipt: Receipt
    result: Any


class Pool:
    """A pool does not group commits, as the server groups those of all its connections."""

    def __init__(
        self, connect: Callable[[], PostgresConnection], address: str, source: Callable[[], str]
    ) -> None:
        self._connect, self._address, self._source = connect, address, source
        self._ready: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._behind: dict[str, deque[Job]] = {}  # by what they are about, behind one ready or running
        self._mutex = threading.Lock()
        self._threads = 0
        self._busy = 0  # jobs that are ready or running
        self._has_connected = False
        self._down_since: float | None = None

    def put(self, job: Job) -> None:
        with self._mutex:
            if job.keeps_order:
                if job.about in self._behind:
                    self._behind[job.about].append(job)
                    return
                self._behind[job.about] = deque()
            self._busy += 1
            self._ready.put(job)
            if self._threads < min(self._busy, CONNECTIONS):
                threading.Thread(target=self._serve, name="kajitori-journal", daemon=True).start()
                self._threads += 1

    def finish(self, seconds: float) -> None:
        """Gives the jobs that nobody waits for some time to be done."""
        deadline = time.monotonic() + seconds
        while self._busy and self._down_since is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def _serve(self) -> None:
        held: list[PostgresConnection] = []  # this thread's, while it is sound
        while job := self._next():
            result, error = None, None
            try:
                result = self._persevere(job, held)
            except Exception as raised:
                error = raised
            job.done(result, error)
            with self._mutex:
                if job.keeps_order and self._behind[job.about]:
                    self._ready.put(self._behind[job.about].popleft())
                else:
                    self._busy -= 1
                    if job.keeps_order:
                        del self._behind[job.about]
            del job, result, error
        for connection in held:
            connection.close()

    def _next(self) -> Job | None:
        while True:
            try:
                return self._ready.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._mutex:
                    if self._ready.empty():
                        self._threads -= 1
                        return None

    def _persevere(self, job: Job, held: list[PostgresConnection]) -> Any:
        began = time.monotonic()
        doubts: list[_Doubt] = []  # one at most
        while True:
            was_open = bool(held)  # and so may have died unnoticed, long ago
            try:
                if not held:
                    held.append(self._connect())
                    self._has_connected, self._down_since = True, None
                return self._attempt(job, held[0], doubts)
            except psycopg.Error as error:
                now = time.monotonic()
                if not held:
                    # A first failure to connect is more likely a wrong setting than a restart.
                    self._down_since = self._down_since or now
                    may_retry = self._has_connected and now - self._down_since < PATIENCE_SECONDS
                else:
                    is_passing = held[0].raw.closed or isinstance(error, psycopg.errors.DeadlockDetected)
                    may_retry = is_passing and now - began < PATIENCE_SECONDS
                if not may_retry:
                    raise (self._in_doubt() if doubts else self._explained(error, bool(held))) from None
            finally:
                if held and held[0].raw.closed:
                    held.pop().close()
            time.sleep(0 if was_open else _RETRY_SECONDS)

    def _attempt(self, job: Job, connection: PostgresConnection, doubts: list[_Doubt]) -> Any:
        if job.mode == "read":
            return job.work(connection)
        receipt = connection.next_receipt() if job.writes and not job.idempotent else None
        try:
            if job.writes:
                connection.begin(job.about, job.idle_seconds, receipt)
            else:
                connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            if doubts:  # we have the turn that it had, so it has ended one way or the other
                if (was_committed := doubts[0].receipt.was_committed(connection)) is None:
                    raise self._in_doubt()
                if was_committed:
                    connection.raw.rollback()
                    return doubts[0].result
                doubts.clear()
            result = job.work(connection)
        except Exception:
            with contextlib.suppress(psycopg.Error):  # a lost connection has rolled back already
                connection.raw.rollback()
            raise
        try:
            connection.raw.commit()
        except psycopg.Error:
            if receipt and connection.raw.closed:
                doubts.append(_Doubt(receipt, result))
            raise
        return result

    def _in_doubt(self) -> JournalError:
        return JournalError(
            f"The connection to {self._address} was lost during a commit, which may or may not "
            "have taken place. Look before you try again."
        )

    def _explained(self, error: psycopg.Error, was_connected: bool) -> JournalError:
        if was_connected:
            return JournalError(f"The journal {self._address} failed: {describe(error)}.")
        return JournalError(
            f"Cannot open the journal {self._address}: {describe(error)}. "
            f"Check {self._source()}, and that the server is up."
        )
