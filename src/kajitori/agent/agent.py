"""An `Agent` defines a model, instructions, tools and capabilities. A runtime runs it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from kajitori.agent.context import AgentContext, Hooks
from kajitori.agent.definition import Definition, only
from kajitori.agent.delegation import ResultLimit, as_tool
from kajitori.agent.loop import loop
from kajitori.agent.output import TypedOutput
from kajitori.agent.summaries import Compaction
from kajitori.context.engine import ContextEngine
from kajitori.context.guidance.structured import Prompt
from kajitori.context.projection import project
from kajitori.control.gate import Gate, Governing, held_by, warn_of_exposure
from kajitori.core.capability import Capability, RunContext, Screened, foreign_parts
from kajitori.core.errors import UsageError
from kajitori.core.events import Event, creation
from kajitori.core.messages import Message
from kajitori.core.model import Model, ModelSettings
from kajitori.core.prompts import prompt
from kajitori.core.roundtrip import validated
from kajitori.core.text import shorten
from kajitori.core.tools import Effect, Tool
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER
from kajitori.defaults import current_runtime
from kajitori.models import resolve
from kajitori.runtime import steering, sync
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import (
    Deps,
    Input,
    Models,
    ResumeOptions,
    RunInput,
    RunOptions,
    labels_of,
    own_words,
    recorded_models,
    to_message,
    to_models,
    untrusted_parts,
)
from kajitori.runtime.run import Run, RunState
from kajitori.tools.define import tool
from kajitori.tools.toolset import check_names

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
D = TypeVar("D", default=Any)
Instructions = str | Prompt | Callable[[RunContext], str | Prompt | Awaitable[str | Prompt]]


class _Function(Protocol):
    """A plain function fits this and a `Tool` does not, so that mypy learns `deps` from the tools beside it."""

    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


_TypedTools = Sequence[Tool[..., Any, Deps] | _Function]
Tools = Sequence[Callable[..., Any]]


class _Options(TypedDict, total=False):
    model: Models | None
    instructions: Instructions
    settings: ModelSettings | None
    budget: Budget | None
    use: Sequence[Capability]


class Agent(Definition[T, Deps]):
    """An agent is a model with instructions, tools and capabilities, run in a loop until it answers.

    It is immutable and holds no state of any run, so one agent serves any number of runs at once.

    Args:
        model: A model string or object, or a list whose rest are fallbacks. By default `KAJITORI_MODEL`,
            and then `local`.
        instructions: A string, a `Prompt`, or a function from the run's context to either.
        tools: Tools, or plain functions, which count as `write`.
        output: The type of the result. By default, text.
        use: Capabilities. A `Gate` or a `ContextEngine` among them replaces the default one.
    """

    is_agent = True

    @overload
    def __init__(
        self: Agent[str, D],
        name: str = ...,
        *,
        tools: _TypedTools[D] = ...,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str = ...,
        *,
        tools: _TypedTools[Deps] = ...,
        output: TypeForm[T],
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[str, Any], name: str = ..., *, tools: Tools, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T, Any],
        name: str = ...,
        *,
        tools: Tools,
        output: TypeForm[T],
        **options: Unpack[_Options],
    ) -> None: ...

    def __init__(
        self,
        name: str = "agent",
        *,
        model: Models | None = None,
        instructions: Instructions = "",
        tools: Tools = (),
        output: Any = str,
        settings: ModelSettings | None = None,
        budget: Budget | None = None,
        use: Sequence[Capability] = (),
    ) -> None:
        for what, value, kind in (
            ("settings", settings or ModelSettings(), ModelSettings),
            ("budget", budget or Budget(), Budget),
            *(("use", capability, Capability) for capability in use),
        ):
            if not isinstance(value, kind):
                raise UsageError(f"{what}= takes a {kind.__name__}; got {value!r:.80}.")
        if not (isinstance(instructions, str | Prompt) or callable(instructions)):
            raise UsageError(
                f"instructions= takes a string, a Prompt or a function; got {instructions!r:.80}."
            )
        self.instructions, self.settings, self.use = instructions, settings or ModelSettings(), tuple(use)
        self.tools = tuple(given if isinstance(given, Tool) else tool(given) for given in tools)
        effect: Effect = (
            "read" if not use and all(given.effect == "read" for given in self.tools) else "write"
        )
        super().__init__(name, budget or Budget(), effect, None if model is None else to_models(model))
        self.typed_output = None if output in (str, None) else TypedOutput(output)
        self.codec = Codec(validated(output or str), f"The output of {name}")
        self.gate = gate = _gate_of(use)
        self.engine, self.hooks = only(ContextEngine, use), Hooks(self.use)
        self.loop: Callable[[AgentContext], Awaitable[Any]] = loop
        check_names(name, [*self.tools, *held_by(use, Tool)], self.use)
        warn_of_exposure(name, gate, self.tools, self.use)
        self._is_complete = True

    async def run(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> Run[T]:
        """Runs until the end, a pause or a limit, and raises `RunFailed`. Inside another run, it is a sub-agent."""
        return await current_runtime().run(self, input, **options)

    def run_sync(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> Run[T]:
        return sync.wait_for(self.run(input, **options))

    def stream(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> AsyncIterator[Event]:
        """Yields the events of `run`. The last says how it ended. Closing the stream leaves the run stopped."""
        return current_runtime().stream(self, input, **options)

    async def start(self, input: Input, **options: Unpack[RunOptions[Deps]]) -> RunHandle[T]:
        """Returns as soon as the run is recorded, and leaves it working on this event loop."""
        return await current_runtime().start(self, input, **options)

    async def send(self, run_id: str, text: str) -> None:
        """Says something to a run, from any process. The model reads it before its next call."""
        await current_runtime().send(run_id, text, program=self)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        max_tokens: int = 1_000,
        width: int = 8,
        depth: int = 3,
    ) -> Tool[..., Any]:
        """Returns a tool that runs this agent as a sub-agent, on its own model or else its caller's.

        Args:
            description: When to use it. By default, the start of its instructions.
            max_tokens: The size of its result at most.
            width: How many calls of one reply run at once.
            depth: How many agents may stand above it.
        """
        about = shorten(self.instructions, 300) if isinstance(self.instructions, str) else ""
        description = description or prompt(__file__, "delegate", name=self.name, about=about).strip()
        return as_tool(self, name or self.name, description, max_tokens, width, depth)

    async def compact(
        self, thread: str, *, user: str | None = None, **options: Unpack[ResumeOptions[Deps]]
    ) -> Run[str]:
        """Summarises a thread now, as a turn of its own. Its output is the summary."""
        runtime = current_runtime()
        for last in await runtime.journal.newest(1, user=user or DEFAULT_USER, thread=thread):
            if last.status == "paused":
                raise UsageError(f"Run {last.id} of this thread waits for an answer. Give that first.")
        return await runtime.run(
            Compaction(self.engine, self.models_for()), thread=thread, user=user, **options
        )

    def with_capability(self, capability: Capability) -> Self:
        use = (*self.use, capability)
        return self.replace(use=use, hooks=Hooks(use), gate=_gate_of(use), effect="write")

    def with_result_tokens(self, tokens: int) -> Self:
        limited = self.with_capability(ResultLimit(tokens))
        return limited.replace(effect=self.effect, result_tokens=tokens, _original=self.original)

    def helper_models(self) -> Sequence[Model]:
        return self.engine.models

    def code(self) -> Sequence[object]:
        hooks = [member for each in self.use for member in vars(type(each)).values()]
        return [*self.tools, self.instructions, *hooks]

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> tuple[RunInput, RunOptions]:
        args = (*args, kwargs.pop("input")) if "input" in kwargs else args
        if len(args) != 1:
            raise UsageError(f"{self.name} takes one input, which may be a list; got {len(args)} arguments.")
        return self.input_from(args[0]), kwargs

    def input_from(self, given: Input) -> RunInput:
        message = to_message(given)

        async def data(user: str) -> dict[str, Any]:
            screened = await self.screen(message, user, untrusted_parts(given))
            labels = [label.to_data() for label in (*labels_of(given), *screened.labels)]
            data = {"message": screened.message.to_data(), "labels": labels}
            if screened.notices:
                data["notices"] = list(screened.notices)
            if (words := own_words(given)) is None:
                return data
            said = [(await self.screen(to_message(text), user)).message.text for text in words]
            return {**data, "said": said}

        return RunInput(message.to_data(), data)

    async def screen(self, message: Message, user: str, foreign: Sequence[int] = ()) -> Screened:
        screened = Screened(message)
        for hook in self.hooks.on_input:
            token = foreign_parts.set(foreign)
            try:
                found = await hook(screened.message, user) or screened.message
            finally:
                foreign_parts.reset(token)
            found = found if isinstance(found, Screened) else Screened(found)
            screened = Screened(
                found.message, [*screened.notices, *found.notices], [*screened.labels, *found.labels]
            )
        return screened

    def models_for(self, state: RunState | None = None, parent: Attempt | None = None) -> list[Model]:
        if recorded := recorded_models(state, self.model or ()):
            return recorded
        if parent and not parent.program.is_agent and parent.models:
            return parent.models  # the model that a workflow was given is for its agents
        if self.model:
            return self.model
        # A run goes on with the model that it had, whatever KAJITORI_MODEL says in the process that resumes it.
        return to_models(state.started["models"]) if state and state.started else [resolve(None)]

    async def execute(self, attempt: Attempt) -> Any:
        projection = await project(attempt.earlier, self.engine.keep_results if self.engine.prune else None)
        run = attempt.context = AgentContext(self, attempt, projection)
        await steering.attend(attempt)
        if not attempt.is_replay:
            attempt.log.listeners += [partial(hook, run) for hook in self.hooks.on_event]
            attempt.after += [partial(hook, run) for hook in self.hooks.after_run]
        if not any(event.kind == "epoch" for event in attempt.log.events):
            for text in creation(attempt.log.events).get("notices", ()):
                run.notice(text)
        return self.codec.encode(await self.loop(run))


def _gate_of(use: Sequence[Capability]) -> Gate:
    gate = only(Gate, use)
    for capability in use:
        gate = capability.govern(gate) if isinstance(capability, Governing) else gate
    return gate
