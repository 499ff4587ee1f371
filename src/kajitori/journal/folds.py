"""This module reads a thread's earlier turns, and saves what was folded from them so that later turns need not.

A saved fold is derived: it can be thrown away at any time, and whatever erases or restores an event of a thread drops
that thread's folds in the same transaction. A fold's row is reserved, empty and with a random token, before the events
are read, and is filled only while it still has that token. So text that was erased meanwhile is never written back.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pydantic_core import from_json

from kajitori.core.errors import JournalError
from kajitori.core.events import Event
from kajitori.core.text import dump
from kajitori.journal import rows
from kajitori.journal.database import Connection, Database
from kajitori.journal.pacing import LONG_WORK
from kajitori.journal.rows import RunRow

RELEASE = "0.1.0"
"""Each release folds anew, since a fold holds the wording of prompts and estimates of tokens."""
SAVE_AFTER = 32
"""A fold is saved again once this many events, or updates of a note, have come since."""
DAMAGED = (LookupError, TypeError, ValueError, AttributeError)
"""Restoring a damaged state raises one of these."""

_TURNS_AT_ONCE = 16
_KEY = "user = ? AND thread = ? AND name = ?"
T = TypeVar("T")
Key = tuple[str, str, str]
"""A key is the user, the thread and the name of a fold."""
_Position = tuple[str, int]
_Turn = tuple[RunRow, list[Event]]


class Fold(Protocol):
    """A fold is state that is computed from events, one at a time, and can be kept as JSON between two turns."""

    def apply(self, event: Event) -> object: ...

    def to_data(self) -> Any: ...

    def restore(self, data: Any) -> None: ...


F = TypeVar("F", bound=Fold)


class SavedFold(NamedTuple):
    """A saved fold covers all up to the row `n` of its source and, in a run, up to the event `seq`."""

    token: str | None = None
    n: int = 0
    seq: int = 0
    state: bytes | None = None


def read(connection: Connection, key: Key) -> SavedFold:
    query = f"SELECT token, n, seq, state, release FROM folds WHERE {_KEY}"
    if (found := connection.execute(query, _stored(key)).fetchone()) is None:
        return SavedFold()
    return SavedFold(*found[:4]) if found[4] == RELEASE else SavedFold(found[0])


async def reserve(database: Database, key: Key, source: Literal["runs", "memory_updates"], n: int) -> None:
    """Makes the empty row of a fold, unless the row `n` of its source has been erased."""
    query = (
        f"INSERT INTO folds (user, thread, name, token) SELECT user, ?, ?, ? FROM {source} "
        "WHERE n = ? AND user IS NOT NULL ON CONFLICT DO NOTHING"
    )
    # In turn with erasures, whose `drop` would otherwise not see a row that is made before they commit.
    await _write(database, query, (*_stored(key)[1:], secrets.token_hex(8), n), LONG_WORK)


async def save(database: Database, key: Key, fold: SavedFold) -> None:
    """Fills the row of a fold. Its token must have been read before anything that it was folded from."""
    query = f"UPDATE folds SET n = ?, seq = ?, state = ?, release = ? WHERE {_KEY} AND token = ?"
    await _write(
        database, query, (*fold[1:], RELEASE, *_stored(key), fold.token), f"folds of {key[0]} {key[1]}"
    )


def drop(connection: Connection, user: str | None, thread: str | None) -> None:
    if thread is not None:
        connection.execute("DELETE FROM folds WHERE user = ? AND thread = ?", (user, _digest(thread)))


def _stored(key: Key) -> Key:
    return key[0], _digest(key[1]), key[2]


def _digest(thread: str) -> str:
    """Shortens a thread's name, which together with its user's can be too long for an index of PostgreSQL."""
    return blake2b(thread.encode(), digest_size=16).hexdigest()


async def _write(database: Database, query: str, values: Sequence[Any], about: str) -> None:
    with contextlib.suppress(JournalError):  # a journal that can only be read is folded from the start
        await database.submit(
            lambda db: db.execute(query, values).rowcount, "write", about=about, idempotent=True
        )


class EarlierTurns:
    """These are the turns of a thread up to the `(run, seq)` that a run names as its previous one.

    Each is read once, when it is first needed. A deleted turn leaves a gap and keeps the chain whole.
    """

    def __init__(self, database: Database, previous: Sequence[Any] | None = None) -> None:
        self._database = database
        self._last: _Position | None = (previous[0], previous[1]) if previous else None
        self._rows: dict[str, RunRow | None] = {}
        self._events: dict[_Position, list[Event]] = {}
        self._opened: tuple[RunRow | None, dict[str, str]] | None = None
        self._opening = threading.Lock()
        self._all: list[Event] | None = None

    async def fold(self, name: str, make: Callable[[], F]) -> F:
        """Returns a new fold of every event. It reads only the turns since one of this name was last saved."""
        fold = make()
        if not self._last:
            return fold

        def load(connection: Connection) -> tuple[SavedFold, list[_Turn], bool]:
            last, tokens = self._open(connection)
            saved = (
                read(connection, (last.user, last.thread or "", name))
                if last and name in tokens
                else SavedFold()
            )
            return saved, *self._walk(connection, lambda row, seq: (row.n, seq) == (saved.n, saved.seq))

        saved, turns, is_reached = await self._database.submit(load)
        is_due = False
        if is_reached:
            try:
                fold.restore(from_json(saved.state or b""))
            except DAMAGED:
                fold, is_due = make(), True
                turns, _ = await self._database.submit(partial(self._walk, stop=lambda row, seq: False))
        events = _in_order(turns)
        for event in events:
            fold.apply(event)
        if is_due or len(events) >= SAVE_AFTER:
            await self._save(name, fold, turns, saved)
        return fold

    async def events(self) -> list[Event]:
        """Returns every event."""
        if self._all is None:
            self._all = await self.since(None)
        return self._all

    def events_now(self) -> list[Event]:
        """Returns every event to a caller that cannot await. The first call blocks while they are read."""
        return wait_beside(self.events()) if self._last and self._all is None else self._all or []

    async def since(self, run_id: str | None) -> list[Event]:
        """Returns the events of this turn and of those after it, or all for None."""
        if not self._last:
            return []

        def load(connection: Connection) -> list[Event]:
            first = self._row(connection, run_id) if run_id else None
            return _in_order(
                self._walk(connection, lambda row, _: bool(first and row.id == first.previous))[0]
            )

        return await self._database.submit(load)

    async def turn(self, run_id: str, seq: int) -> list[Event]:
        return await self._database.submit(lambda connection: self._turn(connection, run_id, seq))

    def backwards(self) -> Iterator[Event]:
        """Yields the events from the last to the first, and blocks whenever it has to read some more turns."""
        given, wanted, has_more = 0, _TURNS_AT_ONCE, self._last is not None
        while has_more:
            turns, has_more = wait_beside(self._latest(wanted))
            for _, events in turns[given:]:
                yield from reversed(events)
            given, wanted = len(turns), wanted * 2

    async def _latest(self, count: int) -> tuple[list[_Turn], bool]:
        def load(connection: Connection) -> tuple[list[_Turn], bool]:
            left = iter(range(count, -1, -1))
            return self._walk(connection, lambda row, seq: not next(left))

        return await self._database.submit(load)

    async def _save(self, name: str, fold: Fold, turns: list[_Turn], before: SavedFold) -> None:
        assert self._last and self._opened
        last, tokens = self._opened
        if not (last and last.thread) or last.n < before.n:
            return
        # What holds events of another thread, as an import can, would not be dropped with them.
        if any((row.user, row.thread, row.base) != (last.user, last.thread, None) for row, _ in turns):
            return
        key = (last.user, last.thread, name)
        if token := tokens.get(name):
            made = SavedFold(token, last.n, self._last[1], dump(fold.to_data()))
            await save(self._database, key, made)
        else:
            await reserve(self._database, key, "runs", last.n)

    def _open(self, connection: Connection) -> tuple[RunRow | None, dict[str, str]]:
        """Returns the last turn and the tokens of its thread's folds, which are read before anything is cached."""
        assert self._last is not None
        with self._opening:
            if self._opened is None:
                last, tokens = rows.lookup(connection, self._last[0]), {}
                if last and last.thread:
                    query = "SELECT name, token FROM folds WHERE user = ? AND thread = ?"
                    tokens = dict(connection.execute(query, (last.user, _digest(last.thread))).fetchall())
                self._opened, self._rows[self._last[0]] = (last, tokens), last
            return self._opened

    def _walk(self, connection: Connection, stop: Callable[[RunRow, int], bool]) -> tuple[list[_Turn], bool]:
        """Returns the turns, newest first, that come after the one to `stop` at, and whether there is such a one."""
        assert self._last is not None
        turns: list[_Turn] = []
        (run_id, seq), seen = self._last, set()
        while run_id not in seen and (row := self._row(connection, run_id)):
            if stop(row, seq):
                return turns, True
            seen.add(run_id)
            if not row.erased:
                turns.append((row, self._turn(connection, run_id, seq)))
            run_id, seq = row.previous or run_id, row.previous_seq or 0
        return turns, False

    def _row(self, connection: Connection, run_id: str) -> RunRow | None:
        self._open(connection)
        if run_id not in self._rows:
            self._rows[run_id] = rows.lookup(connection, run_id)
        return self._rows[run_id]

    def _turn(self, connection: Connection, run_id: str, seq: int) -> list[Event]:
        if (run_id, seq) not in self._events:
            row = self._row(connection, run_id)
            self._events[run_id, seq] = (
                rows.all_events(connection, row, upto=seq) if row and not row.erased else []
            )
        return self._events[run_id, seq]


def _in_order(turns: list[_Turn]) -> list[Event]:
    return [event for _, events in reversed(turns) for event in events]


def wait_beside(reading: Coroutine[Any, Any, T]) -> T:
    """Waits for work on the journal from code that cannot await, even on the thread of a running loop."""
    with ThreadPoolExecutor(1) as beside:
        return beside.submit(asyncio.run, reading).result()
