"""This module tells failures that ended the code, which are tried again, from those that it handled, which stand."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kajitori.core.errors import NoOutput
from kajitori.durable.keys import is_inside
from kajitori.durable.step_index import StepIndex, StepRecord


@dataclass(slots=True)
class _Failure:
    key: str
    error: BaseException | None  # kept, so that its id stays its own
    task: asyncio.Task[Any] | None
    calls: int  # how many steps the root task had asked for by then
    has_fallback: bool = False  # an effect was called while it was being handled


class FailureTracker:
    """A tracker holds the failures that steps have handed to the code in one execution."""

    def __init__(self, recorded: StepIndex, began: int, root_calls: Callable[[], int]) -> None:
        self._recorded, self._began, self._root_calls = recorded, began, root_calls
        self._by_key: dict[str, _Failure] = {}
        self.by_id: dict[int, _Failure] = {}
        self._by_run: dict[str, _Failure] = {}
        self.without_result: list[str] = []  # effects for which the code was given None, for want of a result

    def add(self, key: str, error: BaseException | None, run_id: str = "") -> None:
        """Notes a failure that the code is handed. A sub-agent, `run_id`, also fails code that reads its output."""
        failure = self._by_key[key] = _Failure(key, error, asyncio.current_task(), self._root_calls())
        if error is not None:
            self.by_id[id(error)] = failure
        if run_id:
            self._by_run[run_id] = failure

    def behind(self, error: BaseException | None, under: str = "") -> list[str]:
        """Returns the steps inside `under` that led to this error, and those that failed beside them unhandled."""
        if under and under not in self._recorded.inside:
            return []
        is_open = self._is_open_under(under)
        causes = {failure.key: None for failure in self._causes(error) if is_open(failure.key)}
        if not causes:
            return []
        steps = self._recorded.steps
        since = min((steps[key].started or steps[key].first).seq for key in causes)
        for record in self._recorded.within(under) if under else steps.values():
            key = record.first.step
            if record.ended and record.ended.seq > since and _has_failed(record) and is_open(key):
                failure = self._by_key.get(key)
                is_unhandled = record.ended.seq > self._began or "cancelled" in record.ended.data
                if self._has_escaped(failure) if failure else is_unhandled:
                    causes[key] = None
        return list(causes)

    def note_fallback(self, handled: BaseException) -> None:
        for failure in self._causes(handled):
            failure.has_fallback = True

    def suspects(self, root: asyncio.Task[Any] | None) -> list[str]:
        """Returns what code that keeps raising an error of its own is most likely failing over.

        An effect whose result nobody gave comes first, unless the code has done nothing since a failure. Failures
        that it has answered with an effect come last.
        """
        is_open = self._is_open_under("")
        failures = [each for each in self._by_key.values() if each.error is not None and is_open(each.key)]
        is_last = any(
            each.calls == self._root_calls() and (each.task is root or self._has_escaped(each))
            for each in failures
        )
        if not is_last and (without_result := list(filter(is_open, self.without_result))):
            return without_result
        return [each.key for each in failures if not each.has_fallback] or [each.key for each in failures]

    def _is_open_under(self, under: str) -> Callable[[str], bool]:
        recorded = self._recorded
        return lambda key: (
            (not under or is_inside(key, under))
            and recorded.steps[key].ended is not None
            and not any(above.ended for above in recorded.around(key))
        )

    def _causes(self, error: BaseException | None) -> Iterator[_Failure]:
        """Yields the failures of steps in an error's chain.

        The search ends at a step's failure: one before it in the chain was handled by calling that step.
        """
        waiting, seen = [error], set()
        while waiting:
            if (link := waiting.pop()) is None or id(link) in seen:
                continue
            seen.add(id(link))
            found = self._by_run.get(link.run_id) if isinstance(link, NoOutput) else None
            if failure := self.by_id.get(id(link), found):
                yield failure
            elif isinstance(link, BaseExceptionGroup):
                waiting += link.exceptions
            else:
                waiting.append(link.__cause__ or link.__context__)

    def _has_escaped(self, failure: _Failure) -> bool:
        """Tells whether it ended the task that it was raised in, as with `gather`, which passes on only the first."""
        task = failure.task
        if task is None or not task.done():
            return False
        if task.cancelled():
            return isinstance(failure.error, asyncio.CancelledError)
        return any(cause is failure for cause in self._causes(task.exception()))


def _has_failed(record: StepRecord) -> bool:
    assert record.ended is not None
    return record.ended.kind == "step.failed" or record.ended.data.get("status") in ("failed", "stopped")
