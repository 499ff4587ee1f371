"""This module parks steps on futures, and decides what happens once nothing else in the run can move.

A step waits for its turn, since a resumed run gets results in their recorded order, or it waits for a person.
"""

from __future__ import annotations

import asyncio
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Literal

from kajitori.core.events import Pause
from kajitori.durable.scope import Scope, current

PATIENCE = 30.0
"""Seconds to wait for code that is busy outside any step before going on without it."""
_HOPS = 10  # turns of the event loop in which a result gets through nested `gather`s to its next step

Reason = Literal["result", "start", "person"]
_WAITS_FOR_TASKS = ("kajitori.", "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")


@dataclass(eq=False, slots=True)
class _Wait:
    scope: Scope
    reason: Reason
    pauses: Sequence[Pause]
    future: asyncio.Future[None]
    seq: int  # of the event whose turn it waits for


class Scheduler:
    def __init__(self, on_pause: Callable[[list[Pause]], None], is_closed: bool) -> None:
        self._on_pause = on_pause
        self._waits: list[_Wait] = []
        self._watcher: asyncio.Task[None] | None = None
        self._handing_over: set[Scope] = set()
        self._moves = 0
        self._closed = is_closed

    async def for_result(self, scope: Scope) -> None:
        """Waits until every step that finished before this one has had its result."""
        assert scope.parent is not None
        order = scope.parent.order
        try:
            if seq := order.get(scope.key):
                if seq < scope.parent.skips_before:  # the code does ask for those, only later than it did
                    scope.parent.skips_before = 0
                alone = scope.task is scope.parent.task and self._watcher is None
                if not (alone and next(iter(order)) == scope.key):
                    await self._park(scope, "result", seq=seq)
        finally:
            if order:
                order.pop(scope.key, None)

    @contextmanager
    def handing_over(self, scope: Scope) -> Iterator[None]:
        """Holds later results back, and counts the run as at work, while a step prepares its own."""
        with scope:
            self._handing_over.add(scope)
            try:
                yield
            finally:
                self._handing_over.discard(scope)

    async def for_turn(self, scope: Scope, seq: int | None) -> None:
        """Waits until each step that finished before this event, or now, has had its result or is not asked for."""
        assert scope.parent is not None
        seq = seq or len(scope.execution.log.events) + 1
        if next(iter(scope.parent.order.values()), seq) < seq:
            await self._park(scope, "result", seq=seq)

    async def for_start(self, scope: Scope) -> None:
        """Waits until the run has caught up with its journal, or can get no further."""
        if not scope.may_start():
            await self._park(scope, "start")

    async def for_person(self, scope: Scope, pauses: Sequence[Pause]) -> None:
        """Waits until `wake` names one of the pauses. More often the run is let go first."""
        await self._park(scope, "person", pauses)

    async def for_siblings(self) -> None:
        """Waits until branches that can come to their own questions have, so that none seems to follow this answer."""
        for _ in range(_HOPS):
            await asyncio.sleep(0)

    def wake(self, pause_id: str) -> None:
        for wait in [wait for wait in self._waits if any(pause.id == pause_id for pause in wait.pauses)]:
            self._release(wait)

    def poke(self) -> None:
        self._moves += 1
        if self._waits and self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._watch(), context=Context())

    def close(self) -> None:
        self._closed = True
        if self._watcher:
            self._watcher.cancel()

    async def _park(self, scope: Scope, reason: Reason, pauses: Sequence[Pause] = (), seq: int = 0) -> None:
        if self._closed:
            raise asyncio.CancelledError  # a step in a `finally` block, while the run is being let go
        wait = _Wait(scope, reason, pauses, asyncio.get_running_loop().create_future(), seq)
        self._waits.append(wait)
        scope.waiting = True
        self.poke()
        try:
            await wait.future
        finally:
            self._release(wait)

    def _release(self, wait: _Wait) -> None:
        if wait in self._waits:
            self._waits.remove(wait)
            wait.scope.waiting = False
            self._moves += 1
        if not wait.future.done():
            wait.future.set_result(None)

    async def _watch(self) -> None:
        still_since, was_idle = time.monotonic(), False
        try:
            while self._waits:
                moves = self._moves
                for _ in range(_HOPS):
                    await asyncio.sleep(0)
                if moves != self._moves or not self._waits or self._release_due():
                    still_since, was_idle = time.monotonic(), False
                    continue
                execution = self._waits[0].scope.execution
                if not execution.root.is_blocked():
                    return  # a step is running, and pokes when it ends
                if time.monotonic() - still_since < PATIENCE and _has_busy_task(execution):
                    was_idle = False
                    await asyncio.sleep(0.01)
                elif not was_idle:
                    was_idle = True  # look twice: a finished task may be about to wake another
                elif self._give_way():
                    was_idle = False
                else:
                    self._on_pause([pause for wait in self._waits for pause in wait.pauses])
                    return
        finally:
            self._watcher = None

    def _release_due(self) -> bool:
        due: dict[Scope | None, float] = {scope.parent: 0 for scope in self._handing_over}
        for wait in self._waits:
            if wait.reason != "result" or (parent := wait.scope.parent) is None:
                continue
            if parent not in due:
                due[parent] = next(
                    (seq for seq in parent.order.values() if seq >= parent.skips_before), math.inf
                )
            if due[parent] >= wait.seq:
                self._release(wait)
                return True
        return self._release_all([w for w in self._waits if w.reason == "start" and w.scope.may_start()])

    def _give_way(self) -> bool:
        """Frees the most harmless wait that may get the code further, once it no longer follows its journal."""
        starts = [wait for wait in self._waits if wait.reason == "start"]
        if self._release_all([wait for wait in starts if not wait.scope.is_effect]):
            return True
        if results := [wait for wait in self._waits if wait.reason == "result" and wait.scope.parent]:
            self._release(first := min(results, key=lambda wait: wait.seq))
            assert first.scope.parent is not None
            first.scope.parent.skips_before = first.seq
            return True
        return self._release_all(starts)  # each then checks for itself that no effect is unmatched

    def _release_all(self, waits: list[_Wait]) -> bool:
        for wait in waits:
            self._release(wait)
        return bool(waits)


def _has_busy_task(execution: object) -> bool:
    """Tells whether the run's own code, outside any step, is still waiting for something that will come.

    asyncio has no word for this, so it is read from where each task is suspended. A wrong answer costs time or
    an early pause, and never an effect.
    """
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
