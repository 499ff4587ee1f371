"""This module keeps in memory, and up to date, the numbers that ranking needs about every chunk of a space.

A cache holds no text but the speakers' names. It never changes, so any number of threads may rank on one.
It holds the vectors of a SQLite index. Those in PostgreSQL stay there, and a cache only counts them.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kajitori.core.threads import in_thread
from kajitori.journal.database import Database
from kajitori.search.dialects import dialect_of
from kajitori.search.index import Index
from kajitori.search.records import Filter, Space

if TYPE_CHECKING:
    from kajitori.journal.database import Connection

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_PAGE = 4_096
_CACHED_CHUNKS = 400_000
_OVERHEAD = 400  # what a cache counts for besides its chunks
_CAST_ROWS = 1_024  # as floats, so many vectors stay in the processor's cache
_COLUMNS = {
    "id": np.int64,
    "source": np.int64,
    "previous": np.int64,
    "length": np.float32,
    "asks": np.bool_,
    "timed": np.bool_,
    "seconds": np.float64,
    "day": np.int64,
    "spoken": np.bool_,
    "speaker": np.int64,
}

_Vector = tuple[int, int, int, bytes]  # its number, its chunk, its dimensions and, in SQLite, its values
_recent: dict[
    tuple[int, Space, str | None], ChunkCache
] = {}  # for all libraries, from the least recently used


class _Block(NamedTuple):
    rows: Ints
    vectors: NDArray[np.int8]
    scales: Floats


class _Page(NamedTuple):
    """`_Page` holds what a cache lacks, or as much of it as can be read without keeping the database for long."""

    base: ChunkCache
    chunks: list[tuple[Any, ...]]
    vectors: list[_Vector]

    @property
    def is_last(self) -> bool:
        return len(self.chunks) < _PAGE and len(self.vectors) < _PAGE


@dataclass(frozen=True, eq=False)
class ChunkCache:
    """Each of `columns` has a row for each chunk, in the order of their ids."""

    space: int = 0
    epoch: int = 0
    model: str | None = None
    columns: dict[str, NDArray[Any]] = field(
        default_factory=lambda: {name: np.empty(0, kind) for name, kind in _COLUMNS.items()}
    )
    speakers: dict[str, int] = field(default_factory=dict)
    blocks: tuple[_Block, ...] = ()
    last_vector: int = 0
    embedded: Counter[int] = field(default_factory=Counter)
    """How many vectors there are of each length."""

    def __len__(self) -> int:
        return len(self.columns["id"])

    @property
    def pending(self) -> int:
        return len(self) - self.embedded.total()

    def fits(self, dimensions: int) -> bool:
        return self.embedded.keys() <= {dimensions}

    async def cosines(self, database: Database, query: Floats) -> Floats:
        """Returns each chunk's cosine with a query of length 1. NaN for a chunk that has no vector yet."""
        found = np.full(len(self), np.nan, np.float32)
        if not (self.model and self.embedded and self.fits(len(query))):
            return found
        if self.blocks:
            await in_thread(self._compare, query, found)
        else:
            await database.submit(partial(self._ask_database, self.model, query, found))
        return found

    def _compare(self, query: Floats, found: Floats) -> None:
        for rows, vectors, scales in self.blocks:
            parts = [
                vectors[at : at + _CAST_ROWS].astype(np.float32) @ query
                for at in range(0, len(rows), _CAST_ROWS)
            ]
            found[rows] = np.concatenate(parts) * scales

    def _ask_database(self, model: str, query: Floats, found: Floats, connection: Connection) -> None:
        answer = dialect_of(connection).distances(self.space, model, query.tolist())
        pairs = np.frombuffer(answer, [("chunk", ">i8"), ("distance", ">f8")])
        rows = rows_among(self.columns["id"], pairs["chunk"].astype(np.int64))
        # pgvector gives NaN where a vector is all zeros.
        found[rows[rows >= 0]] = np.nan_to_num(1 - pairs["distance"][rows >= 0])


def _next_page(index: Index, space: Space, cache: ChunkCache | None, model: str | None = None) -> _Page:
    number, epoch = index.locate(space)
    if (
        cache is None
        or (cache.space, cache.epoch, cache.model) != (number, epoch, model)
        or _is_ahead(index, cache)
    ):
        cache = ChunkCache(number, epoch, model)
    # Vectors first: whatever another process writes meanwhile, their chunks are then among those read.
    vectors = index.db.execute(
        f"SELECT n, chunk, {index.dialect.dimensions}, {index.dialect.held_vector} FROM search_vectors "
        f"WHERE model = ?3 AND {index.dialect.later('space', 'n')} LIMIT ?4",
        (number, cache.last_vector, model, _PAGE),
    )
    read = vectors.fetchall()
    chunks = index.db.execute(
        "SELECT c.id, source, previous, length, asks, timed, seconds, coalesce(day, 0), "
        "sequence IS NOT NULL, speaker FROM search_chunks c JOIN search_sources s ON s.id = c.source "
        f"WHERE {index.dialect.later('c.space', 'c.id')} LIMIT ?3",
        (number, int(cache.columns["id"][-1]) if len(cache) else 0, _PAGE),
    ).fetchall()
    return _Page(cache, chunks, read if len(chunks) < _PAGE else [])


