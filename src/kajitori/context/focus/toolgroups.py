"""A `ToolGroup` holds tools that cost only their names until the model loads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from kajitori.core.capability import RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.messages import ToolCall, ToolResult
from kajitori.core.prompts import prompt
from kajitori.core.text import shorten
from kajitori.core.tools import Tool
from kajitori.tools.define import tool
from kajitori.tools.toolset import KeepsNames, Toolset


@tool(effect="read", name="load_tools", keeps_placeholders=True)
async def _load_tools(group: str) -> str:
    """Load a tool group, to call its tools."""
    # Every group offers this one object, which knows none of them. The group that is meant replaces the error.
    raise ToolError(prompt(__file__, "no such group", name=shorten(group, 80)))


class ToolGroup(KeepsNames):
    """Lists tools by name, and offers their schemas once the model has called `load_tools` with `name`.

    Args:
        description: What the tools are for, so that the model can tell when to load them.
        tools: Tools, or plain functions, which count as `write`.
    """

    def __init__(
        self, name: str, description: str, tools: Iterable[Tool[..., Any] | Callable[..., Any]]
    ) -> None:
        self._name = name.strip()
        self._tools = tuple(given if isinstance(given, Tool) else tool(given) for given in tools)
        if not self._name or not self._tools:
            raise UsageError(
                f"A ToolGroup needs a name and at least one tool; {name!r} has {len(self._tools)}."
            )
        self.named_tools = (_load_tools, *self._tools)
        self._names = list(Toolset(self._tools).by_name)  # as the model will have to spell them
        self._listing = prompt(
            __file__, "group", name=self._name, description=description.strip(), tools=", ".join(self._names)
        )
        self._note = f"tool_group.{self._name}"

    def instructions(self, ctx: RunContext) -> str:
        return self._listing

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self.named_tools if ctx.notes.get(self._note) == "loaded" else (_load_tools,)

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> ToolResult | None:
        if call.name != _load_tools.name:
            return None
        if str(call.arguments.get("group")).strip().casefold() != self._name.casefold():
            return None
        if self._note not in ctx.notes:
            ctx.note(self._note, "asked for")
        return replace(result, text=prompt(__file__, "loaded", tools=", ".join(self._names)), is_error=False)

    async def before_model(self, ctx: RunContext) -> None:
        """Changes the offer, and only here, so that a reply's calls meet the same tools if it resumes among them."""
        if (state := ctx.notes.get(self._note)) == "loaded":
            return
        if missed := self._missed(ctx):
            text = prompt(__file__, "just loaded" if state else "not loaded", name=self._name, tools=missed)
            ctx.add(text, reason="tool group")
        if state:
            ctx.note(self._note, "loaded")

    def _missed(self, ctx: RunContext) -> str:
        """Names the group's tools that the last reply called in vain. No hook sees a call of an unknown tool."""
        latest = takewhile(lambda message: message.role != "assistant", reversed(ctx.messages))
        parts = [part for message in latest for part in message.parts]
        failed = {part.name for part in parts if isinstance(part, ToolResult) and part.is_error}
        return ", ".join(name for name in self._names if name in failed)
