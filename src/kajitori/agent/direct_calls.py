"""This module runs one of an agent's tools with no model, as if the model had chosen the call.

The call passes the agent's guards, hooks and gate, which `step(tool, ...)` would not: that is the user's own code.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import from_json

from kajitori.agent.agent import Agent
from kajitori.agent.context import AgentContext, Hooks
from kajitori.agent.loop import call_hooks, run_calls
from kajitori.context.projection import epoch_to_data
from kajitori.core.errors import KajitoriError
from kajitori.core.messages import Message, ToolCall
from kajitori.core.text import dump
from kajitori.core.typed import Codec
from kajitori.durable.keys import BEFORE_RUN
from kajitori.runtime.admission import lift_hold

Chooser = Callable[[Message], ToolCall | None]
"""It gives the call for a run's input."""


def calling(agent: Agent[Any], choose: Chooser, *, without: tuple[type, ...] = ()) -> Agent[dict[str, Any]]:
    """Returns the agent as one that makes a single call, and whose output has its `text` and `is_error`.

    Where `choose` gives no call, the output has the `tools` that are on offer.
    """
    use = tuple(each for each in agent.use if not isinstance(each, without))
    codec = Codec(dict[str, Any], "The result of a tool")
    return agent.replace(
        use=use, hooks=Hooks(use), typed_output=None, codec=codec, loop=partial(_call, choose)
    )


def call_as_input(tool: str, arguments: dict[str, Any]) -> str:
    """Writes a call as text, so that the guards see it before the journal does."""
    return dump({"tool": tool, "arguments": arguments}).decode()


def call_in_input(given: Message) -> ToolCall:
    try:
        asked = from_json(given.text)
    except ValueError:
        raise KajitoriError("A guard has rewritten the arguments, and they are no longer JSON.") from None
    return ToolCall("", asked["tool"], asked["arguments"])


async def _call(choose: Chooser, run: AgentContext) -> dict[str, Any]:
    await lift_hold(run.execution)
    await call_hooks(run, run.hooks.before_run, BEFORE_RUN)
    run.refresh()
    if (call := choose(run.input)) is None:
        return {"tools": epoch_to_data(run.projection.epoch)["tools"]}
    while True:
        for event in run.events:
            if event.kind == "tool.finished" and event.data["name"] == call.name:
                return {"text": event.data["text"], "is_error": event.data.get("is_error", False)}
        if not run.turns.pending:
            message = run.with_unique_ids(Message("assistant", (call,)))
            run.log.append("message", "", {"message": message.to_data(), "reason": "called directly"})
        await run_calls(run)
