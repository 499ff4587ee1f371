"""Takes an action through the gate, and through a person if the gate asks for one."""

from __future__ import annotations

import json

from kajitori.control.gate import Action, Gate, Verdict
from kajitori.core.text import shorten
from kajitori.journal.execution import Execution


async def refusal(execution: Execution, gate: Gate, key: str, action: Action, doubt: str = "") -> str | None:
    """Why the action may not run, or None if it may. A `doubt` turns an allow into an ask."""
    try:
        verdict = await gate.decide(action)
        if verdict.then not in ("allow", "ask", "deny"):
            raise ValueError(f"it returned {verdict!r}")
    except Exception as error:
        verdict = Verdict("deny", f"the gate failed ({shorten(f'{type(error).__name__}: {error}', 200)})")
    if doubt and verdict.then == "allow":
        verdict = Verdict("ask", doubt)
    if action.chosen_by == "model" or verdict.then != "allow":
        execution.log.append("gate.decided", key, {"then": verdict.then, "reason": verdict.reason})
    if verdict.then == "allow":
        return None
    if verdict.then == "deny":
        return f"{action.name} is not permitted: {verdict.reason}."
    reason = f"{action.name} needs approval: {verdict.reason}."
    exactly = json.dumps([action.name, action.arguments], sort_keys=True)
    decision = await execution.ask(
        execution.pause("approval", key, action.name, reason, exactly, arguments=action.arguments)
    )
    if decision.choice == "approve":
        return None
    return f"A person rejected this call of {action.name}. {decision.note}".strip()
