"""This module manages the cached files that hold folders' indexes, and takes out text that should not be in them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from kajitori.core import paths
from kajitori.core.errors import JournalError
from kajitori.journal.schema import INDEX_TABLES
from kajitori.search.index import Index
from kajitori.search.records import Space

VERSION = 2
"""Raise it with any change to extraction, chunks or terms: documents of other versions are indexed again."""
FORMAT = 100 + VERSION
"""Raise it by 100 with any change to the tables."""

SPACE = Space(None, "files")
_BUSY_SECONDS = 60.0
_TABLES = """
    CREATE TABLE files (path TEXT PRIMARY KEY, stamp TEXT, problem TEXT);
    CREATE TABLE folder (root BLOB PRIMARY KEY, has_traces INTEGER NOT NULL);  -- of text that was removed
    CREATE TABLE readers (run TEXT PRIMARY KEY) WITHOUT ROWID;                 -- the runs that have searched it
"""


def file_of(root: Path, hidden: bool) -> Path:
    # One for each view of the folder, so that no hidden text is in an index that others search.
    view = os.fsencode(root) + bytes([0, hidden])
    return paths.cache() / "search" / f"{hashlib.sha256(view).hexdigest()[:32]}.sqlite"


def created(file: Path) -> Path:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # an index is a copy of the user's text
    if not (tag := file.parent / "CACHEDIR.TAG").exists():  # keeps backups out, and our own survey
        tag.write_bytes(b"Signature: 8a477f597d28d172789f06886806bc55\n")
    # Never opened if it exists: to close a file drops every lock that this process has on it.
    with contextlib.suppress(FileExistsError):
        file.touch(mode=0o600, exist_ok=False)
    return file


def connect(file: Path | str, root: Path) -> sqlite3.Connection:
    db = sqlite3.connect(file, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    with contextlib.ExitStack() as undo:
        undo.callback(db.close)
        db.execute("PRAGMA secure_delete = 1")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version == 0:  # another process may be creating them too
            tables = re.sub("CREATE (?:TABLE|INDEX)", r"\g<0> IF NOT EXISTS", INDEX_TABLES + _TABLES)
            folder = f"INSERT OR IGNORE INTO folder VALUES (x'{os.fsencode(root).hex()}', false)"
            db.executescript(f"BEGIN IMMEDIATE; {tables} {folder}; PRAGMA user_version = {FORMAT}; COMMIT;")
        elif version != FORMAT:
            raise sqlite3.DatabaseError(f"the index is of version {version}")
        undo.pop_all()
    return db


def is_damage(error: Exception) -> bool:
    """Returns whether the index must be made again, as for another version. A busy or full disk is no damage."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    damaged = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return not isinstance(error, OSError) and code in damaged


def delete(file: Path) -> None:
    for path in (Path(f"{file}-journal"), file):
        path.unlink(missing_ok=True)


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextlib.contextmanager
def transaction(db: sqlite3.Connection, mode: str) -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    with db:
        yield


def remove(db: sqlite3.Connection, paths: Iterable[str]) -> None:
    """Removes files from the index and zeroes their rows. `drop_traces` takes stale copies that SQLite may leave."""
    with transaction(db, "IMMEDIATE"):
        for path in paths:
            Index(db).remove(SPACE, path)
            db.execute("DELETE FROM files WHERE path = ?", (path,))
        db.execute("UPDATE folder SET has_traces = true")


def drop_traces(db: sqlite3.Connection) -> None:
    if db.execute("SELECT 1 FROM folder WHERE has_traces").fetchall():
        db.execute("VACUUM")
        db.execute("UPDATE folder SET has_traces = false")


def forget_runs(run_ids: Sequence[str]) -> None:
    """Deletes each index that no other run has searched."""

    def is_still_read(db: sqlite3.Connection) -> bool:
        theirs = f"FROM readers WHERE run IN ({', '.join('?' * len(run_ids))})"
        if db.execute(f"SELECT 1 {theirs}", run_ids).fetchall():
            db.execute(f"DELETE {theirs}", run_ids)
        return bool(db.execute("SELECT 1 FROM readers LIMIT 1").fetchall())

    _keep_only(is_still_read)


def drop_what_has_gone() -> None:
    """Deletes the indexes of folders that are gone, and from the others the files that are gone or have changed."""

    def bring_up_to_date(db: sqlite3.Connection) -> bool:
        [(root,)] = db.execute("SELECT root FROM folder").fetchall()
        if not os.path.isdir(root := os.fsdecode(root)):
            return False
        known = db.execute("SELECT path, stamp FROM files").fetchall()
        if stale := [path for path, was in known if not _is_unchanged(os.path.join(root, path), was)]:
            remove(db, stale)
        drop_traces(db)
        return True

    _keep_only(bring_up_to_date)


def _is_unchanged(path: str, was: str) -> bool:
    try:
        return stamp(os.stat(path)) == was
    except (OSError, ValueError):
        return False


def _keep_only(is_kept: Callable[[sqlite3.Connection], bool]) -> None:
    """Deletes the indexes that `is_kept` rejects, and unreadable ones, which the next search makes again."""
    for file in (paths.cache() / "search").glob("*.sqlite"):
        with contextlib.suppress(sqlite3.Error, ValueError):
            address = f"{file.absolute().as_uri()}?mode=rw"
            with contextlib.closing(sqlite3.connect(address, 5, uri=True, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = 1")
                if db.execute("PRAGMA user_version").fetchone() == (FORMAT,) and is_kept(db):
                    continue
        try:
            delete(file)
        except OSError as error:
            raise JournalError(f"Cannot delete the index {file}: {error.strerror}. Try again.") from None
