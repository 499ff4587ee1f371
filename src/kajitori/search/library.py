"""This module keeps the one search index, in the journal's database: words at once, and vectors as they are made."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from kajitori.core.errors import KajitoriError, ModelError, UsageError
from kajitori.core.secrets import mask
from kajitori.core.text import mend
from kajitori.core.threads import in_thread
from kajitori.journal.journal import current_journal
from kajitori.journal.pacing import for_each, in_slices
from kajitori.search.chunks import Chunk
from kajitori.search.dialects import NoVectors, dialect_of
from kajitori.search.embedding import Embedder, Reranker, resolve, resolve_reranker
from kajitori.search.embedding.protocols import normalised
from kajitori.search.index import Index, Prepared, lock_key, passage
from kajitori.search.query import Query
from kajitori.search.records import Filter, Found, Hit, Listed, Mode, Source, Space, check_query

if TYPE_CHECKING:
    from kajitori.journal.database import Connection
    from kajitori.search.chunk_cache import ChunkCache, Floats
    from kajitori.search.ranking import Ranked

__all__ = ["Chunk", "Filter", "Found", "Hit", "Library", "Listed", "Source", "Space"]

T = TypeVar("T")
Spaces = Space | Sequence[Space]

MAX_HITS = 1_000
MAX_SOURCE_CHUNKS = 200_000
CATCH_UP_SECONDS = 0.5
"""A search begins no more embedding of chunks after this long."""

_PATIENCE_SECONDS = 30.0
_REST_SECONDS = 30.0  # after a failure, so that not every search waits for an endpoint that is down
_RERANKED = 30
_EMBEDDED_CHUNKS = 16
_WRITTEN_CHUNKS = 250
_ALL = Filter()


class Library:
    """`Library` is an index that ranks by words and by meaning.

    Any number of event loops, threads and processes may use the index at once.

    `embeddings` is `local`, `none`, `openai/<model>` or an `Embedder`; None is the default. No method
    downloads a model: `await library.embedder.prepare(...)` does.
    """

    def __init__(
        self, embeddings: str | Embedder | None = None, rerank: str | Reranker | None = None
    ) -> None:
        self.embedder = resolve(embeddings)
        self.reranker = resolve_reranker(rerank)
        self._failure = (-math.inf, "")

    async def put(self, space: Space, source: Source, chunks: Iterable[Chunk], *, title: str = "") -> None:
        """Makes these the source's only chunks, all at once. `title` has more words to find each by."""
        prepared = await in_thread(_prepared, source, chunks, title)
        await self._write(space, lambda index: index.put(space, prepared))

    async def add(self, space: Space, sources: Iterable[tuple[Source, Iterable[Chunk]]]) -> int:
        """Adds, in order, the sources whose names are new to the space, and returns how many they were."""

        def write(batch: list[Prepared], index: Index) -> int:
            return sum(index.put(space, prepared, replace=False) for prepared in batch)

        def next_batch() -> list[Prepared]:
            batch: list[Prepared] = []
            size = 0
            while size < _WRITTEN_CHUNKS and (entry := next(waiting, None)):
                batch.append(_prepared(*entry))
                size += len(batch[-1].chunks) + 1
            return batch

        waiting = iter(sources)
        added = 0
        while batch := await in_thread(next_batch):
            added += await self._write(space, partial(write, batch))
        return added

    async def remove(self, space: Space, which: str | Collection[str] | Filter = _ALL) -> int:
        """Removes the sources of these names, or that pass this filter, or all, and returns how many.

        On SQLite their text is then gone from the files too.
        """
        where = which if isinstance(which, Filter) else Filter(which)
        ids = await self._matching(space, where)
        journal = current_journal()

        def discard(connection: Connection, at: int) -> int | None:
            index = Index(connection)
            if not index.discard_some(space, ids[at : at + index.dialect.at_once]):
                at += index.dialect.at_once
            return at if at < len(ids) else None

        if ids:
            await in_slices(journal.database, discard, 0, "write", lock_key(space))
            _drop_caches(space)
        await journal.shrink()
        await journal.scrub()
        return len(ids)

    async def forget(self, user: str) -> int:
        """Removes every source in every space of this user's and of their end users', as `remove` does."""
        removed = await self.discard_user(user)
        await current_journal().shrink()
        await current_journal().scrub()
        return removed

    async def discard_user(self, user: str) -> int:
        """Acts like `forget`, for a caller who scrubs the files."""
        spaces = await self.run(lambda index: index.spaces_within(user))
        return sum([await self.discard(space, [None]) for space in spaces])

    async def discard(self, space: Space, runs: Sequence[str | None]) -> int:
        """Removes the sources whose metadata names one of these runs, or with None all. The caller scrubs the files."""
        removed: set[int] = set()

        def some(connection: Connection, run: str | None) -> bool:
            index = Index(connection)
            if sources := index.some_sources(space, run):
                index.discard_some(space, sources)
                removed.update(sources)
            return bool(sources)

        await for_each(current_journal().database, runs, some, "write", lock_key(space))
        if removed:
            _drop_caches(space)
        return len(removed)

    async def spaces(self) -> list[Space]:
        return await self.run(Index.spaces)

    async def sources(self, space: Space, where: Filter = _ALL) -> list[Listed]:
        """Returns the sources in the order they were added."""
        return await self._read_each(space, where, Index.listed)

    async def read(self, space: Space, where: Filter = _ALL) -> list[tuple[Source, list[Chunk]]]:
        """Returns the sources with their chunks, in the order they were added."""
        return await self._read_each(space, where, Index.read)

    async def embed_pending(
        self,
        spaces: Spaces | None = None,
        *,
        seconds: float | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> int:
        """Makes the vectors that these spaces lack, or that all do, and returns how many are still lacking.

        No batch begins after `seconds`. `on_progress(done, total)` counts chunks. A space that is complete
        drops its vectors of other models. An endpoint's failure is raised, and what was done is kept.
        So is a `JournalError` if PostgreSQL lacks pgvector.
        """
        if (embedder := self.embedder) is None:
            return 0
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        chosen = await self.spaces() if spaces is None else _several(spaces)
        numbers = await self.run(lambda index: [index.locate(space)[0] for space in chosen])
        done = 0

        def count(space: int) -> asyncio.Future[int]:
            return self.run(lambda index: index.count_pending(space, embedder.name))

        def advance(made: int) -> None:
            nonlocal done
            done += made
            if on_progress:
                on_progress(done, total)

        pending = {number: await count(number) for number in numbers}
        total = sum(pending.values())
        if not embedder.is_ready():
            return total
        if total and time.monotonic() < deadline:
            await self._check_store()
        for space, number in zip(chosen, numbers, strict=True):
            if pending[number]:
                await self._fill(embedder, space, pending[number], deadline, advance)
                pending[number] = await count(number)
            if not pending[number]:
                await self._write(space, partial(Index.keep_only, space=number, model=embedder.name))
        return sum(pending.values())

    async def search(
        self,
        spaces: Spaces,
        query: str,
        *,
        limit: int = 10,
        where: Filter = _ALL,
        relevant_only: bool = False,
        one_per_source: bool = False,
        mode: Mode = "hybrid",
    ) -> Found:
        """Returns the best chunks among those that pass the filter. Nothing in a query is syntax.

        With `relevant_only` there are no hits unless something is about the query.
        """
        from kajitori.search.ranking import rank

        check_query(query)
        if not 0 <= limit <= MAX_HITS:
            raise UsageError(f"A search returns from 0 to {MAX_HITS:,} hits; got limit={limit}.")
        if mode not in ("hybrid", "words", "vectors"):
            raise UsageError(f"A search's mode is hybrid, words or vectors; got {mode!r}.")
        chosen = _several(spaces)
        asked = Query.of(mend(query))
        caches = await self._caches(chosen)
        if not any(caches) or not limit or not query.strip() or (relevant_only and asked.is_small_talk):
            return Found([], {}, mode if self.embedder else "words")
        vector, note = (None, "") if mode == "words" else await self._meaning(asked.text, chosen, caches)
        ranker = partial(
            rank,
            query=Query(asked.text) if mode == "vectors" else asked,
            limit=max(limit, _RERANKED) if self.reranker else limit,
            threshold=self.embedder.threshold if self.embedder else 1.0,
            relevant_only=relevant_only,
            one_per_source=one_per_source,
        )
        terms = [] if mode == "vectors" else asked.terms
        is_stale = vector is not None and any(s.pending or not s.fits(len(vector)) for s in caches)
        for retry in range(3):  # a source may be replaced between ranking and reading
            if retry or is_stale:
                caches = await self._caches(chosen)
            found, is_whole = await self._find(caches, terms, vector, where, ranker)
            if is_whole:
                break
        if vector is not None and (pending := sum(cache.pending for cache in caches)):
            total = sum(map(len, caches))
            note = f"{pending:,} of {total:,} passages have no vector yet, and were searched by words alone."
        hits, complaint = await self._reranked(asked.text, found.hits)
        return dataclasses.replace(
            found,
            hits=hits[:limit],
            mode=mode if found.mode == "hybrid" else "words",
            note=f"{note} {complaint}".strip(),
        )

    def run(self, work: Callable[[Index], T]) -> asyncio.Future[T]:
        """Reads something from the rows, briefly, on the journal's thread."""
        return current_journal().database.submit(lambda connection: work(Index(connection)))

    def _write(self, space: Space, work: Callable[[Index], T]) -> asyncio.Future[T]:
        return current_journal().database.submit(lambda db: work(Index(db)), "write", about=lock_key(space))

    async def _find(
        self,
        caches: list[ChunkCache],
        terms: list[str],
        vector: Floats | None,
        where: Filter,
        ranker: Callable[..., Ranked],
    ) -> tuple[Found, bool]:
        """Returns the hits, and whether every chunk that was ranked was still there to be read."""
        from kajitori.search.chunk_cache import passing

        if vector is not None and not any(s.embedded and s.fits(len(vector)) for s in caches):
            vector = None
        numbers = [cache.space for cache in caches]
        postings, allowed = await self.run(
            lambda index: (index.postings(numbers, terms), [passing(index, s, where) for s in caches])
        )
        likeness = (
            None if vector is None else [await s.cosines(current_journal().database, vector) for s in caches]
        )
        ranked = await in_thread(ranker, caches, postings=postings, allowed=allowed, likeness=likeness)
        hits = await self.run(lambda index: index.hits(ranked.scores))
        found = Found(hits, ranked.weights, "words" if vector is None else "hybrid")
        return found, len(hits) == len(ranked.scores)

    async def _caches(self, spaces: list[Space]) -> list[ChunkCache]:
        from kajitori.search import chunk_cache

        database = current_journal().database
        model = self.embedder.name if self.embedder else None
        return [await chunk_cache.load(database, space, model) for space in spaces]

    async def _meaning(
        self, query: str, spaces: list[Space], caches: list[ChunkCache]
    ) -> tuple[Floats | None, str]:
        """Returns the query's vector, or why there is none. Makes some of the vectors that the caches lack."""
        if (embedder := self.embedder) is None:
            return None, "Searched by words alone: embeddings are turned off."
        if not embedder.is_ready():
            return None, f"Searched by words alone: the embedding model {embedder.name} is not downloaded."
        if time.monotonic() < self._failure[0] + _REST_SECONDS:
            return None, self._failure[1]
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._check_store()
                [vector] = await _embed(embedder, [query], query=True)
                drop_misfits = partial(Index.drop_misfits, model=embedder.name, size=len(vector))
                deadline = time.monotonic() + CATCH_UP_SECONDS
                for space, cache in zip(spaces, caches, strict=True):
                    if misfit := not cache.fits(len(vector)):
                        await self._write(space, partial(drop_misfits, space=cache.space))
                    pending = len(cache) if misfit else cache.pending
                    await self._fill(embedder, space, pending, deadline)
        except NoVectors as error:
            note = f"Searched by words alone. {error}"
        except (KajitoriError, TimeoutError) as error:
            cause = str(error) or f"It gave no answer in {_PATIENCE_SECONDS:.0f} seconds."
            note = f"Searched by words alone: {embedder.name} failed. {cause}"
        else:
            return vector, ""
        self._failure = (time.monotonic(), note)
        return None, note

    async def _check_store(self) -> None:
        """Raises `NoVectors` if the database is a PostgreSQL that lacks pgvector."""
        if not await self.run(lambda index: index.dialect.has_vectors()):
            database = current_journal().database
            await database.submit(lambda db: dialect_of(db).enable_vectors(), "write", about="pgvector")

    async def _fill(
        self,
        embedder: Embedder,
        space: Space,
        pending: int,
        deadline: float,
        on_batch: Callable[[int], None] | None = None,
    ) -> None:
        """Embeds chunks, newest first, until `time.monotonic()` passes the deadline.

        Knowing how many are `pending` saves going through the whole space in search of one more.
        """
        from kajitori.search.chunk_cache import packed

        def lacking(below: int, count: int, index: Index) -> list[tuple[int, str]]:
            return index.lacking_vectors(space, embedder.name, below, count)

        def store(vectors: list[tuple[int, bytes]], index: Index) -> None:
            index.dialect.add_vectors(embedder.name, vectors)

        below = 2**62
        while pending > 0 and time.monotonic() < deadline:
            if not (batch := await self.run(partial(lacking, below, min(pending, _EMBEDDED_CHUNKS)))):
                return
            chunks, texts = zip(*batch, strict=True)
            vectors = packed(await _embed(embedder, list(texts)))
            await self._write(space, partial(store, list(zip(chunks, vectors, strict=True))))
            below = chunks[-1]
            pending -= len(batch)
            if on_batch:
                on_batch(len(batch))

    async def _reranked(self, query: str, hits: list[Hit]) -> tuple[list[Hit], str]:
        if self.reranker is None or len(hits) < 2:
            return hits, ""
        if not self.reranker.is_ready():
            return hits, "Not reranked: the reranking model is not downloaded."
        head = hits[:_RERANKED]
        texts = [passage(h.origin.speaker, h.chunk.title, h.chunk.headings, h.chunk.text) for h in head]
        try:
            judged = [float(score) for score in await self.reranker.scores(query, texts)]
        except KajitoriError as error:
            return hits, f"Not reranked: {error}"
        # Half and half, within the range of the scores that they had, so that the rest stay below them.
        low, high, least = head[-1].score, head[0].score, min(judged)
        scale = (high - low or high) / (max(judged) - least or 1)
        blended = [
            dataclasses.replace(hit, score=(hit.score + low + (score - least) * scale) / 2)
            for hit, score in zip(head, judged, strict=True)
        ]
        return sorted(blended, key=lambda hit: -hit.score) + hits[_RERANKED:], ""

    async def _matching(self, space: Space, where: Filter) -> list[int]:
        return await self.run(lambda index: index.matching(index.locate(space)[0], where))

    async def _read_each(self, space: Space, where: Filter, read: Callable[..., list[T]]) -> list[T]:
        ids, found = await self._matching(space, where), []
        for at in range(0, len(ids), _WRITTEN_CHUNKS):
            found += await self.run(partial(read, sources=ids[at : at + _WRITTEN_CHUNKS]))
        return found


async def _embed(embedder: Embedder, texts: list[str], *, query: bool = False) -> Floats:
    """Returns vectors of length 1."""
    import numpy as np

    vectors = np.asarray(await embedder.embed(texts, query=query), np.float32)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
        raise ModelError(f"{embedder.name} did not give one vector of numbers for each text.")
    return normalised(vectors)


def _drop_caches(space: Space) -> None:
    # Without the module there are none, and numpy need not be loaded.
    if caches := sys.modules.get("kajitori.search.chunk_cache"):
        caches.forget(current_journal().database, space)


def _prepared(source: Source, chunks: Iterable[Chunk], title: str = "") -> Prepared:
    listed = [dataclasses.replace(chunk, text=mask(chunk.text)) for chunk in chunks]
    if len(listed) > MAX_SOURCE_CHUNKS:
        raise UsageError(
            f"{source.name} has over {MAX_SOURCE_CHUNKS:,} passages. Split it into smaller files."
        )
    return Prepared.of(source, listed, title, dates=True)


def _several(spaces: Spaces) -> list[Space]:
    return [spaces] if isinstance(spaces, Space) else list(dict.fromkeys(spaces))
