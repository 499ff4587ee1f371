"""The word index: chunks in SQLite, ranked by FTS5's BM25."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass

from kajitori.core.errors import UsageError
from kajitori.core.text import mend
from kajitori.search.chunks import Chunk
from kajitori.search.words import query_terms, rarity, terms

MAX_QUERY_CHARS = 2_000
# Ranking costs time for each chunk that has a term, and the commonest terms say the least.
_POSTINGS = 20_000
_ALWAYS_KEPT = 3

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS search_chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT NOT NULL,"
    " text TEXT NOT NULL, title TEXT NOT NULL, headings TEXT NOT NULL, place TEXT NOT NULL,"
    " kinds TEXT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS search_chunks_source ON search_chunks (source)",
    # The terms arrive ready-made, so the tokenizer has only to split at spaces.
    "CREATE VIRTUAL TABLE IF NOT EXISTS search_words USING fts5(title, headings, text, tokenize = ascii)",
    "CREATE VIRTUAL TABLE IF NOT EXISTS search_counts USING fts5vocab(search_words, row)",
)
_SEARCH = """
    SELECT id, source, score, text, title, headings, place, kinds FROM (
        SELECT rowid AS id, -bm25(search_words, 1.0, 2.0, 1.0) AS score FROM search_words
        WHERE search_words MATCH ? ORDER BY score DESC, id LIMIT ?
    ) JOIN search_chunks USING (id) ORDER BY score DESC, source, id
"""


@dataclass(frozen=True, slots=True)
class Hit:
    """`id` is the chunk's row in `search_chunks` and is never used again, so a vector can be keyed by it."""

    id: int
    source: str
    score: float
    chunk: Chunk


@dataclass(frozen=True, slots=True)
class Found:
    """The hits, best first, and how much each term of the query weighs. A term that no chunk has is absent."""

    hits: list[Hit]
    weights: dict[str, float]


class WordIndex:
    """Tables named `search_*` in the caller's database. Transactions and threads are the caller's too."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def create(self) -> None:
        for statement in _SCHEMA:
            self._db.execute(statement)

    def replace(self, source: str, chunks: Iterable[Chunk], *, name: str = "") -> None:
        """Make these the source's only chunks. The words of `name` count as part of each one's title."""
        self.remove(source)
        for chunk in chunks:
            fields = (chunk.text, chunk.title, json.dumps(chunk.headings), chunk.place, chunk.kinds)
            row = self._db.execute(
                "INSERT INTO search_chunks VALUES (NULL, ?, ?, ?, ?, ?, ?)", (source, *map(mend, fields))
            ).lastrowid
            title = dict.fromkeys(terms(f"{chunk.title} {name}"))
            columns = (title, terms(" ".join(chunk.headings)), terms(chunk.text))
            self._db.execute(
                "INSERT INTO search_words (rowid, title, headings, text) VALUES (?, ?, ?, ?)",
                (row, *map(" ".join, columns)),
            )

    def remove(self, source: str) -> None:
        self._db.execute(
            "DELETE FROM search_words WHERE rowid IN (SELECT id FROM search_chunks WHERE source = ?)",
            (source,),
        )
        self._db.execute("DELETE FROM search_chunks WHERE source = ?", (source,))

    def search(self, query: str, limit: int) -> Found:
        """The chunks that have any of the query's terms. Nothing in a query is syntax."""
        check_query(query)
        holders = {
            term: count
            for term in query_terms(query)
            for (count,) in self._db.execute("SELECT doc FROM search_counts WHERE term = ?", (term,))
        }
        if not holders:
            return Found([], {})
        kept: list[str] = []
        postings = 0
        for term in sorted(holders, key=holders.__getitem__):
            postings += holders[term]
            if postings > _POSTINGS and len(kept) >= _ALWAYS_KEPT:
                break
            kept.append(f'"{term}"')
        hits = [
            Hit(row, source, score, Chunk(text, title, tuple(json.loads(headings)), place, kinds))
            for row, source, score, text, title, headings, place, kinds in self._db.execute(
                _SEARCH, (" OR ".join(kept), limit)
            )
        ]
        (total,) = self._db.execute("SELECT count(*) FROM search_chunks").fetchone()
        return Found(hits, {term: rarity(count, total) for term, count in holders.items()})


def check_query(query: str) -> None:
    if len(query) > MAX_QUERY_CHARS:
        raise UsageError(f"A query may have {MAX_QUERY_CHARS:,} characters at most. Use a few key words.")
