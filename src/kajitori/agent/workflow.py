"""`@workflow`: a plain async function as a durable run, made of steps and of other runs."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, Unpack, cast, overload

from pydantic_core import from_json

from kajitori.agent.agent import only
from kajitori.control.gate import Gate
from kajitori.core.capability import Guarding
from kajitori.core.errors import NotStorable, UsageError
from kajitori.core.events import Event
from kajitori.core.model import Model, ModelSettings
from kajitori.core.secrets import Unavailable, mask_json, restored
from kajitori.core.text import shorten
from kajitori.core.typed import Codec, from_event, shown, to_event, type_hints
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER
from kajitori.durable.arguments import fingerprint
from kajitori.runtime import blocking, steering
from kajitori.runtime.attempt import Attempt, enclosing
from kajitori.runtime.guarding import guards_of, screen_arguments
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import Launch, Runnable, RunOptions, recorded_models, to_models
from kajitori.runtime.run import Run, RunState

T = TypeVar("T")
DEFAULT_STEPS = 2_000


class Workflow(Runnable[T]):
    """An async function that runs durably, as `@workflow` makes it.

    `run`, `start` and `stream` take the function's arguments, and the options of `Agent.run`.

    A keyword that could mean either a parameter or an option is refused. `with_options` keeps the two apart.
    """

    def __init__(
        self,
        function: Callable[..., Awaitable[T]],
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
        super().__init__(name or function.__name__)
        self.__doc__ = function.__doc__
        self.function = function
        self.budget = Budget(steps=DEFAULT_STEPS).changed(budget.named_limits() if budget else {})
        self._names_steps = budget is not None and "steps" in budget.named_limits()
        self.use = tuple(use)
        has_gate = any(isinstance(capability, Gate) for capability in use)
        self._gate = only(Gate, use) if has_gate else None  # with none, its agents answer to their own
        self._effect, self._takes_words = "write", False
        self._signature = inspect.signature(function)

    async def __call__(self, *args: Any, **kwargs: Any) -> T:
        """Run it and return its output. Raises `NoOutput` if it paused or stopped."""
        return (await self.run(*args, **kwargs)).output

    async def run(self, *args: Any, **kwargs: Any) -> Run[T]:
        return await self._run(*self._call(args, kwargs))

    def run_sync(self, *args: Any, **kwargs: Any) -> Run[T]:
        return blocking.wait_for(self.run(*args, **kwargs))

    def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
        return self._stream(*self._call(args, kwargs))

    async def start(self, *args: Any, **kwargs: Any) -> RunHandle[T]:
        return await self._start(*self._call(args, kwargs))

    def with_options(self, **options: Unpack[RunOptions]) -> WorkflowCall[T]:
        """Give the run's options apart. Every argument of the call that follows goes to the function."""
        return WorkflowCall(self, options)

    @functools.cached_property
    def _codecs(self) -> dict[str, Codec]:
        """Made at the first run, when the types that the annotations name have all been defined."""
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

    @property
    def _codec(self) -> Codec:
        return self._codecs["return"]

    def _code(self) -> Sequence[object]:
        return [self.function]

    def _parse(self, text: str) -> Any:
        """The first argument, from a command line: the text itself if that fits its type, or else as JSON."""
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

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Launch, RunOptions]:
        """Sort the keywords of `run` into the function's arguments and the run's options."""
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
        return self._launch(args, kwargs, cast(RunOptions, options))

    def _launch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], options: RunOptions | None = None
    ) -> tuple[Launch, RunOptions]:
        """All the arguments are the function's. With no options they are a host's, which has validated them."""
        try:
            bound = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"{self.name}{self._signature}: {error}.") from None
        arguments, snapshots = {}, {}
        for name, value in bound.items():
            codec = self._codecs[name]
            stored = codec.for_validated().encode(value) if options is None else _argument(codec, value)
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
        return Launch(identity, data), options or {}

    def _budget(self, state: RunState, parent: Attempt | None) -> Budget:
        """The default is for a whole run, so a workflow inside one has none. A run begun without one stays so."""
        began_unlimited = state.started.get("budget", {}).get("steps", 0) is None
        if (parent or began_unlimited) and not self._names_steps:
            return self.budget.changed({"steps": None})
        return self.budget

    def _models(self, state: RunState | None, parent: Attempt | None) -> list[Model]:
        if recorded := recorded_models(state, ()):
            return recorded
        return parent.models if parent and isinstance(parent.program, Workflow) else []

    async def _main(self, attempt: Attempt) -> T:
        await steering.attend(attempt)
        created = attempt.log.events[0].data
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
        return output


@dataclass(frozen=True, slots=True)
class WorkflowCall(Generic[T]):
    """A workflow with the options of a run. Its methods take the function's arguments and nothing else."""

    workflow: Workflow[T]
    options: RunOptions

    async def __call__(self, /, *args: Any, **kwargs: Any) -> T:
        return (await self.run(*args, **kwargs)).output

    async def run(self, /, *args: Any, **kwargs: Any) -> Run[T]:
        return await self.workflow._run(*self.workflow._launch(args, kwargs, self.options))

    def run_sync(self, /, *args: Any, **kwargs: Any) -> Run[T]:
        return blocking.wait_for(self.run(*args, **kwargs))

    def stream(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
        return self.workflow._stream(*self.workflow._launch(args, kwargs, self.options))

    async def start(self, /, *args: Any, **kwargs: Any) -> RunHandle[T]:
        return await self.workflow._start(*self.workflow._launch(args, kwargs, self.options))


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
    """Whether the run would be another if this keyword were its option. `budget=500` can only be a parameter."""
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
def workflow(function: Callable[..., Awaitable[T]], /) -> Workflow[T]: ...


@overload
def workflow(
    *, name: str | None = None, budget: Budget | None = None, use: Sequence[Gate | Guarding] = ()
) -> Callable[[Callable[..., Awaitable[T]]], Workflow[T]]: ...


def workflow(
    function: Callable[..., Awaitable[Any]] | None = None,
    /,
    *,
    name: str | None = None,
    budget: Budget | None = None,
    use: Sequence[Gate | Guarding] = (),
) -> Any:
    """Make an async function a workflow. Its `budget`, 2,000 steps by default, is shared by all its agents."""
    if function is None:
        return lambda function: Workflow(function, name, budget, use)
    return Workflow(function, name, budget, use)
