"""The Slack channel's ledger. On SQLite the same tables are a file of their own, so the SQL suits both."""

from __future__ import annotations

import sqlite3
import time
from pathlib import Path

from kajitori.core.errors import JournalError

VERSION = 2
"""Of the file."""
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


def migrate_file(connection: sqlite3.Connection, path: Path) -> None:
    """The connection is to the ledger at `path`, which is named for its app, or to a copy of it."""
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise JournalError(f"{path} is in format {version}, which needs a newer kajitori.")
    connection.executescript(f"BEGIN IMMEDIATE; {TABLES} PRAGMA user_version = {VERSION};")
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'turns'").fetchone():
        for statement in _FROM_FORMAT_1:
            connection.execute(statement, {"app": path.stem, "now": time.time()})
    connection.execute("COMMIT")
