"""Tells whether a run's own code, outside any step, is still waiting for something that will come.

asyncio has no word for this, so it is read from where each task is suspended. A wrong answer costs time or
an early pause, and never an effect.
"""

from __future__ import annotations

import asyncio
import gc
from contextvars import Context
from typing import Any

from kajitori.durable.scope import current

_WAITS_FOR_TASKS = ("kajitori.", "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")


def has_busy_task(execution: object) -> bool:
    me = asyncio.current_task()
    for task in asyncio.all_tasks():
        scope = _context_of(task).get(current)
        if task is not me and scope is not None and scope.execution is execution and _is_busy(task):
            return True
    return False


def _context_of(task: asyncio.Task[Any]) -> Context:
    if get_context := getattr(task, "get_context", None):  # Python 3.12 and later
        context: Context = get_context()
        return context
    return next((held for held in gc.get_referents(task) if isinstance(held, Context)), Context())


def _is_busy(task: asyncio.Task[Any]) -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return True
    if isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children"):  # another task, or `gather`
        return False
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    frame = getattr(coroutine, "cr_frame", None)
    if frame is None or frame.f_code is asyncio.sleep.__code__:
        return True
    return not frame.f_globals.get("__name__", "").startswith(_WAITS_FOR_TASKS)
