"""This module works on turns in the background, one at a time in each thread, and again until they are over."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Coroutine
from typing import Any
from weakref import WeakValueDictionary

from kajitori.channels.slack.api import Json, log
from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.channels.slack.turns import TurnRunner
from kajitori.core.errors import JournalError, KajitoriError
from kajitori.journal.journal import current_journal

SECONDS_BETWEEN_SWEEPS = 10.0
_SWEEPS_BETWEEN_PRUNINGS = 360


class Scheduler:
    def __init__(self, turns: TurnRunner, ledger: Ledger) -> None:
        self._turns, self._ledger = turns, ledger
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        # Held while turns are queued, so that those of a thread keep the order in which they came.
        self.intake = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._under_way: dict[str, str | None] = {}  # by run, the member who has just asked for it

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    async def stop(self) -> None:
        """Runs are left interrupted, and go on at the next start."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def answer(self, turn: Turn, message: Json) -> None:
        await self._take_up_others(turn)  # one may have been approved elsewhere, and must not be superseded
        self._take_up(turn, message)

    def unanswered(self, member: str) -> int:
        return sum(each == member for each in self._under_way.values())

    async def sweep(self) -> None:
        idle_runs = await self._turns.idle_runs()
        async with self.intake:
            for turn in await self._ledger.open_turns():
                if turn.run not in idle_runs:
                    self._take_up(turn)

    async def keep_sweeping(self) -> None:
        """Looks for a decision made at a terminal, an approval that expires, a sleep that ends, and an outage."""
        for number in itertools.count():
            try:
                if number % _SWEEPS_BETWEEN_PRUNINGS == 0:
                    await self._ledger.prune()
                await asyncio.sleep(SECONDS_BETWEEN_SWEEPS)
                await self.sweep()
            except JournalError as error:
                log.warning("Cannot look for turns to take up: %s", error)

    @contextlib.asynccontextmanager
    async def before_advancing(self, turn: Turn) -> AsyncIterator[None]:
        """Waits for what came earlier on the turn's thread, runs the block, and then advances the turn."""
        async with self._alone(turn):
            await self._ledger.set_open(turn.run, True)
            yield
            await self._turns.advance(turn)

    def _take_up(self, turn: Turn, message: Json | None = None) -> None:
        async def work() -> None:
            try:
                async with self._alone(turn):
                    if await self._ledger.is_open(turn.run):
                        await self._turns.advance(turn, message)
            finally:
                del self._under_way[turn.run]
            if message:
                async with self.intake:  # it may have answered their questions, or superseded them
                    await self._take_up_others(turn)

        if turn.run not in self._under_way:
            self._under_way[turn.run] = turn.member if message else None
            self.spawn(work())

    async def _take_up_others(self, turn: Turn) -> None:
        for other in await self._ledger.open_beside(turn):
            self._take_up(other)

    @contextlib.asynccontextmanager
    async def _alone(self, turn: Turn) -> AsyncIterator[None]:
        lock = self._locks.setdefault((turn.user, turn.thread or turn.run), asyncio.Lock())
        async with lock, exclusively(f"slack turn {turn.run}"):
            yield

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s", error, exc_info=None if isinstance(error, KajitoriError) else error)


@contextlib.asynccontextmanager
async def exclusively(name: str) -> AsyncIterator[None]:
    """Locks across processes, since one may bring a run while another serves."""
    database = current_journal().database
    while not await database.take(name):
        await asyncio.sleep(0.05)
    try:
        yield
    finally:
        database.release(name)
