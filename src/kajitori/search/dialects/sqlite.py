"""This module keeps the index in SQLite: a row for each term of each chunk, and vectors as bytes that numpy
compares."""

from __future__ import annotations

import itertools
import sqlite3
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kajitori.search.records import as_json

_BLOCK_TERMS = 50_000  # so many stay in SQLite's cache
_WORDS = "FROM search_blocks b CROSS JOIN search_words ON block = b.id WHERE space = ? AND term = ?"
_AMONG = "IN (SELECT value FROM json_each(?))"
# Some SQLites end a JSON string at NUL, so backslashes are doubled, and a backslash and 0 stand for it.
_WITHOUT_NUL = r"replace(replace({}, '\\', '\u005c\u005c'), '\u0000', '\u005c0')"


class SQLite:
    at_once = 4
    run = "json_extract(metadata, '$.run')"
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
        query = "SELECT id, size FROM search_blocks WHERE space = ? ORDER BY id DESC LIMIT 1"
        for chunk, words in chunks:
            block, size = self.db.execute(query, (space,)).fetchone() or (0, _BLOCK_TERMS)
            if size >= _BLOCK_TERMS:
                block = self.insert("INSERT INTO search_blocks (space, size) VALUES (?, 0)", (space,))
            uses = Counter(words.split())
            self.db.execute("UPDATE search_blocks SET size = size + ? WHERE id = ?", (len(uses), block))
            self.db.execute("INSERT INTO search_terms VALUES (?, ?, ?)", (chunk, block, " ".join(uses)))
            self.db.execute(
                "INSERT INTO search_words SELECT ?, key, ?, value FROM json_each(?)",
                (block, chunk, as_json(uses)),
            )

    def counts(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[str, tuple[int, int]]:
        counts: dict[str, tuple[int, int]] = {}
        for term, space in itertools.product(terms, spaces):
            holders, uses = self.db.execute(f"SELECT count(*), sum(uses) {_WORDS}", (space, term)).fetchone()
            if holders:
                before = counts.get(term, (0, 0))
                counts[term] = (before[0] + holders, before[1] + uses)
        return counts

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        query = f"SELECT group_concat({repeated('chunk', ',')}) {_WORDS}"
        return {
            (term, space): self.db.execute(query, (space, term)).fetchone()[0] or ""
            for term, space in itertools.product(terms, spaces)
        }

    def drop_words(self, chunks: Sequence[int]) -> None:
        query = f"SELECT chunk, block, terms FROM search_terms WHERE chunk {_AMONG}"
        for chunk, block, terms in self.db.execute(query, (as_json(chunks),)).fetchall():
            self.db.execute(
                f"DELETE FROM search_words WHERE block = ? AND term {_AMONG} AND chunk = ?",
                (block, as_json(terms.split()), chunk),
            )
            self.db.execute("DELETE FROM search_terms WHERE chunk = ?", (chunk,))
            self.db.execute(
                "DELETE FROM search_blocks WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM search_words WHERE block = ?1)",
                (block,),
            )

    def add_vectors(self, model: str, vectors: Sequence[tuple[int, bytes]]) -> None:
        self.db.executemany(
            "INSERT OR IGNORE INTO search_vectors SELECT NULL, space, id, ?, ? FROM search_chunks WHERE id = ?",
            [(model, vector, chunk) for chunk, vector in vectors],
        )

    def distances(self, space: int, model: str, query: Sequence[float]) -> bytes:
        return b""  # every vector is held in memory

    def has_vectors(self) -> bool:
        return True

    def enable_vectors(self) -> None:
        pass


def repeated(column: str, separator: str) -> str:
    """Returns SQL on `search_words` for the column once for each use."""
    others = f"replace(hex(zeroblob(uses - 1)), '00', '{separator}' || {column})"
    return f"CASE uses WHEN 1 THEN {column} ELSE {column} || {others} END"
