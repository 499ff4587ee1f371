"""This module defines the one way to extend an agent: an object in `use=[...]` that adds to a run and hooks into it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from kajitori.core.errors import ModelError
from kajitori.core.events import Event, Pause, Purpose
from kajitori.core.labels import Label
from kajitori.core.messages import Message, ToolCall, ToolResult
from kajitori.core.model import Model, Profile, Reply
from kajitori.core.tools import Labelled, Tool
from kajitori.core.usage import Usage

FLAGGED = Label("guard", trust="untrusted")
foreign_parts: ContextVar[Collection[int]] = ContextVar("kajitori_foreign_parts", default=())
"""While `on_input` hooks run, this holds the places of the message's parts that are labelled as not the user's own."""


class Notice(TypedDict):
    """`Notice` holds the arguments of `RunContext.notice`, as JSON, for a hook that has no run yet."""

    text: str
    warning: bool


@dataclass(frozen=True, slots=True)
class Screened:
    """`Screened` holds what `on_input` returns when it also has something to tell the user, or a label to add."""

    message: Message
    notices: Sequence[str | Notice] = ()
    labels: Sequence[Label] = ()


class TextFilter(Protocol):
    """`TextFilter` rewrites one stream of text, and may hold some back until it has seen what follows."""

    async def feed(self, delta: str) -> str:
        """Returns what may be shown now."""

    async def close(self) -> str:
        """Returns the rest, once the stream has ended well."""


class RunContext(Protocol):
    """`RunContext` is a capability's view of the run that it is in."""

    @property
    def run_id(self) -> str: ...

    @property
    def user(self) -> str: ...

    @property
    def thread(self) -> str | None: ...

    @property
    def deps(self) -> Any: ...

    @property
    def profile(self) -> Profile:
        """Returns the sizes that suit the run's model."""

    @property
    def models(self) -> Sequence[Model]:
        """Returns the run's model and its fallbacks."""

    @property
    def events(self) -> Sequence[Event]:
        """Returns this run's journal so far."""

    @property
    def earlier(self) -> Sequence[Event]:
        """Returns the journal of the thread's earlier turns."""

    @property
    def is_replay(self) -> bool:
        """Returns whether recorded results are being run through, in which case nothing outside may be changed."""

    @property
    def input(self) -> Message:
        """Returns what this run was asked."""

    @property
    def messages(self) -> Sequence[Message]:
        """Returns the conversation as the model sees it, earlier turns of the thread included."""

    @property
    def labels(self) -> Sequence[Label]:
        """Returns the label of everything that has entered the run."""

    @property
    def usage(self) -> Usage: ...

    @property
    def room(self) -> int:
        """Returns the tokens that the window leaves beside the reply, the instructions, the tools and the pins."""

    @property
    def turn(self) -> int:
        """Returns how many replies the model has given in this run."""

    @property
    def notes(self) -> Mapping[str, Any]:
        """Returns what `note` has recorded, in this run and in the earlier turns of its thread."""

    def note(self, name: str, value: Any, *, label: Label | None = None) -> None:
        """Journals a capability's own state, as JSON. The model does not see it, and compaction leaves it alone.

        The run takes on the `label`, which is for text that reaches the model through `instructions`.
        """

    def add(
        self,
        text: str,
        *,
        reason: str,
        label: Label | Sequence[Label] = (),
        pin: bool | str = False,
        derived_from: Sequence[str] = (),
        purpose: Purpose = "",
    ) -> None:
        """Journals a message for the model, after those it has. A hook run again does not add it twice.

        A pinned message is never pruned or summarised. Of those pinned under one name, only the latest stays so.
        It is erased when a run that it is `derived_from` is deleted.
        `reason` is only shown. Built-in capabilities give a `purpose`, on which the harness acts.
        """

    def call(self, tool: str, arguments: dict[str, Any], *, reason: str) -> None:
        """Makes a tool call in the model's place, from `before_run` or `before_model`. It passes the gate."""

    def finish(self, text: str, *, reason: str) -> None:
        """Answers in the model's place, from `before_run` or `before_model`, after any `call` that is waiting.

        It passes `after_model` and `before_finish` as a reply does. If it is sent back, the model is asked.
        """

    def compact(self, summary: str, *, keep_last: int, reason: str) -> None:
        """Starts an epoch in which `summary` stands for all but the last `keep_last` messages."""

    def trim(self, upto: str, *, reason: str, log: Labelled | None = None, replaces: bool = False) -> None:
        """Leaves out the thread's turns up to the run `upto`, but for pins and the user's rules.

        A `log` stands for them. It is pinned at the start, after the earlier logs unless it `replaces` them.
        """

    def require_call(self) -> None:
        """Makes the model answer this request with a tool call, when it is called from `before_model`."""

    def summarise(self, reason: str) -> None:
        """Has a model summarise all but the latest messages, just before the next model call."""

    def charge(self, usage: Usage, *, reason: str) -> None:
        """Counts a model call that the capability made itself against the run's budget."""

    async def screen(self, name: str, text: str) -> str:
        """Returns text from outside, as the agent's guards and `after_tool` hooks would leave a result of that name."""

    def is_approved(self, call: ToolCall) -> bool:
        """Returns whether a person has approved this call. For `restore` and `after_tool`."""

    async def ask(self, name: str, reason: str, arguments: dict[str, Any]) -> bool:
        """Pauses until a person approves or rejects what the hook is about to do."""

    def notice(self, text: str, *, warning: bool = False) -> None:
        """Tells the user, not the model. A `warning` also reaches a channel that shows no other notice."""

    def stop(self, reason: str) -> None:
        """Ends the run as `stopped` before its next step."""

    def pause(self, reason: str) -> None:
        """Pauses the run before its next step, until a person lets it go on."""


