"""This module erases runs from the tables, in transactions that are short whatever the size of a run.

One transaction makes a run a tombstone, which nobody can read or resume, and lists it in `erasures`. Its text goes
afterwards, and it leaves that list last, so that what a crash interrupts can be finished. Like those of `rows`,
these functions are work for a `Database`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from kajitori.core.events import Event, new_event
from kajitori.core.users import holder_of
from kajitori.journal import folds, outbox, rows, spending
from kajitori.journal.database import Connection
from kajitori.journal.rows import RunRow

PRUNING, FORGETTING = "(pruning)", "(forgetting)"  # jobs; any other is the id of a run being deleted

_ROWS = 16  # changed in one statement
_SERVER_ROWS = 2_000
_BLANK = "UPDATE events SET salt = NULL, payload = NULL WHERE"


class Erasure(NamedTuple):
    """An erasure is a tombstone that is not empty yet. It has no `user` if it is being gone over again."""

    n: int
    id: str
    user: str | None
    job: str

    @property
    def is_pruning(self) -> bool:
        return self.job == PRUNING


class Remains(NamedTuple):
    agent: str
    owner: bytes
    holder: bytes
    entries: list[dict[str, Any]]  # for the audit log


def read_on(
    connection: Connection, row: RunRow, after: int, kinds: Sequence[str]
) -> tuple[list[Event], int | None]:
    """Returns a few more events, and where to go on. One that is not as written comes as an empty `notice`."""
    query = (
        "SELECT id, kind, step, time, digest, salt, payload FROM events WHERE id > ? AND id <= ? ORDER BY id"
    )
    limit = 200 if connection.is_postgres else 32
    found = connection.execute(f"{query} LIMIT {limit}", rows.span(row.n, after)).fetchall()
    events = []
    for number, kind, step, time, digest, salt, payload in found:
        if kind in kinds and payload is not None:
            is_intact = isinstance(payload, bytes) and rows.payload_digest(salt or b"", payload) == digest
            data: Any = from_json(payload) if is_intact else {}
            seq = number & rows.LAST_SEQ
            events.append(new_event(row.id, seq, kind if is_intact else "notice", step, time, data))
    return events, found[-1][0] & rows.LAST_SEQ if len(found) == limit else None


def create(connection: Connection, key: bytes, row: RunRow, entries: bytes, job: str) -> None:
    """Makes a run a tombstone. The seal of what remains heads its chain, so that it cannot change unnoticed."""
    first = "(SELECT chain FROM events WHERE id > ?2 AND id <= ?3 ORDER BY id LIMIT 1)"
    query = f"SELECT head, {first} FROM runs WHERE n = ?1 AND NOT erased"
    if not (heads := connection.execute(query, (row.n, *rows.span(row.n))).fetchone()):
        return
    anchor = heads[job == PRUNING] or b""  # of a pruned run's envelopes only the first stays
    remains = (
        row.name,
        rows.user_tag(key, row.user),
        rows.user_tag(key, holder_of(row.user)),
        entries,
        anchor,
    )
    connection.execute("INSERT INTO remains VALUES (?, ?, ?, ?, ?, ?)", (row.n, *remains))
    connection.execute("INSERT INTO erasures VALUES (?, ?, ?)", (row.n, job, row.user))
    unlinked = "previous = NULL, previous_seq = NULL, " if job == PRUNING else ""
    connection.execute(
        f"UPDATE runs SET name = NULL, user = NULL, thread = NULL, {unlinked}erased = true, fence = fence + 1, "
        "head = ? WHERE n = ?",
        (rows.seal_remains(key, *remains), row.n),
    )
    connection.execute("DELETE FROM inbox WHERE run = ?", (row.n,))
    folds.drop(connection, row.user, row.thread)
    if connection.is_postgres:
        outbox.withdraw(connection, [row.id])


def reopen(connection: Connection, row: RunRow) -> str:
    """Has a tombstone gone over again, and returns the job that it is part of."""
    connection.execute("INSERT INTO erasures VALUES (?, ?, NULL) ON CONFLICT DO NOTHING", (row.n, row.id))
    return str(connection.execute("SELECT job FROM erasures WHERE run = ?", (row.n,)).fetchone()[0])


def unfinished(connection: Connection, job: str | None, limit: int) -> list[Erasure]:
    """Returns the erasures of one job, or of all."""
    query = (
        "SELECT n, id, erasures.user, job FROM erasures CROSS JOIN runs "
        "WHERE n = run AND coalesce(job = ?, true) ORDER BY run LIMIT ?"
    )
    return [Erasure(*found) for found in connection.execute(query, (job, limit))]


def remains_of(connection: Connection, row: RunRow) -> Remains | None:
    query = "SELECT agent, owner, holder, entries FROM remains WHERE run = ?"
    found = connection.execute(query, (row.n,)).fetchone()
    return Remains(found[0], found[1], found[2], from_json(found[3])) if found else None


def holders_of_copies(connection: Connection, run_id: str, after: int) -> tuple[list[RunRow], int | None]:
    """Returns a few of the runs that have a message which was made from this one, and where to go on."""
    query = "SELECT event FROM derivations WHERE source = ? AND event > ? ORDER BY event LIMIT 50"
    events = [event for (event,) in connection.execute(query, (run_id, after))]
    holders = [
        row for event in events for row in rows.select(connection, "n = ? AND NOT erased", event >> 32)
    ]
    return holders, events[-1] if events else None


def blank_copies(connection: Connection, erasure: Erasure) -> bool:
    """Blanks some messages that other runs were given from it. Notes outlast a prune, and so do their copies."""
    which = "AND reason != 'working memory'" if erasure.is_pruning else ""
    query = f"SELECT event FROM derivations WHERE source = ? {which} LIMIT {_limit(connection)}"
    if events := connection.execute(query, (erasure.id,)).fetchall():
        connection.executemany(f"{_BLANK} id = ?", events)
        connection.executemany("DELETE FROM derivations WHERE event = ?", events)
        for n in {event >> 32 for (event,) in events}:
            for holder in rows.select(connection, "n = ?", n):
                folds.drop(connection, holder.user, holder.thread)
    return bool(events)


def blank_summaries(connection: Connection, row: RunRow, after: int) -> int | None:
    """Blanks the summaries among some more of a run's events, and returns where to go on."""
    upto = min(after + 32 * _limit(connection), rows.LAST_SEQ)
    compactions = "id > ? AND id <= ? AND kind = 'compaction' AND payload IS NOT NULL"
    if connection.execute(
        f"SELECT 1 FROM events WHERE {compactions}", rows.span(row.n, after, upto)
    ).fetchall():
        spending.keep(connection, row.n, rows.own_events(connection, row, after, upto, ["compaction"]))
        connection.execute(f"{_BLANK} {compactions}", rows.span(row.n, after, upto))
        folds.drop(connection, row.user, row.thread)
    return upto if upto < rows.tail(connection, row.n)[0] else None


