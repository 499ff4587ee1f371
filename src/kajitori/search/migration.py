"""This module moves the search index from SQLite to PostgreSQL as it is, so that nothing is embedded again."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kajitori.search.dialects import Postgres, repeated, stored
from kajitori.search.index import COLUMNS

if TYPE_CHECKING:
    from kajitori.journal.database import Connection

Row = tuple[Any, ...]

_BATCH = 500


def copy_index(sqlite_connection: sqlite3.Connection, postgres_connection: Connection) -> None:
    """Copies the index into empty tables, a few hundred rows at a time. The transactions on both sides are the
    caller's.

    If there are vectors and the server has no pgvector, it raises `JournalError` before copying anything.
    """
    source, target = sqlite_connection, postgres_connection
    postgres = Postgres(target)

    def batches(query: str) -> Iterator[list[Row]]:
        cursor = source.execute(query)
        while rows := cursor.fetchmany(_BATCH):
            yield rows

    def copy(table: str, columns: str, query: str, converted: Callable[[Row], Row] = tuple) -> None:
        marks = ", ".join("?" for _ in columns.split(","))
        for rows in batches(query):
            target.executemany(f"INSERT INTO {table} ({columns}) VALUES ({marks})", [*map(converted, rows)])

    if source.execute("SELECT 1 FROM search_vectors LIMIT 1").fetchone():
        postgres.enable_vectors()
    for table, columns in COLUMNS.items():
        converted = _with_booleans if table == "search_chunks" else tuple
        copy(table, f"id, {columns}", f"SELECT id, {columns} FROM {table}", converted)
    copy(
        "search_vectors",
        "n, space, chunk, model, dimensions, vector",
        "SELECT n, space, chunk, model, length(vector), vector FROM search_vectors",
        lambda row: (*row[:-1], stored(row[-1])),
    )
    words = f"SELECT chunk, group_concat({repeated('term', ' ')}, ' ') FROM search_words WHERE block = ? GROUP BY chunk"
    for block, space in source.execute("SELECT id, space FROM search_blocks").fetchall():
        postgres.add_words(space, source.execute(words, (block,)).fetchall())
    # Past the ids of what was removed too, since an id is never used again.
    for table, key in {**dict.fromkeys(COLUMNS, "id"), "search_vectors": "n"}.items():
        for (last,) in source.execute("SELECT seq FROM sqlite_sequence WHERE name = ? AND seq > 0", (table,)):
            target.execute("SELECT setval(pg_get_serial_sequence(?, ?), ?)", (table, key, last))


def _with_booleans(chunk: Row) -> Row:
    number, space, source, previous, length, asks, timed, *rest = chunk
    return (number, space, source, previous, length, bool(asks), bool(timed), *rest)
