"""What a run can know of the worker that executes it. In any other process there is no station."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kajitori.durable.execution import INTERRUPTED, Ending

if TYPE_CHECKING:
    from kajitori.runtime.program import Runnable

HANDOVER = Ending("stopped", "Its worker is shutting down.", INTERRUPTED.cause)


@dataclass(frozen=True, slots=True)
class Station:
    queue: str
    programs: Mapping[str, Runnable[Any]]
    spreads: bool
    lend_slot: Callable[[], contextlib.AbstractContextManager[None]]

    def has(self, program: Runnable[Any]) -> bool:
        return self.programs.get(program.name) is (program._capped.agent if program._capped else program)


here: ContextVar[Station | None] = ContextVar("kajitori_station", default=None)


def waiting_for_a_run() -> contextlib.AbstractContextManager[None]:
    """Meanwhile the worker may take one more run, which could be the very one that is waited for."""
    station = here.get()
    return station.lend_slot() if station else contextlib.nullcontext()
