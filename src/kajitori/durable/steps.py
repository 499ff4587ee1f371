"""This module has what user code calls to make itself durable: `step`, `sleep`, `now`, `uuid` and `random`."""

# mypy: disable-error-code="overload-cannot-match"
from __future__ import annotations

import asyncio
import functools
import inspect
import linecache
import random as chance
import sys
import uuid as uuids
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from types import CodeType
from typing import (
    Any,
    Concatenate,
    Never,
    ParamSpec,
    TypeAlias,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Union,
    Unpack,
    overload,
)

from kajitori.core import threads
from kajitori.core.errors import UsageError
from kajitori.core.secrets import mask_json
from kajitori.core.tools import Effect, Labelled, Tool, check_effect, check_reconcile
from kajitori.core.typed import Codec, type_hints
from kajitori.durable.arguments import (
    Captures,
    by_name,
    by_position,
    captures,
    fingerprint,
    origin,
    without_secrets,
)
from kajitori.durable.function_step import LONGEST_WAIT, FunctionStep
from kajitori.durable.recovery import DEFAULT_TIMEOUT
from kajitori.durable.scope import Scope, enclosing_scope, here

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
# mypy infers `T` from such a union only if it is recursive.
_Result: TypeAlias = Union[Awaitable[T], T, Callable[["_Result[T]"], Never]]  # noqa: UP007
_Function: TypeAlias = Callable[P, _Result[T]]
_Unchecked: TypeAlias = Callable[..., _Result[T]]
_Positional: TypeAlias = Callable[[*Ts], _Result[T]]
_Takes: TypeAlias = Callable[Concatenate[A, ...], _Result[T]]
# A checker would give `[1]` or `{"a": 1}` a type before it sees the parameter's, and then refuse it.
_Given: TypeAlias = A | list[Any] | dict[Any, Any]
_Key: TypeAlias = str | int | None
MYPY = False  # which mypy takes for true
MAX_RETRIES = 100
MAX_WAIT = timedelta(days=3_650)
_LOOK_SECONDS = 30.0  # the event loop's clock stands still while a laptop sleeps
_MOST_REMOVED = 100


class _Options(TypedDict, total=False):
    effect: None
    idempotent: bool
    key: _Key
    timeout: float | None
    retries: int
    retry_wait: float
    returns: Any
    reconcile: Callable[..., Any] | None


# mypy needs these overloads for async functions that return `Any`, for lambdas and literals, and to keep the result's
# type when an argument is wrong. pyright keeps that type only without them, and drops them at the plain `def`.
if MYPY:

    @overload
    async def step(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def step(function: _Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def step(function: _Positional[*Ts, T], /, *args: *Ts) -> T: ...
    @overload
    async def step(
        function: Callable[[*Ts], Awaitable[Never]], /, *args: *Ts, **options: Unpack[_Options]
    ) -> Any: ...
    @overload
    async def step(
        function: Callable[..., Awaitable[Never]],
        /,
        *args: Any,
        effect: Effect,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Any: ...
    @overload
    async def step(function: _Positional[*Ts, T], /, *args: *Ts, **options: Unpack[_Options]) -> T: ...
else:

    async def step(*args: Any, **kwargs: Any) -> Any: ...  # pyright: ignore[reportRedeclaration]


# Without options, the whole call is checked against the function.
@overload
async def step(function: _Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


# Python has no type for a function's keywords mixed with others, so with options the keywords are unchecked. Each
# overload demands one option and checks the leading arguments, or it would accept what the one above refuses.
@overload
async def step(
    function: _Unchecked[T], /, *, effect: Effect, timeout: float | None = None, **kwargs: Any
) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *, effect: Effect, timeout: float | None = None, **kwargs: Any
) -> T: ...
@overload
async def step(
    function: _Function[Concatenate[A, B, ...], T],
    a: _Given[A],
    b: _Given[B],
    /,
    *,
    effect: Effect,
    timeout: float | None = None,
    **kwargs: Any,
) -> T: ...
@overload
async def step(
    function: _Function[Concatenate[A, B, C, ...], T],
    a: _Given[A],
    b: _Given[B],
    c: _Given[C],
    /,
    *args: Any,
    effect: Effect,
    timeout: float | None = None,
    **kwargs: Any,
) -> T: ...
@overload
async def step(function: _Unchecked[T], /, *, idempotent: bool, effect: None = None, **kwargs: Any) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *args: Any, idempotent: bool, effect: None = None, **kwargs: Any
) -> T: ...
@overload
async def step(function: _Unchecked[T], /, *, key: _Key, effect: None = None, **kwargs: Any) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *args: Any, key: _Key, effect: None = None, **kwargs: Any
) -> T: ...
@overload
async def step(
    function: _Unchecked[T], /, *, timeout: float | None, effect: None = None, **kwargs: Any
) -> T: ...
@overload
async def step(
    function: _Takes[A, T],
    a: _Given[A],
    /,
    *args: Any,
    timeout: float | None,
    effect: None = None,
    **kwargs: Any,
) -> T: ...
@overload
async def step(function: _Unchecked[T], /, *, retries: int, effect: None = None, **kwargs: Any) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *args: Any, retries: int, effect: None = None, **kwargs: Any
) -> T: ...
@overload
async def step(function: _Unchecked[T], /, *, returns: Any, effect: None = None, **kwargs: Any) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *args: Any, returns: Any, effect: None = None, **kwargs: Any
) -> T: ...
@overload
async def step(function: _Unchecked[T], /, *, reconcile: object, effect: None = None, **kwargs: Any) -> T: ...
@overload
async def step(
    function: _Takes[A, T], a: _Given[A], /, *args: Any, reconcile: object, effect: None = None, **kwargs: Any
) -> T: ...


