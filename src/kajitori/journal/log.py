"""This module writes a run's events: they are appended at once, committed in groups, and then published."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import from_json

from kajitori.core.errors import JournalError, LeaseLost
from kajitori.core.events import Event, EventKind, new_event
from kajitori.core.secrets import mask_data, of_environment
from kajitori.core.text import dump
from kajitori.journal import rows
from kajitori.journal.database import TICK, Connection, Database, Mode

if TYPE_CHECKING:
    from kajitori.events import EventData

_YIELD_SECONDS = 0.01
_FOR_CODE = ("step.finished", "step.failed", "run.completed")  # whose values the user's code gets back
CommandKind = Literal["cancel", "message", "decision", "copy"]


@dataclass(frozen=True, slots=True)
class Command:
    """A command is what another process asks of a run. An event with `command: id` takes it out of the inbox."""

    id: str
    kind: CommandKind
    data: dict[str, Any]


class Log:
    """This log lives in memory, which is all that a replay needs."""

    def __init__(self, run_id: str, events: list[Event]) -> None:
        self.run_id = run_id
        self.events = events
        self.inbox: dict[str, Command] = {}
        self._folds: list[tuple[Callable[[Event], object], Collection[EventKind]]] = []
        # The outside, which is told of an event once it can be relied on.
        self.listeners: list[Callable[[Event], object]] = []
        self.on_command: Callable[[], object] | None = None
        self.published = len(events)

    def fold(self, apply: Callable[[Event], object], but: Collection[EventKind] = ()) -> None:
        """Keeps some state up to date: it is given each event as that is appended, but for these kinds."""
        self._folds.append((apply, but))

    def forget_folds(self) -> None:
        self._folds.clear()

    def append(self, kind: EventKind, step: str, data: EventData) -> Event:
        """Records an event that nothing waits for. It is committed with the next that something does."""
        event = self._add(kind, step, data)
        if self.published == len(self.events) - 1:
            self.published += 1
            if self.listeners:
                self.tell(event)
        return event

    async def commit(self, kind: EventKind, step: str, data: EventData, *, fsync: bool = False) -> Event:
        """Records an event and waits until it, and all before it, would survive a crash."""
        event = self._add(kind, step, data)
        count = len(self.events)
        try:
            await self.flush(fsync=fsync)
        except asyncio.CancelledError:
            self._publish(count)  # it is written all the same, and later events must not wait behind it
            raise
        self._publish(count)
        return event

    def announce(self, kind: EventKind, step: str, data: EventData) -> None:
        """Tells the listeners something that is not journalled."""
        if self.listeners:
            self.tell(new_event(self.run_id, 0, kind, step, time.time(), data))

    def tell(self, event: Event) -> None:
        for listener in tuple(self.listeners):
            try:
                listener(event)
            except Exception as error:
                # Raising here would make a step that has finished look as if it had failed.
                asyncio.get_running_loop().call_exception_handler(
                    {"message": f"A listener of run {self.run_id} failed on {event.kind}", "exception": error}
                )

    async def flush(self, *, fsync: bool = False) -> None: ...

    async def seal(self) -> bool:
        """Takes no more messages, unless one is waiting: it would be lost if the run finished now."""
        return not any(command.kind == "message" for command in self.inbox.values())

    def release(self) -> None: ...

    def _add(self, kind: EventKind, step: str, data: EventData) -> Event:
        event = self._store(new_event(self.run_id, self.events[-1].seq + 1, kind, step, time.time(), data))
        self.events.append(event)
        if "command" in data:
            self.inbox.pop(data["command"], None)
        for fold, but in self._folds:
            if kind not in but:
                fold(event)
        return event

    def _store(self, event: Event) -> Event:
        """Returns the event as the journal has it. A replay's messages must come out as the recorded ones did."""
        return _with_data(event, mask_data(event.data)) if event.kind == "message" else event

    def _publish(self, count: int) -> None:
        while self.published < count:
            self.published += 1
            if self.listeners:
                self.tell(self.events[self.published - 1])


