"""This module gives chunks their vectors, a few at a time. Each vector is stored under its model's name."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from kajitori.core.errors import ModelError
from kajitori.journal.database import Database
from kajitori.search.dialects import dialect_of
from kajitori.search.index import Index, turn_of
from kajitori.search.records import Space

if TYPE_CHECKING:
    from kajitori.journal.database import Connection
    from kajitori.search.chunk_cache import Floats
    from kajitori.search.embedding import Embedder

Progress = Callable[[int, int], None]

_BATCH = 16
_LACKING = "c.space = ? AND NOT EXISTS (SELECT 1 FROM search_vectors WHERE chunk = c.id AND model = ?)"


async def embed(embedder: Embedder, texts: list[str], *, query: bool = False) -> Floats:
    """Returns vectors of length 1."""
    import numpy as np

    vectors = np.asarray(await embedder.embed(texts, query=query), np.float32)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
        raise ModelError(f"{embedder.name} did not give one vector of numbers for each text.")
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit


async def check_store(database: Database) -> None:
    """Raises `NoVectors` if the database is a PostgreSQL that lacks pgvector."""
    if not await database.submit(lambda db: dialect_of(db).has_vectors()):
        await database.submit(lambda db: dialect_of(db).enable_vectors(), "write", about="pgvector")


def count_pending(db: Connection, space: int, model: str) -> int:
    query = (
        "SELECT (SELECT count(*) FROM search_chunks WHERE space = ?1)"
        " - (SELECT count(*) FROM search_vectors WHERE space = ?1 AND model = ?2)"
    )
    return int(db.execute(query, (space, model)).fetchone()[0])


async def fill(
    database: Database,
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

    def lacking(below: int, count: int, db: Connection) -> list[tuple[int, str]]:
        rows = db.execute(
            "SELECT c.id, speaker, title, headings, text FROM search_chunks c "
            f"JOIN search_sources s ON s.id = c.source WHERE {_LACKING} AND c.id < ? ORDER BY c.id DESC LIMIT ?",
            (Index(db).locate(space)[0], embedder.name, below, count),
        )
        return [
            (chunk, passage(who, title, json.loads(above), text)) for chunk, who, title, above, text in rows
        ]

    def store(vectors: list[tuple[int, bytes]], db: Connection) -> None:
        dialect_of(db).add_vectors(embedder.name, vectors)

    below = 2**62
    while pending > 0 and time.monotonic() < deadline:
        if not (batch := await database.submit(partial(lacking, below, min(pending, _BATCH)))):
            return
        chunks, texts = zip(*batch, strict=True)
        vectors = packed(await embed(embedder, list(texts)))
        made = list(zip(chunks, vectors, strict=True))
        await database.submit(partial(store, made), "write", about=turn_of(space))
        below = chunks[-1]
        pending -= len(batch)
        if on_batch:
            on_batch(len(batch))


def keep_only(db: Connection, space: int, model: str) -> None:
    """Drops the vectors of other models. Two ranges of the index, where `!=` would go through all of it."""
    _drop(db, space, "model < ?2", model)
    _drop(db, space, "model > ?2", model)


def drop_misfits(db: Connection, space: int, model: str, dimensions: int) -> None:
    """Drops the vectors of another length. An endpoint may begin to serve another model under the old name."""
    _drop(db, space, f"model = ?2 AND {dialect_of(db).dimensions} != {dimensions:d}", model)


def passage(speaker: str, title: str, headings: Sequence[str], text: str) -> str:
    """Returns a chunk as a model reads it."""
    heading = " > ".join(filter(None, (title, *headings)))
    return "\n".join(filter(None, (heading, f"{speaker}: {text}" if speaker else text))) or "."


def _drop(db: Connection, space: int, condition: str, model: str) -> None:
    if db.execute(f"DELETE FROM search_vectors WHERE space = ?1 AND {condition}", (space, model)).rowcount:
        Index(db).renew(space)
