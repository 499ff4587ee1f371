"""This module makes checkpoints that leave no stale copy of a row, so that erasing never rewrites the file.

`secure_delete` zeroes a row where it lies. But when SQLite repacks a page, it leaves the rows' old bytes in the gap
between the page's pointers and its content (https://sqlite.org/fileformat2.html), which only `VACUUM` would clear.

Every page reaches the database through the write-ahead log. So kajitori makes the checkpoints itself, and each time
clears the gaps of the pages that the log names. A checkpoint that another program made, or that a crash cut short,
shows in the log's salt. It is counted as missed, and the next erasure then looks at every page.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import struct
import threading
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kajitori.journal.locks import Locks

_LOG_HEADER = struct.Struct(">8xIII12x")
_FRAME_HEADER = struct.Struct(">I4xI12x")  # the page, and the salt
_NOTE = struct.Struct(">IBII")
_READ_FRAMES = 1_000
_LARGE_BYTES = 20_000_000
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
_COUNT_AND_START = struct.Struct(">HH")
_LOCKED_BYTE = 1 << 30  # its page is never used
_MAPPED_AS_TREE = (b"\1", b"\5")
_UNAMBIGUOUS_PAGES = 1 << 25  # other pages start with a page number, whose first byte is 0 or 1 below this


class _State(IntEnum):
    CLOSED = 0  # there is no log, and the last one was cleared
    NEW = 1  # nobody has looked at the log yet
    UNCLEARED = 2
    CLEARED = 3


class _Note(NamedTuple):
    """A note is what a journal's processes tell each other. It changes only while nobody else can write."""

    missed: int
    state: int
    salt: int = 0
    frames: int = 0  # how many the log had when it was cleared


class _Log(NamedTuple):
    page_bytes: int
    restarts: int
    salt: int  # one more each time that the log starts again from its beginning

    def offset(self, frames: int) -> int:
        return _LOG_HEADER.size + frames * (_FRAME_HEADER.size + self.page_bytes)


