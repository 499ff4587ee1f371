"""This module copies a SQLite store into an empty PostgreSQL one: all of it in one transaction, or nothing."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psycopg

from kajitori.core.errors import JournalError, RunBusy, UsageError
from kajitori.core.events import FINAL
from kajitori.journal import backup, ledgers, schema
from kajitori.journal.cipher import KEY_SIZE
from kajitori.journal.database import Connection
from kajitori.journal.locks import Locks
from kajitori.journal.postgres import keys
from kajitori.journal.postgres.connection import SCHEMA, PostgresConnection, describe
from kajitori.journal.postgres.database import PostgresDatabase
from kajitori.journal.sqlite import JOURNAL, read_only

CopyIndex = Callable[[sqlite3.Connection, Connection], None]

# The search index knows how to copy these. Every other table is copied as it is, whatever its name.
_INDEX = ("search_spaces", "search_sources", "search_chunks", "search_vectors")
_WORDS = ("search_words", "search_blocks", "search_terms")  # PostgreSQL has other rows
# A database with rows in these alone is empty.
_HOUSEKEEPING = ("kajitori_format", "keys", "leases", "receipts", "original", "fleet_queues", "fleet_rates")
_BATCH_BYTES = 4_000_000
_PATIENCE_SECONDS = 2.0  # for the connections of a process that has just ended


class Copied(NamedTuple):
    source: str
    target: str
    rows: dict[str, int]
    unfinished: int  # runs that could be resumed, which must happen in one of the two stores only


def copy_store(source: Path, url: str, copy_index: CopyIndex) -> Copied:
    """Copies a home folder or its journal, which is only read until the copy is whole."""
    path = source / JOURNAL if source.is_dir() else source
    if not path.is_file():
        raise UsageError(f"There is no SQLite store at {source}. Name a folder that has a {JOURNAL}.")
    database = PostgresDatabase(url)
    try:
        with contextlib.ExitStack() as stack:
            paths = (path, *ledgers.files_in(path.parent))
            originals = [stack.enter_context(contextlib.closing(read_only(each))) for each in paths]
            versions = _versions(originals)
            files = [stack.enter_context(_in_todays_format(originals[0], path))]
            files += map(stack.enter_context, map(_up_to_date, originals[1:], paths[1:]))
            files[0].execute("BEGIN")
            unfinished = _count_unfinished(path, files[0])
            own_keys = _keys_beside(path, files[0])

            target = stack.enter_context(contextlib.closing(database.connect()))
            target.execute("BEGIN")
            _reserve(target, database.address, was_copied=database.key == own_keys.journal)
            rows = _copy_all(files, target, copy_index)
            keys.replace(target, own_keys)

            files[0].execute("ROLLBACK")
            if _versions(originals) != versions:
                raise RunBusy(f"{path} changed while it was read, so nothing was copied. Stop what uses it.")
            target.execute("COMMIT")
            target.execute(f"ANALYZE {', '.join(rows)}")
    except (sqlite3.Error, OSError) as error:
        raise JournalError(f"Cannot read the store {path}: {error}. Nothing was copied.") from None
    except psycopg.Error as error:
        raise JournalError(
            f"Cannot copy to {database.address}: {describe(error)}. It is safe to try again."
        ) from None
    try:
        # Nothing in a read-only store can be resumed.
        if unfinished and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
            backup.mark_copy(path, "copied")
    except sqlite3.Error as error:
        raise JournalError(
            f"The store is copied, but the unfinished runs in {path} could not be marked: {error}. "
            "Resume them in PostgreSQL only."
        ) from None
    return Copied(str(path), database.address, rows, unfinished)


@contextlib.contextmanager
def _up_to_date(ledger: sqlite3.Connection, path: Path) -> Iterator[sqlite3.Connection]:
    """Yields a temporary copy of a Slack ledger, since only starting Slack would migrate the file itself."""
    with contextlib.closing(sqlite3.connect("", isolation_level=None)) as copy:
        ledger.backup(copy)
        ledgers.migrate_file(copy, path)
        yield copy


def _versions(files: Sequence[sqlite3.Connection]) -> list[int]:
    """Returns numbers that change when another process writes."""
    return [file.execute("PRAGMA data_version").fetchone()[0] for file in files]


@contextlib.contextmanager
def _in_todays_format(journal: sqlite3.Connection, path: Path) -> Iterator[sqlite3.Connection]:
    """Yields the journal itself, or a temporary copy if it is older."""
    if journal.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
        raise UsageError(f"{path} is not a kajitori journal.")
    (version,) = journal.execute("PRAGMA user_version").fetchone()
    if version > len(schema.MIGRATIONS):
        raise JournalError(f"{path} was written by a newer kajitori. Upgrade to copy it.")
    if version == len(schema.MIGRATIONS):
        yield journal
        return
    with contextlib.closing(sqlite3.connect("", isolation_level=None)) as copy:
        journal.backup(copy)
        schema.add_tables(copy, version)
        yield copy


def _count_unfinished(path: Path, journal: sqlite3.Connection) -> int:
    """Counts the unfinished runs, and refuses if any of them is at work."""
    locks = Locks(lock) if os.access(lock := path.with_suffix(".lock"), os.W_OK) else None
    count = 0
    query = "SELECT id, parent FROM runs WHERE status NOT IN (?, ?) AND NOT erased"
    for run_id, parent in journal.execute(query, FINAL):
        if locks and locks.is_taken(run_id):
            raise RunBusy(f"Run {run_id} is at work in {path}. Wait for it, or stop it, and copy then.")
        count += parent is None
    return count


def _keys_beside(path: Path, journal: sqlite3.Connection) -> keys.Keys:
    def read(name: str, protected: str) -> bytes:
        file = path.with_name(name)
        if not file.exists() and not journal.execute(f"SELECT 1 FROM {protected} LIMIT 1").fetchone():
            return os.urandom(KEY_SIZE)
        if not file.is_file() or file.stat().st_size != KEY_SIZE:
            raise UsageError(f"The store's key {file} is missing or damaged. Restore it, and copy then.")
        return file.read_bytes()

    return keys.Keys(read(backup.JOURNAL_KEY, "runs"), read(backup.VAULT_KEY, "vault WHERE sealed NOT NULL"))


def _reserve(target: PostgresConnection, address: str, *, was_copied: bool) -> None:
    """Refuses a database that holds anything, or that a process is using with the keys that it has now."""

    def refuse_content() -> None:
        if not any(target.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() for table in tables):
            return
        if was_copied:
            raise UsageError(f"This store has been copied to {address} already. Nothing was changed.")
        raise UsageError(f"{address} is not empty, and stores cannot be merged. Copy to a new database.")

    ours = target.execute("SELECT tablename::text FROM pg_tables WHERE schemaname = ? ORDER BY 1", (SCHEMA,))
    tables = [name for (name,) in ours if name not in _HOUSEKEEPING]
    refuse_content()  # before the lock, which would hold up whoever works there
    target.execute("SET LOCAL lock_timeout = '30s'")
    target.execute("SET LOCAL statement_timeout = 0")
    target.execute(f"LOCK TABLE keys, {', '.join(tables)}")
    refuse_content()
    others = """
        SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()
            AND application_name = current_setting('application_name')
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while target.execute(others).fetchone():
        if time.monotonic() > deadline:
            raise RunBusy(f"Another kajitori is connected to {address}. Stop it, copy, and start it again.")
        time.sleep(0.05)
        target.execute("SELECT pg_stat_clear_snapshot()")


