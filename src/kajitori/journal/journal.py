"""This module has the journal's operations: it creates and claims runs, reads them, and posts to their inboxes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pydantic_core import from_json

from kajitori.core import own_files, paths
from kajitori.core.errors import JournalError, RunBusy, RunNotFound, UsageError
from kajitori.core.events import FINAL, Event, EventKind, creation, new_event
from kajitori.core.paths import active_journal
from kajitori.core.secrets import mask_data
from kajitori.core.text import dump, mend
from kajitori.journal import outbox, rows, tombstones
from kajitori.journal.database import Connection, Database, Mode
from kajitori.journal.folds import EarlierTurns
from kajitori.journal.log import Command, RunWriter
from kajitori.journal.pacing import in_slices
from kajitori.journal.rows import LAST_SEQ, RunRow
from kajitori.journal.sqlite import JOURNAL, database_in, opened

if TYPE_CHECKING:
    from kajitori.events import EventData, RunCreatedData

T = TypeVar("T")
_CLAIM_TRIES = 5
_LOCKS_AT_ONCE = 100
_Entry = tuple[EventKind, str, "EventData"]
_Claim = tuple[list[Event], int, int, bytes]
_FORMS = f"a folder, the {JOURNAL} in one, or a URL such as postgresql://user:password@host/database"
# Another database's URL, a mistyped one, or libpq's `host=... password=...`. One letter and a colon is a drive.
_NOT_A_PATH = re.compile(r"^\s*[\w+.-]{2,}:|://|(^|\s)(host|dbname|user|password)\s*=|^:memory:$|\0")


def current_journal() -> Journal:
    """Returns the journal of the runtime that the caller works in, or else the one that the environment names."""
    return cast("Journal | None", active_journal.get()) or Journal()


def has_journal() -> bool:
    """Checks that the journal in use exists, for a reader that must not make one: its folder may be read-only."""
    return is_url(location := paths.journal_location()) or os.path.exists(Path(location, JOURNAL))


class Journal:
    """A journal stores runs, and all that is derived from them. Two with the same location are equal.

    Making one is cheap, and there is nothing to close: a process shares its connections, and drops idle ones.

    Args:
        location: A folder for SQLite, the `journal.db` in one, or a PostgreSQL URL. A missing folder is made.
            By default it is `KAJITORI_DB`, and then `KAJITORI_HOME`.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self.location, self.folder = resolve(location)
        self._database, self._pid = _database_of(self.location), os.getpid()
        if location is not None and not is_url(self.location):  # no tool may read it, even while it is idle
            own_files.held_homes[id(self)] = self.folder
            weakref.finalize(self, own_files.held_homes.pop, id(self), None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Journal) and other.location == self.location

    def __hash__(self) -> int:
        return hash(self.location)

    def __repr__(self) -> str:
        return f"Journal({self.database.address!r})"

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes this the journal in use within a `with` block, and in the runs and tasks that start there."""
        token = active_journal.set(self)
        try:
            yield
        finally:
            active_journal.reset(token)

    @property
    def database(self) -> Database:
        if self._pid != os.getpid():  # a forked child has neither its parent's threads nor its locks
            self._database, self._pid = _database_of(self.location), os.getpid()
        return self._database

    async def create(
        self, run_id: str, data: RunCreatedData, more: Sequence[_Entry] = ()
    ) -> RunWriter | None:
        """Records a new run, with any `more` events, and owns it. Returns None if the id is taken."""
        # The lock comes first, so that nobody ever sees a new run as one whose owner has died.
        while not await self.database.take(run_id):
            if await self._submit(lambda connection: rows.lookup(connection, run_id)):
                return None
            await asyncio.sleep(0.01)
        return await self._open_writer(
            run_id, partial(self._insert, run_id, data, more), _about_new(run_id, data)
        )

    async def submit(self, run_id: str, data: RunCreatedData, route: outbox.Route) -> bool:
        """Records a new run for the fleet to execute. Returns False if the id is taken."""

        def insert(connection: Connection) -> bool:
            if is_new := self._insert(run_id, data, (), connection) is not None:
                outbox.submit(connection, run_id, route, {})
            return is_new

        return await self._submit(insert, "fsync", about=_about_new(run_id, data))

    async def claim(self, run_id: str) -> RunWriter:
        """Makes this process the owner of a run, with the commands that are waiting for it."""

        def take_over(connection: Connection) -> _Claim:
            if not self.database.still_has(run_id, connection):
                raise RunBusy(f"Another process has just taken run {run_id}. Wait for it, or cancel it.")
            row = rows.require(connection, run_id)
            connection.execute("UPDATE runs SET fence = fence + 1, sealed = false WHERE n = ?", (row.n,))
            (fence,) = connection.execute("SELECT fence FROM runs WHERE n = ?", (row.n,)).fetchone()
            return rows.all_events(connection, row), row.n, fence, rows.tail(connection, row.n)[1]

        await self._lock(run_id)
        writer = await self._open_writer(run_id, take_over, run_id)
        assert writer is not None
        try:
            await writer.flush()
        except BaseException:
            writer.release()
            raise
        return writer

    async def is_owned(self, run_id: str) -> bool:
        """Checks whether a process is at work on the run, or it is due in the fleet."""
        return await self.database.is_at_work(run_id)

    async def outwait_dead_owner(self, run_id: str) -> None:
        """Waits until the run's lease runs out, or is renewed, which shows that its owner lives."""
        await self.database.outwait_dead_owner(run_id)

    async def in_fleet(self, run_id: str) -> bool:
        """Checks whether workers go on with the run when it is answered or interrupted, so that nobody else need."""
        return await self.queue_of(run_id) is not None

    async def queue_of(self, run_id: str) -> str | None:
        return (
            await self._submit(partial(outbox.queue_of, run_id=run_id)) if self.database.has_fleet else None
        )

    async def resubmit(self, run_id: str, route: outbox.Route, overrides: dict[str, Any]) -> None:
        """Asks the fleet to go on with a run from where it is now."""
        await self._submit(lambda db: outbox.submit(db, run_id, route, overrides), "write", about=run_id)

    async def withdraw(self, run_id: str) -> None:
        """Takes a run and its sub-agents out of the fleet."""
        run_ids = [run_id, *(row.id for row in await self.descendants(run_id))]
        await self._submit(lambda connection: outbox.withdraw(connection, run_ids), "write", about=run_id)

    @contextlib.asynccontextmanager
    async def held_back(self, run_id: str, *, must: bool) -> AsyncIterator[None]:
        """Keeps workers from a run meanwhile. If one has it already and that `must` not be, it raises `RunBusy`."""
        with contextlib.ExitStack() as lock:
            with contextlib.suppress(*() if must else (RunBusy,)):
                if self.database.has_fleet:
                    await self._lock(run_id)
                    lock.callback(self.database.release, run_id)
            yield

    async def row(self, run_id: str, *, deleted: bool = False) -> RunRow:
        """Returns the run's row. With `deleted`, it may be a tombstone."""
        return await self._submit(lambda connection: rows.require(connection, mend(run_id), deleted=deleted))

    async def lookup(self, run_id: str) -> RunRow | None:
        """Returns the run's row or its tombstone, or None if no run has had this id."""
        return await self._submit(lambda connection: rows.lookup(connection, mend(run_id)))

    async def find(self, prefix: str, *, deleted: bool = False) -> RunRow:
        """Returns the run with this id, or the only one whose id starts so. With `deleted`, it may be a tombstone."""

        def search(connection: Connection) -> RunRow:
            start = mend(prefix)
            starting = partial(
                rows.select, connection, "id >= ? AND id < ? AND erased = ? LIMIT 5", start, start + "~"
            )
            matches = starting(False) or (starting(True) if deleted else [])
            if not start or not matches or rows.lookup(connection, start):
                return rows.require(connection, start, deleted=deleted)
            if len(matches) > 1:
                raise RunNotFound(f"{prefix!r} could be {' or '.join(row.id for row in matches)}. Say which.")
            return matches[0]

        return await self._submit(search)

    async def newest(self, limit: int, **equal: str | None) -> list[RunRow]:
        """Returns top-level runs whose columns equal the values that are not None. A negative limit is none."""
        wanted = {column: mend(value) for column, value in equal.items() if value is not None}
        where = "".join(f" AND {column} = ?" for column in wanted)
        query = f"parent IS NULL AND NOT erased{where} ORDER BY created DESC, n DESC LIMIT ?"
        values = (*wanted.values(), LAST_SEQ if limit < 0 else limit)
        return await self._submit(lambda connection: rows.select(connection, query, *values))

    async def key(self) -> bytes:
        """Returns the key of the hash chain, which is read when the database is opened."""
        return await self._submit(lambda connection: self.database.key)

    async def all_rows(self) -> list[RunRow]:
        """Returns the row of every run, deleted ones too."""
        found: dict[int, RunRow] = {}

        def read(connection: Connection, after: int) -> int | None:
            page = rows.select(connection, "n > ? ORDER BY n LIMIT 500", after)
            found.update({row.n: row for row in page})
            return page[-1].n if page else None

        await in_slices(self.database, read, 0, "read")
        return [*found.values()]

    async def events(
        self, run_id: str, after: int = 0, upto: int = LAST_SEQ, *, only: Sequence[EventKind] = ()
    ) -> list[Event]:
        return await self._submit(
            lambda connection: rows.all_events(
                connection, rows.require(connection, run_id), after, upto, only
            )
        )

    async def created(self, row: RunRow) -> RunCreatedData:
        """Returns the data of the run's own `run.created`, which in a fork follows the events of its base."""
        seq = row.base_seq or 0
        return creation(await self.events(row.id, after=seq, upto=seq + 1))

    async def earlier_turns(self, previous: Sequence[Any] | None) -> list[Event]:
        """Returns the events of a thread, up to the `(run, seq)` that a turn names as its previous one."""
        return await EarlierTurns(self.database, previous).events()

    async def turns_before(self, run_id: str) -> list[RunRow]:
        """Returns the runs that were created before this one in its thread, from the last that completed.

        That one has waited for all before it, and they can no longer be resumed.
        """

        def select(connection: Connection) -> list[RunRow]:
            row = rows.require(connection, run_id)
            # An imported thread is continued only where this journal has none of its own by that name.
            order = "imported DESC, CASE WHEN imported THEN created ELSE n END"
            before, values = "user = ? AND thread = ? AND n < ?", (row.user, row.thread, row.n)
            completed = f"{before} AND status = 'completed' AND NOT imported ORDER BY n DESC LIMIT 1"
            since = next((last.n for last in rows.select(connection, completed, *values)), 0)
            return rows.select(connection, f"{before} AND n >= ? ORDER BY {order}", *values, since)

        return await self._submit(select)

    async def later_turns(self, row: RunRow) -> list[RunRow]:
        """Returns the runs whose history has this one in it, past deleted turns too, nearest first."""
        query = (
            "id IN (WITH RECURSIVE later(id) AS (SELECT id FROM runs WHERE previous = ? "
            "UNION SELECT runs.id FROM runs JOIN later ON runs.previous = later.id) SELECT id FROM later) "
            "AND NOT erased ORDER BY n"
        )
        return await self._submit(lambda connection: rows.select(connection, query, row.id))

    async def last_seq(self, row: RunRow) -> int:
        return await self._submit(lambda connection: rows.tail(connection, row.n)[0])

    async def descendants(self, run_id: str, *, forks: bool = False) -> list[RunRow]:
        """Returns the sub-agents' runs at every depth, and on request the forks of any of them."""
        links = "parent = ? OR base = ?" if forks else "parent = ?"
        return (await self.reach([await self.row(run_id)], links))[1:]

    async def post(self, run_id: str, command: Command) -> bool:
        """Adds a command to a run's inbox, unless one of that id came first. Refuses what it could no longer act on."""

        def insert(connection: Connection) -> bool:
            rows.pin(connection, "id = ?", run_id)
            row = rows.require(connection, run_id)
            if connection.execute(
                "SELECT 1 FROM inbox WHERE run = ? AND id = ?", (row.n, command.id)
            ).fetchone():
                return False
            (sealed,) = connection.execute("SELECT sealed FROM runs WHERE n = ?", (row.n,)).fetchone()
            if row.status in FINAL or (sealed and command.kind == "message"):
                ended = row.status if row.status in FINAL else "completing"
                raise UsageError(f"Run {run_id} is {ended} and takes no {command.kind}. Start a new run.")
            connection.execute(
                "INSERT INTO inbox (run, id, kind, payload) VALUES (?, ?, ?, ?)",
                (row.n, command.id, command.kind, dump(mask_data(command.data))),
            )
            connection.execute(
                "UPDATE runs SET mail = (SELECT max(n) FROM inbox WHERE run = ?1) WHERE n = ?1", (row.n,)
            )
            if self.database.has_fleet and command.kind != "message":
                outbox.wake(connection, run_id, to_cancel=command.kind == "cancel")
            return True

        posted = await self._submit(insert, "fsync", about=run_id)
        if posted and (owner := self.database.watchers.get(run_id)):
            await self._submit(owner, about=run_id)  # the tick only notices what other processes write
        return posted

    async def waiting(self, run_id: str) -> list[Command]:
        """Returns the commands that the run has not acted on yet."""
        query = (
            "SELECT inbox.id, kind, payload FROM inbox JOIN runs ON run = runs.n "
            "WHERE runs.id = ? AND payload IS NOT NULL ORDER BY inbox.n"
        )
        found = await self._submit(lambda connection: connection.execute(query, (run_id,)).fetchall())
        return [Command(command_id, kind, from_json(payload)) for command_id, kind, payload in found]

    async def answered(self, pause_id: str) -> bool:
        query = "SELECT 1 FROM inbox WHERE id = ? AND kind = 'decision'"
        return bool(await self._submit(lambda connection: connection.execute(query, (pause_id,)).fetchone()))

    async def decisions_waiting(self) -> set[str]:
        """Returns the pauses that have an answer which their run has not acted on."""
        query = "SELECT id FROM inbox WHERE kind = 'decision' AND payload IS NOT NULL"
        return await self.database.scan(
            lambda connection: {id for (id,) in connection.execute(query).fetchall()}
        )

    async def last_seqs(self, where: str, *values: Any) -> dict[str, int]:
        """Returns the last sequence number of each top-level run that meets an SQL condition, oldest first."""
        last = "SELECT max(id) FROM events WHERE id > runs.n << 32 AND id < (runs.n + 1) << 32"
        query = f"SELECT id, ({last}) & {LAST_SEQ} FROM runs WHERE parent IS NULL AND NOT erased AND {where} ORDER BY n"
        return dict(await self.database.scan(lambda connection: connection.execute(query, values).fetchall()))

    async def first_tampered(self, row: RunRow) -> int | None:
        return await self._submit(lambda connection: rows.first_tampered(connection, self.database.key, row))

    async def was_of(self, tombstone: RunRow, user: str | None) -> bool:
        """Checks whether an erased run was this user's, or an end user's of theirs. None stands for anyone."""
        remains = await self._submit(partial(tombstones.remains_of, row=tombstone))
        return user is None or bool(
            remains and rows.user_tag(self.database.key, user) in (remains.owner, remains.holder)
        )

    async def reach(
        self, start: Sequence[RunRow], links: str, *, through_tombstones: bool = False
    ) -> list[RunRow]:
        """Returns `start`, the runs that lead to it through the condition `links`, and so on, nearest first."""
        found, order = {row.id: row for row in start}, [*dict.fromkeys(row.id for row in start)]
        where = links if through_tombstones else f"({links}) AND NOT erased"

        def step(connection: Connection, at: int) -> int | None:
            for row in rows.select(connection, where, *[order[at]] * links.count("?")):
                if found.setdefault(row.id, row) is row:
                    order.append(row.id)
            return at + 1 if at + 1 < len(order) else None

        if order:
            await in_slices(self.database, step, 0, "read")
        return list(found.values())

    @contextlib.asynccontextmanager
    async def holding(self, held: Sequence[RunRow], patience: float = 0) -> AsyncIterator[None]:
        """Keeps anyone from resuming these runs. Raises `RunBusy` if one stays at work for `patience` seconds."""
        with contextlib.ExitStack() as locks:
            for count, run_id in enumerate(dict.fromkeys(row.id for row in held), 1):
                await self._lock(run_id, patience)
                locks.callback(self.database.release, run_id)
                if not count % _LOCKS_AT_ONCE:
                    await asyncio.sleep(0.001)
            yield

    async def fence_off(self, doomed: Sequence[RunRow]) -> None:
        """Keeps an owner that was frozen past its lease from adding anything. A lock does not run out."""

        def raise_fence(row: RunRow, connection: Connection) -> None:
            connection.execute("UPDATE runs SET fence = fence + 1 WHERE n = ?", (row.n,))

        for row in doomed if self.database.lease_seconds else ():
            await self._submit(partial(raise_fence, row), "write", about=row.id)

    async def shrink(self) -> None:
        """Gives the space of what was erased back to the system."""
        await self.database.shrink()

    async def scrub(self) -> None:
        """Rids the files of what was erased."""
        if not await self.database.scrub():
            raise JournalError(
                "It is erased from the tables, but another process keeps reading the journal, so its text is "
                "still in the files. Do this again when that process has finished."
            )

    def _submit(
        self, work: Callable[[Connection], T], mode: Mode = "read", about: str = ""
    ) -> asyncio.Future[T]:
        return self.database.submit(work, mode, about=about)

    def _insert(
        self, run_id: str, data: RunCreatedData, more: Sequence[_Entry], connection: Connection
    ) -> _Claim | None:
        if rows.lookup(connection, run_id):
            return None
        base, seq = data.get("fork", (None, 0))
        inherited = rows.inherited(connection, base, seq)
        created = new_event(run_id, seq + 1, "run.created", "", time.time(), data)
        n = rows.insert_run(connection, created)
        own = [created]
        for kind, step, payload in more:
            own.append(new_event(run_id, own[-1].seq + 1, kind, step, created.time, payload))
        head = rows.insert_events(
            connection, self.database.key, n, b"", [(each, dump(each.data)) for each in own]
        )
        return [*inherited, *own], n, 0, head

    async def _lock(self, run_id: str, patience: float = 0) -> None:
        for _ in range(_CLAIM_TRIES + int(patience / 0.01)):
            if await self.database.take(run_id):
                return
            await asyncio.sleep(0.01)
        seconds = self.database.lease_seconds
        lapses = f" If that process has just died, try again in {seconds:g} seconds." if seconds else ""
        raise RunBusy(f"Run {run_id} is at work in a live process. Wait for it, or cancel it.{lapses}")

    async def _open_writer(
        self, run_id: str, work: Callable[[Connection], _Claim | None], about: str
    ) -> RunWriter | None:
        """Hands the lock that the caller has taken to a new writer, or releases it."""
        claimed = None
        try:
            claimed = await self._submit(work, "write", about=about)
        finally:
            if claimed is None:
                self.database.release(run_id)
        return RunWriter(self.database, run_id, *claimed) if claimed else None