class RunWriter(Log):
    """A writer is the log of a run that this process owns. Every commit checks that it still does."""

    def __init__(self, database: Database, run_id: str, events: list[Event], n: int, fence: int, head: bytes):
        super().__init__(run_id, events)
        self._database = database
        self._loop = asyncio.get_running_loop()
        self._unwritten: list[tuple[Event, bytes]] = []
        self._broken: Exception | None = None
        self.is_released = False
        self._awaited = 0
        self._is_due = False  # the loop has been asked to write what nothing waits for
        self._arrived: deque[Command] = deque()  # found by either thread, and not yet in the inbox
        self._yield_at = 0.0
        self._n, self._fence, self._head, self._last_command = n, fence, head, 0  # used by one job at a time
        self._latest: object = None  # the events last written
        database.watchers[run_id] = self._on_tick

    async def flush(self, *, fsync: bool = False) -> None:
        await self._submit(self._writing(), fsync)

    async def seal(self) -> bool:
        write = self._writing()

        def write_and_seal(connection: Connection) -> None:
            write(connection)
            connection.execute(
                "UPDATE runs SET sealed = true WHERE n = ? AND NOT EXISTS "
                "(SELECT 1 FROM inbox WHERE run = runs.n AND kind = 'message' AND payload IS NOT NULL)",
                (self._n,),
            )

        await self._submit(write_and_seal, False)
        return await super().seal()

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self._broken = self._broken or LeaseLost(f"This process no longer owns run {self.run_id}.")
            del self._database.watchers[self.run_id]
            self._database.release(self.run_id)

    def _store(self, event: Event) -> Event:
        if self._broken:
            raise self._broken
        payload, secrets = dump(event.data), of_environment()
        if is_for_code := event.kind in _FOR_CODE:
            secrets = secrets.for_code
        if secrets.are_in(payload):
            event = _with_data(event, secrets.masked(payload, restorable=is_for_code))
            payload = dump(event.data)
        self._unwritten.append((event, payload))
        return event

    async def _submit(self, work: Callable[[Connection], None], fsync: bool) -> None:
        mode: Mode = "fsync" if fsync else "write"
        # Never ahead of a commit that is still awaited: steps must return in the order of their events.
        if not self._awaited and self._database.commit_here(work, mode, self._break):
            if self._arrived:
                self._deliver()
            if time.monotonic() > self._yield_at:
                await asyncio.sleep(0)  # steps that never wait must not starve timers and other tasks
                self._yield_at = time.monotonic() + _YIELD_SECONDS
            return
        self._awaited += 1
        try:
            await self._database.submit(work, mode, self._break, self.run_id, idempotent=True)
        finally:
            self._awaited -= 1

    def _writing(self) -> Callable[[Connection], None]:
        """Returns work with its own events. If an earlier commit wrote them, this would have nothing to fsync."""
        events, self._unwritten = self._unwritten, []
        return partial(self._write, events)

    def _break(self, error: Exception) -> None:
        # Events have been lost, and whatever came after them would record a run that never was.
        self._broken = self._broken or error

    def _write(self, events: list[tuple[Event, bytes]], connection: Connection) -> None:
        if self._broken:
            raise self._broken
        found = connection.execute("SELECT fence, mail FROM runs WHERE n = ?", (self._n,)).fetchone()
        if found is None or found[0] != self._fence:
            raise LeaseLost(f"Another process has taken over run {self.run_id}, so this one has let it go.")
        if events and not self._is_written(events, connection):
            self._head = rows.insert_events(connection, self._database.key, self._n, self._head, events)
        if found[1] > self._last_command:
            self._collect(connection)

    def _is_written(self, events: list[tuple[Event, bytes]], connection: Connection) -> bool:
        """Checks whether events that come again after a lost connection were committed the first time."""
        if self._latest is not events:
            self._latest = events
            return False
        seq, self._head = rows.tail(connection, self._n)
        return seq >= events[-1][0].seq

    def _collect(self, connection: Connection) -> None:
        for self._last_command, command_id, kind, payload in connection.execute(  # noqa: B020
            "SELECT n, id, kind, payload FROM inbox WHERE run = ? AND n > ? ORDER BY n",
            (self._n, self._last_command),
        ):
            if payload is not None:
                self._arrived.append(Command(command_id, kind, from_json(payload)))
                self._soon(self._deliver)

    def _deliver(self) -> None:
        while self._arrived:
            command = self._arrived.popleft()
            self.inbox[command.id] = command
        if self.on_command and not self.is_released:
            self.on_command()

    def _on_tick(self, connection: Connection | None) -> None:
        """Runs on a thread of the database's, with a connection if a command may have come."""
        if connection and not self._broken:
            with contextlib.suppress(sqlite3.Error, JournalError):  # the next commit meets it, and reports it
                self._collect(connection)
        # A quick step commits its own beginning when it ends. Only a slow one needs that done for it.
        if (oldest := self._unwritten[:1]) and time.time() - oldest[0][0].time > TICK and not self._is_due:
            self._is_due = True
            self._soon(self._flush_unattended)

    def _flush_unattended(self) -> None:
        self._is_due = False
        if self._unwritten and not self._broken:
            written = self._database.submit(
                self._writing(), "write", self._break, self.run_id, idempotent=True
            )
            written.cancel()  # nobody waits for it

    def _soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)


def _with_data(event: Event, masked: Any) -> Event:
    return new_event(event.run_id, event.seq, event.kind, event.step, event.time, masked)