# Only in this form does mypy match a string to a `Literal`, or an argument to a lambda.
@overload
async def step(
    function: _Positional[*Ts, T],
    /,
    *args: *Ts,
    effect: Effect | None,
    timeout: float | None = None,
    **kwargs: Any,
) -> T: ...


async def step(  # type: ignore[misc]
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
    reconcile: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Calls a function once in the life of a run. When the run is executed again, this returns its result.

    Args:
        effect: `read`, `write`, `send` or `destroy`. By default a tool's own, and otherwise `write`.
        idempotent: It may be done again if it began and did not finish, as a `read` always may.
        key: What tells this call from others of the function. By default, its arguments and what it captured.
        timeout: Seconds, after which a `read` raises `TimeoutError` and an effect's outcome is unknown.
        retries: How often it is tried again after it raises. An unknown outcome or a refusal is never retried.
        retry_wait: Seconds before the first retry. Each later wait is twice as long, up to five minutes.
        returns: The type of the result, where the function has no annotation.
        reconcile: Settles an unknown outcome. It takes the function's arguments, only reads, and returns the result
            if the effect happened or None if it did not. With it, `timeout` is 120 seconds unless it is given.
    """
    scope = scope_for("step()")
    given = {
        "effect": effect,
        "idempotent": idempotent or None,
        "key": key,
        "timeout": timeout,
        "retries": retries or None,
        "returns": returns,
        "reconcile": reconcile,
    }
    if not (isinstance(retries, int) and 0 <= retries <= MAX_RETRIES and 0 <= retry_wait <= LONGEST_WAIT):
        raise UsageError(
            f"retries is from 0 to {MAX_RETRIES}, and retry_wait from 0 to {LONGEST_WAIT:g} seconds."
        )
    label = None
    if isinstance(function, Tool):
        effect, idempotent = effect or function.effect, idempotent or function.idempotent
        if function.reconcile and not reconcile:
            reconcile, timeout = function.reconcile.function, timeout or function.timeout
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
    if reconcile is not None:
        check_reconcile(name, reconcile, args, kwargs)
        timeout = timeout or DEFAULT_TIMEOUT
    annotation = type_hints(function).get("return", Any) if returns is None else returns
    codec = Codec(Any if annotation is Labelled else annotation, f"The result of {name}")
    is_current = scope.execution.recorded.key_version > 1
    held = captures(function, scope.execution.fixed) if is_current else Captures()
    if key is None:
        path, source = _key_of_call(scope, name, bound, effect, held if is_current else None)
    else:
        path, source = scope.key_for(name, fingerprint(name, key)), ""
    captured = held.data or held.containers
    return await FunctionStep(
        scope.execution,
        key=path,
        name=name,
        effect=effect,
        repeatable=idempotent or effect == "read",
        timeout=timeout,
        codec=codec,
        returns_nothing=annotation is type(None),
        bound=bound,
        values={**without_secrets(captured), **arguments} if captured else arguments,
        held=held,
        origin=source,
        unfilled=unfilled,
        label=label,
        retries=retries,
        retry_wait=retry_wait,
        reconcile=reconcile,
    ).result(sleep)


def _key_of_call(
    scope: Scope, name: str, bound: functools.partial[Any], effect: Effect, held: Captures | None
) -> tuple[str, str]:
    """Returns the key of a step that was given none, and its origin. A run of key version 1 has nothing `held`."""
    function, execution = bound.func, scope.execution
    owner = type(function.__self__).__name__ if inspect.ismethod(function) else ""
    if held is None:
        return scope.key_for(name, fingerprint(name, (owner, bound.args, bound.keywords)), function), ""
    identity = fingerprint(name, (owner, *by_position(bound), held.identity()), with_defaults=False)
    source = origin(held, execution.origins, execution.recorded.seed, of_objects=effect != "read")
    objects = list(held.objects.values()) if effect != "read" else ()
    return scope.key_for(name, mask_json(identity), function, objects, source), source


def step_key() -> str:
    """Returns the running step's key: unique, and the same on every try. Use it as an idempotency key."""
    return _step_scope("step_key()").idempotency_key()


def step_deadline() -> datetime | None:
    """Returns when the time of the running step's or tool's try is over, or None if it has no timeout.

    Send it with a request, for the service to refuse one that comes later.
    """
    scope = _step_scope("step_deadline()")
    record = scope.execution.recorded.steps.get(scope.key)
    if scope.timeout is None or record is None or record.started is None:
        return None
    return datetime.fromtimestamp(max(record.started.time, scope.tried_at) + scope.timeout, UTC)


def now() -> datetime:
    """Returns the time, in UTC, at which the run first got here."""
    return datetime.fromisoformat(_recorded("now", lambda: datetime.now(UTC).isoformat()))


def uuid() -> uuids.UUID:
    """Returns a random UUID that is the same whenever the run gets here again."""
    return uuids.UUID(_recorded("uuid", lambda: str(uuids.uuid4())))


def random() -> float:
    """Returns a number from 0 up to 1 that is the same whenever the run gets here again."""
    return float(_recorded("random", chance.random))


def _recorded(name: str, make: Callable[[], Any]) -> Any:
    scope = scope_for(f"{name}()")
    execution, caller = scope.execution, sys._getframe(2)  # noqa: SLF001 (documented, and fast)
    code = caller.f_code
    site = _sites(code, name).get(caller.f_lineno, "")

    def record() -> Any:
        key = _key_of_value(scope, name, site, code)
        if key in execution.recorded.values:
            return execution.recorded.values[key]
        return execution.log.append("value", key, {"value": make(), "site": site}).data.get("value")

    async def record_and_commit() -> Any:
        value = record()
        await execution.log.flush()
        return value

    if threads.running_loop() is execution.loop:
        return record()  # committed before any later step returns or acts
    return asyncio.run_coroutine_threadsafe(record_and_commit(), execution.loop).result()


def _step_scope(what: str) -> Scope:
    if not (scope := scope_for(what)).key:
        raise UsageError(f"{what} works inside a step or a tool.")
    return scope


def scope_for(what: str) -> Scope:
    scope = enclosing_scope()
    if scope is None:
        raise UsageError(
            f"{what} works inside a run: call it from a @workflow, a tool, or a hook other than after_run."
        )
    return scope


async def sleep(until: float | timedelta | datetime, *, pause: bool = False) -> None:
    """Waits for some seconds, a timedelta or a moment. A resumed run waits only for what is left.

    With `pause`, the run pauses and frees its process, and goes on when it is resumed at or after that time.
    """
    span = until if isinstance(until, datetime) else span_of(until, "sleep()")

    async def sleep() -> None:
        scope, wake = here(), span.astimezone(UTC) if isinstance(span, datetime) else now() + span
        await scope.execution.log.flush()
        while not scope.execution.is_rehearsal and (left := (wake - datetime.now(UTC)).total_seconds()) > 0:
            if pause:
                at = wake.isoformat()
                asleep = scope.execution.pause("sleep", scope.key, "sleep", f"It sleeps until {at}.", "")
                await scope.execution.ask(replace(asleep, expires_at=at))
                return
            await asyncio.sleep(min(left, _LOOK_SECONDS))

    await step(sleep, effect="read", key=str(span))


def span_of(given: float | timedelta, what: str) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_WAIT.total_seconds()):
        raise UsageError(f"{what} takes seconds or a timedelta, from zero to ten years; got {given!r:.80}.")
    return timedelta(seconds=seconds)


