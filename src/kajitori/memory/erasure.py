"""This module erases runs, or a user, along with everything that was made from them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

from kajitori.core.errors import RunBusy, RunNotFound
from kajitori.core.events import FINAL
from kajitori.core.users import check_name, is_within
from kajitori.journal import rows, tombstones
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.pacing import each_in_slices, for_each
from kajitori.journal.rows import RunRow
from kajitori.memory import purging
from kajitori.runtime import commands

_OF_A_USER = ("memory_runs", "memory_titles", "memory_updates", "memory_batches", "folds")
_PAGE = 100
_ENDING_SECONDS = 10.0  # for a run that was cancelled to be let go


async def erase_runs(journal: Journal, doomed: Sequence[RunRow]) -> list[str]:
    """Erases a run and those that go with it, each after the one that it hangs from.

    Gives the ids of all that were erased: these, and the runs that only digested them.
    """
    erased = await _erase(journal, doomed, job := doomed[0].id)
    await purging.finish(journal, job)
    return erased


async def erase_again(journal: Journal, tombstone: RunRow) -> None:
    await purging.finish(
        journal, await journal.database.submit(lambda db: tombstones.reopen(db, tombstone), "write")
    )


async def forget(user: str) -> int:
    """Erases a user's runs, memory, documents and placeholders for good, and ends their runs that are at work.

    Returns how many runs were erased. Doing it again finishes one that was interrupted.
    """
    await purging.load_search()
    from kajitori.journal import logins
    from kajitori.journal.vault import Vault
    from kajitori.search.library import Library

    check_name("user", user)
    journal, count = current_journal(), 0

    def delete_some(db: Connection, table: str) -> bool:
        theirs, names = rows.users_within(db, user)
        return tombstones.delete_some(db, table, theirs, *names)

    if journal.database.has_fleet:  # first, or they would start more runs
        await journal.database.submit(partial(delete_some, table="schedules"), "write")
    users = await journal.database.submit(partial(_end_users, user))
    for each in (user, *users):
        await _cancel_all(journal, each)
    for each in (user, *users):
        while doomed := await _newest_with_descendants(journal, each):
            await _cancel(journal, doomed)
            count += len(await _erase(journal, doomed, tombstones.FORGETTING, forgotten=user))
        await logins.forget(each)
    await for_each(journal.database, _OF_A_USER, delete_some)
    await Library("none").discard_user(user)  # their messages and their documents
    await Vault().discard(user)
    await purging.finish(journal, None)  # an interrupted deletion or prune may have left runs of theirs too
    return count


async def _erase(
    journal: Journal, given: Sequence[RunRow], job: str, forgotten: str | None = None
) -> list[str]:
    """Makes tombstones of runs. Nothing need be taken out of the other runs of a user who is being `forgotten`."""

    def stays(row: RunRow) -> bool:
        return forgotten is None or not is_within(row.user, forgotten)

    doomed = {row.id: row for row in given}
    origins = [row for row in (*given, *await _holders_of_copies(journal, given)) if stays(row)]
    summarisers = []
    for row in await _downstream(journal, origins):
        if row.id in doomed:
            continue
        if (await journal.events(row.id, upto=1))[0].data.get("digest"):
            doomed[row.id] = row
        else:
            summarisers.append(row)
    for row in (*doomed.values(), *summarisers) if forgotten is None else summarisers:
        if await journal.is_owned(row.id):
            holds = "" if row.id in doomed else ", and has text of what is to be erased"
            raise RunBusy(f"Run {row.id} is at work in a live process{holds}. Wait for it, or cancel it.")
    for row in await _observers(
        journal, {(row.user, row.thread) for row in given if row.thread and stays(row)}
    ):
        await commands.cancel(journal, row.id, "What it observed was deleted.")
        doomed[row.id] = row

    def make_tombstones(db: Connection, part: Sequence[RunRow]) -> None:
        rows.refuse_new_forks(db, part, doomed)
        purging.make_tombstones(db, journal, part, records, job)

    async with journal.holding([*doomed.values(), *summarisers], _ENDING_SECONDS if forgotten else 0):
        await journal.fence_off([*doomed.values()])
        records = await purging.keep_records(journal, [*doomed.values()])
        await each_in_slices(journal.database, summarisers, tombstones.blank_summaries, 0)
        # The first goes last: as long as it stands, deleting it again finds all that is left.
        await for_each(
            journal.database, purging.parts([*reversed(doomed.values())]), make_tombstones, "fsync"
        )
        if summarisers:  # while they are held, so that none makes a new summary of its copy
            erasures = [tombstones.Erasure(row.n, row.id, row.user, job) for row in doomed.values()]
            await for_each(journal.database, erasures, tombstones.blank_copies)
    return [*doomed]


async def _holders_of_copies(journal: Journal, sources: Sequence[RunRow]) -> list[RunRow]:
    holders: dict[str, RunRow] = {}

    def look(db: Connection, source: RunRow, after: int) -> int | None:
        found, further = tombstones.holders_of_copies(db, source.id, after)
        holders.update({row.id: row for row in found})
        return further

    await each_in_slices(journal.database, sources, look, 0, "read")
    return [*holders.values()]


async def _downstream(journal: Journal, origins: Sequence[RunRow]) -> list[RunRow]:
    """Returns all that may have summed these up: themselves, later turns, and the sub-agents and forks of any."""
    found = await journal.reach(origins, "previous = ? OR parent = ? OR base = ?", through_tombstones=True)
    return [row for row in found if not row.erased]


async def _observers(journal: Journal, threads: set[tuple[str, str]]) -> list[RunRow]:
    found: list[RunRow] = []

    def look(db: Connection, thread: tuple[str, str]) -> None:
        theirs = "id IN (SELECT run FROM memory_batches WHERE user = ? AND thread = ?) AND NOT erased"
        found.extend(rows.select(db, theirs, *thread))

    await for_each(journal.database, [*threads], look, "read")
    return found


def _end_users(holder: str, db: Connection) -> list[str]:
    """Returns the holder's end users that have a run or a login."""
    theirs, names = rows.users_within(db, holder)
    query = f"SELECT DISTINCT user FROM {{}} WHERE {theirs}"
    found = {name for table in ("runs", "mcp_logins") for (name,) in db.execute(query.format(table), names)}
    return sorted(found - {holder})


def _page(user: str, before: int, db: Connection) -> list[RunRow]:
    return rows.select(db, "user = ? AND n < ? ORDER BY n DESC LIMIT ?", user, before, _PAGE)


async def _newest_with_descendants(journal: Journal, user: str) -> list[RunRow]:
    newest = await journal.database.submit(partial(_page, user, 1 << 62))
    return sorted(await journal.reach(newest, "parent = ? OR base = ?"), key=lambda row: row.n)


async def _cancel_all(journal: Journal, user: str) -> None:
    before = 1 << 62
    while page := await journal.database.submit(partial(_page, user, before)):
        await _cancel(journal, page)
        before = page[-1].n


async def _cancel(journal: Journal, found: Sequence[RunRow]) -> None:
    for row in found:
        if row.status not in FINAL:
            with contextlib.suppress(RunNotFound):
                await commands.cancel(journal, row.id, "Its user was forgotten.")
