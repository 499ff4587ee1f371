"""This module runs the loop that owns every connection in a thread of its own, since a run's loop ends with it."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kajitori.core.paths import journal_context

T = TypeVar("T")
_EXIT_SECONDS = 8.0
_starting = threading.Lock()


class LoopThread:
    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._held: dict[asyncio.Task[None], Callable[[], None]] = {}
        threading.Thread(target=self._loop.run_forever, name="kajitori-mcp", daemon=True).start()
        atexit.register(self._at_exit)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        # With nothing but the journal, so that a connection does not keep alive the run that opened it.
        return journal_context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def hold(self, work: Coroutine[Any, Any, None], stop: Callable[[], None]) -> asyncio.Task[None]:
        """Starts a task, from this loop itself, that `stop` ends when the process exits."""
        task = self._loop.create_task(work)
        self._held[task] = stop
        task.add_done_callback(self._held.pop)
        return task

    def _at_exit(self) -> None:
        if self._held and self._pid == os.getpid():
            concurrent.futures.wait([self.submit(self._stop_all())], _EXIT_SECONDS)

    async def _stop_all(self) -> None:
        for stop in self._held.values():
            stop()
        await asyncio.gather(*self._held, return_exceptions=True)


def loop_thread() -> LoopThread:
    with _starting:
        return _thread_of(os.getpid())  # a forked process has no thread of its parent's


@functools.cache
def _thread_of(pid: int) -> LoopThread:
    return LoopThread()