def _tables(file: sqlite3.Connection) -> list[str]:
    """Lists the tables, with `runs` first, since others refer to it."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name != 'runs', rowid"
    return [name for (name,) in file.execute(query) if not name.startswith(("sqlite_", *_WORDS))]


def _copy_all(
    files: Sequence[sqlite3.Connection], target: PostgresConnection, copy_index: CopyIndex
) -> dict[str, int]:
    expected: Counter[str] = Counter()
    for file in files:
        for table in _tables(file):
            expected[table] += file.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            if table not in _INDEX:
                _copy_table(file, target, table)
    copy_index(files[0], target)
    for table, count in expected.items():
        if (arrived := target.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]) != count:
            raise JournalError(f"{table} has {count:,} rows, and {arrived:,} arrived. Nothing was copied.")
    return dict(expected)


def _copy_table(file: sqlite3.Connection, target: PostgresConnection, table: str) -> None:
    query = (
        "SELECT attname::text FROM pg_attribute WHERE attrelid = CAST(? AS regclass) AND attidentity != ''"
    )
    counters = [name for (name,) in target.execute(query, (table,))]
    names = [column[1] for column in file.execute(f"PRAGMA table_info({table})")]
    if "rowid" in counters:  # the order of insertion, which SQLite keeps by itself
        names.append("rowid")
    columns = ", ".join(f'"{name}"' for name in names)
    for batch in _batches(file.execute(f"SELECT {columns} FROM {table}")):
        with target.raw.cursor().copy(f"COPY {table} ({columns}) FROM STDIN".encode()) as stream:
            for row in batch:
                stream.write_row(row)
    for counter in counters:
        # Past the numbers of removed rows too, which others may still remember.
        (last,) = file.execute(
            f"SELECT max(number) FROM (SELECT max({counter}) AS number FROM {table} "
            "UNION SELECT seq FROM sqlite_sequence WHERE name = ?)",
            (table,),
        ).fetchone()
        target.execute(f"ALTER TABLE {table} ALTER {counter} RESTART WITH {(last or 0) + 1}")


def _batches(rows: Iterable[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """Yields batches. Each is confirmed before the next is read, so that memory does not grow with the store."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(64 + len(value) if isinstance(value, bytes | str) else 32 for value in row)
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
