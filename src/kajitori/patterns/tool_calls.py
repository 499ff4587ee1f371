"""This module makes, from a workflow, a tool call that a model chose earlier.

`step(tool, ...)` would pass as the user's own code, which the gate lets through. So each call gets a small agent
that makes it with `ctx.call`, in the model's place, and ends without asking a model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kajitori import Agent, Blocked, Capability, RunContext, Tool
from kajitori.patterns.parts import Models, as_text, report

_REASON = "a model planned it"


@dataclass(frozen=True)
class Toolbox:
    """A toolbox makes planned calls.

    `use` holds the gate, guards, and capabilities that bring tools. `model` only sizes the results.
    """

    tools: Sequence[Tool[..., Any] | Callable[..., Any]]
    use: Sequence[Capability]
    model: Models | None

    def __post_init__(self) -> None:
        self._agent("tools", _Errand())  # so that a mistake shows when the pattern is made

    async def specs(self) -> dict[str, dict[str, Any]]:
        """Returns the description and parameters of each tool, by name."""
        found = (await self._agent("tools", _Errand()).run("?")).output
        return {spec["name"]: spec for spec in found["tools"] if spec["name"] != "final_answer"}

    async def call(self, name: str, tool: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Returns the result, and whether it is an error. A refusal by a guard, the gate or a person is one."""
        agent = self._agent(name, _Errand(tool, arguments))
        try:
            found = (await agent.run(report("planner", f"{tool} {as_text(arguments)}"))).output
        except Blocked as refusal:
            return str(refusal), True
        return found["text"], found["is_error"]

    def _agent(self, name: str, errand: Capability) -> Agent[dict[str, Any]]:
        return Agent(name, model=self.model, tools=self.tools, use=[*self.use, errand], output=dict[str, Any])


class _Errand(Capability):
    """This capability makes one call and answers with its result. With no tool, answers with the tools on offer."""

    def __init__(self, tool: str = "", arguments: dict[str, Any] | None = None) -> None:
        self._tool, self._arguments = tool, arguments or {}

    async def before_run(self, ctx: RunContext) -> None:
        if self._tool:
            ctx.call(self._tool, self._arguments, reason=_REASON)

    async def before_model(self, ctx: RunContext) -> None:
        if self._found(ctx):
            ctx.call("final_answer", {"value": {}}, reason="done")

    async def before_finish(self, ctx: RunContext, output: Any) -> dict[str, Any] | None:
        return self._found(ctx)

    def _found(self, ctx: RunContext) -> dict[str, Any] | None:
        is_asked = False
        for event in ctx.events:
            if event.kind == "epoch" and not self._tool:
                return {"tools": event.data["tools"]}
            if event.kind == "tool.finished" and is_asked:
                return {"text": event.data["text"], "is_error": event.data.get("is_error", False)}
            is_asked |= event.kind == "message" and event.data["reason"] == _REASON
        return None
