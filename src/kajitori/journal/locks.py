"""This module keeps ownership as an OS lock, which the system releases the moment that its holder dies.

Every name is one byte of one file, so a thousand live runs cost a single file descriptor.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import struct
import sys
import threading
import weakref
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    _lock, _TAKE, _RELEASE = msvcrt.locking, msvcrt.LK_NBLCK, msvcrt.LK_UNLCK
elif sys.platform == "linux":
    import fcntl

    _TAKE, _RELEASE = os.F_TLOCK, os.F_ULOCK

    def _lock(file: int, operation: int, size: int, /) -> None:
        """Acts as `lockf`, but the lock is this descriptor's, so closing another of the same file leaves it."""
        kind = fcntl.F_WRLCK if operation == _TAKE else fcntl.F_UNLCK
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_CUR, 0, size, 0))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            os.lockf(file, operation, size)  # a kernel or a sandbox that has no such locks

else:
    _lock, _TAKE, _RELEASE = os.lockf, os.F_TLOCK, os.F_ULOCK

_opened: weakref.WeakSet[Locks] = weakref.WeakSet()


class Locks:
    """A process needs one of these per file: except on Linux, closing any descriptor of a file drops its locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self._held: set[int] = set()  # the OS does not keep a process from its own locks
        self._mutex = threading.Lock()
        _opened.add(self)

    def take(self, name: str) -> bool:
        with self._mutex:
            offset = _offset(name)
            if offset in self._held or not self._apply(offset, _TAKE):
                return False
            self._held.add(offset)
            return True

    def release(self, name: str) -> None:
        with self._mutex:
            offset = _offset(name)
            self._apply(offset, _RELEASE)
            self._held.discard(offset)

    def is_taken(self, name: str) -> bool:
        """Holds a free lock for an instant, so a failed `take` is worth repeating."""
        with self._mutex:
            offset = _offset(name)
            if offset in self._held or not self._apply(offset, _TAKE):
                return True
            self._apply(offset, _RELEASE)
            return False

    def read_note(self, size: int) -> bytes:
        """Returns the file's content, which the locks leave free for a few bytes that its processes share."""
        with self._mutex:
            os.lseek(self._file, 0, os.SEEK_SET)
            return os.read(self._file, size)

    def write_note(self, note: bytes) -> None:
        with self._mutex:
            os.lseek(self._file, 0, os.SEEK_SET)
            os.write(self._file, note)

    def disown(self) -> None:
        """Reopens the file in a forked child, whose shared descriptor would keep the locks after its parent's death."""
        inherited, self._file = self._file, -1
        with contextlib.suppress(OSError):
            os.close(inherited)
            self._file = os.open(self._path, os.O_RDWR)

    def _apply(self, offset: int, operation: int) -> bool:
        os.lseek(self._file, offset, os.SEEK_SET)
        try:
            _lock(self._file, operation, 1)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True


def _offset(name: str) -> int:
    # 40 bits are within the largest file of every common file system.
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=5).digest())


def _in_child() -> None:
    for locks in _opened:
        locks.disown()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_in_child)
