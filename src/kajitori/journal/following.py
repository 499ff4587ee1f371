"""This module follows runs that are at work elsewhere. In PostgreSQL, one poll serves all that a loop follows."""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial

from kajitori.core.events import Event
from kajitori.core.threads import settle
from kajitori.journal import outbox, rows
from kajitori.journal.database import Connection, Database
from kajitori.journal.journal import Journal

Heard = dict[str, int]  # the last event that a follower has had of each run in a tree

_QUICKEST, _SLOWEST = 0.05, 1.0
_REST_PER_POLL = 5  # times as long as the poll took
_log = logging.getLogger("kajitori.fleet")

_STANDING = f"""
    SELECT runs.id, {outbox.AT_WORK}, runs.name, outbox.queue,
        outbox.asked_at < now() - interval '3 seconds'
            AND coalesce(fleet_queues.polled_at < now() - interval '10 seconds', true),
        outbox.lacked_at < now() - interval '3 seconds'
    FROM runs LEFT JOIN outbox ON outbox.run = runs.id LEFT JOIN fleet_queues USING (queue)
    WHERE runs.id = ANY(?)
"""
_TAILS = f"""
    WITH RECURSIVE tree (top, id, n) AS (
        SELECT id, id, n FROM runs WHERE id = ANY(?) AND NOT erased
        UNION ALL SELECT top, runs.id, runs.n FROM runs JOIN tree ON runs.parent = tree.id WHERE NOT erased
    )
    SELECT top, id, (
        SELECT max(events.id) & {rows.LAST_SEQ} FROM events
        WHERE events.id BETWEEN n::bigint << 32 AND (n::bigint << 32) + {rows.LAST_SEQ}
    ) FROM tree
"""


@dataclass(eq=False, slots=True)
class _Follower:
    run_id: str
    hear: Callable[[Event], object] | None
    heard: Heard
    rested: asyncio.Future[None]


@dataclass(slots=True)
class _News:
    at_work: set[str] = field(default_factory=set)
    events: dict[_Follower, list[Event]] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)


async def at_rest(journal: Journal, run_id: str) -> None:
    """Returns once no process is at work on the run, and no worker is about to be."""
    if journal.database.has_fleet:
        return await follow(journal, run_id)
    while await journal.is_owned(run_id):
        await asyncio.sleep(0.02)
    return None


async def events(journal: Journal, run_id: str) -> AsyncGenerator[Event, None]:
    """Yields every event of a run so far, and then each new one until it rests."""
    if not journal.database.has_fleet:
        seq, is_owned = 0, True
        while is_owned:
            is_owned = await journal.is_owned(run_id)
            for event in await journal.events(run_id, after=seq):
                seq = event.seq
                yield event
            await asyncio.sleep(_QUICKEST if is_owned else 0)
        return
    for inherited in await journal.events(run_id, upto=(await journal.row(run_id)).base_seq or 0):
        yield inherited
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(follow(journal, run_id, queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while heard := await queue.get():
            yield heard
        await task
    finally:
        task.cancel()


async def follow(
    journal: Journal, run_id: str, hear: Callable[[Event], object] | None = None, heard: Heard | None = None
) -> None:
    """Returns once the run is at rest. `hear` gets its events and its sub-agents', but for those `heard`."""
    loop = asyncio.get_running_loop()
    follower = _Follower(run_id, hear, dict(heard or {}), loop.create_future())
    poll = _polls.get((loop, journal.database)) or _Poll(loop, journal.database)
    poll.followers.add(follower)
    try:
        await follower.rested
    finally:
        poll.followers.discard(follower)


async def heard_so_far(journal: Journal, run_id: str) -> Heard:
    return (await journal.database.submit(partial(_tails, [run_id])))[run_id]


async def unheard(journal: Journal, run_id: str, heard: Heard) -> list[Event]:
    return await journal.database.submit(
        lambda connection: _unheard(connection, _tails([run_id], connection)[run_id], heard)
    )


class _Poll:
    """A poll lasts while it has followers."""

    def __init__(self, loop: asyncio.AbstractEventLoop, database: Database) -> None:
        self.followers: set[_Follower] = set()
        self._loop, self._database = loop, database
        self._warned: set[str] = set()
        self._task = loop.create_task(self._keep_looking(), context=contextvars.Context())
        _polls[loop, database] = self

    async def _keep_looking(self) -> None:
        try:
            while followers := list(self.followers):
                began = time.monotonic()
                try:
                    self._tell(followers, await self._database.submit(partial(_look, followers), "snapshot"))
                except Exception as error:
                    for follower in followers:
                        settle(follower.rested, None, error)
                await asyncio.sleep(
                    min(_SLOWEST, max(_QUICKEST, (time.monotonic() - began) * _REST_PER_POLL))
                )
        finally:
            del _polls[self._loop, self._database]

    def _tell(self, followers: list[_Follower], news: _News) -> None:
        for warning in news.warnings - self._warned:
            _log.warning("%s", warning)
        self._warned |= news.warnings
        for follower in followers:
            if follower.rested.done():
                continue
            for event in news.events.get(follower, ()):
                follower.heard[event.run_id] = event.seq
                # As on one machine, a sub-agent is first heard of through its parent's `child.started`.
                if event.kind != "run.created" or event.run_id == follower.run_id:
                    self._pass_on(follower, event)
            if follower.run_id not in news.at_work:
                follower.rested.set_result(None)

    def _pass_on(self, follower: _Follower, event: Event) -> None:
        assert follower.hear is not None
        try:
            follower.hear(event)
        except Exception as error:  # one listener's fault must not end the wait, nor anyone else's
            message = f"A listener of run {follower.run_id} failed on {event.kind}"
            self._loop.call_exception_handler({"message": message, "exception": error})


_polls: dict[tuple[asyncio.AbstractEventLoop, Database], _Poll] = {}


def _look(followers: list[_Follower], connection: Connection) -> _News:
    news = _News()
    for run_id, is_at_work, name, queue, is_neglected, is_lacked in connection.execute(
        _STANDING, ([follower.run_id for follower in followers],)
    ):
        if is_at_work:
            news.at_work.add(run_id)
        if is_at_work and is_neglected:
            news.warnings.add(
                f"No worker is polling the queue {queue!r}, so its runs wait. Start one: kajitori worker FILE.py"
            )
        elif is_at_work and is_lacked:
            news.warnings.add(
                f"No worker of the queue {queue!r} has loaded {name!r}, so its runs wait. Start one that has."
            )
    if listening := [follower for follower in followers if follower.hear]:
        tails = _tails([follower.run_id for follower in listening], connection)
        for follower in listening:
            news.events[follower] = _unheard(connection, tails[follower.run_id], follower.heard)
    return news


def _unheard(connection: Connection, tails: Heard, heard: Heard) -> list[Event]:
    by_run = [
        rows.own_events(connection, rows.require(connection, run_id), heard.get(run_id, 0), seq)
        for run_id, seq in tails.items()
        if seq > heard.get(run_id, 0)
    ]
    return list(heapq.merge(*by_run, key=lambda event: event.time))


def _tails(run_ids: list[str], connection: Connection) -> dict[str, Heard]:
    tails: dict[str, Heard] = defaultdict(dict)
    for top, run_id, seq in connection.execute(_TAILS, (run_ids,)):
        tails[top][run_id] = seq
    return tails
