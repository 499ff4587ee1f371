"""This module settles a step that has begun and not ended: its service or a person says, or the code gives it up."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from kajitori.core import threads
from kajitori.core.error_reports import log_error, summary
from kajitori.core.errors import JournalError
from kajitori.core.events import Event, Pause
from kajitori.durable.scope import Scope, current, here
from kajitori.durable.snapshot import record_failure
from kajitori.durable.step_index import StepRecord

if TYPE_CHECKING:
    from kajitori.durable.execution import CodeStep, Execution, Outcome, Step
    from kajitori.events import StepFailedData, StepFinishedData, ToolFinishedData

DEFAULT_TIMEOUT = 120.0
"""Seconds for a step that has `reconcile` and names no timeout. Without one its time would never be over."""
MARGIN = 2.0
"""Seconds past a try's deadline before a no is believed, since the service has a clock of its own."""
MAX_TRIES = 3
"""How often one execution does a lost effect again before it asks a person."""
_LEAST_PATIENCE = 60.0
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 15.0
_LEEWAY = 0.25  # seconds by which a timer of the user's may be later than it was


class Unsettled(Exception):
    """The service could not say. The message tells the person who is asked instead."""


@dataclass(frozen=True, slots=True)
class Reconciler:
    ask: Callable[[Event], Awaitable[Any]]
    """Calls the user's function about the try that this event began."""
    accept: Callable[[Any], Awaitable[Outcome]]
    """Returns the step's outcome, given what that function has found."""
    timeout: float | None


async def look_up(reconciler: Reconciler, started: Event, scope: Scope) -> Outcome | None:
    """Asks the service once. None means only that the effect has not happened yet. Raises `Unsettled`."""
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
        cast("StepFinishedData | ToolFinishedData", outcome.data)["reconciled"] = True
    return outcome


async def settled_at_once(reconciler: Reconciler) -> Outcome | None:
    """Returns the running step's outcome if it happened, after its function has raised an error that says nothing."""
    scope = here()
    started = scope.execution.recorded.steps[scope.key].started
    assert started is not None
    try:
        return await look_up(reconciler, started, scope)
    except Unsettled:
        return None


async def reconcile(reconciler: Reconciler, started: Event, scope: Scope) -> Outcome | None:
    """Returns the outcome if the effect happened, and None once it is sure that it never will. Raises `Unsettled`."""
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


class Recovery:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._recorded = execution, execution.recorded

    def about(self, record: StepRecord) -> Pause:
        """Returns the question whether an effect has happened."""
        started = record.started
        assert started is not None
        reason = f"{record.name} began and did not finish, so it may or may not have happened."
        if failure := record.failure:
            reason = f"{record.name} may or may not have happened before it raised {failure}"
        inner = self._recorded.inside.get(started.step, {}).values()
        if any("after" in each.first.data for each in inner):
            reason = (
                f"{record.name} had returned when a step in a hook held it up, and its result is lost. "
                "Say `happened`, with the result if you know it: `retry` would do it a second time."
            )
        elif inner:
            reason += (
                " It has steps or sub-agents inside: `retry` goes on with those and repeats only its other code,"
                " and `happened` skips those that are left. If that code has no effect, declare it idempotent."
            )
        about: object = started.seq
        if record.lacks_result:
            reason = (
                f"{record.name} is said to have happened, and the run has failed since. Say what it returned."
            )
            about = (started.seq, record.reopened)
        shown = {"arguments": record.arguments, "reconcilable": "timeout" in started.data}
        return self._execution.pause("unknown_outcome", started.step, record.name, reason, about, **shown)

    def undecided(self, records: list[StepRecord]) -> list[Pause]:
        pauses = [self.about(record) for record in records if record.unknown]
        return [self._execution.standing(pause) for pause in pauses if self._execution.decided(pause) is None]

    async def settle(self, step: Step, record: StepRecord, scope: Scope, tries: int) -> Outcome | None:
        """Learns what became of an effect, from its service or else a person. None says to do it again."""
        assert record.started is not None
        pause = self.about(record)
        if step.reconciler and not scope.is_cut_off and self._execution.decided(pause) is None:
            try:
                outcome = await reconcile(step.reconciler, record.started, scope)
            except Unsettled as why:
                pause = replace(pause, reason=f"{pause.reason} {why}")
            else:
                if outcome or tries < MAX_TRIES:
                    return outcome
                reason = f"{pause.reason} Its service knows of none of its last {tries + 1} tries."
                pause = replace(pause, reason=reason)
        return await self.consult(step, pause)

    async def consult(self, step: Step, pause: Pause) -> Outcome | None:
        """Asks a person what became of an effect. No outcome means that they want it done."""
        while (decision := await self._execution.ask(pause)).choice != "retry":
            try:
                return step.settle(decision)
            except ValueError as error:
                reason = f"The result that was given does not fit: {error}"
                pause = self._execution.pause(
                    pause.kind, step.key, pause.name, reason, pause.id, arguments=pause.arguments
                )
        return None

    async def give_up(self, step: Step, scope: Scope, cause: BaseException) -> None:
        """Handles the cancelling of an effect that had begun. That takes hold only if it is sure not to have happened.

        It is then recorded as a timeout, so that a later execution leads the code the same way.
        """
        if not ((record := self._recorded.steps.get(step.key)) and record.unknown):
            return
        assert record.started is not None
        doubts = self.undecided([record])
        try:
            while doubts and step.reconciler and not (self._execution.ending or scope.is_cut_off):
                try:
                    outcome = await reconcile(step.reconciler, record.started, scope)
                except asyncio.CancelledError:
                    continue  # such as a task group's, after a timeout's; the first is raised in the end
                if outcome:
                    await self._execution.log.commit(outcome.kind, step.key, outcome.data)
                elif record.started.kind == "step.started":
                    self._execution.log.append("step.failed", step.key, _cancelled(record))
                    self._execution.failures.add(step.key, cause)
                    doubts = []
                break
        except Unsettled as why:
            doubts = [replace(pause, reason=f"{pause.reason} {why}") for pause in doubts]
        finally:
            self._execution.cut_off(scope, doubts)

    def abandon(self, step: CodeStep, cause: BaseException) -> None:
        """Records a cancelled read, or an effect between tries, since going on with it might lead the code astray."""
        if (record := self._recorded.steps.get(step.key)) is None:
            return
        is_harmless = step.effect == "read" or (record.retry_at and not record.effects)
        if record.ended is None and record.started and is_harmless:
            waited = time.time() - record.started.time
            self._execution.log.append("step.failed", step.key, {**_cancelled(record), "waited": waited})
        if record.ended and "waited" in record.ended.data:
            self._execution.failures.add(step.key, cause)

    async def await_cancel(self, scope: Scope, seconds: float) -> None:
        """Waits for the code to cancel the step as it did before. If it does not, the step raises `TimeoutError`."""
        assert scope.parent is not None
        try:
            await asyncio.sleep(seconds + _LEEWAY)
        except asyncio.CancelledError:
            scope.parent.order.pop(scope.key, None)
            raise


def _cancelled(record: StepRecord) -> StepFailedData:
    error = record_failure(TimeoutError(f"{record.name} was cancelled, and did not happen."))
    return {"name": record.name, "error": error, "fate": "failed", "again": True, "cancelled": True}
