"""This module says what SQLite and PostgreSQL do differently for the index. All its other SQL is written once.

Both keep a row for each term of each chunk. SQLite's vectors are bytes that numpy compares, and pgvector compares
PostgreSQL's. A test is a piece of SQL followed by its parameters. In it, `s` is a row of `search_sources`.
"""

from __future__ import annotations

import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import JournalError
from kajitori.search.records import as_json

if TYPE_CHECKING:
    from kajitori.journal.database import Connection

MAX_DIMENSIONS = 16_000  # pgvector's limit
_POSTGRES_WORDS = "FROM search_words WHERE space = ANY(CAST(? AS bigint[])) AND term = ANY(CAST(? AS text[]))"

_BLOCK_TERMS = 50_000  # so many stay in SQLite's cache
_SQLITE_WORDS = "FROM search_blocks b CROSS JOIN search_words ON block = b.id WHERE space = ? AND term = ?"
_AMONG = "IN (SELECT value FROM json_each(?))"
# Some SQLites end a JSON string at NUL, so backslashes are doubled, and a backslash and 0 stand for it.
_WITHOUT_NUL = r"replace(replace({}, '\\', '\u005c\u005c'), '\u0000', '\u005c0')"


class NoVectors(JournalError):
    """The database cannot hold the vectors. Words are searched all the same."""


def dialect_of(connection: Connection | sqlite3.Connection) -> SQLite | Postgres:
    return SQLite(connection) if isinstance(connection, sqlite3.Connection) else Postgres(connection)


class SQLite:
    at_once = 4  # chunks to remove in one statement
    run = "json_extract(metadata, '$.run')"  # the `run` in a source's metadata, as it is indexed
    dimensions = "length(vector)"  # as SQL on `search_vectors`
    held_vector = "vector"  # what a cache keeps of a vector, likewise

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        """Returns the id of the new row."""
        return self.db.execute(statement, values).lastrowid or 0

    def among(self, ids: Sequence[int]) -> tuple[str, Any]:
        """Returns a test that goes after a column of ids."""
        return _AMONG, as_json(ids)

    def later(self, space: str, key: str) -> str:
        """Returns the end of a WHERE and an ORDER BY, for the rows of space `?1` whose key is over `?2`, by key."""
        return f"{space} = ?1 AND {key} > ?2 ORDER BY {key}"

    def named(self, names: Sequence[str]) -> tuple[Any, ...]:
        """Returns a test that the source has one of the names."""
        if odd := [name for name in names if "\0" in name]:  # which JSON may not carry
            plain = as_json([name for name in names if "\0" not in name])
            return f"(s.name {_AMONG} OR s.name IN ({', '.join('?' * len(odd))}))", plain, *odd
        return f"s.name {_AMONG}", as_json(names)

    def has_field(self, key: str, choices: Sequence[str | float | None]) -> tuple[Any, ...]:
        """Returns a test that the source's metadata has one of the values under the key. True equals 1."""
        fields, given = _WITHOUT_NUL.format("s.metadata"), _WITHOUT_NUL.format("?")
        test = f"m.atom IN (SELECT value FROM json_each({given}))"
        if None in choices:
            test += " OR m.type = 'null'"
        has = f"EXISTS (SELECT 1 FROM json_each({fields}) m WHERE m.key = ? AND ({test}))"
        return has, key.replace("\\", "\\\\").replace("\0", "\\0"), as_json(choices)

    def add_words(self, space: int, chunks: Sequence[tuple[int, str]]) -> None:
        """Stores the words of chunks, each given as its id and its terms with spaces between."""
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
        """Returns how many chunks hold each term that these spaces have, and its uses in all."""
        counts: dict[str, tuple[int, int]] = {}
        for term, space in itertools.product(terms, spaces):
            holders, uses = self.db.execute(
                f"SELECT count(*), sum(uses) {_SQLITE_WORDS}", (space, term)
            ).fetchone()
            if holders:
                before = counts.get(term, (0, 0))
                counts[term] = (before[0] + holders, before[1] + uses)
        return counts

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        """Returns the ids of chunks by term and space, with commas between, one for each use."""
        query = f"SELECT group_concat({repeated('chunk', ',')}) {_SQLITE_WORDS}"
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
        """Stores vectors by chunk. One that has been forgotten, or embedded by another process, is passed over."""
        self.db.executemany(
            "INSERT OR IGNORE INTO search_vectors SELECT NULL, space, id, ?, ? FROM search_chunks WHERE id = ?",
            [(model, vector, chunk) for chunk, vector in vectors],
        )

    def distances(self, space: int, model: str, query: Sequence[float]) -> bytes:
        """Compares the query with the vectors that no `ChunkCache` holds, as pairs of an id and a distance."""
        return b""  # every vector is held in memory

    def has_vectors(self) -> bool:
        return True

    def enable_vectors(self) -> None:
        """Does nothing, since SQLite is always ready for vectors."""