class Checkpoints:
    """This class makes one file's checkpoints. Its caller keeps other threads off it, and off the connection."""

    def __init__(self, path: Path, locks: Locks) -> None:
        self._given, self._locks = path, locks
        self._path = self._log = path
        self._file: PageFile | None = None
        self._gate: sqlite3.Connection | None = None

    def opening(self) -> None:
        """Prepares for a connection. Call it while no other process opens or closes its own."""
        self._path = self._given.resolve()  # SQLite keeps the log beside the target of a link
        self._log = Path(f"{self._path}-wal")
        if self._file and not self._file.is_at(self._path):
            self._close_file()
        note = self._note
        if (size := self._path.stat().st_size) > _LARGE_BYTES:
            # If it has just been copied or restored, the first checkpoint would wait for all of it to reach the disk.
            threading.Thread(target=self.pages.flush, name="kajitori-flush", daemon=True).start()
        if not size:
            self._note = _Note(0, _State.NEW)
        elif note.state == _State.CLOSED or not self._log.exists():
            self._note = _Note(note.missed + (note.state != _State.CLOSED), _State.NEW)

    def close(self, connection: sqlite3.Connection) -> None:
        """Closes the connection, likewise in turn. The last to close takes the log away, so it is read first."""
        is_cleared = False
        with contextlib.suppress(sqlite3.Error, OSError):
            connection.rollback()
            is_cleared = self.make(connection)
        if self._gate:
            self._gate.close()
            self._gate = None
        connection.close()
        if not self._log.exists():
            self._close_file()
            with contextlib.suppress(OSError):
                self._note = _Note(self._note.missed + (not is_cleared), _State.CLOSED)

    def make_if_due(self, connection: sqlite3.Connection, frames: int) -> None:
        """Makes a checkpoint if the log has grown to so many pages."""
        with open(self._log, "rb", buffering=0) as file:
            if not (log := _header(file.read(_LOG_HEADER.size))):
                return
            note = self._note
            is_due = _has_frame(file, log, frames)
            # Under a reader, a cleared log goes on where it ended, and another program could move the rest in.
            has_gone_on = (note.state, note.salt) == (_State.CLEARED, log.salt) and _has_frame(
                file, log, note.frames
            )
        if is_due:
            self.make(connection)
        elif has_gone_on or note.state == _State.NEW:
            # Until its salt is noted, a log could be replaced unnoticed.
            with self._alone() as gate, open(self._log, "rb") as file:
                if gate and self._note == note:
                    self._meet(file)

    def make(self, connection: sqlite3.Connection, suspects: Iterable[int] = ()) -> bool:
        """Makes a checkpoint. Returns False if a reader or a writer is in the way."""
        with self._alone() as gate:
            return gate is not None and self._checkpoint(connection, suspects) is not None

    def cut_off(self, connection: sqlite3.Connection) -> int | None:
        """Begins to empty the log. Returns the salt that `cut` needs, or None if it must be tried again."""
        with self._alone() as gate:
            if gate is None or not (done := self._checkpoint(connection)):
                return None
            _touch(gate)  # so that every connection drops the pages in its cache, whose gaps were not cleared
            gate.commit()
            return done[0].salt

    def cut(self, connection: sqlite3.Connection, salt: int) -> bool:
        """Removes the older frames that lie beyond the log's end, once the log has started again.

        SQLite's own TRUNCATE would also move in what others had just written, which we could then not look at.
        """
        with self._alone() as gate:
            if gate is None or not (done := self._checkpoint(connection)):
                return False
            log, frames = done
            if log.salt != salt:
                with open(self._log, "r+b") as file:
                    file.truncate(min(log.offset(frames), os.fstat(file.fileno()).st_size))
                    os.fsync(file.fileno())
                return True
        with self._alone() as gate:  # the first write after a whole checkpoint starts the log again
            if gate:
                _touch(gate)
                gate.commit()
        return False

    @property
    def missed(self) -> int:
        return self._note.missed

    def made_up_for(self, missed: int) -> bool:
        """Records that every page has been cleared since `missed` was read."""
        with self._alone() as gate:
            if gate and (note := self._note).missed == missed:
                self._note = note._replace(missed=0)
            return gate is not None

    def _checkpoint(
        self, connection: sqlite3.Connection, suspects: Iterable[int] = ()
    ) -> tuple[_Log, int] | None:
        """Moves the log in and clears its pages. With no writer and nothing to move, no process writes to the file."""
        with open(self._log, "rb") as file:
            log = self._meet(file)
            is_busy, frames, moved = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            if is_busy or moved < frames:
                return None
            stale = set(suspects)
            for done in range(0, frames if log else 0, _READ_FRAMES):
                assert log
                size = log.offset(min(frames, done + _READ_FRAMES)) - log.offset(done)
                stale.update(_stale_pages(file.read(size), log.page_bytes))
        if stale:
            self.pages.clear(sorted(stale))
        if log:
            self._note = self._note._replace(state=_State.CLEARED, frames=frames)
        return log or _Log(0, 0, -1), frames

    def _meet(self, file: BinaryIO) -> _Log | None:
        """Notes which log this is, and whether any frame has left it unseen. Returns None if it is empty."""
        log, note = _header(file.read(_LOG_HEADER.size)), self._note
        if note.state in (_State.CLOSED, _State.NEW):
            follows = not (log and log.restarts)
        else:
            follows = bool(log and (log.salt - note.salt) % 2**32 <= (note.state == _State.CLEARED))
        missed = note.missed + (not follows)
        self._note = _Note(missed, _State.UNCLEARED, log.salt) if log else _Note(missed, _State.NEW)
        return log

    @contextlib.contextmanager
    def _alone(self) -> Iterator[sqlite3.Connection | None]:
        """Holds the write lock, on a second connection since one in a transaction cannot make a checkpoint."""
        if self._gate is None:
            address = f"{self._path.as_uri()}?mode=rw"
            gate = sqlite3.connect(address, 0.05, uri=True, isolation_level=None, check_same_thread=False)
            gate.executescript("PRAGMA wal_autocheckpoint = 0; PRAGMA synchronous = NORMAL")
            self._gate = gate
        try:
            self._gate.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
        try:
            yield self._gate if self._gate.in_transaction else None
        finally:
            self._gate.rollback()

    @property
    def pages(self) -> PageFile:
        self._file = self._file or PageFile(self._path)
        return self._file

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    @property
    def _note(self) -> _Note:
        """Reads the note. A journal that has none was restored, or written by a kajitori that cleared nothing."""
        written = self._locks.read_note(_NOTE.size)
        return _Note(*_NOTE.unpack(written)) if len(written) == _NOTE.size else _Note(1, _State.CLOSED)

    @_note.setter
    def _note(self, note: _Note) -> None:
        self._locks.write_note(_NOTE.pack(*note))


