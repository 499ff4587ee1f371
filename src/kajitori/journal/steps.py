"""`step`, `now`, `uuid` and `random`: what user code calls to make itself durable."""

from __future__ import annotations

import asyncio
import functools
import inspect
import random as chance
import uuid as uuids
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from kajitori.core import threads
from kajitori.core.causes import is_timeout
from kajitori.core.errors import JournalError, NotStorable, StepFailed, UsageError
from kajitori.core.events import Decision
from kajitori.core.labels import Label
from kajitori.core.text import shorten
from kajitori.core.tools import Effect, Labelled, Tool, check_effect
from kajitori.core.typed import Codec, from_event, to_event, type_hints
from kajitori.journal.arguments import by_name, fingerprint, glimpse
from kajitori.journal.execution import Execution, Outcome, Plan
from kajitori.journal.failures import rebuild_failure, record_failure, same_type
from kajitori.journal.scope import Scope, enclosing_scope

T = TypeVar("T")
MAX_RETRIES = 100
_LONGEST_WAIT = 300.0


@overload
async def step(
    function: Callable[..., Awaitable[T]],
    /,
    *args: Any,
    effect: Effect | None = None,
    idempotent: bool = False,
    key: str | int | None = None,
    timeout: float | None = None,
    retries: int = 0,
    retry_wait: float = 1.0,
    returns: Any = None,
    **kwargs: Any,
) -> T: ...


@overload
async def step(
    function: Callable[..., T],
    /,
    *args: Any,
    effect: Effect | None = None,
    idempotent: bool = False,
    key: str | int | None = None,
    timeout: float | None = None,
    retries: int = 0,
    retry_wait: float = 1.0,
    returns: Any = None,
    **kwargs: Any,
) -> T: ...


async def step(
    function: Callable[..., Any],
    /,
    *args: Any,
    effect: Effect | None = None,
    idempotent: bool = False,
    key: str | int | None = None,
    timeout: float | None = None,
    retries: int = 0,
    retry_wait: float = 1.0,
    returns: Any = None,
    **kwargs: Any,
) -> Any:
    """Call a function once in the life of a run. When the run is executed again, this returns its result.

    Args:
        effect: `read`, `write`, `send` or `destroy`. By default a tool's own, and otherwise `write`.
        idempotent: It may be done again if it began and did not finish, as a `read` always may.
        key: What tells this call from others of the function. By default, its arguments.
        timeout: Seconds, after which a `read` raises `TimeoutError` and an effect's outcome is unknown.
        retries: How often it is tried again after it raises. An unknown outcome or a refusal is never retried.
        retry_wait: Seconds before the first retry. Each later wait is twice as long, up to five minutes.
        returns: The type of the result, where the function has no annotation.
    """
    scope = _scope("step()")
    given = {
        "effect": effect,
        "idempotent": idempotent or None,
        "key": key,
        "timeout": timeout,
        "retries": retries or None,
        "returns": returns,
    }
    if not (isinstance(retries, int) and 0 <= retries <= MAX_RETRIES and 0 <= retry_wait <= _LONGEST_WAIT):
        raise UsageError(
            f"retries is from 0 to {MAX_RETRIES}, and retry_wait from 0 to {_LONGEST_WAIT:g} seconds."
        )
    label = None
    if isinstance(function, Tool):
        effect, idempotent = effect or function.effect, idempotent or function.idempotent
        label, function = function.label, function.function
    if isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise UsageError(
            "step() takes a function and then its arguments: step(send, text), not step(send(text))."
        )
    effect = effect or "write"
    check_effect(effect)
    name = getattr(function, "__name__", type(function).__name__)
    bound = functools.partial(function, *args, **kwargs)
    arguments, unfilled = by_name(bound)
    if clashes := [option for option, value in given.items() if value is not None and option in unfilled]:
        raise UsageError(
            f"Both step() and {name} take {clashes[0]}=. Bind the function's own with functools.partial."
        )
    annotation = type_hints(function).get("return", Any) if returns is None else returns
    codec = Codec(Any if annotation is Labelled else annotation, f"The result of {name}")
    owner = type(function.__self__).__name__ if inspect.ismethod(function) else ""
    identity = fingerprint(name, (owner, args, kwargs) if key is None else key)
    call = _Call(
        scope.execution,
        key=scope.key_for(name, identity, function if key is None else None),
        name=name,
        effect=effect,
        repeatable=idempotent or effect == "read",
        timeout=timeout,
        codec=codec,
        bound=bound,
        arguments={each: glimpse(each, value) for each, value in arguments.items()},
        label=label,
    )
    first = call.key
    for attempt in range(retries):
        try:
            return await _result(call)
        except (StepFailed, NotStorable, JournalError):
            raise
        except Exception:
            from kajitori.journal.waiting import sleep

            await sleep(min(retry_wait * 2**attempt, _LONGEST_WAIT))
            call = replace(call, key=f"{first}~retry{attempt + 1}", error=None)
    return await _result(call)


