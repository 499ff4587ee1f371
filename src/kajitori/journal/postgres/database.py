"""This module has the PostgreSQL database, and the thread that renews its leases and looks for commands.

Ownership is a lease by the database's clock, which others may take once it is not renewed.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psycopg

from kajitori.core import paths
from kajitori.core.errors import JournalError, KajitoriError, UsageError
from kajitori.core.threads import settle
from kajitori.journal import outbox
from kajitori.journal.database import TICK, Connection, Mode, OnError, Watcher
from kajitori.journal.postgres import keys, schema
from kajitori.journal.postgres.connection import PostgresConnection, address_of
from kajitori.journal.postgres.pool import Job, Pool

T = TypeVar("T")
_INBOX_SECONDS = 0.2
_RENEWALS = 4  # in the time that a lease lasts
_LINGER_SECONDS = 5.0
_EXIT_SECONDS = 2.0
_SHARED_IDLE_SECONDS = 30.0  # that a write about no one run may keep its turn and say nothing
_LEASE_SECONDS = 10.0
_UNTIL = "clock_timestamp() + make_interval(secs => :seconds)"


class _Leases:
    """This class holds one process's leases. Each statement is a transaction of its own, and bears repeating."""

    def __init__(self) -> None:
        self.seconds = _seconds()
        self._holder = secrets.token_hex(8)
        self._held: set[str] = set()
        self._mutex = threading.Lock()

    @property
    def held(self) -> list[str]:
        with self._mutex:
            return list(self._held)

    def holds(self, name: str) -> bool:
        return name in self._held

    def reserve(self, name: str) -> bool:
        """Holds a name against this process's other callers, whom the table cannot tell apart, and has it renewed."""
        with self._mutex:
            is_free = name not in self._held
            self._held.add(name)
            return is_free

    def forget(self, name: str) -> None:
        with self._mutex:
            self._held.discard(name)

    def take(self, name: str, connection: Connection) -> bool:
        query = f"""
            INSERT INTO leases VALUES (:name, :holder, {_UNTIL}) ON CONFLICT (name)
            DO UPDATE SET holder = excluded.holder, until = excluded.until
            WHERE leases.holder = excluded.holder OR leases.until < clock_timestamp()
        """
        values = {"name": name, "holder": self._holder, "seconds": self.seconds}
        return bool(connection.execute(query, values).rowcount)

    def confirm(self, name: str, connection: Connection) -> bool:
        query = "SELECT 1 FROM leases WHERE name = ? AND holder = ?"
        return bool(connection.execute(query, (name, self._holder)).fetchone())

    def release(self, name: str, connection: Connection) -> None:
        connection.execute("DELETE FROM leases WHERE name = ? AND holder = ?", (name, self._holder))

    def renew(self, connection: Connection) -> None:
        """Renews the leases, even those that ran out while the server was down, unless someone has taken them."""
        if names := self.held:
            query = f"UPDATE leases SET until = {_UNTIL} WHERE name = ANY(:names) AND holder = :holder"
            connection.execute(query, {"names": names, "holder": self._holder, "seconds": self.seconds})