def _key_of_value(scope: Scope, name: str, site: str, code: CodeType) -> str:
    """Returns the key of a `now()`, `uuid()` or `random()`, which survives a deploy that adds or removes another.

    Calls are counted, and a line that was only edited or moved keeps the value that is next.
    """
    recorded = scope.execution.recorded.sites
    expected = recorded.get(scope.next_key(name)) if site and recorded else None
    if expected is None or expected == site:
        return scope.key_for(name)
    present = set(_sites(code, name).values())
    for removed in range(_MOST_REMOVED):
        later = recorded.get(scope.next_key(name, removed))
        if later == site:
            return [scope.key_for(name) for _ in range(removed + 1)][-1]
        if later is None or later in present:
            break
    # The next value is that of a line which is still there, so this one is new.
    return scope.key_for(f"{name}.{site}") if expected in present else scope.key_for(name)


@functools.lru_cache(maxsize=1_024)
def _sites(code: CodeType, name: str) -> dict[int, str]:
    """Returns a hash of each line that calls `name`. There is none if the source is missing or is not what runs."""
    numbers = {number for _, _, number in code.co_lines() if number}
    lines = {number: "".join(linecache.getline(code.co_filename, number).split()) for number in numbers}
    return {
        number: blake2b(line.encode(errors="replace"), digest_size=4).hexdigest()
        for number, line in lines.items()
        if f"{name}(" in line
    }
