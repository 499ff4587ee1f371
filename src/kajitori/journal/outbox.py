"""This module writes what is asked of the fleet, in the transaction of the run or the command that asks it.

The functions that take a connection are for PostgreSQL alone. `kajitori.fleet` reads what they write.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from pydantic_core import from_json

from kajitori.core import paths
from kajitori.core.errors import UsageError
from kajitori.core.events import overridden
from kajitori.core.text import dump
from kajitori.journal import rows
from kajitori.journal.database import Connection

DEFAULT_QUEUE = "kajitori"
_MAX_QUEUE = 200
_HEAD_START = 2.0  # seconds that workers leave a submitter to tell Temporal itself

PENDING = (
    "(outbox.halt IS NULL AND (outbox.asked > outbox.served OR coalesce(outbox.wake_at <= now(), false)))"
)
"""A worker has yet to look at the run, or to bring it to rest."""

AT_WORK = f"""(
    EXISTS (SELECT 1 FROM leases WHERE leases.name = runs.id AND leases.until >= clock_timestamp())
    OR (runs.status NOT IN ('completed', 'cancelled')
        AND EXISTS (SELECT 1 FROM outbox WHERE outbox.run = runs.id AND {PENDING}))
)"""

_ASK = "asked = outbox.asked + 1, asked_at = now()"


class Route(NamedTuple):
    queue: str
    urgent: bool = False


def fleet_queue() -> str | None:
    """Returns the task queue that this process submits runs to, or None if it executes them itself."""
    # The workers have the journal that the environment names, and would find no run of another.
    if not (
        os.environ.get("TEMPORAL_ADDRESS", "").strip() and paths.journal_location() == paths.default_url()
    ):
        return None
    return checked_queue(
        os.environ.get("TEMPORAL_TASK_QUEUE", "").strip() or DEFAULT_QUEUE, "TEMPORAL_TASK_QUEUE"
    )


def checked_queue(queue: str, what: str) -> str:
    if not (isinstance(queue, str) and 0 < len(queue) <= _MAX_QUEUE and queue.isprintable()):
        raise UsageError(f"{what} is a name of {_MAX_QUEUE} characters at most; got {queue!r:.60}.")
    return queue


def submit(connection: Connection, run_id: str, route: Route, overrides: dict[str, Any]) -> None:
    """Asks for a run to go on from where it is now, even if it has failed. One in the fleet keeps its queue."""
    seq = rows.tail(connection, rows.require(connection, run_id).n)[0]
    if overrides:
        overrides = _added_to_earlier(connection, run_id, overrides)
    connection.execute(
        f"""
        INSERT INTO outbox (run, queue, urgent, resume_seq, overrides, check_at)
        VALUES (:run, :queue, :urgent, :seq, :overrides, now() + make_interval(secs => :head_start))
        ON CONFLICT (run) DO UPDATE SET {_ASK}, check_at = excluded.check_at,
            resume_seq = excluded.resume_seq, halt = NULL,
            overrides = coalesce(excluded.overrides, outbox.overrides), tries = 0, all_tries = 0, lacked_at = NULL
        """,
        {
            **route._asdict(),
            "run": run_id,
            "seq": seq,
            "overrides": dump(overrides) if overrides else None,
            "head_start": _HEAD_START if fleet_queue() else 0.0,
        },
    )


def _added_to_earlier(connection: Connection, run_id: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merges overrides into those of the last resume, which no worker may have taken up yet."""
    found = connection.execute("SELECT overrides FROM outbox WHERE run = ?", (run_id,)).fetchone()
    return overridden(from_json(found[0]) if found and found[0] else {}, overrides)


def wake(connection: Connection, run_id: str, *, to_cancel: bool = False) -> None:
    """Has a worker look at the run that this one is part of, if that is in the fleet.

    A run that has failed or stopped keeps a decision until it is resumed. If it has been, a worker may
    have read its inbox already.
    """
    query = f"""
        UPDATE outbox SET {_ASK}, check_at = now() FROM runs
        WHERE run = ? AND runs.id = run AND (? OR status NOT IN ('failed', 'stopped') OR {PENDING})
    """
    connection.execute(query, (root_of(connection, run_id), to_cancel))


def halt(connection: Connection, run_id: str, spares: str) -> None:
    """Has a sub-agent stop, until it is submitted again. A halt that spares nothing is not softened."""
    query = "UPDATE outbox SET halt = ? WHERE run = ? AND halt IS DISTINCT FROM 'nothing'"
    connection.execute(query, (spares, run_id))


def withdraw(connection: Connection, run_ids: list[str]) -> None:
    connection.execute("DELETE FROM outbox WHERE run = ANY(?)", (run_ids,))


def queue_of(connection: Connection, run_id: str) -> str | None:
    found = connection.execute("SELECT queue FROM outbox WHERE run = ?", (run_id,)).fetchone()
    return str(found[0]) if found else None


def is_at_work(connection: Connection, run_id: str) -> bool:
    """Checks whether a run is leased or due, even one that is being created, whose lease comes before its row."""
    query = f"SELECT {AT_WORK} FROM (SELECT ?1::text AS id, (SELECT status FROM runs WHERE id = ?1)) AS runs"
    return bool(connection.execute(query, (run_id,)).fetchone()[0])


def root_of(connection: Connection, run_id: str) -> str:
    while (row := rows.lookup(connection, run_id)) and row.parent:
        run_id = row.parent
    return run_id
