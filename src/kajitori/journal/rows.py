"""This module reads and writes runs and events as rows. Its functions are work for a `Database`.

A run's events form a keyed hash chain over their envelopes and salted digests, which outlives an erased payload.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import Any

from pydantic_core import from_json

from kajitori.core.errors import JournalError, RunBusy, RunNotFound
from kajitori.core.events import STATUS_AFTER, Event, Status, creation, new_event, purpose_of
from kajitori.core.text import mend
from kajitori.core.users import within
from kajitori.journal.database import Connection

EVENT_VERSION = 1
PLACEHOLDER = re.compile(r"<([A-Z][A-Z_]{0,30})_([1-9][0-9]{0,8})>")
_MENTION = re.compile(PLACEHOLDER.pattern.encode())
_HASH_SIZE = 16
_SEQ_BITS = 32
LAST_SEQ = (1 << _SEQ_BITS) - 1
_ID_CHARACTERS = 200  # more than any run's
DERIVED = "/derived:"  # in the step of a message that may be erased with the run that it was made from


@dataclass(frozen=True, slots=True)
class RunRow:
    n: int
    id: str
    name: str
    user: str
    thread: str | None
    parent: str | None
    base: str | None
    base_seq: int | None
    previous: str | None
    previous_seq: int | None
    status: Status
    created: float
    imported: bool
    erased: bool


_COLUMNS = ", ".join(field.name for field in fields(RunRow))


def select(connection: Connection, where: str, *values: Any) -> list[RunRow]:
    return [RunRow(*row) for row in connection.execute(f"SELECT {_COLUMNS} FROM runs WHERE {where}", values)]


def lookup(connection: Connection, run_id: str) -> RunRow | None:
    return next(iter(select(connection, "id = ?", run_id)), None)


def require(connection: Connection, run_id: str, *, deleted: bool = False) -> RunRow:
    row = lookup(connection, run_id)
    if row is None:
        raise RunNotFound(f"There is no run {run_id!r}. `kajitori runs list` shows those in this journal.")
    if row.erased and not deleted:
        raise RunNotFound(f"Run {run_id} was deleted.")
    return row


def users_within(
    connection: Connection | sqlite3.Connection, holder: str
) -> tuple[str, tuple[str, str, str]]:
    """Returns `within` for any table, since on PostgreSQL not every column `user` is ordered by its bytes."""
    condition, values = within(holder)
    if not isinstance(connection, sqlite3.Connection):
        condition = condition.replace("user", 'user COLLATE "C"')
    return condition, values


def pin(connection: Connection, where: str, *values: Any) -> None:
    """Keeps one of these runs from being pruned or erased until this write commits. SQLite's never overlap."""
    if connection.is_postgres:
        connection.execute(f"SELECT 1 FROM runs WHERE {where} LIMIT 1 FOR KEY SHARE", values)


def seize(connection: Connection, doomed: Iterable[RunRow]) -> None:
    """Waits for the writes that `pin` these runs, and holds up those that would, until this write commits."""
    if connection.is_postgres:
        query = "SELECT 1 FROM runs WHERE n = ANY(CAST(? AS bigint[])) ORDER BY n FOR UPDATE"
        connection.execute(query, ([row.n for row in doomed],))


def insert_run(connection: Connection, created: Event, *, imported: bool = False) -> int:
    data = creation([created])
    if data.get("thread"):  # a thread is pruned whole, so any of its turns will do
        pin(connection, "user = ? AND thread = ?", data["user"], data["thread"])
    connection.execute(
        "INSERT INTO runs (id, name, user, thread, parent, base, base_seq, status, created, imported) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, 'queued', ?, ?)",
        (
            *(created.run_id, data["name"], data["user"], data.get("thread"), data.get("parent")),
            *data.get("fork", (None, None)),
            *(created.time, imported),
        ),
    )
    return int(connection.execute("SELECT n FROM runs WHERE id = ?", (created.run_id,)).fetchone()[0])


