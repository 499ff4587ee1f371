"""An agent as a tool: it starts from a contract, in a fresh context, and gives back a result of bounded size."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import RunFailed, ToolError, UsageError
from kajitori.core.messages import ToolCall
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, fitting, shorten
from kajitori.core.tools import Tool
from kajitori.runtime.attempt import enclosing
from kajitori.runtime.program import RunOptions
from kajitori.tools.define import to_result, tool

if TYPE_CHECKING:
    from kajitori.agent.agent import Agent

MAX_WIDTH, MAX_DEPTH = 32, 8
_SENT_BACK = "delegation.sent back"


class ResultLimit(Capability):
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        """Sends a long result back once: the model that wrote it shortens it better than a cut would."""
        if _SENT_BACK not in ctx.notes and estimate_tokens(_text(output)) > self._tokens:
            ctx.note(_SENT_BACK, True)
            raise ToolError(prompt(__file__, "too long", words=self._tokens // 2))


def as_tool(
    agent: Agent[Any], name: str, description: str, max_tokens: int, width: int, depth: int
) -> Tool[..., Any]:
    for what, value, least, most in (
        ("max_tokens", max_tokens, 20, 100_000),
        ("width", width, 1, MAX_WIDTH),
        ("depth", depth, 1, MAX_DEPTH),
    ):
        if not (isinstance(value, int) and least <= value <= most):
            raise UsageError(f"{what} is a whole number from {least} to {most:,}; got {value!r}.")
    delegated = agent.with_result_tokens(max_tokens)

    async def delegate(goal: str, evidence: str = "", limits: str = "", expected: str = "") -> str:
        """Hand a task over.

        Args:
            goal: The task, complete in itself: the agent sees nothing of this conversation.
            evidence: What is known already.
            limits: What it must not do.
            expected: What must come back.
        """
        if not goal.strip():
            raise ToolError("The goal is empty. Say what the agent should do.")
        options: RunOptions = {}
        if attempt := enclosing():
            if sum(above.program.is_agent for above in attempt.line) > depth:
                raise ToolError(prompt(__file__, "too deep", depth=depth))
            if agent.model is None and attempt.models:
                options["model"] = attempt.models
        terms = {"evidence": evidence, "limits": limits, "expected": expected}
        contract = [
            prompt(__file__, f"contract {term}", text=text) for term, text in terms.items() if text.strip()
        ]
        size = prompt(__file__, "contract size", words=max_tokens // 2)
        try:
            run = await delegated.run("\n\n".join([goal, *contract, size]), **options)
        except RunFailed as failure:
            run = failure.run
        if run.status != "completed":
            partial = run.partial and prompt(__file__, "partial result", text=_cut(run.partial, max_tokens))
            raise ToolError(f"{name} is {run.status}: {shorten(run.reason, 300)} {partial}".strip())
        return _cut(_text(_shortened(run.output, max_tokens)), max_tokens)

    made = tool(name=name, description=description, effect=agent.effect, idempotent=True, timeout=None)(
        delegate
    )
    return replace(made, width=width)


def _text(output: Any) -> str:
    return to_result(ToolCall("", "", {}), output).text


def _shortened(output: Any, tokens: int) -> Any:
    """A typed result keeps its shape: its strings and lists give way, until it fits."""
    size = tokens * 4
    data = output if isinstance(output, str) else to_jsonable_python(output, fallback=str)
    while not isinstance(data, str) and estimate_tokens(_text(data)) > tokens and (size := size * 2 // 3):
        data = _trimmed(data, size)
    return data


def _trimmed(data: Any, size: int) -> Any:
    if isinstance(data, dict):
        return {name: _trimmed(value, size) for name, value in data.items()}
    if isinstance(data, list):
        most = size // 10 + 1
        return [_trimmed(item, size) for item in data[:most]] + ["…"] * (len(data) > most)
    return f"{data[:size]}…" if isinstance(data, str) and len(data) > size else data


def _cut(text: str, tokens: int) -> str:
    size = fitting(text, tokens)
    return text if size == len(text) else f"{text[:size]}\n{prompt(__file__, 'result cut')}"
