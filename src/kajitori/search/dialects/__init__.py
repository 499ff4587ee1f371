"""This package says what SQLite and PostgreSQL do differently for the index. All its other SQL is written once."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kajitori.search.dialects.postgres import Postgres
from kajitori.search.dialects.sqlite import SQLite

if TYPE_CHECKING:
    from kajitori.journal.database import Connection


class Dialect(Protocol):
    """A test is a piece of SQL followed by its parameters. In it, `s` is a row of `search_sources`."""

    at_once: int
    """How many chunks to remove in one statement."""
    run: str
    """The `run` in a source's metadata, as it is indexed."""
    dimensions: str
    """A vector's length, as SQL on `search_vectors`."""
    held_vector: str
    """What a cache keeps of a vector, as SQL on `search_vectors`."""

    def insert(self, statement: str, values: Sequence[Any]) -> int:
        """Returns the id of the new row."""

    def among(self, ids: Sequence[int]) -> tuple[str, Any]:
        """Returns a test that goes after a column of ids."""

    def later(self, space: str, key: str) -> str:
        """Returns the end of a WHERE and an ORDER BY, for the rows of space `?1` whose key is over `?2`, by key."""

    def named(self, names: Sequence[str]) -> tuple[Any, ...]:
        """Returns a test that the source has one of the names."""

    def has_field(self, key: str, choices: Sequence[str | float | None]) -> tuple[Any, ...]:
        """Returns a test that the source's metadata has one of the values under the key. True equals 1."""

    def add_words(self, space: int, chunks: Sequence[tuple[int, str]]) -> None:
        """Stores the words of chunks, each given as its id and its terms with spaces between."""

    def counts(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[str, tuple[int, int]]:
        """Returns how many chunks hold each term that these spaces have, and its uses in all."""

    def places(self, spaces: Sequence[int], terms: Sequence[str]) -> dict[tuple[str, int], str]:
        """Returns the ids of chunks by term and space, with commas between, one for each use."""

    def drop_words(self, chunks: Sequence[int]) -> None: ...

    def add_vectors(self, model: str, vectors: Sequence[tuple[int, bytes]]) -> None:
        """Stores vectors by chunk. One that has been forgotten, or embedded by another process, is passed over."""

    def distances(self, space: int, model: str, query: Sequence[float]) -> bytes:
        """Compares the query with the vectors that no `ChunkCache` holds, as pairs of an id and a distance."""

    def has_vectors(self) -> bool: ...

    def enable_vectors(self) -> None:
        """Makes the database ready for vectors, or raises `NoVectors`."""


def dialect_of(connection: Connection | sqlite3.Connection) -> Dialect:
    return SQLite(connection) if isinstance(connection, sqlite3.Connection) else Postgres(connection)
