"""`@workflow` makes a plain async function a durable run, which is made of steps and of other runs."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, Unpack, cast, overload

from pydantic_core import from_json
from typing_extensions import ParamSpec

from kajitori.agent.definition import Definition, only
from kajitori.control.gate import Gate
from kajitori.core.capability import Guarding
from kajitori.core.errors import NotStorable, UsageError
from kajitori.core.events import Event, creation
from kajitori.core.model import Model, ModelSettings
from kajitori.core.secrets import Unavailable, mask_json, restored
from kajitori.core.text import shorten
from kajitori.core.typed import Codec, from_event, shown, to_event, type_hints
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER
from kajitori.defaults import current_runtime
from kajitori.durable.arguments import fingerprint
from kajitori.runtime import steering, sync
from kajitori.runtime.attempt import Attempt, enclosing
from kajitori.runtime.guarding import guards_of, screen_arguments
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import (
    Models,
    OnEvent,
    RunInput,
    RunOptions,
    recorded_models,
    to_models,
)
from kajitori.runtime.run import Run, RunState

T = TypeVar("T")
P = ParamSpec("P", default=...)
DEFAULT_STEPS = 2_000

if TYPE_CHECKING:
    R = TypeVar("R", covariant=True)

    class _Starter(Protocol[R, P]):
        """It takes the function's arguments, which a `ParamSpec` can check only where no option stands by them."""

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self, *args: Any, id: str | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, user: str | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, thread: str | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, deps: object, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, budget: Budget | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, model: Models | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, settings: ModelSettings | None, **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, on_event: OnEvent | None, **kwargs: Any) -> R: ...


