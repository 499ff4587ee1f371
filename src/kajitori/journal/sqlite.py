"""This module has the SQLite database, and the thread that commits whatever is waiting for it as a group."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kajitori.core import own_files, paths
from kajitori.core.errors import JournalError, UsageError
from kajitori.core.threads import in_thread, settle_all
from kajitori.journal import schema
from kajitori.journal.checkpoints import Checkpoints
from kajitori.journal.cipher import KEY_SIZE
from kajitori.journal.database import TICK, Connection, Mode, OnError, Watcher
from kajitori.journal.locks import Locks
from kajitori.journal.pacing import in_slices

T = TypeVar("T")
JOURNAL = "journal.db"
_IDLE_SECONDS = 5.0
_BUSY_SECONDS = 60.0
_QUICK_SECONDS = 0.003
_CHECKPOINT_PAGES = 4_000
_SCATTERED_PAGES = 500  # in long work, whose pages are all different and far apart
_KEPT_LOG_BYTES = 16_000_000
_READER_SECONDS = 30.0  # that erasing waits for another process to finish reading
_SCANNED_PAGES = 1_000
_CLEARED_PAGES = 200
_EXIT_SECONDS = 2.0
_READERS = 4  # of scans, at once
_OPENING = "\0opening"


class SqliteConnection(sqlite3.Connection):
    is_postgres = False


class _Job(NamedTuple):
    work: Callable[[SqliteConnection], Any]
    mode: Mode
    future: asyncio.Future[Any]
    on_error: OnError | None


_Outcome = tuple[_Job, Any, Exception | None]


class _Locked(Exception):
    """Another process is writing, and nothing has been done."""


class SqliteDatabase:
    """All writes take turns, whatever they are about, and the system frees a dead process's locks at once."""

    is_postgres = has_fleet = False
    lease_seconds = 0.0
    slice_seconds = 0.003

    def __init__(self, folder: Path) -> None:
        self.folder: Path | None = folder
        self.path = folder / JOURNAL
        self.address = str(self.path)
        self.key = b""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.locks = Locks(folder / "journal.lock")
        except OSError as error:
            raise JournalError(
                f"Cannot keep a journal in {folder}: {error.strerror}. {self._advice()}."
            ) from error
        self.watchers: dict[str, Watcher] = {}
        self.mutex = threading.Lock()  # held while the connection is in use
        self.readers = threading.Semaphore(_READERS)
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._serving = False
        self._connection: SqliteConnection | None = None
        self._unfinished = 0  # jobs that are queued or running
        self._waits: bool | None = None  # how the connection is set
        self._fsyncs: bool | None = None
        self._took: dict[bool, float] = {}  # by the latest commit with an fsync, and without
        self._data_version = 0
        self._checkpoints = Checkpoints(self.path, self.locks)
        self._has_written = False  # since the log was last looked at

    def submit(
        self,
        work: Callable[[SqliteConnection], T],
        mode: Mode = "read",
        on_error: OnError | None = None,
        about: str = "",
        *,
        idempotent: bool = False,
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._starting:
            self._unfinished += 1
            self._jobs.put(_Job(work, mode, future, on_error))
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="kajitori-journal", daemon=True).start()
        return future

    async def scan(self, work: Callable[[Connection], T]) -> T:
        """Reads on a thread and a connection of its own, which the write-ahead log lets writers pass."""

        def read() -> T:
            try:
                with self.readers, contextlib.closing(read_only(self.path)) as connection:
                    return work(connection)
            except (sqlite3.Error, OSError) as error:
                raise self._explained(error) from error

        await self.submit(lambda connection: None)  # which opens the journal, and comes after earlier writes
        return await in_thread(read)

    def commit_here(self, work: Callable[[Connection], None], mode: Mode, on_error: OnError) -> bool:
        """Commits if there is nothing to group it with: waking the writer costs a lone run more CPU than that."""
        alone = len(self.watchers) == 1 and not self._unfinished and self._connection is not None
        if not (alone and self._took.get(mode == "fsync", 1) < _QUICK_SECONDS and self.mutex.acquire(False)):
            return False
        try:
            self._commit([work], mode == "fsync", wait=False)
        except _Locked:
            return False
        except BaseException as error:  # Ctrl-C can land here too
            self.close()
            explained = self._explained(error) if isinstance(error, Exception) else None
            on_error(explained or JournalError("A commit was interrupted."))
            raise explained or error from error.__cause__
        finally:
            self.mutex.release()
        return True

    async def take(self, name: str) -> bool:
        return self.locks.take(name)

    def release(self, name: str) -> None:
        self.locks.release(name)

    def still_has(self, name: str, connection: Connection) -> bool:
        return True  # a lock does not run out

    async def is_taken(self, name: str) -> bool:
        return self.locks.is_taken(name)

    async def is_at_work(self, run_id: str) -> bool:
        return self.locks.is_taken(run_id)

    async def outwait_dead_owner(self, run_id: str) -> None:
        """Returns at once, since a dead owner has no lock."""

    async def shrink(self) -> None:
        """Moves the last pages of the file into the free ones."""

        def step(connection: Connection, before: int) -> int | None:
            connection.execute("PRAGMA incremental_vacuum(8)").fetchall()
            (free,) = connection.execute("PRAGMA freelist_count").fetchone()
            return free if free not in (0, before) else None

        await in_slices(self, step, 0, "write")

    async def vacuum(self) -> None:
        """Does nothing, since `shrink` has left no free space."""

    async def give_way(self, began: float) -> None:
        await _rest(began)
        began = time.monotonic()
        await self.submit(lambda connection: self._checkpoint_if_due(_SCATTERED_PAGES))
        if time.monotonic() - began > _QUICK_SECONDS:
            await _rest(began)

    async def scrub(self) -> bool:
        checkpoints = self._checkpoints
        try:
            salt = await self._persist(checkpoints.cut_off)
            await self._persist(checkpoints.make)  # which finds out whether one was missed
            if missed := checkpoints.missed:
                await self._clear_every_page()
                await self._persist(lambda connection: checkpoints.made_up_for(missed))
                salt = await self._persist(checkpoints.cut_off)
            await self._persist(lambda connection: checkpoints.cut(connection, salt))
        except TimeoutError:
            return False
        return True

    def vault_key(self, *, make: bool) -> bytes | None:
        """Returns the key from a file of its own, so that a copy of the database alone gives nothing away."""
        path = self.path.with_name("vault.key")
        try:
            return _load_key(path) if make or path.exists() else None
        except JournalError as error:
            raise JournalError(f"Cannot open the vault: {error}.") from None

    def close(self) -> None:
        """Closes the connection, which the next job opens again. The caller holds `mutex`."""
        if self._connection is not None:
            connection, self._connection = self._connection, None
            with contextlib.closing(connection), contextlib.suppress(JournalError), self._turn():
                self._checkpoints.close(connection)
            own_files.held_homes.pop(id(self), None)

    async def _persist(self, attempt: Callable[[SqliteConnection], T | None]) -> T:
        """Tries until it works. Other work goes on between the tries, and none of them waits for a reader."""
        deadline = time.monotonic() + _READER_SECONDS
        while (began := time.monotonic()) < deadline:
            result = await self.submit(attempt)
            await _rest(began)
            if result is not None and result is not False:
                return result
            await asyncio.sleep(0.005)
        raise TimeoutError

    async def _clear_every_page(self) -> None:
        def scan(first: int, connection: SqliteConnection) -> list[int] | None:
            return self._checkpoints.pages.suspects(first, _SCANNED_PAGES)

        first, suspects = 1, []
        while (found := await self.submit(partial(scan, first))) is not None:
            first += _SCANNED_PAGES
            suspects += found
            if len(suspects) >= _CLEARED_PAGES:
                await self._persist(partial(self._checkpoints.make, suspects=suspects))
                suspects = []
        await self._persist(partial(self._checkpoints.make, suspects=suspects))

    def _serve(self) -> None:
        last_job = last_tick = last_look = time.monotonic()
        while True:
            try:
                jobs = [self._jobs.get(timeout=TICK)]
            except queue.Empty:
                jobs = []
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            now = time.monotonic()
            with self.mutex:
                outcomes = self._run(jobs) if jobs else []
                if self.watchers and now - last_tick >= TICK:
                    last_tick = now
                    self._tick()
                if jobs or self.watchers:
                    last_job = now
                elif now - last_job > _IDLE_SECONDS and self._retire():
                    return
            with self._starting:
                self._unfinished -= len(jobs)
            settle_all([(job.future, result, error) for job, result, error in outcomes])
            if self._has_written and now - last_look >= TICK / 5:
                last_look = now
                with self.mutex:
                    self._checkpoint_if_due(_CHECKPOINT_PAGES)

    def _checkpoint_if_due(self, pages: int) -> None:
        self._has_written = False
        if self._connection:
            with contextlib.suppress(sqlite3.Error, OSError):  # as with SQLite's own, the log just grows
                self._checkpoints.make_if_due(self._connection, pages)

    def _retire(self) -> bool:
        with self._starting:
            if not self._jobs.empty():
                return False
            self._serving = False
        self.close()
        return True

    def _tick(self) -> None:
        try:
            connection = self._connect(bool(self._waits), bool(self._fsyncs))
            (version,) = connection.execute("PRAGMA data_version").fetchone()
        except (sqlite3.Error, OSError, JournalError):
            return  # each owner meets the error at its next commit
        changed, self._data_version = version != self._data_version, version
        for watcher in list(self.watchers.values()):
            watcher(self._connection if changed else None)

    def _run(self, jobs: list[_Job]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        if writes := [job for job in jobs if job.mode != "read"]:
            try:
                fsync = any(job.mode == "fsync" for job in writes)
                outcomes += self._commit([partial(self._isolated, job) for job in writes], fsync, wait=True)
            except Exception as error:
                self.close()  # which rolls back
                outcomes += [self._failed(job, error) for job in writes]
        for job in jobs:
            if job.mode == "read":
                try:
                    outcomes.append((job, job.work(self._connect()), None))
                except Exception as error:
                    outcomes.append(self._failed(job, error))
        return outcomes

    def _commit(self, works: list[Callable[[SqliteConnection], T]], fsync: bool, *, wait: bool) -> list[T]:
        connection = self._connect(wait, fsync)
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            raise error if wait else _Locked from None
        began = time.monotonic()
        results = [work(connection) for work in works]
        connection.execute("COMMIT")
        self._took[fsync] = time.monotonic() - began
        self._has_written = True
        return results

    def _isolated(self, job: _Job, connection: SqliteConnection) -> _Outcome:
        """Does a job in a savepoint, so that its failure does not undo what the others in its group wrote."""
        connection.execute("SAVEPOINT job")
        try:
            outcome: _Outcome = (job, job.work(connection), None)
        except Exception as error:
            if not connection.in_transaction:  # a full disk has rolled the whole group back
                raise
            connection.execute("ROLLBACK TO job")
            outcome = self._failed(job, error)
        connection.execute("RELEASE job")
        return outcome

    def _connect(self, wait: bool = True, fsync: bool = False) -> SqliteConnection:
        connection = self._connection or self._open_in_turn()
        if wait is not self._waits:
            connection.execute(f"PRAGMA busy_timeout = {int(_BUSY_SECONDS * 1000) if wait else 0}")
            self._waits = wait
        if fsync is not self._fsyncs:
            connection.execute("PRAGMA synchronous = FULL" if fsync else "PRAGMA synchronous = NORMAL")
            self._fsyncs = fsync
        return connection

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # Switching to WAL does not wait for other processes as other statements do, so they take turns here.
        deadline = time.monotonic() + _BUSY_SECONDS
        while not self.locks.take(_OPENING):
            if time.monotonic() > deadline:
                raise JournalError(
                    f"Another process has been opening or upgrading {self.path} for a minute. "
                    "Wait for it, or end it."
                )
            time.sleep(0.005)
        try:
            yield
        finally:
            self.locks.release(_OPENING)

    def _open_in_turn(self) -> SqliteConnection:
        with self._turn():
            try:
                self._connection = self._open()
            except JournalError as error:
                raise JournalError(f"Cannot open the journal {self.path}: {error}.") from None
        own_files.held_homes[id(self)] = self.path.parent
        return self._connection

    def _open(self) -> SqliteConnection:
        self.key = _load_key(self.path.with_suffix(".key"))
        if not self.path.exists():
            os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        self._checkpoints.opening()
        connection = sqlite3.connect(
            self.path,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=SqliteConnection,
        )
        try:
            connection.executescript(
                "PRAGMA fullfsync = 1; PRAGMA secure_delete = 1; PRAGMA wal_autocheckpoint = 0; "
                f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}"
            )
            schema.migrate(connection, self._advice())
        except BaseException:
            connection.close()
            raise
        self._waits, self._fsyncs, self._data_version = None, None, -1
        return connection

    def _failed(self, job: _Job, error: Exception) -> _Outcome:
        error = self._explained(error)
        if job.on_error:
            job.on_error(error)
        return job, None, error

    def _advice(self) -> str:
        is_default = os.path.realpath(paths.default_home()) == str(self.path.parent)
        return "Set KAJITORI_HOME to another folder" if is_default else "Choose another folder"

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        explained = JournalError(
            f"The journal {self.path} failed: {error}. Check the disk, or keep the journal in another folder."
        )
        explained.__cause__ = error
        return explained


