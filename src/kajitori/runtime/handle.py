"""A handle on a run that is under way, here or in another process."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Generic, Self, TypeVar

from kajitori.agent import station
from kajitori.core.errors import RunFailed
from kajitori.core.events import Event
from kajitori.core.typed import Codec
from kajitori.durable.execution import LEFT_BY_CALLER
from kajitori.journal.journal import Journal
from kajitori.runtime import blocking, commands
from kajitori.runtime.attempt import Attempt, OnEvent
from kajitori.runtime.guarding import guards_of
from kajitori.runtime.run import Run, load

T = TypeVar("T")
EFFECT_PATIENCE = 600.0
"""Seconds that an effect may go on after its run's caller has left."""
_POLL = 0.05
_driving: set[asyncio.Task[Any]] = set()  # asyncio alone would let a task that nobody holds be collected


class RunHandle(Generic[T]):
    """A run that has been started, to wait for, follow, steer or cancel."""

    def __init__(self, journal: Journal, run_id: str, codec: Codec, attempt: Attempt | None = None) -> None:
        self.id = run_id
        self._journal, self._codec, self._attempt = journal, codec, attempt
        self._task: asyncio.Task[Run[T]] | None = None
        self._listening: asyncio.Task[None] | None = None
        if attempt:
            self._task = asyncio.create_task(attempt.drive(), name=f"kajitori run {run_id}")
            _driving.add(self._task)
            self._task.add_done_callback(lambda task: _forget(task, attempt))

    async def wait(self) -> Run[T]:
        """The run once it ends or pauses. Raises `RunFailed`. Giving up the wait leaves the run at work."""
        if self._task:
            return await asyncio.shield(self._task)
        with station.waiting_for_a_run():
            if self._listening and not self._listening.done():
                await asyncio.shield(self._listening)  # so that the listener has heard it all
            else:
                await commands.at_rest(self._journal, self.id)
        run = await load(self._journal, self.id, self._codec)
        if run.status == "failed":
            raise RunFailed(run)
        return run

    async def events(self) -> AsyncIterator[Event]:
        """Every event so far and then each new one. Deltas are heard only in the process that owns the run."""
        if self._attempt is None and self._journal.database.is_postgres:
            async with contextlib.aclosing(self._followed()) as followed:
                async for event in followed:
                    yield event
            return
        if self._attempt is None or self._task is None:
            seq, owned = 0, True
            while owned:
                owned = await self._journal.is_owned(self.id)
                for event in await self._journal.events(self.id, after=seq):
                    seq = event.seq
                    yield event
                await asyncio.sleep(_POLL if owned else 0)
            return
        log = self._attempt.log
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        for event in log.events[: log.published]:
            queue.put_nowait(event)
        self._attempt.watch(queue.put_nowait)
        self._task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while heard := await queue.get():
                yield heard
        finally:
            log.listeners.remove(queue.put_nowait)

    async def send(self, text: str) -> None:
        """The model reads it before its next call."""
        guards = guards_of(self._attempt.program) if self._attempt else None
        await commands.send(self._journal, self.id, text, guards=guards)

    async def cancel(self) -> Run[T]:
        await commands.cancel(self._journal, self.id)
        return await load(self._journal, self.id, self._codec)

    async def _own(self) -> Run[T]:
        """Like `wait`, but a run in this process stops when the wait is given up."""
        try:
            return await self.wait()
        except asyncio.CancelledError:
            if self._task and self._attempt:
                await _wind_down(self._attempt, self._task)
            raise
        finally:
            if self._listening:
                self._listening.cancel()

    def _listen(self, listener: OnEvent | None, heard: dict[str, int]) -> Self:
        """To a run in the fleet, until it rests. `heard` is the last event of each run that is not news."""
        from kajitori.agent.following import follow

        if listener:
            following = follow(self._journal, self.id, listener, heard)
            self._listening = asyncio.create_task(following, context=contextvars.Context())
            _driving.add(self._listening)
            self._listening.add_done_callback(_forget)
        return self

    async def _followed(self) -> AsyncGenerator[Event, None]:
        from kajitori.agent.following import follow

        base_seq = (await self._journal.row(self.id)).base_seq or 0
        for inherited in await self._journal.events(self.id, upto=base_seq):
            yield inherited
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(follow(self._journal, self.id, queue.put_nowait))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            with station.waiting_for_a_run():
                while event := await queue.get():
                    yield event
            await task
        finally:
            task.cancel()


async def _wind_down(attempt: Attempt, task: asyncio.Task[Any]) -> None:
    """An effect under way finishes and is recorded, even if the caller is cancelled again and waits no longer."""
    if blocking.is_interrupted():
        task.cancel()
    else:
        attempt.execution.halt(LEFT_BY_CALLER)
        timer = task.get_loop().call_later(EFFECT_PATIENCE, task.cancel)
        task.add_done_callback(lambda _: timer.cancel())
    await asyncio.wait([task])


def _forget(task: asyncio.Task[Any], attempt: Attempt | None = None) -> None:
    _driving.discard(task)
    if attempt:
        attempt.log.release()  # a task that is cancelled before it starts runs none of its code
    if not task.cancelled():
        task.exception()  # `wait` reports it, and a run that nobody waits for has it in its journal