class Workflow(Definition[T, Any], Generic[T, P]):
    """A workflow is an async function that runs durably, as `@workflow` makes it. It is immutable.

    `run`, `start` and `stream` take the function's arguments, and the options of `Agent.run`.

    A keyword that could mean either a parameter or an option is refused. `with_options` keeps the two apart.
    """

    takes_words = False

    def __init__(
        self,
        function: Callable[P, Awaitable[T]],
        name: str | None,
        budget: Budget | None,
        use: Sequence[Gate | Guarding],
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(f"A workflow is an `async def`; got {function!r}.")
        if not all(isinstance(capability, Gate | Guarding) for capability in use):
            raise UsageError(
                "A workflow's use= takes a Gate and Guards. Other capabilities belong to its agents."
            )
        limits = budget.named_limits() if budget else {}
        super().__init__(name or function.__name__, Budget(steps=DEFAULT_STEPS).changed(limits), "write")
        self.__doc__ = function.__doc__
        self.function, self.use = function, tuple(use)
        self._names_steps = "steps" in limits
        has_gate = any(isinstance(capability, Gate) for capability in use)
        self.gate = only(Gate, use) if has_gate else None  # with none, its agents answer to their own
        self._signature = inspect.signature(function)
        self._is_complete = True

    if TYPE_CHECKING:
        __call__: _Starter[Coroutine[Any, Any, T], P]
        run: _Starter[Coroutine[Any, Any, Run[T]], P]
        run_sync: _Starter[Run[T], P]
        stream: _Starter[AsyncIterator[Event], P]
        start: _Starter[Coroutine[Any, Any, RunHandle[T]], P]
    else:

        async def __call__(self, *args: Any, **kwargs: Any) -> T:
            """Runs it and returns its output. Raises `NoOutput` if it paused or stopped."""
            return (await self.run(*args, **kwargs)).output

        async def run(self, *args: Any, **kwargs: Any) -> Run[T]:
            return await current_runtime().run(self, *args, **kwargs)

        def run_sync(self, *args: Any, **kwargs: Any) -> Run[T]:
            return sync.wait_for(self.run(*args, **kwargs))

        def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
            return current_runtime().stream(self, *args, **kwargs)

        async def start(self, *args: Any, **kwargs: Any) -> RunHandle[T]:
            return await current_runtime().start(self, *args, **kwargs)

        @property
        def codec(self) -> Codec:
            return self._codecs["return"]

    def with_options(self, **options: Unpack[RunOptions]) -> WorkflowCall[T, P]:
        """Gives the run's options apart. Every argument of the call that follows goes to the function."""
        return WorkflowCall(self, options)

    @functools.cached_property
    def _codecs(self) -> dict[str, Codec]:
        """Makes them at the first run, when the types that the annotations name have all been defined."""
        hints = type_hints(self.function)
        codecs = {"return": Codec(hints.get("return", Any), f"The result of {self.name}")}
        for parameter in self._signature.parameters.values():
            hint = hints.get(parameter.name, Any)
            if parameter.kind is parameter.VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            elif parameter.kind is parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            codecs[parameter.name] = Codec(hint, f"The argument {parameter.name} of {self.name}")
        return codecs

    def code(self) -> Sequence[object]:
        return [self.function]

    def input_from_text(self, text: str) -> RunInput:
        return self.input_from([self.parse(text)] if text else [], {})

    def input_from_json(self, given: Any) -> RunInput:
        """Takes a mapping of its parameters as keywords, and any other JSON value as the first argument."""
        parameters = list(self._signature.parameters)
        if not parameters:
            raise UsageError(f"{self.name} takes no input.")
        is_named = isinstance(given, dict) and given.keys() <= set(parameters)
        named = given if is_named else {parameters[0]: given}
        return self.input_from((), {name: self._codecs[name].parse(value) for name, value in named.items()})

    def parse(self, text: str) -> Any:
        """Returns the first argument that a text stands for: itself if that fits the type, or else its JSON."""
        name = next(iter(self._signature.parameters), None)
        if name is None:
            raise UsageError(f"{self.name} takes no input.")
        try:
            return self._codecs[name].parse(text)
        except ValueError as error:
            with contextlib.suppress(ValueError):
                return self._codecs[name].parse(from_json(text))
            raise UsageError(
                f"The input does not fit {name} of {self.name}: {shorten(str(error), 300)}"
            ) from None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[RunInput, RunOptions]:
        parameters = self._signature.parameters.values()
        filled = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(args)]
        unfilled = {
            each.name
            for each in parameters
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and each not in filled
        }
        named = RunOptions.__optional_keys__ & kwargs.keys()
        for name in sorted(named & unfilled):
            if _could_be_option(name, kwargs[name]):
                raise UsageError(
                    f"{name}= could be the parameter of {self.name} or the option of its run. For the parameter, "
                    f"pass it by position or write {self.name}.with_options().run({name}=...). For both, "
                    f"write {self.name}.with_options({name}=...).run({name}=...)."
                )
        options = {name: kwargs.pop(name) for name in named - unfilled}
        return self.input_from(args, kwargs, is_validated=False), cast(RunOptions, options)

    def input_from(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, is_validated: bool = True
    ) -> RunInput:
        """Makes an input of the function's arguments, which a host has validated and a caller has not."""
        try:
            bound = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"{self.name}{self._signature}: {error}.") from None
        arguments, snapshots = {}, {}
        for name, value in bound.items():
            codec = self._codecs[name]
            stored = codec.for_validated().encode(value) if is_validated else _argument(codec, value)
            parts = to_event("value", stored)
            arguments[name] = parts.pop("value")
            if parts:
                snapshots[name] = parts

        async def data(user: str) -> dict[str, Any]:
            data = {"arguments": arguments, **({"snapshots": snapshots} if snapshots else {})}
            if guards := guards_of(self):
                return await screen_arguments(guards, data, user, is_inside=enclosing() is not None)
            return data

        identity, parent = fingerprint(self.name, bound), enclosing()
        if parent and parent.execution.recorded.key_version > 1:
            identity = mask_json(identity)
        return RunInput(identity, data)

    def budget_for(self, state: RunState, parent: Attempt | None) -> Budget:
        """The default is for a whole run, so a workflow inside one has none. A run begun without one stays so."""
        began_unlimited = state.started.get("budget", {}).get("steps", 0) is None
        if (parent or began_unlimited) and not self._names_steps:
            return self.budget.changed({"steps": None})
        return self.budget

    def models_for(self, state: RunState | None = None, parent: Attempt | None = None) -> list[Model]:
        if recorded := recorded_models(state, ()):
            return recorded
        return parent.models if parent and isinstance(parent.program, Workflow) else []

    async def execute(self, attempt: Attempt) -> Any:
        await steering.attend(attempt)
        created = creation(attempt.log.events)
        try:
            recorded, snapshots = restored([created["arguments"], created.get("snapshots", {})], created)
        except Unavailable as error:
            raise NotStorable(f"An argument of {self.name} cannot be used: {error}.") from None
        if gone := recorded.keys() - self._codecs.keys():
            raise UsageError(f"The run has the argument {min(gone)}, which {self.name} no longer takes.")
        bound = self._signature.bind_partial()
        for name, value in recorded.items():
            stored = from_event("value", {"value": value, **snapshots.get(name, {})})
            bound.arguments[name] = self._codecs[name].decode(stored)
        output = await self.function(*bound.args, **bound.kwargs)
        # So that a step in a task that it has only just made begins, and is waited for.
        await asyncio.sleep(0)
        return self.codec.encode(output)


