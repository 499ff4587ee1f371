"""`Agent`: a model, instructions, tools and capabilities, and the ways to run them."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack, cast, overload

from kajitori.agent.context import AgentContext, Hooks
from kajitori.agent.delegation import as_tool
from kajitori.agent.loop import loop
from kajitori.agent.output import TypedOutput
from kajitori.agent.summaries import Compaction
from kajitori.context.engine import ContextEngine
from kajitori.context.guidance.structured import Prompt
from kajitori.control.exposure import held_by, warn_of_exposure
from kajitori.control.gate import Gate, Governing
from kajitori.core.capability import Capability, RunContext, Screened, foreign_parts
from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.core.messages import Message
from kajitori.core.model import Model, ModelSettings
from kajitori.core.prompts import prompt
from kajitori.core.roundtrip import validated
from kajitori.core.text import shorten
from kajitori.core.tools import Tool
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER
from kajitori.journal.journal import current_journal
from kajitori.models import resolve
from kajitori.runtime import blocking, commands, steering
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.inputs import Input, labels_of, own_words, to_message, untrusted_parts
from kajitori.runtime.program import (
    Launch,
    Models,
    ResumeOptions,
    Runnable,
    RunOptions,
    recorded_models,
    to_models,
)
from kajitori.runtime.run import Run, RunState
from kajitori.tools.define import tool
from kajitori.tools.toolset import check_names

T = TypeVar("T")
Instructions = str | Prompt | Callable[[RunContext], str | Prompt | Awaitable[str | Prompt]]
Tools = Sequence[Tool[..., Any] | Callable[..., Any]]


class Agent(Runnable[T]):
    """A model with instructions, tools and capabilities, run in a loop until it answers.

    Holds no state of any run, so one agent serves any number of runs at once.

    Args:
        model: A model string or object, or a list whose rest are fallbacks. By default `KAJITORI_MODEL`,
            and then `local`.
        instructions: A string, a `Prompt`, or a function from the run's context to either.
        tools: Tools, or plain functions, which count as `write`.
        output: The type of the result. By default, text.
        use: Capabilities. A `Gate` or a `ContextEngine` among them replaces the default one.
    """

    @overload
    def __init__(
        self: Agent[str],
        name: str = ...,
        *,
        model: Models | None = ...,
        instructions: Instructions = ...,
        tools: Tools = ...,
        settings: ModelSettings | None = ...,
        budget: Budget | None = ...,
        use: Sequence[Capability] = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str = ...,
        *,
        model: Models | None = ...,
        instructions: Instructions = ...,
        tools: Tools = ...,
        output: type[T],
        settings: ModelSettings | None = ...,
        budget: Budget | None = ...,
        use: Sequence[Capability] = ...,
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
        super().__init__(name)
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
        self.instructions = instructions
        self.tools = tuple(given if isinstance(given, Tool) else tool(given) for given in tools)
        self.settings = settings or ModelSettings()
        self.budget = budget or Budget()
        self.use = tuple(use)
        self._chosen = None if model is None else to_models(model)
        self._output = None if output in (str, None) else TypedOutput(output)
        self._output_codec = Codec(validated(output or str), f"The output of {name}")
        self._gate = _gate_of(use)
        self._context = only(ContextEngine, use)
        self._hooks = Hooks(self.use)
        self._loop: Callable[[AgentContext], Awaitable[Any]] = loop
        self._effect = "read" if not use and all(given.effect == "read" for given in self.tools) else "write"
        check_names(name, [*self.tools, *held_by(use, Tool)], self.use)
        warn_of_exposure(name, self._gate, self.tools, self.use)

    async def run(self, input: Input, **options: Unpack[RunOptions]) -> Run[T]:
        """Run until the end, a pause or a limit. Raises `RunFailed`. Inside another run, it is a sub-agent."""
        return await self._run(self._launch(input), options)

    def run_sync(self, input: Input, **options: Unpack[RunOptions]) -> Run[T]:
        return blocking.wait_for(self.run(input, **options))

    def stream(self, input: Input, **options: Unpack[RunOptions]) -> AsyncIterator[Event]:
        """`run`, as its events. The last says how it ended. Closing the stream early leaves the run stopped."""
        return self._stream(self._launch(input), options)

    async def start(self, input: Input, **options: Unpack[RunOptions]) -> RunHandle[T]:
        """Returns as soon as the run is recorded, and leaves it working on this event loop."""
        return await self._start(self._launch(input), options)

    async def send(self, run_id: str, text: str) -> None:
        """Say something to a run, from any process. The model reads it before its next call."""
        journal = current_journal()
        screened = await self._screen(to_message(text), (await journal.row(run_id)).user)
        await commands.send(journal, run_id, screened.message.text, screened)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        max_tokens: int = 1_000,
        width: int = 8,
        depth: int = 3,
    ) -> Tool[..., Any]:
        """A tool that runs this agent as a sub-agent, on its own model or else its caller's.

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
        self, thread: str, *, user: str | None = None, **options: Unpack[ResumeOptions]
    ) -> Run[str]:
        """Summarise a thread now, as a turn of its own. Its output is the summary."""
        for last in await current_journal().newest(1, user=user or DEFAULT_USER, thread=thread):
            if last.status == "paused":
                raise UsageError(f"Run {last.id} of this thread waits for an answer. Give that first.")
        chosen = cast(RunOptions, {**options, "thread": thread, "user": user})
        return await Compaction(self._context, self._models(None, None)).launch(chosen)

    def _check(self, options: RunOptions, parent: Attempt | None, also: Sequence[Model] = ()) -> None:
        super()._check(options, parent, self._context.models)

    @property
    def _codec(self) -> Codec:
        return self._output_codec

    def _code(self) -> Sequence[object]:
        hooks = [member for each in self.use for member in vars(type(each)).values()]
        return [*self.tools, self.instructions, *hooks]

    def _using(self, capability: Capability) -> Agent[T]:
        """A copy with one more capability."""
        extended = copy.copy(self)
        extended.use = (*self.use, capability)
        extended._hooks, extended._gate = Hooks(extended.use), _gate_of(extended.use)
        extended._effect = "write"
        return extended

    def _launch(self, given: Input) -> Launch:
        message = to_message(given)

        async def data(user: str) -> dict[str, Any]:
            screened = await self._screen(message, user, untrusted_parts(given))
            labels = [label.to_data() for label in (*labels_of(given), *screened.labels)]
            data = {"message": screened.message.to_data(), "labels": labels}
            if screened.notices:
                data["notices"] = list(screened.notices)
            if (words := own_words(given)) is None:
                return data
            said = [(await self._screen(to_message(text), user)).message.text for text in words]
            return {**data, "said": said}

        return Launch(message.to_data(), data)

    async def _screen(self, message: Message, user: str, foreign: Sequence[int] = ()) -> Screened:
        screened = Screened(message)
        for hook in self._hooks.on_input:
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

    def _models(self, state: RunState | None, parent: Attempt | None) -> list[Model]:
        if recorded := recorded_models(state, self._chosen or ()):
            return recorded
        if parent and not isinstance(parent.program, Agent) and parent.models:
            return parent.models  # the model that a workflow was given is for its agents
        if self._chosen:
            return self._chosen
        # A run goes on with the model that it had, whatever KAJITORI_MODEL says in the process that resumes it.
        return to_models(state.started["models"]) if state and state.started else [resolve(None)]

    async def _main(self, attempt: Attempt) -> T:
        run = attempt.context = AgentContext(self, attempt)
        await steering.attend(attempt)
        if not attempt.is_replay:
            attempt.log.listeners += [partial(hook, run) for hook in self._hooks.on_event]
            attempt.after += [partial(hook, run) for hook in self._hooks.after_run]
        if not any(event.kind == "epoch" for event in attempt.log.events):
            for text in attempt.log.events[0].data.get("notices", ()):
                run.notice(text)
        output: T = await self._loop(run)
        return output


def _gate_of(use: Sequence[Capability]) -> Gate:
    gate = only(Gate, use)
    for capability in use:
        gate = capability.govern(gate) if isinstance(capability, Governing) else gate
    return gate


C = TypeVar("C", bound=Capability)


def only(kind: type[C], use: Sequence[Capability]) -> C:
    found = [capability for capability in use if isinstance(capability, kind)]
    if len(found) > 1:
        raise UsageError(f"use= has {len(found)} of {kind.__name__}, and a run has exactly one.")
    return found[0] if found else kind()