async def _result(call: _Call) -> Any:
    ended, name, codec = await call.execution.perform(call), call.name, call.codec
    if ended.kind == "step.failed":
        failure = ended.data["error"]
        error = call.error if call.error and same_type(call.error, failure) else rebuild_failure(failure)
        if isinstance(error, NotStorable):  # mending the annotation should let the run go on
            call.execution.reopenable.append((call.key, lambda raised: raised is error))
        raise error from (error.__cause__ if error is call.error else call.error)
    if "result" not in ended.data:
        return None  # a person said that it happened, and could not say what it returned
    try:
        return codec.decode(from_event("result", ended.data))
    except ValueError as error:
        raise NotStorable(
            f"The recorded result of {name} no longer fits its annotation: {shorten(str(error), 300)}"
        ) from None


@dataclass(slots=True)
class _Call:
    execution: Execution
    key: str
    name: str
    effect: Effect
    repeatable: bool
    timeout: float | None
    codec: Codec
    bound: functools.partial[Any]
    arguments: dict[str, Any]
    label: Label | None
    error: Exception | None = None

    async def begin(self) -> Plan | Outcome:
        admit = self.execution.admit
        if admit and (refusal := await admit(self.key, self.name, self.effect, self.arguments)):
            return self._failed(StepFailed(refusal))
        shown = self.arguments if self.effect != "read" else {}  # for whoever must say whether it happened
        return Plan("step.started", {"name": self.name, "arguments": shown}, self._work)

    async def _work(self) -> Outcome | None:
        try:
            async with asyncio.timeout(self.timeout):
                result = await threads.call(self.bound)
            if isinstance(result, Labelled):
                result, self.label = result.value, result.label
            outcome = Outcome("step.finished", to_event("result", self.codec.encode(result)))
        except JournalError:
            raise
        except Exception as error:
            if is_timeout(error) and not self.repeatable:
                return None
            outcome = self._failed(error)
        if self.label:
            outcome.data["labels"] = [self.label.to_data()]
        return outcome

    def settle(self, decision: Decision) -> Outcome:
        if decision.choice == "failed":
            return self._failed(StepFailed(f"A person says that {self.name} failed. {decision.note}".strip()))
        if decision.result is None:
            return Outcome("step.finished", {})
        return Outcome("step.finished", to_event("result", self.codec.accept(decision.result)))

    def _failed(self, error: Exception) -> Outcome:
        self.error = error
        return Outcome("step.failed", {"name": self.name, "error": record_failure(error)})


def step_key() -> str:
    """The running step's key: unique, and the same on every try. Use it as an idempotency key."""
    scope = _scope("step_key()")
    if not scope.key:
        raise UsageError("step_key() works inside a step or a tool.")
    return f"{scope.execution.log.run_id}/{scope.key}"


def now() -> datetime:
    """The time, in UTC, at which the run first got here."""
    return datetime.fromisoformat(_recorded("now", lambda: datetime.now(UTC).isoformat()))


def uuid() -> uuids.UUID:
    """A random UUID that is the same whenever the run gets here again."""
    return uuids.UUID(_recorded("uuid", lambda: str(uuids.uuid4())))


def random() -> float:
    """A number from 0 up to 1 that is the same whenever the run gets here again."""
    return float(_recorded("random", chance.random))


def _recorded(name: str, make: Callable[[], Any]) -> Any:
    scope = _scope(f"{name}()")
    execution = scope.execution

    def record() -> Any:
        key = scope.key_for(name)
        if key in execution.recorded.values:
            return execution.recorded.values[key]
        return execution.log.append("value", key, {"value": make()}).data["value"]

    async def record_and_commit() -> Any:
        value = record()
        await execution.log.flush()
        return value

    if threads.running_loop() is execution.loop:
        return record()  # committed before any later step returns or acts
    return asyncio.run_coroutine_threadsafe(record_and_commit(), execution.loop).result()


def _scope(what: str) -> Scope:
    scope = enclosing_scope()
    if scope is None:
        raise UsageError(f"{what} works inside a run: call it from a @workflow, a tool or a hook.")
    return scope
