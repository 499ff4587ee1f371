"""This module runs a user's function as a step, and judges what each of its errors says about the effect."""

from __future__ import annotations

import asyncio
import contextlib
import dis
import functools
import inspect
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from kajitori.core import threads
from kajitori.core.error_kinds import Fate, fate_of
from kajitori.core.error_reports import log_error
from kajitori.core.errors import JournalError, NotStorable, StepFailed, ToolError
from kajitori.core.events import Decision, Event, EventKind
from kajitori.core.labels import Label
from kajitori.core.secrets import Unavailable, restored
from kajitori.core.text import shorten
from kajitori.core.tools import Effect, Labelled
from kajitori.core.typed import Codec, from_event, to_event
from kajitori.durable.arguments import Captures, glimpse, without_secrets
from kajitori.durable.execution import Execution, Outcome, Plan
from kajitori.durable.keys import separate_try_key
from kajitori.durable.recovery import Reconciler, settled_at_once
from kajitori.durable.redaction import concealed, marking, revealed
from kajitori.durable.scope import Scope, current, here
from kajitori.durable.snapshot import rebuild_failure, record_failure, same_type
from kajitori.durable.step_index import StepRecord, is_question

if TYPE_CHECKING:
    from kajitori.events import EndEvent, StepFailedData, StepFinishedData, StepStartedData

LONGEST_WAIT = 300.0
_NEVER_RETRIED = (StepFailed, NotStorable)
Sleep = Callable[[float], Awaitable[None]]
Restored = tuple[functools.partial[Any], dict[str, str]]
Restore = Callable[["FunctionStep", functools.partial[Any]], Awaitable[Restored]]


