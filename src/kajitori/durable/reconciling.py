"""Settles an effect's unknown outcome by asking its service, through the step's `reconcile` function."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kajitori.core import threads
from kajitori.core.error_reports import log_error, summary
from kajitori.core.errors import JournalError
from kajitori.core.events import Event
from kajitori.durable.scope import Scope, current

if TYPE_CHECKING:
    from kajitori.durable.execution import Outcome

DEFAULT_TIMEOUT = 120.0
"""Seconds for a step that has `reconcile` and names no timeout. Without one its time would never be over."""
MARGIN = 2.0
"""Seconds past a try's deadline before a no is believed, since the service has a clock of its own."""
MAX_TRIES = 3
"""How often one execution does a lost effect again before it asks a person."""
_LEAST_PATIENCE = 60.0
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 15.0


class Unsettled(Exception):
    """The service could not say. The message tells the person who is asked instead."""


@dataclass(frozen=True, slots=True)
class Reconciler:
    ask: Callable[[Event], Awaitable[Any]]
    """Calls the user's function about the try that this event began."""
    accept: Callable[[Any], Awaitable[Outcome]]
    """The step's outcome, given what that function has found."""
    timeout: float | None


async def look_up(reconciler: Reconciler, started: Event, scope: Scope) -> Outcome | None:
    """Ask once. None means only that the effect has not happened yet. Raises `Unsettled`."""
    try:
        with Scope(scope.execution, scope, started.step) as asking:
            asking.is_reconciling, asking.timeout = True, reconciler.timeout
            async with asyncio.timeout(max(reconciler.timeout or 0, _LEAST_PATIENCE)):
                found = await reconciler.ask(started)
        if found is False:
            raise ValueError("it returned False, and only None says that the effect did not happen")
        outcome = None if found is None else await reconciler.accept(found)
    except JournalError:
        raise
    except Exception as error:
        log_error(error, "A reconcile function", started.run_id, started.step)
        raise Unsettled(f"Its reconcile function could not tell ({summary(error, 300)}).") from error
    if outcome:
        outcome.data["reconciled"] = True
    return outcome


async def settled_at_once(reconciler: Reconciler) -> Outcome | None:
    """For the running step, whose function has raised an error that says nothing: its outcome if it happened."""
    scope = current.get()
    assert scope is not None
    started = scope.execution.recorded.steps[scope.key].started
    assert started is not None
    try:
        return await look_up(reconciler, started, scope)
    except Unsettled:
        return None


async def reconcile(reconciler: Reconciler, started: Event, scope: Scope) -> Outcome | None:
    """The outcome if the effect happened, and None once it is sure that it never will. Raises `Unsettled`."""
    timeout = started.data.get("timeout", reconciler.timeout)
    deadline, wait = started.time + (timeout or 0), _FIRST_WAIT
    patience = time.monotonic() + (timeout or 0) + _LEAST_PATIENCE
    while True:
        is_running = _is_running(started)
        if is_running:  # Python cannot stop a thread, and this one may yet send its request
            deadline = max(deadline, time.time() + (timeout or 0))
        left = deadline + MARGIN - time.time()  # before asking, since the answer is as old as the question
        if outcome := await look_up(reconciler, started, scope):
            return outcome
        if timeout is None:
            raise Unsettled("Its service does not know of it, but with no timeout it may still arrive.")
        if left <= 0:
            return None
        if is_running and time.monotonic() > patience:
            raise Unsettled("Its service does not know of it, but its function is still running.")
        await asyncio.sleep(min(wait, left))
        wait = min(wait * 2, _LONGEST_WAIT)


def _is_running(started: Event) -> bool:
    scopes = (context.get(current) for context in threads.contexts_at_work())
    return any(
        scope and scope.acts_as(started.run_id, started.step) and not scope.is_reconciling for scope in scopes
    )
