"""The one way to extend an agent: an object in `use=[...]` that contributes to a run and hooks into it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kajitori.core.errors import ModelError
from kajitori.core.events import Event
from kajitori.core.labels import Label
from kajitori.core.messages import Message, ToolCall, ToolResult
from kajitori.core.model import Profile, Reply
from kajitori.core.tools import Tool
from kajitori.core.usage import Usage


class RunContext(Protocol):
    """A capability's view of the run that it is in."""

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
        """The sizes that suit the run's model."""

    @property
    def input(self) -> Message:
        """What this run was asked."""

    @property
    def messages(self) -> Sequence[Message]:
        """The conversation as the model sees it, earlier turns of the thread included."""

    @property
    def labels(self) -> Sequence[Label]:
        """The label of everything that has entered the run."""

    @property
    def usage(self) -> Usage: ...

    @property
    def room(self) -> int:
        """The tokens that the window leaves beside the reply, the instructions, the tools and what is pinned."""

    @property
    def turn(self) -> int:
        """How many replies the model has given in this run."""

    @property
    def notes(self) -> Mapping[str, Any]:
        """What `note` has recorded, in this run and in the earlier turns of its thread."""

    def note(self, name: str, value: Any) -> None:
        """Journal a capability's own state, as JSON. The model does not see it, and compaction leaves it alone."""

    def add(self, text: str, *, reason: str, label: Label | None = None, pin: bool | str = False) -> None:
        """Journal a message for the model, after those it has. A hook run again does not add it twice.

        A pinned message is never pruned or summarised. Of those pinned under one name, only the latest stays so.
        """

    def call(self, tool: str, arguments: dict[str, Any], *, reason: str) -> None:
        """Make a tool call in the model's place, from `before_run` or `before_model`. It passes the gate."""

    def compact(self, summary: str, *, keep_last: int, reason: str) -> None:
        """Start an epoch in which `summary` stands for all but the last `keep_last` messages."""

    def notice(self, text: str) -> None:
        """Tell the user, not the model."""

    def stop(self, reason: str) -> None:
        """End the run as `stopped` before its next step."""


class Capability:
    """Override what you need. Hooks run in the order of `use=`, and returning None changes nothing.

    One capability serves many runs at once, and a run may move to another process between any two hooks,
    so keep a run's state in the journal (`ctx.add`, `step`) and not on `self`.
    """

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        """Asked before each model call. Return the same objects: a change starts a new epoch."""
        return ()

    def instructions(self, ctx: RunContext) -> str | None:
        """Text to follow the agent's instructions. Asked before each model call, like `tools`."""
        return None

    async def on_input(self, message: Message, user: str) -> Message | None:
        """Rewrite what a user says, before it is journalled."""
        return None

    async def before_run(self, ctx: RunContext) -> None:
        """Before the run's first step."""

    async def before_model(self, ctx: RunContext) -> None:
        """Before each model call: the place to add context or to compact it."""

    def on_text(self, ctx: RunContext, delta: str) -> str | None:
        """Rewrite streamed text before any listener gets it. An empty string holds it back."""
        return None

    async def after_model(self, ctx: RunContext, reply: Reply) -> Reply | None:
        """Rewrite a reply, before it is journalled."""
        return None

    async def on_model_error(self, ctx: RunContext, error: ModelError) -> bool | None:
        """Every model has failed. Return True, having mended the context, for one more try."""
        return None

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        """Rewrite a call before it is validated and gated, or raise `ToolError` to refuse it."""
        return None

    async def restore(self, ctx: RunContext, call: ToolCall) -> ToolCall | None:
        """Put real values in place of placeholders, after the gate. What this returns is never journalled."""
        return None

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        """Rewrite a result, before it is journalled. If this raises, the result is withheld."""
        return None

    async def before_finish(self, ctx: RunContext, output: Any) -> Any:
        """Replace the output, or raise `ToolError` to send the model back to work with that message."""
        return None

    async def after_run(self, ctx: RunContext, run: Any) -> None:
        """The run has ended or paused, and that is journalled. `run` is the `Run` that the caller gets."""

    def on_event(self, ctx: RunContext, event: Event) -> None:
        """Watch each event as it is published."""
