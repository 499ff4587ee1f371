"""This module keeps copies of one folder's files: each content once, for as long as a row of some owner refers to it.

An owner is a run, or a key of `Workspace.remember`. Three tables refer to contents. `latest` is the folder as it was
last seen, so that a command copies only what has changed since. `changes` is what each run did, for undoing it.
`records` is the folder as it was remembered, for a diff.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kajitori.core import paths
from kajitori.core.errors import KajitoriError
from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import snapshot, tree
from kajitori.sandbox.snapshot import State, States

FILE = "copies.db"
LINK = ".folder"
"""The suffix of a file in an owner's folder that names a folder with copies of its own. Its time is of the last."""
NOBODY = ""
"""Owns what is kept only until the work in hand ends."""

_VERSION = 1
_BUSY_SECONDS = 600
_BATCH_SECONDS = 0.5  # so that a long copy does not hold up an erasure
_RELEASE = """
    DELETE FROM contents WHERE digest = old.{column}
        AND NOT EXISTS (SELECT 1 FROM latest WHERE digest = old.{column})
        AND NOT EXISTS (SELECT 1 FROM changes WHERE old_digest = old.{column})
        AND NOT EXISTS (SELECT 1 FROM changes WHERE new_digest = old.{column})
        AND NOT EXISTS (SELECT 1 FROM records WHERE copy = old.{column});
"""
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS contents (digest, part, data, UNIQUE (digest, part));
CREATE TABLE IF NOT EXISTS latest (path PRIMARY KEY, mode, stamp, digest, owner) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS changes (
    n INTEGER PRIMARY KEY AUTOINCREMENT, owner, path,
    old_mode, old_stamp, old_digest, new_mode, new_stamp, new_digest, kind, is_planned, reverted_by
);
CREATE TABLE IF NOT EXISTS records (owner, path, mode, stamp, digest, copy, PRIMARY KEY (owner, path)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS work (notes);
CREATE INDEX IF NOT EXISTS latest_owner ON latest (owner);
CREATE INDEX IF NOT EXISTS latest_digest ON latest (digest);
CREATE INDEX IF NOT EXISTS changes_owner ON changes (owner);
CREATE INDEX IF NOT EXISTS changes_old ON changes (old_digest);
CREATE INDEX IF NOT EXISTS changes_new ON changes (new_digest);
CREATE INDEX IF NOT EXISTS changes_planned ON changes (n) WHERE is_planned;
CREATE INDEX IF NOT EXISTS changes_reverted ON changes (reverted_by) WHERE reverted_by IS NOT NULL;
CREATE INDEX IF NOT EXISTS records_copy ON records (copy);
CREATE TRIGGER IF NOT EXISTS latest_gone AFTER DELETE ON latest BEGIN
    {_RELEASE.format(column="digest")}
END;
CREATE TRIGGER IF NOT EXISTS latest_new AFTER UPDATE OF digest ON latest BEGIN
    {_RELEASE.format(column="digest")}
END;
CREATE TRIGGER IF NOT EXISTS record_gone AFTER DELETE ON records BEGIN
    {_RELEASE.format(column="copy")}
END;
CREATE TRIGGER IF NOT EXISTS change_gone AFTER DELETE ON changes BEGIN
    {_RELEASE.format(column="old_digest")} {_RELEASE.format(column="new_digest")}
END;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


Kind = Literal["change", "undo", "other", "aside"]
"""A logged step has a kind. `other` happened while a run's command was at work, where that command does not write.

`aside` took away a file that appeared or changed out of scope meanwhile, and that may have been the user's."""


class Step(NamedTuple):
    """`Step` is a path going from one state to another. None is no such path."""

    path: str
    old: State | None
    new: State | None


class Logged(NamedTuple):
    number: int
    owner: str
    step: Step


def state_folder(kind: str, name: bytes, *, create: bool = True) -> Path:
    """Returns a folder that nobody else may enter, since it holds copies of the user's files."""
    base = paths.home() / "workspaces"
    folder = base / kind / hashlib.sha256(name).hexdigest()[:32]
    if create:
        paths.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        base.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def folder_of(root: Path, *, create: bool = True) -> Path:
    return state_folder("folders", os.fsencode(root), create=create)


def owners_folder(key: str, *, create: bool = False) -> Path:
    """Returns the folder for a key, whose name is what the tables call the owner."""
    return state_folder("runs", key.encode("utf-8", "surrogatepass"), create=create)


def link_of(owner: Path, root: Path) -> Path:
    return owner / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}{LINK}"


def roots_of(owner: Path) -> list[Path]:
    roots = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(owner)):
            if name.endswith(LINK):
                with contextlib.suppress(FileNotFoundError):
                    roots.append(Path(os.fsdecode((owner / name).read_bytes())))
    return roots


