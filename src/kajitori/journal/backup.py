"""This module backs up all the files of a SQLite store, and marks the runs of which there is then a copy."""

from __future__ import annotations

import contextlib
import os
import secrets
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from kajitori.core.errors import JournalError, UsageError
from kajitori.core.events import FINAL
from kajitori.core.text import dump
from kajitori.journal import ledgers
from kajitori.journal.database import Connection
from kajitori.journal.sqlite import JOURNAL, SqliteConnection, read_only

JOURNAL_KEY = "journal.key"
VAULT_KEY = "vault.key"
Cause = Literal["restored", "copied"]


def archive(home: Path, path: Path) -> None:
    """Writes a tar file that unpacks into a home folder. Runs may be at work: each database is read at one moment."""
    if not (home / JOURNAL).is_file():
        raise UsageError(f"There is no journal in {home} to back up. Check KAJITORI_HOME and KAJITORI_DB.")
    with new_file(path) as draft, tarfile.open(draft, "w") as tar:
        for database in (home / JOURNAL, *ledgers.files_in(home)):
            snapshot = draft.with_name("snapshot.db")
            try:
                with contextlib.closing(read_only(database)) as connection:
                    connection.execute("VACUUM INTO ?", (str(snapshot),))
                if database.name == JOURNAL:
                    mark_copy(snapshot, "restored")
            except sqlite3.Error as error:
                raise JournalError(f"Cannot back up {database}: {error}. Nothing was written.") from None
            tar.add(snapshot, database.relative_to(home).as_posix(), filter=_private)
            snapshot.unlink()
        for name in (JOURNAL_KEY, VAULT_KEY):  # last, since a key is made before what it protects
            if (home / name).exists():
                tar.add((home / name).resolve(), name, filter=_private)


def mark_copy(path: Path, cause: Cause) -> None:
    with (
        contextlib.closing(sqlite3.connect(path, timeout=60, factory=SqliteConnection)) as connection,
        connection,
    ):
        connection.execute("PRAGMA secure_delete = 1")
        mark_unfinished(connection, cause)


def mark_unfinished(connection: Connection, cause: Cause) -> None:
    """Marks the unfinished runs, since another store has a copy of them and they may go on there.

    A mark is a command in the run's inbox, so the run's events and their chain stay as they are.
    """
    mark, where = f"copy-{secrets.token_hex(8)}", "parent IS NULL AND NOT erased AND status NOT IN (?, ?)"
    connection.execute(
        f"INSERT INTO inbox (run, id, kind, payload) SELECT n, ?, 'copy', ? FROM runs WHERE {where}",
        (mark, dump({"cause": cause}), *FINAL),
    )
    connection.execute(
        f"UPDATE runs SET mail = (SELECT max(inbox.n) FROM inbox WHERE run = runs.n) WHERE {where}",
        FINAL,
    )


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a private draft, which gets the name `path` once it is whole and on the disk."""
    try:
        if os.path.lexists(path):
            raise FileExistsError
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".unfinished-backup-") as folder:
            draft = Path(folder, "draft")
            draft.touch(mode=0o600)
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            path.touch(mode=0o600, exist_ok=False)  # someone may have taken the name meanwhile
            draft.replace(path)
    except FileExistsError:
        raise UsageError(f"{path} exists, and a backup never overwrites. Name a new file.") from None
    except OSError as error:
        raise JournalError(f"Cannot write the backup {path}: {error.strerror}.") from None


def _private(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode = 0o600
    return member
