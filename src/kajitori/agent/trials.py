"""Trying one part of an agent by hand: its guards on a text, or one of its tools."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from kajitori.agent.agent import Agent
from kajitori.agent.context import AgentContext, Hooks
from kajitori.agent.loop import _call_hooks, _run_calls
from kajitori.control.guards.capability import Guards
from kajitori.control.guards.guard import GuardVerdict, Stage
from kajitori.core.errors import KajitoriError
from kajitori.core.messages import Message, ToolCall
from kajitori.core.text import dump
from kajitori.core.typed import Codec
from kajitori.durable.keys import BEFORE_RUN
from kajitori.journal.vault import keeping_nothing
from kajitori.runtime.admission import lift_hold
from kajitori.runtime.guarding import guards_of as guards_of


async def try_guards(chosen: Sequence[Guards], text: str, stage: Stage) -> list[GuardVerdict]:
    """Each verdict up to the first that blocks. The last has the final text. Nothing is stored."""
    verdicts: list[GuardVerdict] = []
    with keeping_nothing():
        for guards in chosen:
            verdicts += await guards.check(verdicts[-1].text if verdicts else text, stage=stage)
            if verdicts and verdicts[-1].then == "block":
                break
    return verdicts


def tool_trial(agent: Agent[Any], *, without: tuple[type, ...] = ()) -> Agent[Any]:
    """The agent with its gate and hooks, making the one call that `trial_input` names and asking no model."""
    trial = copy.copy(agent)
    trial.name, trial._loop = f"{agent.name}.tool", _one_call
    trial.use = tuple(each for each in agent.use if not isinstance(each, without))
    trial._hooks, trial._output = Hooks(trial.use), None
    trial._output_codec = Codec(dict[str, Any], "The result of a tool")
    return trial


def trial_input(tool: str, arguments: dict[str, Any]) -> str:
    """As text, so that the guards see it before the journal does."""
    return dump({"tool": tool, "arguments": arguments}).decode()


async def _one_call(run: AgentContext) -> dict[str, Any]:
    await lift_hold(run.execution)
    await _call_hooks(run, run.hooks.before_run, BEFORE_RUN)
    run.refresh()
    if not run.turns.turn:
        try:
            asked = from_json(run.input.text)
        except ValueError:
            raise KajitoriError("A guard has rewritten the arguments, and they are no longer JSON.") from None
        message = run.with_unique_ids(
            Message("assistant", (ToolCall("", asked["tool"], asked["arguments"]),))
        )
        run.log.append("message", "", {"message": message.to_data(), "reason": "tried by hand"})
    if run.turns.pending:
        await _run_calls(run)
    result = next(event.data for event in reversed(run.events) if event.kind == "tool.finished")
    return {"text": result["text"], "is_error": result.get("is_error", False)}
