"""This module defines what the gate is asked about, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kajitori.core.labels import Label
from kajitori.core.tools import Effect, Reach, Tool

Then = Literal["allow", "ask", "deny"]
STRICTNESS: dict[Then, int] = {"allow": 0, "ask": 1, "deny": 2}
NOWHERE = Reach()


@dataclass(frozen=True, slots=True)
class Action:
    """An action is what is about to be done: a tool call that a model chose, or a step that the user's code calls."""

    name: str
    arguments: dict[str, Any]
    effect: Effect
    labels: Sequence[Label]
    """Of everything that has entered the run so far."""
    reach: Reach = NOWHERE
    chosen_by: Literal["model", "code"] = "model"
    values: dict[str, Any] = field(default_factory=dict)
    """A tool's arguments as its function gets them: converted, and with their defaults."""
    tool: Tool[..., Any] | None = None
    url_was_seen: bool = False
    """Whether all that the call carries is a URL which came from outside the model, letter for letter."""

    @property
    def destination(self) -> str | None:
        """Returns where the call's arguments travel, if anywhere."""
        return self.reach.destination

    @property
    def carries_data_out(self) -> bool:
        """Tells whether it sends, or has a destination as a fetch does."""
        return self.effect == "send" or self.reach.destination is not None

    @property
    def writes_files(self) -> bool:
        """Tells whether it may change the files or the folder that it names."""
        return self.effect != "read" and bool(self.reach.files or self.reach.folder)

    @property
    def bare_url(self) -> str | None:
        """Returns the destination, if it is a URL and the model has said nothing else in this call."""
        url = self.reach.destination
        is_bare = all(value in (url, None, "") for value in self.arguments.values())
        return url if url and is_bare and url.startswith(("http://", "https://")) else None


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verdict is the gate's answer to an action (allow, ask or deny), and why."""

    then: Then
    reason: str
