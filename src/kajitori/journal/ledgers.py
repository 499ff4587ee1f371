"""Takes erased runs out of the Slack channel's ledgers, which hold no text but say who asked and where."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from kajitori.core.errors import JournalError
from kajitori.core.threads import in_thread
from kajitori.journal import backup
from kajitori.journal.database import Connection, Database
from kajitori.journal.postgres import slack_tables

_TABLES = ("slack_turns", "slack_posts")


async def forget(database: Database, run_ids: Sequence[str]) -> None:
    def delete(connection: Connection) -> None:
        for table in _TABLES:
            connection.execute(f"DELETE FROM {table} WHERE run = ANY(?)", (list(run_ids),))

    if database.is_postgres:
        await database.submit(delete, "write")
    else:
        for path in backup.ledgers(Path(database.address).parent):
            await in_thread(_forget_in_file, path, run_ids)


def _forget_in_file(path: Path, run_ids: Sequence[str]) -> None:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as file:
            file.execute("PRAGMA secure_delete = 1")
            slack_tables.migrate_file(file, path)
            for table in _TABLES:
                query = f"DELETE FROM {table} WHERE app = ? AND run IN ({', '.join('?' * len(run_ids))})"
                file.execute(query, (path.stem, *run_ids))
    except sqlite3.Error as error:
        raise JournalError(f"Cannot erase from {path}: {error}. Mend or delete it, and try again.") from None