@dataclass(frozen=True, slots=True)
class WorkflowCall(Generic[T, P]):
    """This is a workflow with the options of a run. Its methods take the function's arguments and nothing else."""

    workflow: Workflow[T, P]
    options: RunOptions

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return (await self.run(*args, **kwargs)).output

    async def run(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
        return await current_runtime().run(self.workflow, self._input(args, kwargs), **self.options)

    def run_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
        return sync.wait_for(self.run(*args, **kwargs))

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Event]:
        return current_runtime().stream(self.workflow, self._input(args, kwargs), **self.options)

    async def start(self, /, *args: P.args, **kwargs: P.kwargs) -> RunHandle[T]:
        return await current_runtime().start(self.workflow, self._input(args, kwargs), **self.options)

    def _input(self, args: Sequence[Any], kwargs: dict[str, Any]) -> RunInput:
        return self.workflow.input_from(args, kwargs, is_validated=False)


def _argument(codec: Codec, value: Any) -> Any:
    """A dict may stand for a model or a dataclass, and is validated as one."""
    try:
        return codec.encode(value)
    except NotStorable:
        if all(type(each) is dict for each in (value if type(value) is list else [value])):
            with contextlib.suppress(ValueError, NotStorable):
                return codec.for_validated().encode(codec.parse(shown(Codec(Any, "It").encode(value))))
        raise


def _could_be_option(name: str, value: Any) -> bool:
    """Says whether the run would be another if this keyword were its option. `budget=500` can only be a parameter."""
    parent = enclosing()
    match name:
        case "user":
            return isinstance(value, str) and value != (parent.user if parent else DEFAULT_USER)
        case "id":
            return isinstance(value, str) and parent is None  # a run inside another is idempotent as it is
        case "thread":
            return isinstance(value, str)
        case "deps":
            return value is not None and not (parent and value is parent.deps)
        case "model":
            with contextlib.suppress(UsageError):
                return isinstance(value, str | list | tuple) and bool(to_models(value))
            return False
    return isinstance(value, Budget | ModelSettings)


@overload
def workflow(function: Callable[P, Awaitable[T]], /) -> Workflow[T, P]: ...


@overload
def workflow(
    *, name: str | None = None, budget: Budget | None = None, use: Sequence[Gate | Guarding] = ()
) -> Callable[[Callable[P, Awaitable[T]]], Workflow[T, P]]: ...


def workflow(
    function: Callable[..., Awaitable[Any]] | None = None,
    /,
    *,
    name: str | None = None,
    budget: Budget | None = None,
    use: Sequence[Gate | Guarding] = (),
) -> Any:
    """Makes an async function a workflow. Its `budget`, 2,000 steps by default, is shared by all its agents."""
    if function is None:
        return lambda function: Workflow(function, name, budget, use)
    return Workflow(function, name, budget, use)
