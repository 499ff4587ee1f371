"""`@workflow`: a plain async function as a durable run, made of steps and of other runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast, overload

from pydantic_core import from_json

from kajitori.agent import blocking
from kajitori.agent.agent import only
from kajitori.agent.handle import RunHandle
from kajitori.agent.run import Run, RunState
from kajitori.agent.runnable import Launch, Runnable, RunOptions, recorded_models
from kajitori.agent.runner import Runner
from kajitori.control.gate import Gate
from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.core.model import Model
from kajitori.core.text import shorten
from kajitori.core.typed import Codec, type_hints
from kajitori.core.usage import Budget
from kajitori.journal.arguments import fingerprint

T = TypeVar("T")


class Workflow(Runnable[T]):
    """An async function that runs durably, as `@workflow` makes it.

    `run`, `start` and `stream` take the function's arguments, and the options of `Agent.run`.

    A keyword that names one of the function's own parameters goes to the function.
    """

    def __init__(
        self,
        function: Callable[..., Awaitable[T]],
        name: str | None,
        budget: Budget | None,
        use: Sequence[Gate],
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(f"A workflow is an `async def`; got {function!r}.")
        if not all(isinstance(capability, Gate) for capability in use):
            raise UsageError("A workflow's use= takes a Gate. Other capabilities belong to its agents.")
        super().__init__(name or function.__name__)
        self.__doc__ = function.__doc__
        self.function = function
        # No limit on steps unless one is named: each of its agents has its own.
        self.budget = Budget(steps=None).changed(budget._named if budget else {})
        self._gate = only(Gate, use) if use else None  # with none, its agents answer to their own
        self._effect = "write"
        self._signature = inspect.signature(function)

    async def __call__(self, *args: Any, **kwargs: Any) -> T:
        """Run it and return its output. Raises `NoOutput` if it paused or stopped."""
        return (await self.run(*args, **kwargs)).output

    async def run(self, *args: Any, **kwargs: Any) -> Run[T]:
        return await self._run(*self._launch(args, kwargs))

    def run_sync(self, *args: Any, **kwargs: Any) -> Run[T]:
        return blocking.wait_for(self.run(*args, **kwargs))

    def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Event]:
        return self._stream(*self._launch(args, kwargs))

    async def start(self, *args: Any, **kwargs: Any) -> RunHandle[T]:
        return await self._start(*self._launch(args, kwargs))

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
            return self._codecs[name].decode(text)
        except ValueError as error:
            with contextlib.suppress(ValueError):
                return self._codecs[name].decode(from_json(text))
            raise UsageError(
                f"The input does not fit {name} of {self.name}: {shorten(str(error), 300)}"
            ) from None

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Launch, RunOptions]:
        reserved = RunOptions.__optional_keys__ - self._signature.parameters.keys()
        options = {name: kwargs.pop(name) for name in reserved & kwargs.keys()}
        try:
            bound = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"{self.name}{self._signature}: {error}.") from None
        arguments = {name: self._codecs[name].encode(value) for name, value in bound.items()}

        async def data(user: str) -> dict[str, Any]:
            return {"arguments": arguments}

        return Launch(fingerprint(self.name, bound), data), cast(RunOptions, options)

    def _models(self, state: RunState | None, parent: Runner | None) -> list[Model]:
        if recorded := recorded_models(state, ()):
            return recorded
        return parent.models if parent and isinstance(parent.program, Workflow) else []

    async def _main(self, runner: Runner) -> T:
        recorded = runner.log.events[0].data["arguments"]
        if gone := recorded.keys() - self._codecs.keys():
            raise UsageError(f"The run has the argument {min(gone)}, which {self.name} no longer takes.")
        bound = self._signature.bind_partial()
        bound.arguments.update({name: self._codecs[name].decode(value) for name, value in recorded.items()})
        return await self.function(*bound.args, **bound.kwargs)


@overload
def workflow(function: Callable[..., Awaitable[T]], /) -> Workflow[T]: ...


@overload
def workflow(
    *, name: str | None = None, budget: Budget | None = None, use: Sequence[Gate] = ()
) -> Callable[[Callable[..., Awaitable[T]]], Workflow[T]]: ...


def workflow(
    function: Callable[..., Awaitable[Any]] | None = None,
    /,
    *,
    name: str | None = None,
    budget: Budget | None = None,
    use: Sequence[Gate] = (),
) -> Any:
    """Make an async function a workflow. Its `budget` is shared by every agent that it runs."""
    if function is None:
        return lambda function: Workflow(function, name, budget, use)
    return Workflow(function, name, budget, use)
