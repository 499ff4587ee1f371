"""Erasing runs, or a user, along with everything that was made from them."""

from __future__ import annotations

import json
from collections.abc import Sequence

from kajitori.agent import commands
from kajitori.agent.inputs import check_name
from kajitori.core.errors import RunBusy
from kajitori.core.events import FINAL
from kajitori.core.labels import Label
from kajitori.journal.database import Connection
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store

_OF_A_USER = ("memory_runs", "memory_titles", "memory_updates", "memory_batches")
_BATCH = 1_000


async def erase_runs(store: Store, rows: Sequence[RunRow]) -> list[str]:
    """The ids of all that were erased: these, and the runs that only digested them."""
    from kajitori.memory.archive import Archive

    doomed = {row.id: row for row in rows}
    copies = await store.derived_from(doomed)
    holders = [await store.row(run_id) for run_id in copies]
    summarisers = {row.id: row for row in holders}
    for row in (*rows, *holders):
        turns = [row, *await store.later_turns(row)]
        for later in [
            *turns,
            *[each for turn in turns for each in await store.descendants(turn.id, forks=True)],
        ]:
            is_digest = (await store.events(later.id, upto=1))[0].data.get("digest")
            (doomed if is_digest else summarisers).setdefault(later.id, later)
    for row in (*doomed.values(), *summarisers.values()):
        if await store.is_owned(row.id):
            raise RunBusy(f"Run {row.id} is at work in a live process. Wait for it, or cancel it.")
    threads = {(row.user, row.thread) for row in rows if row.thread}

    def observers(db: Connection) -> list[str]:
        query = "SELECT id FROM runs JOIN memory_batches b ON id = run AND NOT erased AND (b.user, b.thread) = (?, ?)"
        return [run for thread in threads for (run,) in db.execute(query, thread)]

    def forget(db: Connection) -> None:
        # A later observation may build on an earlier one, so the thread's other turns are observed anew.
        db.executemany("DELETE FROM memory_batches WHERE (user, thread) = (?, ?)", [*threads])
        run_ids = [*doomed]
        for at in range(0, len(run_ids), _BATCH):
            _forget_runs(db, run_ids[at : at + _BATCH])
        for thread in threads:
            turns = db.execute("SELECT id FROM runs WHERE (user, thread) = (?, ?)", thread).fetchall()
            if all(run_id in doomed for (run_id,) in turns):
                db.execute("DELETE FROM memory_titles WHERE (user, thread) = (?, ?)", thread)

    for run_id in await store.database.submit(observers):
        await commands.cancel(store, run_id, "What it observed was deleted.")
        doomed[run_id] = await store.row(run_id)
    await store.database.submit(forget, "fsync")
    for user in {row.user for row in rows}:
        await Archive("none").forget(user, runs=[row.id for row in rows])
    messages = [number for numbers in copies.values() for number in numbers]
    await _erase(
        store, [*doomed.values()], [row for row in summarisers.values() if row.id not in doomed], messages
    )
    return [*doomed]


async def forget(user: str) -> int:
    """Erase a user's runs, memory, documents and placeholders for good, ending those of the runs that are at work.

    Returns how many runs were erased. Doing it again finishes one that was interrupted.
    """
    from kajitori.journal.vault import Vault
    from kajitori.search.library import Library

    check_name("user", user)
    store = Store()
    for row in await _runs_of(store, user):
        if row.status not in FINAL:
            await commands.cancel(store, row.id, "Its user was forgotten.")
    doomed = await _runs_of(store, user)
    if for_others := [
        row for row in doomed if row.user != user
    ]:  # sub-agents, whose input this user's runs wrote
        await erase_runs(store, for_others)

    def delete(db: Connection) -> None:
        for table in _OF_A_USER:
            db.execute(f"DELETE FROM {table} WHERE user = ?", (user,))

    await store.database.submit(delete, "fsync")
    await Library("none").forget(user)  # their messages and their documents
    await Vault().forget(user)
    await _erase(store, doomed)
    return len(doomed)


def _forget_runs(db: Connection, run_ids: list[str]) -> None:
    theirs = f"run IN ({', '.join('?' * len(run_ids))})"
    # What a run took out of a note must not come back when the run is deleted.
    for n, changes in db.execute(f"SELECT n, changes FROM memory_updates WHERE {theirs}", run_ids).fetchall():
        if removals := [change for change in json.loads(changes) if change[0] == "clear"]:
            values = (json.dumps(removals, ensure_ascii=False), json.dumps(Label("memory").to_data()), n)
            db.execute(
                "UPDATE memory_updates SET run = NULL, step = NULL, changes = ?, label = ? WHERE n = ?",
                values,
            )
    for table in ("memory_runs", "memory_updates"):
        db.execute(f"DELETE FROM {table} WHERE {theirs}", run_ids)


async def _runs_of(store: Store, user: str) -> list[RunRow]:
    own = [row for row in await store.all_rows() if row.user == user]
    return [
        *{
            each.id: each for row in own for each in (row, *await store.descendants(row.id, forks=True))
        }.values()
    ]


async def _erase(
    store: Store, doomed: Sequence[RunRow], summarisers: Sequence[RunRow] = (), messages: Sequence[int] = ()
) -> None:
    from kajitori.tools.workspace import forget as forget_files

    for row in doomed:
        forget_files(row.id)  # the copies from which its diff would have been made
    await store.erase(doomed, summarisers, messages)