def read_only(path: Path) -> SqliteConnection:
    # Even to read, SQLite makes files beside the database, which a read-only folder has no room for.
    is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    address = f"{path.as_uri()}?{'immutable=1' if is_frozen else 'mode=ro'}"
    return sqlite3.connect(address, uri=True, timeout=60, isolation_level=None, factory=SqliteConnection)


@contextlib.contextmanager
def opened(path: Path, *, may_be_new: bool = False) -> Iterator[SqliteConnection]:
    """Opens a journal for reading only, and refuses any other file. A new one has no tables yet."""
    try:
        with contextlib.closing(read_only(path)) as connection:
            is_new = may_be_new and not connection.execute("SELECT 1 FROM sqlite_master").fetchall()
            (application,) = connection.execute("PRAGMA application_id").fetchone()
            if not is_new and application != schema.APPLICATION_ID:
                raise UsageError(f"{path} is not a kajitori journal.")
            if connection.execute("PRAGMA user_version").fetchone()[0] > len(schema.MIGRATIONS):
                raise JournalError(f"{path} was written by a newer kajitori. Upgrade to read it.")
            yield connection
    except sqlite3.Error as error:
        raise UsageError(f"Cannot read the journal {path}: {error}.") from None


def _load_key(path: Path) -> bytes:
    """Reads or makes a key. It lives beside the database, so that whoever has only that cannot rewrite it."""
    if not path.exists():
        draft = path.with_suffix(".new")
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(os.urandom(KEY_SIZE))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    key = path.read_bytes()
    if len(key) != KEY_SIZE:
        raise JournalError(f"its key {path} is damaged. Restore that file, or remove it to start a new key")
    return key