def insert_events(
    connection: Connection, key: bytes, n: int, head: bytes, events: Sequence[tuple[Event, bytes]]
) -> bytes:
    """Appends events with their encoded payloads, and returns the new head of the chain."""
    salts = os.urandom(_HASH_SIZE * len(events))
    rows: list[tuple[Any, ...]] = []
    for index, (event, payload) in enumerate(events):
        salt = salts[index * _HASH_SIZE : (index + 1) * _HASH_SIZE]
        digest = payload_digest(salt, payload)
        head = _link(key, head, event, EVENT_VERSION, digest)
        envelope = (n << _SEQ_BITS | event.seq, EVENT_VERSION, event.kind, event.step, event.time)
        rows.append((*envelope, digest, head, salt, payload))
        if status := STATUS_AFTER.get(event.kind):
            connection.execute("UPDATE runs SET status = ?, head = ? WHERE n = ?", (status, head, n))
            if previous := event.data.get("previous"):
                connection.execute(
                    "UPDATE runs SET previous = ?, previous_seq = ? WHERE n = ?", (*previous, n)
                )
        if "command" in event.data:
            connection.execute(
                "UPDATE inbox SET payload = NULL WHERE run = ? AND id = ?", (n, event.data["command"])
            )
        if event.kind == "message" and (sources := event.data.get("derived_from")):
            connection.executemany(
                "INSERT INTO derivations VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                [(str(run)[:_ID_CHARACTERS], envelope[0], purpose_of(event.data)) for run in sources],
            )
            if DERIVED in event.step and _is_too_late(connection, n, envelope[0]):
                rows[-1] = (*rows[-1][:-2], None, None)
        # Neither such a message nor a compaction outlasts the run that it was made from.
        elif event.kind != "compaction" and b"<" in payload and (found := set(_MENTION.findall(payload))):
            _record_mentions(connection, n, found)
    connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    return head


def _record_mentions(connection: Connection, n: int, found: set[tuple[bytes, bytes]]) -> None:
    """Notes a run's placeholders, so that a value leaves the vault with the last run that has it."""
    owner = vault_owner(connection.execute("SELECT user FROM runs WHERE n = ?", (n,)).fetchone()[0])
    connection.executemany(
        "INSERT INTO mentions SELECT CAST(? AS BIGINT), owner, kind, number FROM vault "
        "WHERE owner = ? AND kind = ? AND number = ? ON CONFLICT DO NOTHING",
        [(n, owner, kind.decode(), int(number)) for kind, number in found],
    )


def _is_too_late(connection: Connection, n: int, event: int) -> bool:
    """Checks whether a message was made from a run that is erased by now. A pruned run's notes are still in use."""
    query = (
        "SELECT 1 FROM runs WHERE id IN (SELECT source FROM derivations WHERE event = ?) AND erased "
        "AND NOT EXISTS (SELECT 1 FROM memory_updates WHERE run = runs.id) "
        "AND NOT (SELECT imported FROM runs WHERE n = ?) LIMIT 1"
    )
    return connection.execute(query, (event, n)).fetchone() is not None


def span(n: int, after: int = 0, upto: int = LAST_SEQ) -> tuple[int, int]:
    """Returns the bounds for `id > ? AND id <= ?`."""
    return n << _SEQ_BITS | after, n << _SEQ_BITS | upto


def tail(connection: Connection, n: int) -> tuple[int, bytes]:
    """Returns the last sequence number of a run, and the head of its chain."""
    last = connection.execute(
        "SELECT id, chain FROM events WHERE id > ? AND id <= ? ORDER BY id DESC LIMIT 1", span(n)
    ).fetchone()
    return (last[0] & LAST_SEQ, last[1]) if last else (0, b"")


def own_events(
    connection: Connection, row: RunRow, after: int = 0, upto: int = LAST_SEQ, only: Sequence[str] = ()
) -> list[Event]:
    events = []
    kinds = f"AND kind IN ({', '.join('?' * len(only))})" if only else ""
    for number, version, kind, step, time, payload in connection.execute(
        f"SELECT id, version, kind, step, time, payload FROM events WHERE id > ? AND id <= ? {kinds} ORDER BY id",
        (*span(row.n, after, upto), *only),
    ):
        if version > EVENT_VERSION:
            raise JournalError(f"Run {row.id} was written by a newer kajitori. Upgrade to read it.")
        if payload is None:  # made from a run that was deleted
            query = "SELECT data FROM spent WHERE id = ?"
            spent = connection.execute(query, (number,)).fetchone() if kind == "compaction" else None
            kind, payload = "erased", spent[0] if spent else b"{}"
        try:
            events.append(new_event(row.id, number & LAST_SEQ, kind, step, time, from_json(payload)))
        except (ValueError, TypeError):
            raise JournalError(
                f"Event {number & LAST_SEQ} of run {row.id} is damaged. Restore it, or delete the run."
            ) from None
    return events


