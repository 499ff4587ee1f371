"""This module reads what runs have spent. Before an event is erased, its usage is copied to `spent`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import Any

from pydantic_core import from_json

from kajitori.core.events import Event, new_event
from kajitori.core.text import dump
from kajitori.core.usage import Usage
from kajitori.core.users import within
from kajitori.journal import rows
from kajitori.journal.database import Connection, Database

KINDS = ("model.finished", "model.failed", "compaction", "summary", "charge", "erased")
"""These kinds of event may have a `usage`."""

_RUNS = 500  # read at a time
_ROWS = 25  # decoded before the loop's other tasks have a turn
_TEXT = "CAST(payload AS TEXT)"
_SPENT = f"CASE WHEN json_valid({_TEXT}) THEN json_extract({_TEXT}, '$.model', '$.usage') ELSE payload END"
# PostgreSQL's JSON refuses NUL and NaN, which a reply may hold in the parts that are not wanted here.
_SPENT_ON_POSTGRES = r"""(
    SELECT CAST(json_build_array(data -> 'model', data -> 'usage') AS TEXT) FROM CAST(regexp_replace(
        replace(convert_from(payload, 'UTF8'), '\u0000', '\u0020'),
        '([:,[])(NaN|-?Infinity)(?=[],}])', '\1null', 'g'
    ) AS json) AS data
)"""


def keep(connection: Connection, n: int, events: Iterable[Event]) -> None:
    """Saves the usage in events of the run with this number. Doing it twice changes nothing."""
    kept = []
    for event in events:
        if event.kind in KINDS and "usage" in event.data:
            data: Mapping[str, Any] = event.data
            names = ("model", "usage", "reason") if event.kind == "charge" else ("model", "usage")
            figures = dump({name: data[name] for name in names if name in data}).decode()
            kept.append((rows.span(n, event.seq)[0], event.time, event.kind, figures))
    if kept:
        connection.executemany("INSERT INTO spent VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", kept)


def of_deleted(connection: Connection, row: rows.RunRow) -> list[Event]:
    """Returns a deleted run as a beginning and its spending, or nothing if it spent nothing."""
    query = "SELECT id, kind, time, data FROM spent WHERE id > ? AND id <= ? ORDER BY id"
    spent = [
        new_event(row.id, number & rows.LAST_SEQ, kind, "", time, from_json(data))
        for number, kind, time, data in connection.execute(query, rows.span(row.n)).fetchall()
    ]
    if not spent:
        return []
    agent = connection.execute("SELECT agent FROM remains WHERE run = ?", (row.n,)).fetchone()
    created: Any = {"name": agent[0] if agent else "", "parent": row.parent, "deleted": True}
    return [new_event(row.id, 1, "run.created", "", row.created, created), *spent]


async def since(
    database: Database, moment: float, user: str | None = None
) -> AsyncIterator[tuple[float, str, str, Usage]]:
    """Yields the time, agent, model and usage of each call, summary and charge, or a user's and their end users'."""
    first: int | None = 0
    while first is not None:
        found, first = await database.scan(partial(_page, database, moment, user, first))
        for count, (time, agent, kind, extracted) in enumerate(found, 1):
            if not count % _ROWS:
                await asyncio.sleep(0)
            data = from_json(extracted or "{}")  # the whole payload, if it has a NaN that SQLite cannot read
            model, usage = data if isinstance(data, list) else (data.get("model"), data.get("usage"))
            if usage is not None:
                yield time, agent, model or "", Usage(**{**usage, "steps": int(kind == "model.finished")})


def _page(
    database: Database, moment: float, user: str | None, first: int, connection: Connection
) -> tuple[list[Any], int | None]:
    """Reads some runs' usage in one statement, so that a run which is being deleted counts exactly once."""
    theirs, names = ("true", ()) if user is None else within(user)
    tag = None if user is None else rows.user_tag(database.key, user)
    query = f"""
        SELECT time, name, kind, {_SPENT_ON_POSTGRES if connection.is_postgres else _SPENT}
        FROM runs CROSS JOIN events
        WHERE n >= ? AND n < ? AND NOT erased AND {theirs} AND time >= ?
            AND events.id > n << 32 AND events.id < (n + 1) << 32
            AND kind IN ({", ".join(f"'{kind}'" for kind in KINDS)}) AND payload IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM spent WHERE spent.id = events.id)
        UNION ALL
        SELECT time, coalesce(name, agent), kind, data
        FROM spent JOIN runs ON n = spent.id >> 32 LEFT JOIN remains ON run = n
        WHERE spent.id > ? AND spent.id < ? AND ({theirs} OR owner = ? OR holder = ?) AND time >= ?
    """
    beyond = first + _RUNS
    ids = rows.span(first)[0], rows.span(beyond)[0]
    found = connection.execute(query, (first, beyond, *names, moment, *ids, *names, tag, tag, moment))
    spent = found.fetchall()
    return spent, connection.execute("SELECT min(n) FROM runs WHERE n >= ?", (beyond,)).fetchone()[0]
