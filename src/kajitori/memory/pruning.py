"""This module frees the space of old runs. Unlike erasing, it leaves what working memory has learnt from them.

Runs that refer to each other form a family, which goes whole or not at all: a thread's turns, their sub-agents
and their forks. Each run leaves a tombstone, so that its id is never run again and the audit log has no gap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kajitori.core.events import FINAL
from kajitori.journal import rows, tombstones
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal
from kajitori.journal.pacing import each_in_slices, for_each
from kajitori.journal.rows import RunRow
from kajitori.memory import purging

_BATCH = 200
_MEASURED_EVENTS = 500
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


async def prune_runs(journal: Journal, before: float, *, dry_run: bool = False) -> Pruned:
    """Removes the families that had finished by `before`. Doing it again finishes one that was interrupted."""
    pruned, after = Pruned(), (float("-inf"), 0)
    seen: dict[int, tuple[float, int]] = {}  # of the runs after `after`, those whose family has been judged
    while page := await journal.database.submit(partial(_page, before, after)):
        families, met = await _judge(journal, before, [row for row in page if row.n not in seen])
        after = _place(page[-1])
        seen = {n: at for n, at in (seen | {row.n: _place(row) for row in met}).items() if at > after}
        sizes = await _measure(journal, _alive(families))
        doomed = _alive(families) if dry_run else await _remove(journal, families, before)
        pruned.runs += len(doomed)
        pruned.events += sum(sizes[row.n][0] for row in doomed)
        pruned.bytes += sum(sizes[row.n][1] for row in doomed)
        pruned.kept += sum(row.created < before and not row.erased for row in met) - len(doomed)
        if not dry_run:
            await purging.empty(journal, tombstones.PRUNING)
    if not dry_run:
        await purging.finish(journal, None)
        await journal.database.vacuum()
    return pruned


def _place(row: RunRow) -> tuple[float, int]:
    return row.created, row.n


def _page(before: float, after: tuple[float, int], db: Connection) -> list[RunRow]:
    where = "(created, n) > (?, ?) AND created < ? AND NOT erased ORDER BY created, n LIMIT ?"
    return rows.select(db, where, *after, before, _BATCH)


async def _judge(
    journal: Journal, before: float, page: Sequence[RunRow]
) -> tuple[list[Family], list[RunRow]]:
    """Returns the families of these runs that can go, and all the runs that were looked at."""
    met: dict[int, RunRow] = {}
    families: dict[int, Family] = {}
    staying: set[int] = set()

    def look(db: Connection, start: RunRow, at: int) -> int | None:
        """Looks at one more member. Tombstones count, since a thread's history still leads through them."""
        if start.n not in families:
            if start.n in met:
                return None
            families[start.n], met[start.n] = [start], start
        row = (family := families[start.n])[at]
        if not (row.erased or _is_over(db, row, before)):
            staying.add(start.n)
        family += [each for each in _relatives(db, row) if met.setdefault(each.n, each) is each]
        return at + 1 if at + 1 < len(family) else None

    await each_in_slices(journal.database, page, look, 0, "read")
    return [family for n, family in families.items() if n not in staying], [*met.values()]


def _relatives(db: Connection, row: RunRow) -> list[RunRow]:
    """Returns the runs that are linked to this one. Of its thread, the turns on either side lead to the rest."""
    links = "id IN (?2, ?3, ?4) OR parent = ?1 OR base = ?1 OR previous = ?1"
    found = rows.select(db, links, row.id, row.parent, row.base, row.previous)
    for side in ("n < ? ORDER BY n DESC", "n > ? ORDER BY n") if row.thread else ():
        found += rows.select(db, f"user = ? AND thread = ? AND {side} LIMIT 1", row.user, row.thread, row.n)
    return found


def _alive(families: Sequence[Family]) -> list[RunRow]:
    return [row for family in families for row in family if not row.erased]


def _is_over(db: Connection, row: RunRow, before: float) -> bool:
    if row.status not in (*FINAL, *_RESUMABLE):
        return False
    query = "SELECT time FROM events WHERE id > ? AND id <= ? ORDER BY id DESC LIMIT 1"
    last = db.execute(query, rows.span(row.n)).fetchone()
    return bool(max(row.created, last[0] if last else 0) < before)


async def _measure(journal: Journal, doomed: Sequence[RunRow]) -> dict[int, tuple[int, int]]:
    """Returns the number of each run's events, and their bytes."""
    sizes: dict[int, dict[int, tuple[int, int]]] = {row.n: {} for row in doomed}

    def measure(db: Connection, row: RunRow, after: int) -> int | None:
        query = (
            "SELECT count(*), coalesce(sum(size), 0), max(id) FROM (SELECT id, length(payload) AS size "
            f"FROM events WHERE id > ? AND id <= ? ORDER BY id LIMIT {_MEASURED_EVENTS}) AS measured"
        )
        events, size, last = db.execute(query, rows.span(row.n, after)).fetchone()
        sizes[row.n][after] = events, size
        return last & rows.LAST_SEQ if events == _MEASURED_EVENTS else None

    await each_in_slices(journal.database, doomed, measure, 0, "read")
    return {
        n: (sum(e for e, _ in found.values()), sum(b for _, b in found.values()))
        for n, found in sizes.items()
    }


async def _remove(journal: Journal, families: Sequence[Family], before: float) -> list[RunRow]:
    """Makes tombstones of families. It owns the runs that could be resumed meanwhile, so that nobody does."""
    owned: set[str] = set()
    known = {row.n for family in families for row in family}
    removed: dict[int, RunRow] = {}
    revived: set[int] = set()

    def make_tombstones(db: Connection, item: tuple[int, Sequence[RunRow]]) -> None:
        # Judged again in the transaction: a thread may have gone on since, or a run been forked.
        family, part = item
        rows.seize(db, part)
        now = [row for each in part for row in rows.select(db, "n = ? AND NOT erased", each.n)]
        is_free = all(
            _is_over(db, row, before) and all(each.n in known or each.erased for each in _relatives(db, row))
            for row in now
        )
        if is_free and family not in revived:
            purging.make_tombstones(db, journal, now, records, tombstones.PRUNING)
            removed.update({row.n: row for row in now})
        else:
            revived.add(family)

    try:
        for row in _alive(families):
            if (
                row.status in _RESUMABLE
                and not await journal.is_owned(row.id)
                and await journal.database.take(row.id)
            ):
                owned.add(row.id)
        free = [
            # A large one goes in parts, and no fork outlives its base.
            sorted(members, key=lambda row: -row.n)
            for members in (_alive([family]) for family in families)
            if all(row.status in FINAL or row.id in owned for row in members)
        ]
        records = await purging.keep_records(journal, _alive(free))
        items = [(at, part) for at, family in enumerate(free) for part in purging.parts(family)]
        await for_each(journal.database, items, make_tombstones)
        return [*removed.values()]
    finally:
        for run_id in owned:
            journal.database.release(run_id)
