"""Ownership as an OS lock, which the system releases the moment that its holder dies.

Every name is one byte of one file, so a thousand live runs cost a single file descriptor.
"""

from __future__ import annotations

import errno
import hashlib
import os
import sys
import threading
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    _lock, _TAKE, _RELEASE = msvcrt.locking, msvcrt.LK_NBLCK, msvcrt.LK_UNLCK
else:
    _lock, _TAKE, _RELEASE = os.lockf, os.F_TLOCK, os.F_ULOCK


class Locks:
    """Make one per file and process: POSIX drops a process's locks when any descriptor of the file closes."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._held: set[int] = set()  # the OS does not keep a process from its own locks
        self._mutex = threading.Lock()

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