def _extended(page: _Page) -> ChunkCache:
    cache = page.base
    if page.chunks:
        *numbers, names = zip(*page.chunks, strict=True)
        speakers = dict(cache.speakers)
        codes = [speakers.setdefault(name, len(speakers)) for name in names]
        columns = {
            name: np.concatenate([cache.columns[name], np.array(values, kind)])
            for (name, kind), values in zip(_COLUMNS.items(), [*numbers, codes], strict=True)
        }
        cache = replace(cache, columns=columns, speakers=speakers)
    if page.vectors:
        blocks, embedded = list(cache.blocks), cache.embedded.copy()
        rows = rows_among(cache.columns["id"], np.array([chunk for _, chunk, _, _ in page.vectors]))
        sizes = np.array([size for _, _, size, _ in page.vectors])
        for size in set(sizes[rows >= 0].tolist()):
            chosen = np.flatnonzero((rows >= 0) & (sizes == size))
            embedded[size] += len(chosen)
            if page.vectors[0][3] is not None:
                _add_block(blocks, rows[chosen], [page.vectors[at][3] for at in chosen.tolist()])
        cache = replace(cache, blocks=tuple(blocks), embedded=embedded, last_vector=page.vectors[-1][0])
    return cache


async def load(database: Database, space: Space, model: str | None) -> ChunkCache:
    """Returns the space's cache, up to date, and keeps it among the recent ones."""

    def read(cache: ChunkCache | None, connection: Connection) -> _Page:
        return _next_page(Index(connection), space, cache, model)

    key = (id(database), space, model)  # should an id be used again, the epochs differ
    cache = _recent.get(key)
    while True:
        page = await database.submit(partial(read, cache))
        cache = await in_thread(_extended, page) if page.chunks or page.vectors else page.base
        if page.is_last:
            break
    # No lock: each operation on the dictionary is atomic, and a lost update costs only a reading.
    _recent.pop(key, None)
    if cache.space:
        _recent[key] = cache
    held = _recent.copy()
    size = sum(len(kept) + _OVERHEAD for kept in held.values())
    for oldest, kept in held.items():
        if size <= _CACHED_CHUNKS or oldest == key:
            break
        size -= len(kept) + _OVERHEAD
        _recent.pop(oldest, None)
    return cache


def forget(database: Database, space: Space) -> None:
    for key in _recent.copy():
        if key[:2] == (id(database), space):
            _recent.pop(key, None)


def passing(index: Index, cache: ChunkCache, where: Filter) -> Mask:
    """Returns which chunks pass a filter. The database is asked only what the cache cannot tell."""
    sources, seconds = cache.columns["source"], cache.columns["seconds"]
    mask = np.ones(len(cache), np.bool_)
    if where.sources is not None or where.metadata or where.sequence is not None:
        chosen = Filter(where.sources, metadata=where.metadata, sequence=where.sequence)
        mask &= np.isin(sources, index.matching(cache.space, chosen))
    if where.exclude:
        mask &= ~np.isin(sources, index.matching(cache.space, Filter(where.exclude)))
    if where.since:
        mask &= seconds >= where.since.timestamp()
    if where.until:
        mask &= seconds < where.until.timestamp()
    return mask


def current(index: Index, space: Space, cache: ChunkCache | None) -> ChunkCache:
    """Returns the cache brought up to date, without vectors."""
    while True:
        cache = _extended(page := _next_page(index, space, cache))
        if page.is_last:
            return cache


def rows_among(ids: Ints, chunks: Ints) -> Ints:
    """Returns where each chunk is in the sorted `ids`, or -1."""
    if not len(ids):
        return np.full(len(chunks), -1)
    rows = np.minimum(np.searchsorted(ids, chunks), len(ids) - 1)
    return np.where(ids[rows] == chunks, rows, -1)


def packed(vectors: Floats) -> list[bytes]:
    """Returns a byte for each dimension. The scale is not kept, since only the direction counts."""
    peaks = np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-12)
    return [row.tobytes() for row in np.rint(vectors / peaks * 127).astype(np.int8)]


def _is_ahead(index: Index, cache: ChunkCache) -> bool:
    """Returns whether the cache has chunks that the database lacks. A server that was restored, or has failed over,
    may have lost chunks and given their ids to others."""
    if not len(cache):
        return False
    query = "SELECT 1 FROM search_chunks WHERE id = ? AND space = ?"
    return not index.db.execute(query, (int(cache.columns["id"][-1]), cache.space)).fetchone()


def _add_block(blocks: list[_Block], rows: Ints, blobs: list[bytes]) -> None:
    vectors = np.frombuffer(b"".join(blobs), np.int8).reshape(len(blobs), -1)
    scales = 1 / np.maximum(np.linalg.norm(vectors.astype(np.float32), axis=1), 1)
    block = _Block(rows, vectors, scales)
    if blocks and len(blocks[-1].rows) < _PAGE and blocks[-1].vectors.shape[1] == vectors.shape[1]:
        last = blocks.pop()
        block = _Block(np.r_[last.rows, block.rows], np.r_[last.vectors, vectors], np.r_[last.scales, scales])
    blocks.append(block)
