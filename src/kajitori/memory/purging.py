"""This module keeps a run's record, makes it a tombstone and removes every copy, to delete, forget or prune it."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, cast

from kajitori.control import audit
from kajitori.core.events import Event
from kajitori.core.labels import Label
from kajitori.core.text import dump
from kajitori.core.threads import in_thread
from kajitori.journal import folds, ledgers, rows, spending, tombstones, vault
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal
from kajitori.journal.pacing import each_in_slices, for_each
from kajitori.journal.rows import RunRow
from kajitori.journal.tombstones import Erasure

T = TypeVar("T")
Records = Mapping[int, bytes]
"""By run, the entries that the audit log keeps, as JSON."""

_PART = 25
_BATCH = 100


def parts(items: Sequence[T]) -> list[Sequence[T]]:
    """Splits items into parts that are each small enough for one transaction."""
    return [items[at : at + _PART] for at in range(0, len(items), _PART)]


async def keep_records(journal: Journal, doomed: Sequence[RunRow]) -> Records:
    """Returns their audit records and saves what they spent, which is harmless if they stay after all."""
    audited: dict[int, dict[int, Event]] = {row.n: {} for row in doomed}

    def read(db: Connection, row: RunRow, after: int) -> int | None:
        events, further = tombstones.read_on(db, row, after, (*audit.KINDS, *spending.KINDS))
        spending.keep(db, row.n, events)
        for event in events:
            if event.kind not in spending.KINDS:
                audited[row.n][event.seq] = replace(event, data=cast(Any, audit.impersonal(event.data)))
        return further

    await each_in_slices(journal.database, doomed, read, 0)
    return await in_thread(
        lambda: {row.n: dump(audit.to_keep(row, [*audited.pop(row.n).values()])) for row in doomed}
    )


def make_tombstones(
    db: Connection, journal: Journal, doomed: Sequence[RunRow], records: Records, job: str
) -> None:
    for row in doomed:
        tombstones.create(db, journal.database.key, row, records[row.n], job)
    db.executemany("DELETE FROM memory_runs WHERE run = ?", [(row.id,) for row in doomed])
    for thread in {(row.user, row.thread) for row in doomed if row.thread}:
        # A later observation may build on an earlier one, so the thread's other turns are observed anew.
        db.execute("DELETE FROM memory_batches WHERE user = ? AND thread = ?", thread)
        if not rows.select(db, "user = ? AND thread = ? LIMIT 1", *thread):
            db.execute("DELETE FROM memory_titles WHERE user = ? AND thread = ?", thread)


async def finish(journal: Journal, job: str | None) -> None:
    """Empties the tombstones of a job, or of all jobs, and then rids the files of what was in them."""
    await empty(journal, job)
    from kajitori.search import index_files

    try:
        await in_thread(index_files.drop_what_has_gone)
    finally:
        await journal.scrub()


async def empty(journal: Journal, job: str | None) -> None:
    await load_search()
    from kajitori.memory.archive import Archive
    from kajitori.search.library import Library

    database = journal.database
    while batch := await database.submit(partial(tombstones.unfinished, job=job, limit=_BATCH)):
        by_user = defaultdict(list)
        for erasure in batch:
            by_user[erasure.user].append(erasure.id)
        for user, theirs in by_user.items():
            if user is not None:
                await Library("none").discard(Archive.space(user), theirs)
        # Notes outlast a prune, and need the vault.
        deleted = [erasure for erasure in batch if not erasure.is_pruning]
        await for_each(database, deleted, _unwrite_notes)
        await for_each(database, deleted, lambda db, erasure: vault.drop_mentions(db, erasure.n))
        await for_each(database, batch, tombstones.blank_copies)
        await ledgers.forget(database, run_ids := [erasure.id for erasure in batch])
        await in_thread(_forget_files, run_ids)
        await each_in_slices(database, batch, tombstones.empty, rows.LAST_SEQ)
        await journal.shrink()


async def load_search() -> None:
    """Imports search beside the event loop, which would otherwise stand still for a server's first erasure."""
    for name in ("kajitori.memory.archive", "kajitori.search.index_files"):
        if name not in sys.modules:
            await in_thread(import_module, name)


def _forget_files(run_ids: list[str]) -> None:
    from kajitori.search import index_files
    from kajitori.tools import workspace

    for run_id in run_ids:
        workspace.forget(run_id)
    index_files.forget_runs(run_ids)


def _unwrite_notes(db: Connection, erasure: Erasure) -> bool:
    query = "SELECT n, changes, user, thread FROM memory_updates WHERE run = ? LIMIT ?"
    updates = db.execute(query, (erasure.id, _PART)).fetchall()
    for n, changes, user, thread in updates:
        folds.drop(db, user, thread)
        # What a run took out of a note must not come back when the run is deleted.
        if removals := [change for change in json.loads(changes) if change[0] == "clear"]:
            values = (json.dumps(removals, ensure_ascii=False), json.dumps(Label("memory").to_data()), n)
            db.execute(
                "UPDATE memory_updates SET run = NULL, step = NULL, changes = ?, label = ? WHERE n = ?",
                values,
            )
        else:
            db.execute("DELETE FROM memory_updates WHERE n = ?", (n,))
    return len(updates) == _PART
