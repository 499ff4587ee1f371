"""Frees the space of old runs. Unlike erasing, it leaves what memory has learnt from them.

Runs that refer to each other form a family, which goes whole or not at all: a thread's turns, their sub-agents
and their forks. Each run leaves a tombstone, so that its id is never run again and the audit log has no gap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kajitori.core.events import FINAL
from kajitori.journal import outbox, rows
from kajitori.journal.database import Connection
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store

_BATCH = 200
_RESUMABLE = ("failed", "stopped")
Family = list[RunRow]


@dataclass
class Pruned:
    runs: int = 0
    events: int = 0
    bytes: int = 0
    """Of the events' payloads."""
    kept: int = 0
    """Runs that were created before the moment, and stay."""


async def prune_runs(store: Store, before: float, *, dry_run: bool = False) -> Pruned:
    """Remove the families that had finished by `before`. Doing it again finishes one that was interrupted."""
    from kajitori.tools.workspace import forget as forget_files

    pruned, after = Pruned(), 0
    older = await store.database.submit(partial(_count_older, before))
    seen: set[int] = set()  # of the runs after `after`, those whose family has been judged
    while page := await store.database.submit(partial(_page, before, after)):
        families, met = await store.database.submit(partial(_judge, before, page, frozenset(seen)))
        after = page[-1].n
        seen = {n for n in seen | met if n > after}
        if dry_run:
            doomed = _alive(families)
            events, size = await store.database.submit(partial(_measure, doomed))
        else:
            doomed, events, size = await _remove(store, families, before)
            for row in doomed:
                forget_files(row.id)
        pruned.runs += len(doomed)
        pruned.events += events
        pruned.bytes += size
    pruned.kept = older - pruned.runs
    if not dry_run:
        await _free_space(store, pruned)
    return pruned


def _count_older(before: float, db: Connection) -> int:
    return int(
        db.execute("SELECT count(*) FROM runs WHERE created < ? AND NOT erased", (before,)).fetchone()[0]
    )


def _page(before: float, after: int, db: Connection) -> list[RunRow]:
    return rows.select(db, "n > ? AND created < ? AND NOT erased ORDER BY n LIMIT ?", after, before, _BATCH)


def _judge(
    before: float, page: Sequence[RunRow], seen: frozenset[int], db: Connection
) -> tuple[list[Family], set[int]]:
    """The families of these runs that can go, and the numbers of all the runs that were looked at."""
    families: list[Family] = []
    met: set[int] = set()
    for row in page:
        if row.n not in seen and row.n not in met:
            family = _family(db, row)
            met.update(member.n for member in family)
            if all(_is_over(db, member, before) for member in _alive([family])):
                families.append(family)
    return families, met


def _family(db: Connection, start: RunRow) -> Family:
    """With its tombstones, through which a thread's history still leads."""
    found, waiting, threads = {start.id: start}, [start], set()
    while waiting:
        row = waiting.pop()
        links = "id IN (?2, ?3, ?4) OR parent = ?1 OR base = ?1 OR previous = ?1"
        relatives = rows.select(db, links, row.id, row.parent, row.base, row.previous)
        if row.thread and (row.user, row.thread) not in threads:
            threads.add((row.user, row.thread))
            relatives += rows.select(db, "user = ? AND thread = ?", row.user, row.thread)
        for relative in relatives:
            if relative.id not in found:
                found[relative.id] = relative
                waiting.append(relative)
    return list(found.values())


def _alive(families: Sequence[Family]) -> list[RunRow]:
    return [row for family in families for row in family if not row.erased]


def _is_over(db: Connection, row: RunRow, before: float) -> bool:
    if row.status not in (*FINAL, *_RESUMABLE):
        return False
    query = "SELECT time FROM events WHERE id > ? AND id <= ? ORDER BY id DESC LIMIT 1"
    last = db.execute(query, rows.span(row.n)).fetchone()
    return bool(max(row.created, last[0] if last else 0) < before)


def _measure(doomed: Sequence[RunRow], db: Connection) -> tuple[int, int]:
    query = "SELECT count(*), coalesce(sum(length(payload)), 0) FROM events WHERE id > ? AND id <= ?"
    sizes = [db.execute(query, rows.span(row.n)).fetchone() for row in doomed]
    return sum(events for events, _ in sizes), sum(size for _, size in sizes)


async def _remove(store: Store, families: Sequence[Family], before: float) -> tuple[list[RunRow], int, int]:
    """Those that could be resumed are owned meanwhile, so that nobody does resume them."""
    owned: set[str] = set()

    def remove(db: Connection) -> tuple[list[RunRow], int, int]:
        # Judged again in the transaction: a thread may have gone on since, or a run been forked.
        rows.seize(db, seized := _alive(families))
        known = {row.id for row in seized}
        starts = [row for family in families if (row := rows.lookup(db, family[0].id))]
        free = [
            family
            for family in _judge(before, starts, frozenset(), db)[0]
            if all(row.id in (known if row.status in FINAL else owned) for row in _alive([family]))
        ]
        doomed = _alive(free)
        events, size = _measure(doomed, db)
        _leave_tombstones(db, doomed)
        return doomed, events, size

    try:
        for row in _alive(families):
            if (
                row.status in _RESUMABLE
                and not await store.is_owned(row.id)
                and await store.database.take(row.id)
            ):
                owned.add(row.id)
        return await store.database.submit(remove, "fsync") if families else ([], 0, 0)
    finally:
        for run_id in owned:
            store.database.release(run_id)


def _leave_tombstones(db: Connection, doomed: Sequence[RunRow]) -> None:
    """The envelope of a run's first event stays, and is a chain that still verifies."""
    spans = [rows.span(row.n) for row in doomed]
    first = "SELECT min(id) FROM events WHERE id > ?1 AND id <= ?2"
    db.executemany(f"DELETE FROM events WHERE id > ({first}) AND id <= ?2", spans)
    db.executemany("UPDATE events SET salt = NULL, payload = NULL WHERE id > ? AND id <= ?", spans)
    db.executemany(
        "UPDATE runs SET name = NULL, user = NULL, thread = NULL, previous = NULL, previous_seq = NULL, "
        "erased = true, fence = fence + 1, head = (SELECT chain FROM events WHERE id > ? AND id <= ?) WHERE n = ?",
        [(*rows.span(row.n), row.n) for row in doomed],
    )
    db.executemany("DELETE FROM inbox WHERE run = ?", [(row.n,) for row in doomed])
    if db.is_postgres:
        outbox.withdraw(db, [row.id for row in doomed])
    # Recall would take a run that it still follows for a deleted one, and forget what it said.
    db.executemany("DELETE FROM memory_runs WHERE run = ?", [(row.id,) for row in doomed])
    threads = [*{(row.user, row.thread) for row in doomed if row.thread}]
    for table in ("memory_titles", "memory_batches"):
        db.executemany(f"DELETE FROM {table} WHERE user = ? AND thread = ?", threads)


async def _free_space(store: Store, pruned: Pruned) -> None:
    database = store.database
    if database.is_postgres:  # for reuse; `VACUUM FULL` would stop every run while it shrank the files
        await database.submit(lambda db: db.execute("VACUUM (ANALYZE) events, runs, inbox, outbox").rowcount)
    elif pruned.runs or await database.submit(lambda db: db.execute("PRAGMA freelist_count").fetchone()[0]):
        await database.scrub()
