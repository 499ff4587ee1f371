"""This module stores the Slack channel's ledgers, which hold no text but say who asked and where.

They are tables in PostgreSQL, so that another machine can take over. Beside SQLite, each app has a file of its own.
"""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from kajitori.core.errors import JournalError
from kajitori.core.threads import in_thread
from kajitori.journal.database import Connection, Database

_NAMES = ("slack_turns", "slack_posts")
VERSION = 2  # of the file
TABLES = """
    CREATE TABLE IF NOT EXISTS slack_turns (
        app TEXT NOT NULL,                       -- the workspace and the bot
        run TEXT NOT NULL,
        member TEXT NOT NULL, "user" TEXT NOT NULL, thread TEXT NOT NULL, language TEXT NOT NULL,
        channel TEXT NOT NULL, thread_ts TEXT, ts TEXT,
        added DOUBLE PRECISION NOT NULL,
        closed DOUBLE PRECISION,                 -- NULL while it is at work or waits for a person
        PRIMARY KEY (app, run)
    );
    CREATE INDEX IF NOT EXISTS slack_turns_by_closing ON slack_turns (app, closed);
    CREATE INDEX IF NOT EXISTS slack_turns_by_thread ON slack_turns (app, thread);

    CREATE TABLE IF NOT EXISTS slack_posts (
        app TEXT NOT NULL,
        key TEXT NOT NULL,
        run TEXT NOT NULL, channel TEXT NOT NULL, thread_ts TEXT, ts TEXT, pause TEXT,
        begun DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (app, key)
    );
    CREATE INDEX IF NOT EXISTS slack_posts_by_run ON slack_posts (app, run);
    CREATE INDEX IF NOT EXISTS slack_posts_by_ts ON slack_posts (app, channel, ts);
"""
# Format 1 had no times for its turns, so their order stands in.
_FROM_FORMAT_1 = (
    "INSERT OR IGNORE INTO slack_turns SELECT :app, run, member, user, thread, language, channel, thread_ts, "
    "ts, rowid, CASE WHEN NOT is_open THEN :now END FROM turns",
    "INSERT OR IGNORE INTO slack_posts SELECT :app, key, run, channel, thread_ts, ts, pause, begun FROM posts",
    "DROP TABLE turns",
    "DROP TABLE posts",
)


class LedgerTables:
    """This class runs statements on the tables of one Slack app, which is `?1` in each."""

    def __init__(self, database: Database, app: str) -> None:
        self._app, self._database = app, database
        self._file = database.folder and _opened(database.folder / "slack" / f"{app}.db")

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def execute(self, query: str, values: Sequence[object], mode: Literal["read", "fsync"]) -> Any:
        """Returns the rows that were read, or how many were changed."""

        def work(connection: Any) -> Any:
            cursor = connection.execute(query, (self._app, *values))
            return cursor.fetchall() if mode == "read" else cursor.rowcount

        if self._file:
            return work(self._file)
        return await self._database.submit(work, mode, about="" if mode == "read" else f"slack {self._app}")


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("slack/*.db"))


async def forget(database: Database, run_ids: Sequence[str]) -> None:
    """Takes erased runs out of every app's ledger."""

    def delete(connection: Connection) -> None:
        for table in _NAMES:
            connection.execute(f"DELETE FROM {table} WHERE run = ANY(?)", (list(run_ids),))

    if database.folder is None:
        await database.submit(delete, "write")
    else:
        for path in files_in(database.folder):
            await in_thread(_forget_in_file, path, run_ids)


def migrate_file(connection: sqlite3.Connection, path: Path) -> None:
    """Updates a connection to the ledger at `path`, which is named for its app, or to a copy of it."""
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise JournalError(f"{path} is in format {version}, which needs a newer kajitori.")
    connection.executescript(f"BEGIN IMMEDIATE; {TABLES} PRAGMA user_version = {VERSION};")
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'turns'").fetchone():
        for statement in _FROM_FORMAT_1:
            connection.execute(statement, {"app": path.stem, "now": time.time()})
    connection.execute("COMMIT")


def _opened(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(path, isolation_level=None, timeout=30)
        try:
            migrate_file(connection, path)
        except BaseException:
            connection.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise JournalError(f"Cannot open {path}: {error}.") from None
    return connection


def _forget_in_file(path: Path, run_ids: Sequence[str]) -> None:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as file:
            file.execute("PRAGMA secure_delete = 1")
            migrate_file(file, path)
            for table in _NAMES:
                query = f"DELETE FROM {table} WHERE app = ? AND run IN ({', '.join('?' * len(run_ids))})"
                file.execute(query, (path.stem, *run_ids))
    except sqlite3.Error as error:
        raise JournalError(f"Cannot erase from {path}: {error}. Mend or delete it, and try again.") from None
