"""This module keeps a folder's word index in the cache, and brings it up to date before every search."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from kajitori.core.errors import ToolError
from kajitori.core.labels import Label
from kajitori.durable.scope import current
from kajitori.sandbox.paths import Folder, Unreadable
from kajitori.search import index_files
from kajitori.search.chunks import Chunk, chunks
from kajitori.search.discovery import discover
from kajitori.search.extract import MAX_FILE_BYTES, extract
from kajitori.search.index import Index, Prepared
from kajitori.search.records import Found, Source, check_query

if TYPE_CHECKING:
    from kajitori.search.chunk_cache import ChunkCache

INDEXING_SECONDS = 60.0
_LABEL = Label("file", "untrusted")
_BATCH_BYTES = 1_000_000
# File times are coarse, two seconds on FAT, so a file this fresh could change again and keep its stamp.
_SETTLING_NS = 2_000_000_000


@dataclass(frozen=True, slots=True)
class FolderResult:
    """`skipped` has the cause for each file that cannot be searched; `waiting` files are not indexed yet."""

    found: Found
    searched: int
    skipped: dict[str, str]
    waiting: int


@dataclass(frozen=True, slots=True)
class _Extracted:
    path: str
    stamp: str
    chunks: list[Chunk]
    problem: str | None = None


class FolderIndex:
    """A `FolderIndex` searches a folder by words. Any number of threads and processes may do so at once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._memory: sqlite3.Connection | None = None
        self._cache: ChunkCache | None = None

    def search(self, query: str, limit: int, cancelled: threading.Event | None = None) -> FolderResult:
        check_query(query)
        cancelled = cancelled or threading.Event()
        root, file = self._folder.root, index_files.file_of(self._folder.root, self._folder.hidden)
        with self._lock:
            if not root.is_dir():
                self._discard(file)
                raise ToolError("The folder no longer exists.")
            if self._memory is None:
                for _ in range(2):
                    try:
                        with contextlib.closing(index_files.connect(index_files.created(file), root)) as db:
                            return self._search(db, query, limit, cancelled)
                    except (OSError, sqlite3.DatabaseError) as error:
                        was_erased = isinstance(error, sqlite3.Error) and not file.exists()
                        if not (was_erased or (index_files.is_damage(error) and self._discard(file))):
                            break
                self._memory = index_files.connect(":memory:", root)
            return self._search(self._memory, query, limit, cancelled)

    def _discard(self, file: Path) -> bool:
        try:
            index_files.delete(file)
        except OSError:
            return False
        return True

    def _search(
        self, db: sqlite3.Connection, query: str, limit: int, cancelled: threading.Event
    ) -> FolderResult:
        deadline = time.monotonic() + INDEXING_SECONDS
        if scope := current.get():
            db.execute("INSERT OR IGNORE INTO readers VALUES (?)", (scope.execution.log.run_id,))
        present = discover(self._folder)
        known = dict(db.execute("SELECT path, stamp FROM files").fetchall())
        changed = [
            path for path, status in present.files.items() if known.get(path) != index_files.stamp(status)
        ]
        # Old text goes first, so that a search that runs out of time shows none of it.
        if stale := (known.keys() - present.files.keys()) | (known.keys() & changed):
            index_files.remove(db, stale)
        if known.keys() - present.files.keys():
            index_files.drop_traces(db)
        changed.sort(key=lambda path: present.files[path].st_size, reverse=True)
        while changed and not cancelled.is_set():
            batch: list[_Extracted] = []
            size = 0
            while changed and size < _BATCH_BYTES:
                path = changed.pop()
                batch.append(self._read(path, present.files[path]))
                size += present.files[path].st_size
            _store(db, batch)
            if time.monotonic() > deadline:
                break
        from kajitori.search import chunk_cache, ranking  # they load numpy

        with index_files.transaction(db, "DEFERRED"):
            self._cache = chunk_cache.current(index := Index(db), index_files.SPACE, self._cache)
            found = ranking.find_words(index, self._cache, query, limit)
            problems = dict(db.execute("SELECT path, problem FROM files WHERE problem NOT NULL").fetchall())
        searched = len(present.files) - len(problems) - len(changed)
        return FolderResult(found, searched, present.skipped | problems, len(changed))

    def _read(self, path: str, status: os.stat_result) -> _Extracted:
        stamp = "" if abs(time.time_ns() - status.st_mtime_ns) < _SETTLING_NS else index_files.stamp(status)
        try:
            content = self._folder.read(path, MAX_FILE_BYTES)
        except Unreadable as error:  # perhaps only for now, as when another program has it locked
            return _Extracted(path, "", [], error.cause)
        try:
            return _Extracted(path, stamp, list(chunks(extract(path, content))))
        except Unreadable as error:
            return _Extracted(path, stamp, [], error.cause)


def _store(db: sqlite3.Connection, files: Iterable[_Extracted]) -> None:
    index = Index(db)
    with index_files.transaction(db, "IMMEDIATE"):
        for file in files:
            name = file.path.removesuffix(PurePosixPath(file.path).suffix)
            index.put(index_files.SPACE, Prepared.of(Source(file.path, _LABEL), file.chunks, name))
            db.execute("REPLACE INTO files VALUES (?, ?, ?)", (file.path, file.stamp, file.problem))