def _about_new(run_id: str, data: RunCreatedData) -> str:
    """Returns what a new run's write is about, so that a thread's turns are numbered as they become visible."""
    return f"thread {data['user']} {data['thread']}" if data.get("thread") else run_id


def is_url(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def resolve(given: object) -> tuple[str, Path]:
    """Returns the URL or the real folder, and the folder for the files that go with the journal.

    No error quotes what could be a URL, since that may hold a password.
    """
    if given is None:
        if (url := paths.default_url()) and not is_url(url):
            raise UsageError(
                "KAJITORI_DB takes a URL such as postgresql://user:password@host/database. "
                "For SQLite, unset it: KAJITORI_HOME says where that is kept."
            )
        return url or os.path.realpath(paths.default_home()), paths.default_home()
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise UsageError(f"A journal's location is {_FORMS}; got {type(text).__name__}.")
    if not text.strip():
        raise UsageError(f"A journal's location is {_FORMS}; got an empty string. Pass None for the default.")
    if is_url(text.strip()):
        return text.strip(), paths.default_home()
    if _NOT_A_PATH.search(text):
        raise UsageError(f"A journal's location is {_FORMS}. There is no other kind of URL or of database.")
    folder = Path(os.path.realpath(_folder_of(Path(os.path.expanduser(text)).absolute())))
    return str(folder), folder


def _database_of(location: str) -> Database:
    if not is_url(location):
        return database_in(Path(location))
    try:
        from kajitori.journal.postgres.database import database_at
    except ImportError as error:
        source = "KAJITORI_DB" if location == paths.default_url() else "A journal in PostgreSQL"
        raise UsageError(
            f"{source} needs the postgres extra ({error}): pip install 'kajitori[postgres]'."
        ) from None
    return database_at(location)


def _folder_of(path: Path) -> Path:
    if os.path.isdir(path):
        return path
    if path.name == JOURNAL:
        if os.path.exists(path) and os.path.getsize(path):
            with opened(path, may_be_new=True):  # which refuses any other file
                pass
        return path.parent
    if os.path.exists(path) or path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
        raise UsageError(f"{path} is not a journal. A journal has several files, so name a folder for them.")
    return path