class Copies:
    """`Copies` is the store of one folder's copies. Whatever changes it needs the folder's lock, but for `drop`."""

    def __init__(self, root: Path) -> None:
        self.root, self._own = root, OwnFiles()
        file = folder_of(root) / FILE
        if not file.exists():
            file.touch(mode=0o600)
        self._db = sqlite3.connect(file, timeout=_BUSY_SECONDS, isolation_level=None)
        try:
            self._db.execute("PRAGMA secure_delete = ON")
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise KajitoriError(
                    f"The copies of {root} were stored by a later kajitori. Upgrade this one."
                )
            if not version:
                self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Opens a transaction, so that a content is kept together with the row that refers to it."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def keep(self, path: str, status: os.stat_result) -> State:
        """Copies a path as it is. It has no digest if it cannot be read, or is being written."""
        with (
            contextlib.suppress(OSError),
            contextlib.closing(tree.pieces(self.root, path, self._own)) as pieces,
        ):
            first = next(pieces, b"")
            if len(first) < tree.PIECE_BYTES:
                return State(status.st_mode, snapshot.stamp_of(status), self.keep_content(first))
            state = snapshot.hashed(self.root, path, status, self._own)
            if state.digest and self._store(state.digest, itertools.chain([first], pieces)):
                return state
        return snapshot.unread(status)

    def keep_content(self, content: bytes) -> bytes:
        digest = hashlib.sha256(content).digest()
        self._db.execute("INSERT OR IGNORE INTO contents VALUES (?, 0, ?)", (digest, content))
        return digest

    def _store(self, digest: bytes, pieces: Iterable[bytes]) -> bool:
        if self.holds(digest):
            return True
        actual = hashlib.sha256()
        try:
            for part, piece in enumerate(pieces):
                actual.update(piece)
                self._db.execute("INSERT INTO contents VALUES (?, ?, ?)", (digest, part, piece))
        finally:
            if actual.digest() != digest:
                self._db.execute("DELETE FROM contents WHERE digest = ?", (digest,))
        return actual.digest() == digest

    def holds(self, digest: bytes | None) -> bool:
        return bool(self._db.execute("SELECT 1 FROM contents WHERE digest = ?", (digest,)).fetchone())

    def pieces(self, digest: bytes | None) -> Iterator[bytes]:
        """Yields a copy in pieces. Raises `OSError` if there is no whole copy."""
        actual, query = hashlib.sha256(), "SELECT data FROM contents WHERE digest = ? AND part = ?"
        part = 0
        while rows := self._db.execute(query, (digest, part)).fetchall():
            actual.update(rows[0][0])
            yield rows[0][0]
            part += 1
        if actual.digest() != digest:
            raise FileNotFoundError(0, "there is no copy of it")

    def content(self, digest: bytes | None, limit: int = snapshot.MAX_FILE_BYTES) -> bytes | None:
        query = "SELECT sum(length(data)) FROM contents WHERE digest = ?"
        size = self._db.execute(query, (digest,)).fetchone()[0]
        return None if size is None or size > limit else b"".join(self.pieces(digest))

    def begin(self) -> None:
        """Marks the start of work that relies on `latest`. Until `end`, `drop` leaves those rows to it."""
        self._db.execute("INSERT INTO work VALUES (NULL)")

    def note(self, notes: dict[str, Any]) -> None:
        self._db.execute("UPDATE work SET notes = ?", (json.dumps(notes),))

    def notes(self) -> dict[str, Any] | None:
        """Returns the notes of the work that has begun and not ended, if any."""
        rows = self._db.execute("SELECT notes FROM work").fetchall()
        return json.loads(rows[0][0] or "{}") if rows else None

    def end(self) -> None:
        """Ends the work that `begin` started, inside the caller's transaction."""
        self._db.execute("DELETE FROM latest WHERE owner = ?", (NOBODY,))
        self._db.execute("DELETE FROM work")

    def latest(self) -> States:
        rows = self._db.execute("SELECT path, mode, stamp, digest FROM latest")
        return {os.fsdecode(path): State(mode, stamp, digest) for path, mode, stamp, digest in rows}

    def refresh(
        self,
        known: States,
        listing: tree.Listing,
        owner_of: Callable[[str], str],
        too_large: Collection[str] = (),
    ) -> States:
        """Returns the state of each listed path. Those that differ from `known`, which is `latest`, are copied."""
        states, due = {}, {}
        for path, status in listing.items():
            old = known.get(path)
            if (
                old
                and snapshot.is_current(old, status)
                and (old.digest or old.is_folder or path in too_large)
            ):
                states[path] = old
            else:
                due[path] = status
        snapshot.outwait_tick(status for status in due.values() if snapshot.has_content(status.st_mode))
        waiting = list(due)[::-1]
        while waiting:
            with self.transaction():
                until = time.monotonic() + _BATCH_SECONDS
                while waiting and time.monotonic() < until:
                    status = due[path := waiting.pop()]
                    states[path] = snapshot.unread(status) if path in too_large else self.keep(path, status)
                    self.set_latest(path, states[path], owner_of(path))
        return states

    def set_latest(self, path: str, state: State | None, owner: str = NOBODY) -> None:
        if state is None:
            self._db.execute("DELETE FROM latest WHERE path = ?", (os.fsencode(path),))
            return
        self._db.execute(
            "INSERT INTO latest VALUES (?, ?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET "
            "(mode, stamp, digest, owner) = (excluded.mode, excluded.stamp, excluded.digest, excluded.owner)",
            (os.fsencode(path), *state, owner),
        )

    def log(
        self,
        owner: str,
        step: Step,
        *,
        planned: bool = False,
        kind: Kind = "change",
        reverts: Iterable[int] = (),
    ) -> None:
        """Logs a step. A `planned` step is logged before it is taken, and `confirm` then looks whether it was."""
        path, old, new = step
        # In two halves, since a crash can come between removing a folder and putting a file in its place.
        halves = (
            [(old, None), (None, new)] if old and new and old.is_folder != new.is_folder else [(old, new)]
        )
        for before, after in halves:
            number = self._db.execute(
                "INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                (owner, os.fsencode(path), *(before or [None] * 3), *(after or [None] * 3), kind, planned),
            ).lastrowid
        self._db.executemany("UPDATE changes SET reverted_by = ? WHERE n = ?", [(number, n) for n in reverts])

    def pass_over(self, numbers: Iterable[int]) -> None:
        """Marks changes that cancel out, or that somebody has taken back, so that no step reverts them."""
        self._db.executemany("UPDATE changes SET reverted_by = 0 WHERE n = ?", [(n,) for n in numbers])

    def standing(self, owners: Iterable[str], *, kind: Kind = "change") -> list[Logged]:
        """Returns the steps of these owners that have not been reverted. Oldest first."""
        where = "owner = ? AND kind = ? AND reverted_by IS NULL"
        return sorted(each for owner in owners for each in self._logged(where, owner, kind))

    def as_runs_left(self) -> dict[str, State | None]:
        """Returns the last state of each path that any run has changed."""
        logged = self._logged("kind = 'change' AND reverted_by IS NULL ORDER BY n")
        return {each.step.path: each.step.new for each in logged}

    def planned(self) -> list[Logged]:
        return self._logged("is_planned")

    def confirm(self, number: int, taken: bool | None) -> None:
        """Records whether a step was taken. None is for a step that may have been taken.
        Its copies stay, but it counts as reverting nothing."""
        if not taken:
            self._db.execute("UPDATE changes SET reverted_by = NULL WHERE reverted_by = ?", (number,))
        change = "DELETE FROM changes" if taken is False else "UPDATE changes SET is_planned = 0"
        self._db.execute(f"{change} WHERE n = ?", (number,))

    def _logged(self, where: str, *values: object) -> list[Logged]:
        return [
            Logged(n, owner, Step(os.fsdecode(path), _state(*row[:3]), _state(*row[3:6])))
            for n, owner, path, *row in self._db.execute(f"SELECT * FROM changes WHERE {where}", values)
        ]

    def record(self, owner: str) -> States | None:
        rows = self._db.execute("SELECT path, mode, stamp, digest FROM records WHERE owner = ?", (owner,))
        states = {os.fsdecode(path): State(*state) for path, *state in rows}
        return states if states.pop("", None) else None

    def has_record(self, owner: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM records WHERE owner = ?", (owner,)).fetchone())

    def set_record(self, owner: str, states: States, copied: Collection[str]) -> None:
        """Stores a record in the caller's transaction. The root has a row, so that an empty folder has a record."""
        self._db.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)",
            (
                (owner, os.fsencode(path), *state, state.digest if path in copied else None)
                for path, state in {"": State(0, "", None), **states}.items()
            ),
        )

    def adopt(self, file: Path) -> tuple[States, set[str], Any]:
        """Takes in a snapshot's own file, in the caller's transaction. Returns its states, copied paths and notes."""
        states, copied = {}, set()
        with contextlib.closing(sqlite3.connect(file)) as db:
            for name, *state, content in db.execute("SELECT path, mode, stamp, digest, content FROM files"):
                states[path := os.fsdecode(name)] = State(*state)
                if content is not None:
                    self.keep_content(content)
                    copied.add(path)
            return states, copied, json.loads(db.execute("SELECT json FROM notes").fetchone()[0])

    def drop(self, owner: str, *, changes: bool = True, record: bool = True) -> None:
        """Deletes an owner's rows, and with them each content that no other row refers to."""
        with self.transaction():
            if record:
                self._db.execute("DELETE FROM records WHERE owner = ?", (owner,))
            if not changes:
                return
            # What it wrote may stand in `latest` for a later run, which can copy it again if it is still there.
            self._db.execute(
                "UPDATE latest SET owner = ? WHERE owner = ? "
                "OR digest IN (SELECT new_digest FROM changes WHERE owner = ?)",
                (NOBODY, owner, owner),
            )
            self._db.execute("DELETE FROM changes WHERE owner = ?", (owner,))
            if (notes := self.notes()) is None:
                self.end()
            elif notes.get("owner") == owner:
                self.note({**notes, "owner": NOBODY})

    def is_empty(self) -> bool:
        tables = ("latest", "changes", "records", "work")
        return not any(self._db.execute(f"SELECT 1 FROM {table}").fetchone() for table in tables)


def _state(mode: int | None, stamp: str, digest: bytes | None) -> State | None:
    return None if mode is None else State(mode, stamp, digest)
