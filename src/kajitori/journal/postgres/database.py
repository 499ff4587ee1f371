"""This module has the PostgreSQL database, and the thread that renews its leases and looks for commands."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psycopg

from kajitori.core import paths
from kajitori.core.errors import JournalError, KajitoriError
from kajitori.core.threads import settle
from kajitori.journal import outbox
from kajitori.journal.database import TICK, Connection, Mode, OnError, Watcher
from kajitori.journal.postgres import keys, leases, schema
from kajitori.journal.postgres.connection import PostgresConnection, address_of
from kajitori.journal.postgres.pool import Job, Pool

T = TypeVar("T")
_INBOX_SECONDS = 0.2
_RENEWALS = 4  # in the time that a lease lasts
_LINGER_SECONDS = 5.0
_EXIT_SECONDS = 2.0
_SHARED_IDLE_SECONDS = 30.0  # that a write about no one run may keep its turn and say nothing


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
        self._leases = leases.Leases()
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
        return await self.submit(partial(leases.is_taken, name), about=name)

    async def is_at_work(self, run_id: str) -> bool:
        return await self.submit(lambda connection: outbox.is_at_work(connection, run_id), about=run_id)

    async def outwait_dead_owner(self, run_id: str) -> None:
        def lease(connection: Connection) -> Any:
            query = "SELECT holder, until FROM leases WHERE name = ? AND until >= clock_timestamp()"
            return connection.execute(query, (run_id,)).fetchone()

        if run_id not in self.watchers and (first := await self.submit(lease, about=run_id)):
            while await self.submit(lease, about=run_id) == first:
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