def _seconds() -> float:
    given = os.environ.get("KAJITORI_LEASE_SECONDS", "").strip()
    try:
        seconds = float(given or _LEASE_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 3_600:
        raise UsageError(f"KAJITORI_LEASE_SECONDS is a number from 1 to 3600; got {given!r:.40}.")
    return seconds


class PostgresDatabase:
    """Every write is on the server's disk when it returns, so `write` and `fsync` are alike."""

    is_postgres = has_fleet = True
    folder: Path | None = None
    slice_seconds = 0.05  # its transactions do not hold each other up

    def __init__(self, url: str) -> None:
        self.address = address_of(url)
        self.key = b""
        self.watchers: dict[str, Watcher] = {}
        self._url, self._vault_key = url, b""
        self._leases = _Leases()
        self.lease_seconds = self._leases.seconds
        self._pool = Pool(
            self.connect, self.address, lambda: "KAJITORI_DB" if url == paths.default_url() else "its URL"
        )
        self._starting = threading.Lock()
        self._is_kept = False

    def connect(self) -> PostgresConnection:
        """Opens a connection of the caller's own, to tables that are up to date."""
        connection = PostgresConnection(self._url)
        try:
            schema.migrate(connection)
            schema.mark_if_restored(connection)
            self.key, self._vault_key = keys.load(connection)
        except BaseException as error:
            connection.close()
            if isinstance(error, JournalError):
                raise JournalError(f"Cannot open the journal {self.address}: {error}.") from None
            raise
        return connection

    def submit(
        self,
        work: Callable[[Connection], T],
        mode: Mode = "read",
        on_error: OnError | None = None,
        about: str = "",
        *,
        idempotent: bool = False,
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def done(result: Any, error: Exception | None) -> None:
            if error and on_error:
                on_error(error)
            settle(future, result, error)

        # Shorter than a lease, so that a frozen owner is out of its transaction when the next one comes.
        idle_seconds = self.lease_seconds / 2 if self._leases.holds(about) else _SHARED_IDLE_SECONDS
        self._pool.put(Job(work, mode, about, idempotent, idle_seconds, done))
        return future

    async def scan(self, work: Callable[[Connection], T]) -> T:
        return await self.submit(work)

    def commit_here(self, work: Callable[[Connection], None], mode: Mode, on_error: OnError) -> bool:
        return False

    async def take(self, name: str) -> bool:
        if not self._leases.reserve(name):
            return False
        try:
            is_ours = await self.submit(partial(self._leases.take, name), about=name)
        except BaseException:
            self.release(name)
            raise
        if not is_ours:
            self._leases.forget(name)
            return False
        with self._starting:
            if not self._is_kept:
                self._is_kept = True
                threading.Thread(target=self._keep, name="kajitori-leases", daemon=True).start()
        return True

    def release(self, name: str) -> None:
        # Queued first, so that it cannot come after the next taking of the name. If it fails, the lease runs out.
        self._unattended(partial(self._leases.release, name), name)
        self._leases.forget(name)

    def still_has(self, name: str, connection: Connection) -> bool:
        return self._leases.confirm(name, connection)

    async def is_taken(self, name: str) -> bool:
        return await self._live_lease(name) is not None

    async def is_at_work(self, run_id: str) -> bool:
        return await self.submit(lambda connection: outbox.is_at_work(connection, run_id), about=run_id)

    async def outwait_dead_owner(self, run_id: str) -> None:
        if run_id not in self.watchers and (first := await self._live_lease(run_id)):
            while await self._live_lease(run_id) == first:
                await asyncio.sleep(0.1)

    async def shrink(self) -> None:
        """Does nothing: `VACUUM FULL` would stop every run while it shrank the files."""

    async def vacuum(self) -> None:
        await self.submit(lambda db: db.execute("VACUUM (ANALYZE) events, runs, inbox, outbox").rowcount)

    async def give_way(self, began: float) -> None:
        """Does nothing, since nobody was held up."""

    async def scrub(self) -> bool:
        """Does nothing: dead rows and the write-ahead log are the server's to reuse, in its own time."""
        return True

    def vault_key(self, *, make: bool) -> bytes:
        return self._vault_key

    def finish(self) -> None:
        """Releases the leases as the process ends, so that nobody has to wait for them to run out."""
        with contextlib.suppress(RuntimeError):  # no thread can be started any more
            for name in self._leases.held:
                self.release(name)
        self._pool.finish(_EXIT_SECONDS)

    async def _live_lease(self, name: str) -> Any:
        query = "SELECT holder, until FROM leases WHERE name = ? AND until >= clock_timestamp()"
        return await self.submit(lambda connection: connection.execute(query, (name,)).fetchone(), about=name)

    def _unattended(self, work: Callable[[Connection], object], about: str) -> None:
        self._pool.put(Job(work, "read", about, True, 0, lambda result, error: None))

    def _keep(self) -> None:
        """Renews the leases on a connection of its own, so that no queue of slow jobs can cost the process one."""
        connection: PostgresConnection | None = None
        needed = renewed = looked = time.monotonic()
        while self._goes_on(needed):
            time.sleep(TICK)
            now = time.monotonic()
            for watcher in list(self.watchers.values()):
                watcher(None)
            if now - looked < _INBOX_SECONDS or not self._leases.held:
                continue
            needed = looked = now
            try:
                connection = connection or self.connect()
                if now - renewed > self.lease_seconds / _RENEWALS:
                    self._leases.renew(connection)
                    renewed = now
                self._look_in_inboxes(connection)
            except (psycopg.Error, KajitoriError):  # each owner meets the error at its next commit
                if connection:
                    connection.close()
                connection = None
        if connection:
            connection.close()

    def _goes_on(self, needed: float) -> bool:
        with self._starting:
            self._is_kept = time.monotonic() - needed < _LINGER_SECONDS or bool(self._leases.held)
            return self._is_kept

    def _look_in_inboxes(self, connection: Connection) -> None:
        query = """
            SELECT id FROM runs WHERE id = ANY(?)
                AND EXISTS (SELECT 1 FROM inbox WHERE run = runs.n AND payload IS NOT NULL)
        """
        if watched := list(self.watchers):
            for (run_id,) in connection.execute(query, (watched,)).fetchall():
                if watcher := self.watchers.get(run_id):
                    self._unattended(watcher, run_id)


_databases: dict[str, PostgresDatabase] = {}


def database_at(url: str) -> PostgresDatabase:
    return _databases.get(url) or _databases.setdefault(url, PostgresDatabase(url))


@atexit.register
def _finish() -> None:
    for database in list(_databases.values()):
        database.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_databases.clear)  # a child has neither the threads nor the leases
