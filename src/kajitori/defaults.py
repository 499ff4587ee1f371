"""This module finds the runtime of a caller who names none, which is the only use that is made of the environment."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from kajitori.journal.journal import current_journal
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.runtime import Runtime, active_runtime

Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


def current_runtime() -> Runtime:
    """Returns the runtime that the caller works in, or else the one that the environment describes.

    That one has the journal in `KAJITORI_DB` or `KAJITORI_HOME`, and with `TEMPORAL_ADDRESS` it has a fleet.
    """
    runtime, journal = active_runtime.get(), current_journal()
    if runtime and runtime.journal is journal:
        return runtime
    if not journal.database.has_fleet:
        return Runtime(journal)
    from kajitori.fleet.dispatcher import Fleet

    return Runtime(journal, Fleet(fleet_queue()))


class HostRuntime:
    """A host, such as a server, keeps its runtime in this, and enters it for each request and background task.

    A host that is given none has the one that was current when it was made, or else the environment's at the time.
    """

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime or active_runtime.get()

    def entered(self) -> contextlib.AbstractContextManager[object]:
        return self._runtime.as_current() if self._runtime else contextlib.nullcontext()


def in_own_runtime(method: Method) -> Method:
    """Has an async method of a host run in the host's `runtime`."""

    @functools.wraps(method)
    async def entered(host: Any, /, *args: Any, **kwargs: Any) -> Any:
        with host.runtime.entered():
            return await method(host, *args, **kwargs)

    return cast(Method, entered)