def all_events(
    connection: Connection, row: RunRow, after: int = 0, upto: int = LAST_SEQ, only: Sequence[str] = ()
) -> list[Event]:
    """Returns a run's events. A fork's numbering goes on from where it branched, so its base's come first."""
    events = own_events(connection, row, after, upto, only)
    while row.base is not None and row.base_seq is not None and after < row.base_seq:
        upto, row = min(upto, row.base_seq), require(connection, row.base)
        events[:0] = own_events(connection, row, after, upto, only)
    return events


def inherited(connection: Connection, base: str | None, seq: int) -> list[Event]:
    """Returns the events that a new run starts with, if it is a fork."""
    if not base:
        return []
    pin(connection, "id = ?", base)
    return all_events(connection, require(connection, base), upto=seq)


def refuse_new_forks(connection: Connection, doomed: Sequence[RunRow], known: Container[str]) -> None:
    """Refuses if a fork was made since the caller looked, as it would lose its base."""
    seize(connection, doomed)
    for row in doomed:
        for fork in select(connection, "base = ? AND parent IS NULL AND NOT erased", row.id):
            if fork.id not in known:
                raise RunBusy(f"Run {row.id} has a new fork, {fork.id}. Delete that, and try again.")


def first_tampered(connection: Connection, key: bytes, row: RunRow) -> int | None:
    """Returns the number of the first event that is not as it was written."""
    (checkpoint,) = connection.execute("SELECT head FROM runs WHERE n = ?", (row.n,)).fetchone()
    query = "SELECT agent, owner, holder, entries, anchor FROM remains WHERE run = ?"
    if row.erased and (remains := connection.execute(query, (row.n,)).fetchone()):
        is_sealed = (
            all(isinstance(part, bytes) for part in remains[1:]) and seal_remains(key, *remains) == checkpoint
        )
        checkpoint = remains[-1] if is_sealed else None
    head, reached = b"", False
    seq = 0
    for number, version, kind, step, time, digest, linked, salt, payload in connection.execute(
        "SELECT * FROM events WHERE id > ? AND id <= ? ORDER BY id", span(row.n)
    ):
        seq = int(number & LAST_SEQ)
        head = _link(key, head, new_event(row.id, seq, kind, step, time, payload), version, digest)
        intact = (
            row.erased
            or (payload is None and (kind == "compaction" or (kind == "message" and DERIVED in step)))
            or (isinstance(payload, bytes) and payload_digest(salt, payload) == digest)
        )
        if head != linked or not intact:
            return seq
        reached = reached or head == checkpoint
    return None if reached else seq + 1


def payload_digest(salt: bytes, payload: bytes) -> bytes:
    return blake2b(payload, digest_size=_HASH_SIZE, salt=salt).digest()


def _link(key: bytes, head: bytes, event: Event, version: int, digest: bytes) -> bytes:
    envelope = f"{version}\0{event.run_id}\0{event.seq}\0{event.kind}\0{event.step}\0{event.time.hex()}"
    return blake2b(head + digest + envelope.encode(), digest_size=_HASH_SIZE, key=key).digest()


def user_tag(key: bytes, user: str) -> bytes:
    """Returns what stands for a user in the records of their erased runs."""
    return blake2b(mend(user).encode(), digest_size=_HASH_SIZE, key=key, person=b"user").digest()


def seal_remains(key: bytes, agent: str, *parts: bytes) -> bytes:
    """Returns the keyed digest of what is kept of an erased run."""
    content = b"".join(len(part).to_bytes(8) + part for part in (agent.encode(), *parts))
    return blake2b(content, digest_size=_HASH_SIZE, key=key, person=b"remains").digest()


def vault_owner(user: str) -> bytes:
    # Not keyed: after the loss of the key, numbers must go on from where they were.
    return blake2b(mend(user).encode(), digest_size=16, person=b"kajitori.vault").digest()
