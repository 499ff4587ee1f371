"""The one gate that every tool call passes: allow, ask a person, or deny."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from kajitori.core.capability import Capability
from kajitori.core.labels import Label
from kajitori.core.tools import Effect

Then = Literal["allow", "ask", "deny"]


@dataclass(frozen=True, slots=True)
class Action:
    """What is about to be done: a tool call that a model chose, or a step that the user's code calls."""

    name: str
    arguments: dict[str, Any]
    effect: Effect
    labels: Sequence[Label]
    """Of everything that has entered the run so far."""
    destination: str | None = None
    chosen_by: Literal["model", "code"] = "model"


@dataclass(frozen=True, slots=True)
class Verdict:
    then: Then
    reason: str


class Gate(Capability):
    """Rules are tool names or globs. `deny` beats `ask`, which beats `allow`, which beats the defaults."""

    def __init__(
        self, *, allow: Iterable[str] = (), ask: Iterable[str] = (), deny: Iterable[str] = ()
    ) -> None:
        given: dict[Then, Iterable[str]] = {"deny": deny, "ask": ask, "allow": allow}
        self._rules = [
            (pattern, Verdict(then, f"rule: {then} {pattern}"))
            for then, patterns in given.items()
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ]

    async def decide(self, action: Action) -> Verdict:
        """Override this for rules of your own. If it raises, the action is denied."""
        for pattern, verdict in self._rules:
            if fnmatchcase(action.name, pattern):
                return verdict
        if action.chosen_by == "code":
            return _OWN_CODE
        if action.effect in ("send", "destroy"):
            return Verdict("ask", f"its effect is {action.effect}")
        if action.destination:
            for label in action.labels:
                if label.trust == "untrusted":
                    why = f"it carries data to {action.destination}, and the run has read {label.source}"
                    return Verdict("ask", why)
        return _DEFAULT


_OWN_CODE = Verdict("allow", "own code")
_DEFAULT = Verdict("allow", "default")
