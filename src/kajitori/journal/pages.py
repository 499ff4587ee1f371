"""This module clears the unused space in SQLite's pages, as https://sqlite.org/fileformat2.html lays them out.

`secure_delete` zeroes a row where it lies. But when SQLite repacks a page, it leaves the rows' old bytes in the gap
between the page's pointers and its content, and no statement short of `VACUUM` clears that gap.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
_COUNT_AND_START = struct.Struct(">HH")
_LOCKED_BYTE = 1 << 30  # its page is never used
_MAPPED_AS_TREE = (b"\1", b"\5")
_UNAMBIGUOUS_PAGES = 1 << 25  # other pages start with a page number, whose first byte is 0 or 1 below this


def stale_gap(content: bytes, at: int, size: int) -> tuple[int, int] | None:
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
        return stale_gap(page, 0, size) if len(page) == size else None

    def _is_mapped_as_tree(self, number: int, size: int, usable: int) -> bool:
        stride = usable // 5 + 1
        map_page = (number - 2) // stride * stride + 2
        map_page += map_page == _LOCKED_BYTE // size + 1
        entry = (map_page - 1) * size + 5 * (number - map_page - 1)
        return number > map_page and self._read(entry, 1) in _MAPPED_AS_TREE

    def _read(self, offset: int, count: int) -> bytes:
        os.lseek(self._file, offset, os.SEEK_SET)
        return os.read(self._file, count)
