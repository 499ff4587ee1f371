"""This module makes, from a workflow, a tool call that a model chose earlier. Each call is a small run of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kajitori import Agent, Blocked, Capability, Tool, ToolCall
from kajitori.agent.direct_calls import calling
from kajitori.patterns.parts import Models, as_text, report


@dataclass(frozen=True)
class Toolbox:
    """`use` holds the gate, guards, and capabilities that bring tools. `model` only sizes the results."""

    tools: Sequence[Tool[..., Any] | Callable[..., Any]]
    use: Sequence[Capability]
    model: Models | None

    def __post_init__(self) -> None:
        self._agent("tools", None)  # so that a mistake shows when the pattern is made

    async def specs(self) -> dict[str, dict[str, Any]]:
        """Returns the description and parameters of each tool, by name."""
        found = (await self._agent("tools", None).run("?")).output
        return {spec["name"]: spec for spec in found["tools"]}

    async def call(self, name: str, tool: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Returns the result, and whether it is an error. A refusal by a guard, the gate or a person is one."""
        agent = self._agent(name, ToolCall("", tool, arguments))
        try:
            found = (await agent.run(report("planner", f"{tool} {as_text(arguments)}"))).output
        except Blocked as refusal:
            return str(refusal), True
        return found["text"], found["is_error"]

    def _agent(self, name: str, call: ToolCall | None) -> Agent[dict[str, Any]]:
        return calling(Agent(name, model=self.model, tools=self.tools, use=self.use), lambda _: call)
