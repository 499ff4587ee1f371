"""The index in SQLite: terms in FTS5, and vectors as bytes that a shelf holds and numpy compares.

FTS5 only keeps the lists of where each term occurs. Its own BM25 counts over the whole table, which would let
one user's text move another's results, so `ranking` does the scoring.
"""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Sequence
from typing import Any

from kajitori.search.records import as_json

_MERGED_PAGES = 200
_AMONG = "IN (SELECT value FROM json_each(?))"
# Some SQLites end a JSON string at NUL, so backslashes are doubled, and a backslash and 0 stand for it.
_WITHOUT_NUL = r"replace(replace({}, '\\', '\u005c\u005c'), '\u0000', '\u005c0')"


class SQLite:
    word_chunk = "rowid"
    dimensions = "length(vector)"
    held_vector = "vector"

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        return self.db.execute(statement, values).lastrowid or 0

    def among(self, ids: Sequence[int]) -> tuple[str, Any]:
        return _AMONG, as_json(ids)

    def later(self, space: str, key: str) -> str:
        return f"{space} = ?1 AND {key} > ?2 ORDER BY {key}"

    def named(self, names: Sequence[str]) -> tuple[Any, ...]:
        if odd := [name for name in names if "\0" in name]:  # which JSON may not carry
            plain = as_json([name for name in names if "\0" not in name])
            return f"(s.name {_AMONG} OR s.name IN ({', '.join('?' * len(odd))}))", plain, *odd
        return f"s.name {_AMONG}", as_json(names)

    def has_field(self, key: str, choices: Sequence[str | float | None]) -> tuple[Any, ...]:
        fields, given = _WITHOUT_NUL.format("s.metadata"), _WITHOUT_NUL.format("?")
        test = f"m.atom IN (SELECT value FROM json_each({given}))"
        if None in choices:
            test += " OR m.type = 'null'"
        has = f"EXISTS (SELECT 1 FROM json_each({fields}) m WHERE m.key = ? AND ({test}))"
        return has, key.replace("\\", "\\\\").replace("\0", "\\0"), as_json(choices)

    def add_words(self, space: int, chunks: Sequence[tuple[int, str]]) -> None:
        rows = [(chunk, f" {words}".replace(" ", f" {space}x") if words else "") for chunk, words in chunks]
        self.db.executemany("INSERT INTO search_words (rowid, terms) VALUES (?, ?)", rows)

    def counts(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[str, tuple[int, int]]:
        counts: dict[str, tuple[int, int]] = {}
        query = "SELECT doc, cnt FROM search_counts WHERE term = ?"
        for term, space in itertools.product(terms, spaces):
            for holders, uses in self.db.execute(query, (f"{space}x{term}",)):
                before = counts.get(term, (0, 0))
                counts[term] = (before[0] + holders, before[1] + uses)
        return counts

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        query = "SELECT group_concat(doc) FROM search_places WHERE term = ?"
        return {
            (term, space): self.db.execute(query, (f"{space}x{term}",)).fetchone()[0] or ""
            for term, space in itertools.product(terms, spaces)
        }

    def merge(self, *, begin: bool) -> bool:
        """FTS5 drops removed terms when it rewrites its segments as one."""
        if begin:
            # A lone segment is never rewritten, and may hold the marks of removals, which spell their terms.
            self.db.execute("INSERT INTO search_words (rowid, terms) VALUES (0, 'x')")
            self.db.execute("DELETE FROM search_words WHERE rowid = 0")
            self.db.execute("SAVEPOINT flush")
            self.db.execute("RELEASE flush")
        before = self.db.total_changes
        pages = -_MERGED_PAGES if begin else _MERGED_PAGES
        self.db.execute("INSERT INTO search_words (search_words, rank) VALUES ('merge', ?)", (pages,))
        return self.db.total_changes - before > 1

    def add_vectors(self, model: str, vectors: Sequence[tuple[int, bytes]]) -> None:
        self.db.executemany(
            "INSERT OR IGNORE INTO search_vectors SELECT NULL, space, id, ?, ? FROM search_chunks WHERE id = ?",
            [(model, vector, chunk) for chunk, vector in vectors],
        )


def bare_terms(space: int, stored: str) -> str:
    """A row of `search_words` as it was given to `add_words`."""
    return stored.replace(f" {space}x", " ")[1:]
