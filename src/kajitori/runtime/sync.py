"""This module runs a coroutine for a caller that is not async, wherever that caller is."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from kajitori.core.errors import UsageError
from kajitori.core.threads import running_loop
from kajitori.durable.scope import enclosing_scope

T = TypeVar("T")
_main: contextvars.ContextVar[asyncio.Task[Any] | None] = contextvars.ContextVar(
    "kajitori_main", default=None
)


async def as_main(coroutine: Coroutine[Any, Any, T]) -> T:
    """Marks the first task of a loop that we have started ourselves, which only Ctrl-C cancels."""
    _main.set(asyncio.current_task())
    return await coroutine


def is_interrupted() -> bool:
    task = _main.get()
    return task is not None and task.cancelling() > 0


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    scope, loop = enclosing_scope(), running_loop()
    if scope and loop is scope.execution.loop:
        coroutine.close()
        raise UsageError("Inside an async tool, hook or workflow, use `await x.run(...)` and not run_sync().")
    if scope:  # in a sync tool's thread
        return asyncio.run_coroutine_threadsafe(coroutine, scope.execution.loop).result()
    return _beside_a_loop(coroutine) if loop else asyncio.run(as_main(coroutine))


def _beside_a_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """A notebook's loop is already running, so the work gets a thread and a loop of its own."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    started: concurrent.futures.Future[asyncio.Task[Any]] = concurrent.futures.Future()

    async def main() -> T:
        task = asyncio.current_task()
        assert task is not None
        started.set_result(task)
        return await as_main(coroutine)

    def work() -> None:
        try:
            outcome.set_result(asyncio.run(main()))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    try:
        return outcome.result()
    except KeyboardInterrupt:
        if not outcome.done():
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            thread.join()
        raise