class Capability:
    """A capability is an object in `use=` that adds to a run and hooks into it.

    Override what you need. Hooks run in the order of `use=`, and returning None changes nothing.

    One capability serves many runs at once, and a run may move to another process between any two hooks,
    so keep a run's state in the journal (`ctx.add`, `step`) and not on `self`.
    """

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        """Returns the tools to offer, and is asked before each model call.
        Return the same objects: a change starts a new epoch."""
        return ()

    def instructions(self, ctx: RunContext) -> str | None:
        """Returns text to follow the agent's instructions. Asked before each model call, like `tools`."""
        return None

    async def on_input(self, message: Message, user: str) -> Message | Screened | None:
        """Rewrites what a user says, before it is journalled, or raises `Blocked` to refuse it."""
        return None

    async def before_run(self, ctx: RunContext) -> None:
        """Runs before the run's first step."""

    async def before_model(self, ctx: RunContext) -> None:
        """Runs before each model call, which is the place to add context or to compact it."""

    def on_text(self, ctx: RunContext, delta: str) -> str | None:
        """Rewrites streamed text before any listener gets it. An empty string holds it back."""
        return None

    def text_filter(self, ctx: RunContext) -> TextFilter | None:
        """Returns a filter that acts like `on_text`, with state.
        Asked anew for the text, and for the reasoning, of each try of a model call."""
        return None

    async def after_model(self, ctx: RunContext, reply: Reply) -> Reply | None:
        """Rewrites a reply, before it is journalled."""
        return None

    async def on_model_error(self, ctx: RunContext, error: ModelError) -> bool | None:
        """Runs when every model has failed. Return True, having mended the context, for one more try."""
        return None

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        """Rewrites a call before it is validated and gated, or raises `ToolError` to refuse it."""
        return None

    async def before_approval(self, ctx: RunContext, pause: Pause) -> None:
        """Runs when a tool call is about to wait for a person."""

    async def restore(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        """Puts real values in place of placeholders, after the gate. What this returns is never journalled."""
        return None

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        """Rewrites a result, before it is journalled. If this raises, the result is withheld."""
        return None

    def condense(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> str | None:
        """Returns what the model is shown in place of a result's text.
        The whole is journalled, and it can read that."""
        return None

    async def before_finish(self, ctx: RunContext, output: Any) -> Any:
        """Replaces the output, or raises `ToolError` to send the model back to work with that message."""
        return None

    async def after_run(self, ctx: RunContext, run: Any) -> None:
        """Runs once the run has ended or paused, and that is journalled. `run` is the `Run` that the caller gets."""

    def on_event(self, ctx: RunContext, event: Event) -> None:
        """Watches each event as it is published."""


class Guarding(Capability):
    """`Guarding` marks `Guards`, which also bind the runs below, so that a run finds them without importing them."""


class GuardedContext(RunContext, Protocol):
    """`GuardedContext` holds what guards know of a run, beyond what other capabilities do."""

    @property
    def guards(self) -> Sequence[Guarding]:
        """Returns the guards that bind the run, in the order of their hooks."""

    def tool_of(self, call: ToolCall) -> Tool[..., Any] | None:
        """Returns the tool that this call names, if the run has it."""

    async def edits(self, call: ToolCall) -> dict[str, Any]:
        """Returns the arguments of this call that a person has edited and a guard has changed, as they were typed."""

    async def issued_below(self, names: Sequence[str]) -> set[str]:
        """Returns those of these placeholders that stand for a value which a sub-agent of the current step has met."""
