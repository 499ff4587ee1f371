"""This module reads every run of a journal or an export, one at a time, without owning or changing it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kajitori.core import own_files, paths
from kajitori.core.errors import JournalError, UsageError
from kajitori.core.events import Event
from kajitori.journal import rows, schema, spending, sqlite, transfer
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal, has_journal, is_url, resolve

_RUNS, _EVENTS = 200, 2_000  # read at a time


def scan(given: str | os.PathLike[str] | None, deleted: bool = False) -> Iterator[list[Event]]:
    """Reads the journal that is in use now, whichever is when the caller comes to iterate."""
    if given is not None:
        return _file(Path(given).expanduser().absolute(), deleted)
    journal = paths.active_journal.get()
    location = journal.location if journal else resolve(None)[0]
    if is_url(location):
        return filter(None, _postgres(location, deleted))
    return _file(Path(location), deleted) if has_journal() else iter(())


def _file(path: Path, deleted: bool) -> Iterator[list[Event]]:
    if path.is_dir():
        path /= sqlite.JOURNAL
    # SQLite keeps the locks of a database that it opens twice, but knows nothing of our other files.
    if path.resolve().name != "journal.db" and own_files.OwnFiles().leads_to(path):
        raise UsageError(f"{path} {own_files.CAUSE}. Name the folder of the journal, or an export.")
    # Told by its name: to open and close a database would drop the locks that this process holds on it.
    found = _journal(path, deleted) if path.suffix.lower() == ".db" else _export(path)
    yield from filter(None, found)


def _journal(path: Path, deleted: bool) -> Iterator[list[Event]]:
    """Yields runs with no connection open meanwhile. If the caller forked, its children would lose SQLite's locks."""
    with _opened(path) as connection:  # the runs that the caller makes meanwhile are not scanned
        after, (last,) = 0, connection.execute("SELECT max(n) FROM runs").fetchone()
    wanted = f"n > ? AND n <= ? AND (? OR NOT erased) ORDER BY n LIMIT {_RUNS}"
    while True:
        batch, size = [], 0
        with _opened(path) as connection:
            for row in rows.select(connection, wanted, after, last, deleted):
                batch.append(_events(connection, row))
                after, size = row.n, size + len(batch[-1])
                if size >= _EVENTS:
                    break
        if not batch:
            return
        yield from batch


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Connection]:
    with sqlite.opened(path) as connection:
        if connection.execute("PRAGMA user_version").fetchone()[0] < schema.ERASURE_FORMAT:
            # Empty stand-ins, since the file is only read.
            connection.executescript(schema.ERASURE_TABLES.replace("CREATE TABLE", "CREATE TEMP TABLE"))
        yield connection


def _postgres(location: str, deleted: bool) -> Iterator[list[Event]]:
    address = Journal(location).database.address  # which names the extra if that is missing
    import psycopg

    from kajitori.journal.postgres.connection import describe
    from kajitori.journal.postgres.database import database_at

    try:
        with contextlib.closing(database_at(location).connect()) as connection:
            for row in rows.select(connection, "(? OR NOT erased) ORDER BY n", deleted):
                yield _events(connection, row)
    except psycopg.Error as error:
        raise JournalError(f"Cannot read the journal {address}: {describe(error)}.") from None


def _events(connection: Connection, row: rows.RunRow) -> list[Event]:
    return spending.of_deleted(connection, row) if row.erased else rows.own_events(connection, row)


def _export(path: Path) -> Iterator[list[Event]]:
    try:
        with open(path, "rb", opener=own_files.opener) as file:
            if os.fstat(file.fileno()).st_size > transfer.MAX_BYTES:
                raise UsageError(f"An export may be {transfer.MAX_BYTES // 10**9} GB at most.")
            _, runs = transfer.parse_export(file.read())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removesuffix(' Nothing was imported.')}") from None
    return (run.events for run in runs)