class Postgres:
    """`Postgres` has the members of `SQLite`, which describes them."""

    at_once = 500
    run = """substring(metadata, '"run":"([^"]{1,128})"')"""
    dimensions = "dimensions"
    held_vector = "NULL"

    def __init__(self, connection: Connection) -> None:
        self.db = connection

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        return int(self.db.execute(f"{statement} RETURNING id", values).fetchone()[0])

    def among(self, ids: Sequence[int]) -> tuple[str, Any]:
        return "= ANY(CAST(? AS bigint[]))", list(ids)

    def later(self, space: str, key: str) -> str:
        # Given an equality, the planner would walk the primary key through every newer row of other spaces.
        return f"({space}, {key}) > (?1, ?2) AND {space} <= ?1 ORDER BY {space}, {key}"

    def named(self, names: Sequence[str]) -> tuple[Any, ...]:
        test = "substr(s.name, 1, 400) = substr(wanted, 1, 400) AND s.name = wanted"  # as it is indexed
        return f"EXISTS (SELECT 1 FROM unnest(CAST(? AS text[])) wanted WHERE {test})", list(names)

    def has_field(self, key: str, choices: Sequence[str | float | None]) -> tuple[Any, ...]:
        alike = [kind(choice) for choice in choices if choice in (0, 1) for kind in (bool, int)]
        value = "search_json(s.metadata) -> (search_json(?) ->> 0)"
        test = f"({value}) IN (SELECT jsonb_array_elements(search_json(?)))"
        return test, as_json([key]), as_json([*choices, *alike])

    def add_words(self, space: int, chunks: Sequence[tuple[int, str]]) -> None:
        self.db.execute(
            "INSERT INTO search_words (space, chunk, term, uses) SELECT ?, chunk, term, count(*) "
            "FROM unnest(CAST(? AS bigint[]), CAST(? AS text[])) given (chunk, terms), "
            "unnest(string_to_array(terms, ' ')) term GROUP BY term, chunk",
            (space, [chunk for chunk, _ in chunks], [words for _, words in chunks]),
        )

    def counts(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[str, tuple[int, int]]:
        query = f"SELECT term, count(*), sum(uses) {_POSTGRES_WORDS} GROUP BY term"
        rows = self.db.execute(query, (list(spaces), list(terms)))
        return {term: (holders, uses) for term, holders, uses in rows}

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        each_use = "repeat(chunk || ',', uses - 1) || chunk"
        query = f"SELECT term, space, string_agg({each_use}, ',') {_POSTGRES_WORDS} GROUP BY space, term"
        rows = self.db.execute(query, (list(spaces), list(terms)))
        return {(term, space): ids for term, space, ids in rows}

    def drop_words(self, chunks: Sequence[int]) -> None:
        among, ids = self.among(chunks)
        self.db.execute(f"DELETE FROM search_words WHERE chunk {among}", (ids,))

    def add_vectors(self, model: str, vectors: Sequence[tuple[int, bytes]]) -> None:
        self.db.executemany(
            "INSERT INTO search_vectors (space, chunk, model, dimensions, vector) "
            "SELECT space, id, ?, ?, ? FROM search_chunks WHERE id = ? ON CONFLICT DO NOTHING",
            [(model, len(vector), stored(vector), chunk) for chunk, vector in vectors],
        )

    def distances(self, space: int, model: str, query: Sequence[float]) -> bytes:
        """Returns each chunk's id and its exact cosine distance from the query, as eight big-endian bytes each.

        Ranking scales by the mean and the best of them all, so the nearest few would not do.
        """
        home = "SELECT CAST(CAST(extnamespace AS regnamespace) AS text) FROM pg_extension WHERE extname = ?"
        (schema,) = self.db.execute(home, ("vector",)).fetchone()
        # As a subquery, the query's vector is read once and not for each row.
        distance = f"{schema}.cosine_distance(vector, (SELECT CAST(? AS {schema}.vector)))"
        (found,) = self.db.execute(
            f"SELECT string_agg(int8send(chunk) || float8send({distance}), '') FROM search_vectors "
            "WHERE space = ? AND model = ? AND dimensions = ?",
            (_written(query), space, model, len(query)),
        ).fetchone()
        return bytes(found or b"")

    def has_vectors(self) -> bool:
        query = "SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass('search_vectors') AND attname = ?"
        return self.db.execute(query, ("vector",)).fetchone() is not None

    def enable_vectors(self) -> None:
        """Takes up pgvector if it has been installed since the tables were made, or raises `NoVectors`."""
        (reason,) = self.db.execute("SELECT search_enable_vectors()").fetchone()
        if reason is not None:
            raise NoVectors(
                f"PostgreSQL cannot hold vectors: {reason}. Install pgvector on the server, and have an "
                "administrator run `CREATE EXTENSION vector` in this database."
            )


def repeated(column: str, separator: str) -> str:
    """Returns SQL on `search_words` for the column once for each use."""
    others = f"replace(hex(zeroblob(uses - 1)), '00', '{separator}' || {column})"
    return f"CASE uses WHEN 1 THEN {column} ELSE {column} || {others} END"


def stored(vector: bytes) -> str:
    """Returns the very numbers that SQLite keeps, so that both rank alike."""
    if len(vector) > MAX_DIMENSIONS:
        raise NoVectors(
            f"pgvector holds up to {MAX_DIMENSIONS:,} dimensions, and the embedding model gives "
            f"{len(vector):,}. Choose another model."
        )
    return _written(memoryview(vector).cast("b"))


def _written(numbers: Iterable[float]) -> str:
    return f"[{','.join(map(str, numbers))}]"
