"""The files of a SQLite store: reading them without changing them, and a backup that holds them all."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kajitori.core.errors import JournalError, UsageError
from kajitori.journal.copies import Cause, mark_unfinished

JOURNAL = "journal.db"
JOURNAL_KEY = "journal.key"
VAULT_KEY = "vault.key"


def archive(home: Path, path: Path) -> None:
    """A tar file that unpacks into a home folder. Runs may be at work: each database is read at one moment."""
    if not (home / JOURNAL).is_file():
        raise UsageError(f"There is no journal in {home} to back up. Check KAJITORI_HOME and KAJITORI_DB.")
    with new_file(path) as draft, tarfile.open(draft, "w") as tar:
        for database in (home / JOURNAL, *ledgers(home)):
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
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection, connection:
        connection.execute("PRAGMA secure_delete = 1")
        mark_unfinished(connection, cause)


def ledgers(home: Path) -> list[Path]:
    """The Slack channel keeps one database for each app."""
    return sorted(home.glob("slack/*.db"))


def read_only(path: Path) -> sqlite3.Connection:
    # Even to read, SQLite makes files beside the database, which a read-only folder has no room for.
    is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    address = f"{path.as_uri()}?{'immutable=1' if is_frozen else 'mode=ro'}"
    return sqlite3.connect(address, uri=True, timeout=60, isolation_level=None)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A private draft in a folder of its own, which gets the name `path` once it is whole and on the disk."""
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
