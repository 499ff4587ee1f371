"""This module says what the journal needs of a database. SQLite and PostgreSQL provide it, and share their SQL."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")
Mode = Literal["read", "snapshot", "write", "fsync"]
"""A `snapshot` reads one moment. A `write` survives the death of the process, an `fsync` the loss of power."""

TICK = 0.05


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """A connection takes SQL with `?`, `?1` or `:name` for its values."""

    is_postgres: bool

    def execute(self, sql: str, values: Any = ..., /) -> Cursor: ...

    def executemany(self, sql: str, values: Iterable[Any], /) -> Cursor: ...


OnError = Callable[[Exception], None]
Watcher = Callable[[Connection | None], None]


class Database(Protocol):
    is_postgres: bool
    has_fleet: bool  # it has the outbox and the schedules, so that workers can execute its runs
    folder: Path | None  # where its files are, unless a server keeps them
    slice_seconds: float  # how long one slice of long work may last
    address: str  # for messages, so it holds no password
    key: bytes  # of the hash chain, read when a connection opens
    lease_seconds: float  # how long a dead process may keep what it has taken
    watchers: dict[str, Watcher]
    """Each run's watcher is called on another thread every `TICK`, with a connection if a command may have come."""

    def submit(
        self,
        work: Callable[[Connection], T],
        mode: Mode = "read",
        on_error: OnError | None = None,
        about: str = "",
        *,
        idempotent: bool = False,
    ) -> asyncio.Future[T]:
        """Queues work, which is done even if the future is cancelled. `on_error` is called before any later work.

        Writes `about` the same thing take turns, in all processes, and this one's keep their order. Work is done
        again if its connection is lost, and is committed once. If it is `idempotent`, it may be committed twice.
        """

    async def scan(self, work: Callable[[Connection], T]) -> T:
        """Does a read whose time grows with the journal, beside the writers, so that no run waits for it."""

    def commit_here(self, work: Callable[[Connection], None], mode: Mode, on_error: OnError) -> bool:
        """Commits on the caller's thread, if that needs no waiting. Otherwise it does nothing, and says so."""

    async def take(self, name: str) -> bool:
        """Holds a name against all other processes and callers, unless one of them has it."""

    def release(self, name: str) -> None: ...

    def still_has(self, name: str, connection: Connection) -> bool:
        """Checks, from within work, that nobody took the name while this process stood still."""

    async def is_taken(self, name: str) -> bool: ...

    async def is_at_work(self, run_id: str) -> bool:
        """Checks whether a process has taken the run, or it is due in the fleet."""

    async def outwait_dead_owner(self, run_id: str) -> None:
        """Waits until the run's lease runs out, or is renewed, which shows that its owner lives."""

    async def shrink(self) -> None:
        """Gives the space of what was just erased back to the system, if that is cheap."""

    async def vacuum(self) -> None:
        """Has the space of many pruned runs used again."""

    async def give_way(self, began: float) -> None:
        """Lets others have their turn, after a slice of long work that began at this `time.monotonic()`."""

    async def scrub(self) -> bool:
        """Rids the files of what was erased, as far as it can. Returns False if a reader prevents that."""

    def vault_key(self, *, make: bool) -> bytes | None:
        """Returns the vault's key, from within work, or None if there is none yet and none is to be made."""
