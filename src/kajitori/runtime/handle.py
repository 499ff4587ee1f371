"""A handle stands for a run that is under way, in this process or in another."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from kajitori.core.errors import RunFailed
from kajitori.core.events import Event
from kajitori.durable.execution import INTERRUPTED, LEFT_BY_CALLER
from kajitori.journal import following
from kajitori.runtime import sync
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import OnEvent, Program
from kajitori.runtime.run import Run

if TYPE_CHECKING:
    from kajitori.runtime.runtime import Runtime

T = TypeVar("T")
EFFECT_PATIENCE = 600.0
"""Seconds that an effect may go on after its run's caller has left."""
_driving: set[asyncio.Task[Any]] = set()  # asyncio alone would let a task that nobody holds be collected


class RunHandle(Generic[T]):
    """A handle lets you wait for, follow, steer or cancel a run that has been started."""

    def __init__(
        self, runtime: Runtime, run_id: str, program: Program[T] | None, attempt: Attempt | None = None
    ) -> None:
        self.id = run_id
        self._runtime, self._program, self._attempt = runtime, program, attempt
        self._task: asyncio.Task[Run[T]] | None = None
        self._listening: asyncio.Task[None] | None = None
        if attempt:
            self._task = asyncio.create_task(attempt.drive(), name=f"kajitori run {run_id}")
            _driving.add(self._task)
            self._task.add_done_callback(lambda task: _forget(task, attempt))

    async def wait(self) -> Run[T]:
        """Returns the run once it ends or pauses, or raises `RunFailed`. Giving up the wait leaves it at work."""
        if self._task:
            return await asyncio.shield(self._task)
        await self.at_rest()
        run = await self._runtime.get(self.id, self._program)
        if run.status == "failed":
            raise RunFailed(run)
        return run

    async def attend(self) -> Run[T]:
        """Waits as `wait` does, but a run in this process stops when the wait is given up.

        An effect under way finishes and is recorded, even if the caller is cancelled again and waits no longer.
        """
        try:
            return await self.wait()
        except asyncio.CancelledError:
            await self.stop(0 if sync.is_interrupted() else EFFECT_PATIENCE)
            raise
        finally:
            if self._listening:
                self._listening.cancel()

    async def at_rest(self) -> None:
        """Returns once no process is at work on the run, and no worker is about to be."""
        with self._runtime.dispatcher.waiting():
            if self._listening and not self._listening.done():
                await asyncio.shield(self._listening)  # so that the listener has heard it all
            else:
                await following.at_rest(self._runtime.journal, self.id)

    async def events(self) -> AsyncIterator[Event]:
        """Yields every event so far and then each new one. Only the process that owns the run hears deltas."""
        if self._attempt is None or self._task is None:
            async with contextlib.aclosing(following.events(self._runtime.journal, self.id)) as followed:
                with self._runtime.dispatcher.waiting():
                    async for event in followed:
                        yield event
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
        """Says something to the run, whose model reads it before its next call."""
        await self._runtime.send(self.id, text, program=self._program)

    async def cancel(self) -> Run[T]:
        return await self._runtime.cancel(self.id, self._program)

    @property
    def is_local(self) -> bool:
        """Says whether the run was set to work in this process, by the call that made this handle."""
        return self._task is not None

    @property
    def was_interrupted(self) -> bool:
        ending = self._attempt and self._attempt.execution.ending
        return bool(ending and ending.cause == INTERRUPTED.cause)

    def when_done(self, callback: Callable[[], object]) -> None:
        """Calls back once a local run has ended or paused."""
        assert self._task is not None
        self._task.add_done_callback(lambda _: callback())

    def interrupt(self) -> None:
        """Has a local run start no further step. It is `stopped` once its effects under way have finished."""
        if self._attempt:
            self._attempt.execution.halt(LEFT_BY_CALLER)

    async def stop(self, patience: float) -> None:
        """Interrupts a local run and waits for it. An effect that takes more than `patience` seconds is cut off."""
        if (task := self._task) is None:
            return
        if patience:
            self.interrupt()
            timer = task.get_loop().call_later(patience, task.cancel)
            task.add_done_callback(lambda _: timer.cancel())
        else:
            task.cancel()
        await asyncio.wait([task])

    def listen(self, listener: OnEvent | None, heard: following.Heard) -> Self:
        """Passes on the events of a run in the fleet until it rests, but for those that are `heard` already."""
        if listener:
            follow = following.follow(self._runtime.journal, self.id, listener, heard)
            self._listening = asyncio.create_task(follow, context=contextvars.Context())
            _driving.add(self._listening)
            self._listening.add_done_callback(_forget)
        return self


def _forget(task: asyncio.Task[Any], attempt: Attempt | None = None) -> None:
    _driving.discard(task)
    if attempt:
        attempt.log.release()  # a task that is cancelled before it starts runs none of its code
    if not task.cancelled():
        task.exception()  # `wait` reports it, and a run that nobody waits for has it in its journal
