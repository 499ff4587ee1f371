"""This module asks the journal's tables what the server needs, where folding whole runs would be too slow."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from pydantic_core import from_json

from kajitori.core.events import Pause
from kajitori.core.text import mend
from kajitori.core.users import within
from kajitori.journal import outbox, rows
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow

_NEW_FORK_SECONDS = 5
_OF_THE_RUN = "events.id > runs.n << 32 AND events.id < (runs.n + 1) << 32"
_ROW = ", ".join(field.name for field in fields(RunRow))


async def page(
    limit: int, before: RunRow | None = None, *, holder: str | None = None, **equal: str | None
) -> list[RunRow]:
    """Returns top-level runs whose columns equal the values that are not None, newest first.

    With a `holder`, it returns only that user's and their end users'.
    """
    wanted = {column: mend(value) for column, value in equal.items() if value is not None}
    theirs, names = _within(holder)
    where = theirs + "".join(f" AND {column} = ?" for column in wanted)
    query = f"parent IS NULL AND NOT erased AND {where} AND (created, n) < (?, ?) ORDER BY created DESC, n DESC LIMIT ?"
    start = (before.created, before.n) if before else (float("inf"), 0)
    values = (*names, *wanted.values(), *start, limit)
    return await current_journal().database.scan(lambda db: rows.select(db, query, *values))


async def made_since(prefix: str, since: float) -> list[RunRow]:
    """Returns the runs whose ids start so, newest first."""
    query = "id > ? AND id < ? AND created > ? ORDER BY n DESC"
    return await current_journal().database.submit(
        lambda db: rows.select(db, query, prefix, f"{prefix}~", since)
    )


async def unfinished(prefix: str) -> dict[str, int]:
    """Returns the last sequence number of each run whose id starts so and has not ended or failed, oldest first.

    It leaves out those of the fleet, and a fork so new that the request which made it is about to set it to work.
    """
    journal = current_journal()
    in_fleet = "EXISTS (SELECT 1 FROM outbox WHERE run = runs.id)" if journal.database.has_fleet else "false"
    where = f"""
        id >= ? AND id < ? AND status IN ('queued', 'running', 'paused', 'stopped')
        AND NOT imported AND NOT {in_fleet} AND (base IS NULL OR status != 'queued' OR created < ?)
    """
    return await journal.last_seqs(where, prefix, f"{prefix}~", time.time() - _NEW_FORK_SECONDS)


async def due_in_fleet(prefix: str, user: str) -> set[str]:
    """Returns the user's and their end users' runs whose id starts so, and which a worker has or is about to."""
    if not current_journal().database.has_fleet:
        return set()
    theirs, names = within(user)
    query = f"""
        SELECT id FROM runs JOIN outbox ON outbox.run = runs.id WHERE id >= ? AND id < ? AND {theirs}
            AND status NOT IN ('completed', 'cancelled') AND parent IS NULL AND {outbox.PENDING}
    """
    return {id for (id,) in await _scan(query, (prefix, f"{prefix}~", *names))}


async def decided_in(pause_id: str) -> str | None:
    """Returns the run that has been given an answer to this pause, if one has."""
    query = "SELECT runs.id FROM inbox JOIN runs ON run = runs.n WHERE inbox.id = ? AND kind = 'decision'"
    return next((run for (run,) in await _scan(query, (mend(pause_id),))), None)


async def open_pauses(user: str | None, containing: str = "") -> list[tuple[RunRow, Pause]]:
    """Returns each unanswered pause with its top-level run, oldest first, even while that acts on another answer.

    `containing` passes over the runs whose pauses do not have that text, which spares reading them all.
    """
    theirs, names = _within(user)
    query = f"""
        SELECT * FROM (
            SELECT {_ROW}, (
                SELECT payload FROM events WHERE {_OF_THE_RUN} AND kind = 'run.paused' ORDER BY id DESC LIMIT 1
            ) AS pauses
            FROM runs WHERE status IN ('paused', 'running') AND parent IS NULL AND NOT erased AND {theirs}
        ) AS paused WHERE instr(pauses, ?) > 0 ORDER BY n
    """
    paused = await _scan(query, (*names, mend(containing or "{").encode()))
    answered = {id for (id,) in await _scan("SELECT id FROM inbox WHERE kind = 'decision'")}
    return [
        (RunRow(*row), Pause(**pause))
        for *row, payload in paused
        for pause in from_json(payload)["pauses"]
        if pause["id"] not in answered
    ]


def _within(holder: str | None) -> tuple[str, Sequence[str]]:
    return ("true", ()) if holder is None else within(mend(holder))


async def _scan(query: str, values: Sequence[Any] = ()) -> list[Any]:
    return await current_journal().database.scan(lambda db: db.execute(query, values).fetchall())