def _header(content: bytes) -> _Log | None:
    return _Log(*_LOG_HEADER.unpack(content)) if len(content) == _LOG_HEADER.size else None


def _has_frame(file: BinaryIO, log: _Log, earlier: int) -> bool:
    file.seek(log.offset(earlier))
    frame = file.read(_FRAME_HEADER.size)
    return len(frame) == _FRAME_HEADER.size and _FRAME_HEADER.unpack(frame)[1] == log.salt


def _stale_pages(frames: bytes, size: int) -> list[int]:
    head = _FRAME_HEADER.size
    latest = {frames[at : at + 4]: at + head for at in range(0, len(frames), head + size)}
    return [int.from_bytes(number) for number, at in latest.items() if _stale_gap(frames, at, size)]


def _touch(connection: sqlite3.Connection) -> None:
    """Makes a write that changes nothing."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    connection.execute(f"PRAGMA user_version = {version}")


def _stale_gap(content: bytes, at: int, size: int) -> tuple[int, int] | None:
    """Returns the gap of the page at this offset, if it looks like a b-tree's and the gap is not all zeros."""
    if not (header := _HEADER_BYTES.get(content[at])):
        return None
    cells, content_start = _COUNT_AND_START.unpack_from(content, at + 3)
    start, end = header + 2 * cells, content_start or 65_536
    if start < end <= size and content.count(0, at + start, at + end) < end - start:
        return start, end
    return None


class PageFile:
    """This class opens a database file, beside SQLite's own descriptor of it.

    To close it drops every lock that this process has on the file, so close it only when no connection is open.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))

    def is_at(self, path: Path) -> bool:
        return os.path.samestat(os.fstat(self._file), os.stat(path))

    def close(self) -> None:
        os.close(self._file)

    def flush(self) -> None:
        """Syncs the file, from any thread. If it is closed meanwhile, there is nothing to do."""
        with contextlib.suppress(OSError):
            os.fsync(self._file)

    def suspects(self, first: int, count: int) -> list[int] | None:
        """Returns those of these pages that `clear` should look at, or None past the end. It needs no lock."""
        size, total, _, _ = self._shape()
        if first > total:
            return None
        pages = [number for number in range(first, first + count) if number != _LOCKED_BYTE // size + 1]
        return [number for number in pages if self._gap(number, size)]

    def clear(self, pages: Iterable[int]) -> None:
        """Zeroes these pages' gaps, which SQLite never reads. Meanwhile nothing else may write to the file."""
        size, total, usable, is_mapped = self._shape()
        written = False
        for number in pages:
            if not (gap := self._gap(number, size)):
                continue
            if self._is_mapped_as_tree(number, size, usable) if is_mapped else total < _UNAMBIGUOUS_PAGES:
                os.lseek(self._file, (number - 1) * size + gap[0], os.SEEK_SET)
                os.write(self._file, bytes(gap[1] - gap[0]))
                written = True
        if written:
            os.fsync(self._file)

    def _shape(self) -> tuple[int, int, int, bool]:
        """Returns the pages' size and number, the bytes of each that SQLite uses, and whether it has pointer maps."""
        header = self._read(0, 56)
        size = int.from_bytes(header[16:18])
        size = 65_536 if size == 1 else size
        return size, os.fstat(self._file).st_size // size, size - header[20], any(header[52:56])

    def _gap(self, number: int, size: int) -> tuple[int, int] | None:
        page = self._read((number - 1) * size, size)
        return _stale_gap(page, 0, size) if len(page) == size else None

    def _is_mapped_as_tree(self, number: int, size: int, usable: int) -> bool:
        stride = usable // 5 + 1
        map_page = (number - 2) // stride * stride + 2
        map_page += map_page == _LOCKED_BYTE // size + 1
        entry = (map_page - 1) * size + 5 * (number - map_page - 1)
        return number > map_page and self._read(entry, 1) in _MAPPED_AS_TREE

    def _read(self, offset: int, count: int) -> bytes:
        os.lseek(self._file, offset, os.SEEK_SET)
        return os.read(self._file, count)
