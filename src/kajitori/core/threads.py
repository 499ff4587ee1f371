"""This module runs blocking functions beside the event loop.

`asyncio.to_thread` will not do: its few workers would queue concurrent runs behind each other, and a tool
that hangs past its timeout would keep the process from exiting.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[[], Any]]
_Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]
_KEPT_IDLE = 32
_idle: list[queue.SimpleQueue[_Job]] = []
_at_work: dict[asyncio.Future[Any], contextvars.Context] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_at_work.clear)


def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> asyncio.Future[T]:
    """Calls a function in a thread. Cancelling the future abandons the call, which runs on to its end."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    context = _at_work[future] = contextvars.copy_context()
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = queue.SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="kajitori-worker", daemon=True).start()
    jobs.put((future, lambda: context.run(function, *args, **kwargs)))
    return future


def contexts_at_work() -> list[contextvars.Context]:
    """Returns the contexts of the calls that have not returned, abandoned ones included."""
    return list(_at_work.copy().values())


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of a sync or an async function."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def settle(future: asyncio.Future[Any], result: Any = None, error: BaseException | None = None) -> None:
    """Finishes a future from any thread."""
    with contextlib.suppress(RuntimeError):  # its loop has closed, so nobody is waiting
        future.get_loop().call_soon_threadsafe(_finish, future, result, error)


def settle_all(outcomes: Iterable[_Outcome]) -> None:
    """Finishes futures in order, and wakes each of their loops only once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_Outcome]] = {}
    for outcome in outcomes:
        by_loop.setdefault(outcome[0].get_loop(), []).append(outcome)
    for loop, its_own in by_loop.items():
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(_finish_all, its_own)


def _finish_all(outcomes: list[_Outcome]) -> None:
    for outcome in outcomes:
        _finish(*outcome)


def _finish(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def _work(jobs: queue.SimpleQueue[_Job]) -> None:
    wanted = True
    while wanted:
        future, job = jobs.get()
        result = error = None
        try:
            result = job()
        except (StopIteration, SystemExit) as raised:  # a future cannot carry one; the other ends the loop
            error = RuntimeError(f"the function raised {raised!r}")
        except BaseException as raised:
            error = raised  # type: ignore[assignment]
        _at_work.pop(future, None)
        if wanted := len(_idle) < _KEPT_IDLE:
            _idle.append(jobs)
        settle(future, result, error)
        del future, job, result, error


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