async def _rest(began: float) -> None:
    """Sleeps after holding the write lock. A process that waits for it sleeps about as long as it has waited."""
    await asyncio.sleep(min(1.5 * (time.monotonic() - began), 0.1))


_databases: dict[Path, SqliteDatabase] = {}
_registry = threading.Lock()


def database_in(folder: Path) -> SqliteDatabase:
    """Returns this process's one database in a folder, whose path has no links in it."""
    with _registry:
        known = _databases.get(folder)
        if known is None or not (known.watchers or known.path.with_suffix(".lock").exists()):
            known = _databases[folder] = SqliteDatabase(folder)
        return known


@atexit.register
def _close_all() -> None:
    for database in list(_databases.values()):
        if database.mutex.acquire(timeout=_EXIT_SECONDS):
            try:
                database.close()
            finally:
                database.mutex.release()


def _before_fork() -> None:
    # A SQLite connection that crosses a fork can corrupt the database, so none is open at that moment.
    _registry.acquire()
    for database in _databases.values():
        for _ in range(_READERS):
            database.readers.acquire()
        database.mutex.acquire()
        database.close()


def _in_parent() -> None:
    for database in _databases.values():
        database.mutex.release()
        database.readers.release(_READERS)
    _registry.release()


def _in_child() -> None:
    _databases.clear()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