@dataclass(slots=True)
class FunctionStep:
    execution: Execution
    key: str
    name: str
    codec: Codec
    bound: functools.partial[Any]
    effect: Effect = "read"
    repeatable: bool = True
    timeout: float | None = None
    returns_nothing: bool = False
    values: dict[str, Any] = field(default_factory=dict)  # its arguments by name, and its captured data
    unfilled: dict[str, Any] = field(default_factory=dict)  # the defaults of its other parameters
    held: Captures | None = None
    origin: str = ""
    label: Label | None = None
    retries: int = 0
    retry_wait: float = 0.0
    reconcile: Callable[..., Any] | None = None
    error: Exception | None = None
    kind: Literal["step", "child"] = "step"
    real: dict[str, str] = field(default_factory=dict)  # the values that it is given, by placeholder
    arguments: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.arguments = {name: glimpse(name, value) for name, value in self.values.items()}

    @property
    def reconciler(self) -> Reconciler | None:
        if self.reconcile is None or self.repeatable:
            return None
        asking = functools.partial(self.reconcile, *self.bound.args, **self.bound.keywords)

        async def look_up(started: Event) -> Any:
            return await threads.call((await self._restored(asking))[0])

        return Reconciler(look_up, self._accept, self.timeout)

    async def _restored(self, call: functools.partial[Any]) -> Restored:
        return await self.execution.restore(self, call) if self.execution.restore else (call, {})

    async def result(self, sleep: Sleep | None = None) -> Any:
        """Performs the step, and returns its result or raises its error. `sleep` waits durably between tries."""
        key = self.key
        ended = await self.execution.call(self)
        if ended.kind == "step.failed" and "fate" not in ended.data and self.retries and sleep:
            ended = await self._follow_separate_tries(ended, sleep)
        if "concealed" in ended.data:
            ended = await self._revealed(ended, key)
        if ended.kind == "step.failed":
            failure = ended.data["error"]
            with contextlib.suppress(Unavailable):  # the handler can do without it
                failure = restored(failure, ended.data)
            error = self.error if self.error and same_type(self.error, failure) else rebuild_failure(failure)
            self.execution.failures.add(ended.step, error)
            raise error from (error.__cause__ if error is self.error else self.error or error.__cause__)
        if "result" not in ended.data:
            # A person said that it happened, and could not say what it returned.
            self.execution.failures.without_result += [] if self.returns_nothing else [ended.step]
            return None
        if self.execution.is_rehearsal and "unknown" in ended.data:
            return ended.data["result"]
        try:
            return self.codec.decode(restored(from_event("result", ended.data), ended.data))
        except Unavailable as error:
            raise NotStorable(f"The recorded result of {self.name} cannot be used: {error}.") from None
        except ValueError as error:
            raise NotStorable(
                f"The recorded result of {self.name} no longer fits its annotation: {shorten(str(error), 300)}"
            ) from None

    async def begin(self) -> Plan | Outcome:
        try:
            call, self.real = await self._restored(self.bound)
        except StepFailed as error:
            return Outcome("step.failed", self._failed(error, "failed"))
        if admit := self.execution.admit:
            defaults = {
                name: value for name, value in self.unfilled.items() if value is not inspect.Parameter.empty
            }
            if refusal := await admit(self, defaults):
                return Outcome("step.failed", self._failed(StepFailed(refusal), "failed"))
        shown = self.arguments if self.effect != "read" else {}  # for whoever must say whether it happened
        if shown and self.execution.hide:
            shown = await self.execution.hide(shown)
        data: StepStartedData = {"name": self.name, "arguments": shown}
        if self.origin:
            data["origin"] = self.origin
        return Plan("step.started", data, functools.partial(self._work, call))

    def to_approve(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """Returns all the data that the call acts on, even where its key leaves that out."""
        return {**without_secrets(self.held.values() if self.held else {}), **self.values, **defaults}

    def settle(self, decision: Decision) -> Outcome:
        if decision.choice == "failed":
            error = StepFailed(f"A person says that {self.name} failed. {decision.note}".strip())
            return Outcome("step.failed", self._failed(error, "failed"))
        if decision.result is None:
            return Outcome("step.finished", {})
        return Outcome("step.finished", _returned(self.codec.accept(decision.result)))

    async def holds_answer(self, record: StepRecord) -> bool:
        return record.ended is not None and any(map(is_question, self.execution.recorded.within(self.key)))

    async def _revealed(self, ended: EndEvent, key: str) -> EndEvent:
        """Unseals a result, which keeps its recorded order. Code that gives up meanwhile gets it next time."""
        parent = current.get() or self.execution.root
        with self.execution.waits.handing_over(Scope(self.execution, parent, self.key)):
            try:
                return await revealed(self.execution, ended)
            except asyncio.CancelledError:
                parent.give_back(key)
                raise

    async def _concealed(self, outcome: Outcome) -> Outcome:
        return await concealed(self.execution, outcome) if self.execution.hide else outcome

    async def _work(self, call: functools.partial[Any]) -> Outcome | None:
        with marking(self.real) if self.real else contextlib.nullcontext():
            outcome = await self._try(call)
            return await self._concealed(outcome) if outcome and "concealed" not in outcome.data else outcome

    async def _try(self, call: functools.partial[Any]) -> Outcome | None:
        scope, handling = here(), sys.exception()
        scope.timeout = self.timeout
        try:
            async with asyncio.timeout(self.timeout):
                result = await threads.call(call)
        except JournalError:
            raise
        except Exception as error:
            await scope.end_try()
            return await self._raised(error, handling)
        try:
            return self._finished(result)
        except Exception as error:
            return self._labelled("step.failed", self._failed(error, "unknown"))

    async def _raised(self, error: Exception, handling: BaseException | None) -> Outcome | None:
        """Returns the outcome of a try that raised, or None if unknown. Other steps' errors are no evidence of it."""
        failures = self.execution.failures
        inner = failures.behind(error, self.key)
        fate = fate_of(error, {*failures.by_id, id(handling)})
        if fate == "unknown" and not self.repeatable:
            self.execution.recorded.steps[self.key].failure = f"{type(error).__name__}."
            self.execution.reopen(inner)
            self._log(error)
            return None
        reconciler = self.reconciler
        if fate == "doubtful" and reconciler and (found := await settled_at_once(reconciler)):
            self._log(error)
            return found
        failure = self._failed(error, fate)
        if fate == "doubtful" and not reconciler:
            is_meant = bool(inner) or (
                _is_raised_by(self.bound.func, error) and not isinstance(error, ToolError)
            )
            failure["again"] |= self.retries > 0 or (self.effect == "write" and is_meant)
        if inner:
            failure["reopens"] = inner
        used = self.execution.recorded.steps[self.key].retries
        if used < self.retries and not isinstance(error, _NEVER_RETRIED):
            failure["retry_at"] = time.time() + min(self.retry_wait * 2**used, LONGEST_WAIT)
            self._log(error)
        return self._labelled("step.failed", failure)

    def _log(self, error: Exception) -> None:
        log_error(error, f"The step {self.name}", self.execution.log.run_id, self.key)

    async def _accept(self, found: Any) -> Outcome:
        return await self._concealed(self._finished(None if self.returns_nothing else found))

    def _finished(self, result: Any) -> Outcome:
        if isinstance(result, Labelled):
            result, self.label = result.value, result.label
        return self._labelled("step.finished", _returned(self.codec.encode(result)))

    def _failed(self, error: Exception, fate: Fate) -> StepFailedData:
        self.error, again = error, self.repeatable or fate == "failed"
        return {"name": self.name, "error": record_failure(error), "fate": fate, "again": again}

    def _labelled(self, kind: EventKind, data: StepFinishedData | StepFailedData) -> Outcome:
        if self.label:
            data["labels"] = [self.label.to_data()]
        return Outcome(kind, data)

    async def _follow_separate_tries(self, ended: EndEvent, sleep: Sleep) -> EndEvent:
        """Follows the retries of an older journal, whose failures have no fate and whose tries and waits are steps."""
        first = self.key
        for used in range(self.retries):
            if ended.kind != "step.failed" or "fate" in ended.data:
                break
            error, key = rebuild_failure(ended.data["error"]), separate_try_key(first, used + 1)
            is_lost = not self.repeatable and fate_of(error) == "unknown"
            if key not in self.execution.recorded.steps and (is_lost or isinstance(error, _NEVER_RETRIED)):
                break
            await sleep(min(self.retry_wait * 2**used, LONGEST_WAIT))
            later = replace(self, key=key, retries=self.retries - used - 1)
            ended, self.error = await self.execution.call(later), later.error
        return ended


def _returned(stored: Any) -> StepFinishedData:
    return cast("StepFinishedData", to_event("result", stored))


def _is_raised_by(function: Callable[..., Any], error: BaseException) -> bool:
    """Tells whether it comes from a `raise` in the function's own module, and not from a slip or a library."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    is_own = last.tb_frame.f_globals.get("__name__") == getattr(function, "__module__", None)
    return is_own and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