def empty(connection: Connection, erasure: Erasure, upto: int) -> int | None:
    """Blanks some more payloads, from the end, so that the chain always verifies. Returns where to go on."""
    query = f"SELECT id FROM events WHERE id > ? AND id <= ? ORDER BY id DESC LIMIT {_limit(connection) + 1}"
    ids = [number for (number,) in connection.execute(query, rows.span(erasure.n, 0, upto))]
    is_last = len(ids) <= _limit(connection)
    if ids:
        connection.execute("DELETE FROM derivations WHERE event >= ? AND event <= ?", (ids[-1], ids[0]))
        if erasure.is_pruning:
            connection.execute("DELETE FROM events WHERE id > ? AND id <= ?", (ids[-1], ids[0]))
        connection.execute(f"{_BLANK} id >= ? AND id <= ? AND payload IS NOT NULL", (ids[-1], ids[0]))
    if is_last:
        connection.execute("DELETE FROM erasures WHERE run = ? AND job = ?", (erasure.n, erasure.job))
    return None if is_last else ids[-1] & rows.LAST_SEQ


def delete_some(connection: Connection, table: str, where: str, *values: Any) -> bool:
    """Deletes some of these rows. Returns True if there may be more."""
    if connection.is_postgres:
        connection.execute(f"DELETE FROM {table} WHERE {where}", values)
        return False
    query = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} LIMIT {_ROWS})"
    return connection.execute(query, values).rowcount == _ROWS


def _limit(connection: Connection) -> int:
    return _SERVER_ROWS if connection.is_postgres else _ROWS
