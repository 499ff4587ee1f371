"""This module keeps the index in PostgreSQL: a row for each term of each chunk, and vectors that pgvector compares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import JournalError
from kajitori.search.records import as_json

if TYPE_CHECKING:
    from kajitori.journal.database import Connection

MAX_DIMENSIONS = 16_000  # pgvector's limit

_WORDS = "FROM search_words WHERE space = ANY(CAST(? AS bigint[])) AND term = ANY(CAST(? AS text[]))"


class NoVectors(JournalError):
    """The database cannot hold the vectors. Words are searched all the same."""


class Postgres:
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
        query = f"SELECT term, count(*), sum(uses) {_WORDS} GROUP BY term"
        rows = self.db.execute(query, (list(spaces), list(terms)))
        return {term: (holders, uses) for term, holders, uses in rows}

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        each_use = "repeat(chunk || ',', uses - 1) || chunk"
        query = f"SELECT term, space, string_agg({each_use}, ',') {_WORDS} GROUP BY space, term"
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
        """Takes up pgvector if it has been installed since the tables were made."""
        (reason,) = self.db.execute("SELECT search_enable_vectors()").fetchone()
        if reason is not None:
            raise NoVectors(
                f"PostgreSQL cannot hold vectors: {reason}. Install pgvector on the server, and have an "
                "administrator run `CREATE EXTENSION vector` in this database."
            )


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
