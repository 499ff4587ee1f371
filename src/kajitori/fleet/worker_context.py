"""A run learns of the worker that executes it from this context. Any other process has none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from kajitori.durable.execution import LEFT_BY_CALLER, Execution
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Program

HANDOVER = replace(LEFT_BY_CALLER, reason="Its worker is shutting down.", is_handover=True)


@dataclass(frozen=True, slots=True)
class WorkerContext:
    queue: str
    programs: Mapping[str, Program[Any]]
    spreads: bool
    lend_slot: Callable[[], contextlib.AbstractContextManager[None]]

    def has(self, program: Program[Any]) -> bool:
        loaded = self.programs.get(program.name)
        return loaded is not None and loaded.original is program.original


current: ContextVar[WorkerContext | None] = ContextVar("kajitori_worker", default=None)


def waiting_for_a_run() -> contextlib.AbstractContextManager[None]:
    """Lets the worker take one more run meanwhile, which could be the very one that is waited for."""
    worker = current.get()
    return worker.lend_slot() if worker else contextlib.nullcontext()


def hand_over(attempt: Attempt) -> None:
    """Stops a run for another worker to go on with, at the first moment when no effect is under way.

    A model call is dropped, and made again elsewhere. Halting at once would spare an effect too, but not one that
    has steps or sub-agents still to come inside it.
    """

    def look(_: object = None) -> None:
        if not _is_in_an_effect(attempt.execution):
            attempt.execution.halt(HANDOVER)

    attempt.log.listeners.append(look)
    look()


def _is_in_an_effect(execution: Execution) -> bool:
    steps = execution.recorded.steps
    return any(
        scope.acting and scope.key in steps and steps[scope.key].unknown
        for scope in execution.root.descendants()
    ) or any(map(_is_in_an_effect, execution.children))
