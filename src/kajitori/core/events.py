"""The events that a run is made of, and the pauses that interrupt it."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

Status = Literal["queued", "running", "paused", "stopped", "failed", "completed", "cancelled"]
FINAL: tuple[Status, ...] = ("completed", "cancelled")

EventKind = Literal[
    "run.created",
    "run.started",
    "run.paused",
    "run.stopped",
    "run.failed",
    "run.completed",
    "run.cancelled",
    "message",
    "epoch",
    "compaction",
    "summary",
    "erased",
    "pruning",
    "clipping",
    "window",
    "note",
    "charge",
    "notice",
    "value",
    "gate.decided",
    "pause.decided",
    "model.started",
    "model.failed",
    "model.finished",
    "tool.started",
    "tool.finished",
    "step.started",
    "step.failed",
    "step.finished",
    "child.started",
    "child.finished",
    # Heard live and never journalled:
    "text.delta",
    "reasoning.delta",
    "reset",
    "progress",
]

STATUS_AFTER: dict[str, Status] = {
    "run.created": "queued",
    "run.started": "running",
    "run.paused": "paused",
    "run.stopped": "stopped",
    "run.failed": "failed",
    "run.completed": "completed",
    "run.cancelled": "cancelled",
}


@dataclass(frozen=True, slots=True)
class Event:
    """One record in a run's journal.

    Everything but `data` is the envelope, which holds no personal text. `seq` is 0 if not journalled.
    """

    run_id: str
    seq: int
    kind: EventKind
    step: str
    time: float
    data: dict[str, Any]


PauseKind = Literal["approval", "hold", "input", "sleep", "unknown_outcome", "diverged"]
Choice = Literal["approve", "edit", "reject", "answer", "wake", "happened", "retry", "failed"]
APPROVALS: tuple[PauseKind, ...] = ("approval", "hold")
CHOICES: dict[PauseKind, tuple[Choice, ...]] = {
    "approval": ("approve", "reject"),
    "hold": ("approve", "reject"),
    "input": ("answer", "reject"),
    "sleep": ("wake",),
    "unknown_outcome": ("happened", "retry", "failed"),
    "diverged": ("happened",),
}


@dataclass(frozen=True, slots=True)
class Pause:
    """A question that only a person can answer. `run_id` is the run that asks, which may be a sub-agent's."""

    id: str
    run_id: str
    kind: PauseKind
    step: str
    name: str
    reason: str
    arguments: dict[str, Any] = field(default_factory=dict)
    editable: bool = False
    expires_at: str | None = None
    """In ISO 8601. With no answer by then, it counts as rejected; a sleep is over."""

    @property
    def choices(self) -> tuple[Choice, ...]:
        return ("approve", "edit", "reject") if self.editable else CHOICES[self.kind]

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and datetime.fromisoformat(self.expires_at) <= datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class Decision:
    """A person's answer to a pause."""

    choice: Choice
    pause: str | None = None
    note: str = ""
    result: Any = None
    """The `answer` to a question, or what a step that `happened` returned, if that is known."""
    by: str = ""
    arguments: dict[str, Any] | None = None
    """For `edit`: the arguments that change. The call is approved with them."""
    at: str | None = None
    """When it was given, in ISO 8601. The journal sets it."""


def overridden(earlier: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A run's `overrides` after a resume has given more. A budget and settings change field by field."""
    merged = dict(earlier)
    for name, value in changes.items():
        merged[name] = {**earlier.get(name, {}), **value} if isinstance(value, dict) else value
    return merged
