"""`step`, `now`, `uuid` and `random`: what user code calls to make itself durable."""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
import random as chance
import uuid as uuids
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from kajitori.core import threads
from kajitori.core.errors import JournalError, NotStorable, StepFailed, UsageError
from kajitori.core.events import Decision
from kajitori.core.text import mend, shorten
from kajitori.core.tools import Effect, Tool, check_effect
from kajitori.core.typed import Codec, type_hints
from kajitori.journal.execution import Execution, Outcome, Plan
from kajitori.journal.failures import rebuild_failure, record_failure, same_type
from kajitori.journal.scope import Scope, current

T = TypeVar("T")


@overload
async def step(
    function: Callable[..., Awaitable[T]],
    /,
    *args: Any,
    effect: Effect | None = None,
    idempotent: bool = False,
    key: str | int | None = None,
    timeout: float | None = None,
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
    returns: Any = None,
    **kwargs: Any,
) -> Any:
    """Call a function once in the life of a run. When the run is executed again, this returns its result.

    Args:
        effect: `read`, `write`, `send` or `destroy`. By default a tool's own, and otherwise `write`.
        idempotent: It may be done again if it began and did not finish, as a `read` always may.
        key: What tells this call from others of the function. By default, its arguments.
        timeout: Seconds, after which a `read` raises `TimeoutError` and an effect's outcome is unknown.
        returns: The type of the result, where the function has no annotation.
    """
    scope = _scope("step()")
    if isinstance(function, Tool):
        effect, idempotent = effect or function.effect, idempotent or function.idempotent
        function = function.function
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
    codec = Codec(
        type_hints(function).get("return", Any) if returns is None else returns, f"The result of {name}"
    )
    identity = fingerprint(name, (args, kwargs) if key is None else key)
    call = _Call(
        *(scope.execution, scope.key_for(name, identity), name, effect, idempotent or effect == "read"),
        *(timeout, codec, functools.partial(function, *args, **kwargs)),
    )
    ended = await scope.execution.perform(call)
    if ended.kind == "step.failed":
        failure = ended.data["error"]
        if call.error and same_type(call.error, failure):
            raise call.error
        raise rebuild_failure(failure) from call.error
    if "result" not in ended.data:
        return None  # a person said that it happened, and could not say what it returned
    try:
        return codec.decode(ended.data["result"])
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
    error: Exception | None = None

    async def begin(self) -> Plan | Outcome:
        admit = self.execution.admit
        # A glimpse, for the person who may have to say whether it happened.
        given = [*enumerate(self.bound.args), *self.bound.keywords.items()] if self.effect != "read" else []
        arguments = {str(place): _glimpse(value) for place, value in given}
        if admit and (refusal := await admit(self.key, self.name, self.effect, arguments)):
            return self._failed(StepFailed(refusal))
        return Plan("step.started", {"name": self.name, "arguments": arguments}, self._work)

    async def _work(self) -> Outcome | None:
        try:
            async with asyncio.timeout(self.timeout):
                result = await threads.call(self.bound)
            return Outcome("step.finished", {"result": self.codec.encode(result)})
        except JournalError:
            raise
        except Exception as error:
            return None if isinstance(error, TimeoutError) and not self.repeatable else self._failed(error)

    def settle(self, decision: Decision) -> Outcome:
        if decision.choice == "failed":
            return self._failed(StepFailed(f"A person says that {self.name} failed. {decision.note}".strip()))
        if decision.result is None:
            return Outcome("step.finished", {})
        return Outcome("step.finished", {"result": self.codec.encode(self.codec.decode(decision.result))})

    def _failed(self, error: Exception) -> Outcome:
        self.error = error
        return Outcome("step.failed", {"name": self.name, "error": record_failure(error)})


def _glimpse(value: Any) -> str:
    """Other objects show only their type: the caller's dependencies may hold keys."""
    try:
        return shorten(
            mend(value if isinstance(value, str) else json.dumps(_plain(value), ensure_ascii=False)), 200
        )
    except (PydanticSerializationError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def fingerprint(name: str, value: Any) -> bytes:
    """The same bytes for equal values, in any process."""
    try:
        return json.dumps(_plain(value), sort_keys=True).encode()
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The arguments of {name} cannot identify it after a restart ({shorten(str(error), 120)}). "
            "Pass key= with a string that does."
        ) from None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):  # whose order changes with the process's hash seed
        return sorted((_plain(item) for item in value), key=repr)
    if hasattr(value, "__next__"):
        raise ValueError("an iterator would be used up")
    return to_jsonable_python(value, bytes_mode="base64")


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
    scope = current.get()
    if scope is None:
        raise UsageError(f"{what} works inside a run: call it from a @workflow, a tool or a hook.")
    return scope
