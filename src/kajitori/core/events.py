"""This module defines the events that a run is made of, and the pauses that interrupt it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, cast, get_args

from kajitori.core.text import dump, shorten

Status = Literal["queued", "running", "paused", "stopped", "failed", "completed", "cancelled"]
FINAL: tuple[Status, ...] = ("completed", "cancelled")
StopCause = Literal[
    # A limit of the budget:
    "steps",
    "tool_calls",
    "tokens",
    "usd",
    "seconds",
    "length",  # the reply was cut off
    "loop",  # the model kept repeating a call
    "capability",
    "interrupted",
    "parent",  # the run above has ended
    "branch",  # it is held for `branch`
    "branch effect",
    # In memory only:
    "recording",
    "rehearsal",
]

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
    "alias",
    "reopen",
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


if TYPE_CHECKING:
    from kajitori.events import AnyEvent, DecisionJson, EventData, MessageData, RunCreatedData

    Event: TypeAlias = AnyEvent  # one member for each kind, so that testing `kind` narrows `data`

    def new_event(run_id: str, seq: int, kind: EventKind, step: str, time: float, data: EventData) -> Event:
        """Is `Event` itself, which type checkers would not let anybody call."""

else:

    @dataclass(frozen=True, slots=True)
    class Event:
        """An event is one record in a run's journal.

        Everything but `data` is the envelope, which holds no personal text. `seq` is 0 if not journalled.
        """

        run_id: str
        seq: int
        kind: EventKind
        step: str
        time: float
        data: dict[str, Any]

    new_event = Event


def creation(events: Sequence[Event]) -> RunCreatedData:
    """Returns the data of a run's first event, which for a fork is its oldest ancestor's `run.created`."""
    return cast("RunCreatedData", events[0].data)


def harness_cause(message: MessageData) -> HarnessCause | None:
    """Returns why the harness added a message of its own, or None for any other, whatever `reason` that gives."""
    return cast(HarnessCause, message["reason"]) if "reopens" in message else None


def purpose_of(message: MessageData) -> Purpose:
    """Returns which built-in capability added a message, or "" for none, whatever `reason` the message gives."""
    return message.get("purpose", implied_purpose(message["reason"]))


def implied_purpose(reason: str) -> Purpose:
    """Returns the purpose of a message that states none. It is stated wherever this would be wrong."""
    return cast(Purpose, reason if reason in _PURPOSES else "")


Purpose = Literal["", "guard", "packet", "recall", "reminder", "skill", "working memory"]
_PURPOSES = frozenset(get_args(Purpose))
HarnessCause = Literal["sent", "cut", "invalid answer", "sent back", "repeating"]
PauseKind = Literal["approval", "hold", "input", "sleep", "unknown_outcome", "diverged"]
Choice = Literal["approve", "edit", "reject", "answer", "wake", "happened", "retry", "failed", "same"]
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
    """A pause is a question that only a person can answer. `run_id` asks it, and may be a sub-agent's."""

    NOT_IN_STEP_KEYS: ClassVar = ("replacement", "reconcilable")
    id: str
    run_id: str
    kind: PauseKind
    step: str
    name: str
    reason: str
    arguments: dict[str, Any] = field(default_factory=dict)
    editable: bool = False
    expires_at: str | None = None
    """This is in ISO 8601. With no answer by then, it counts as rejected; a sleep is over."""
    replacement: dict[str, Any] | None = None
    """For `diverged`, this has the `name` and `arguments` of the new effect that the recorded one could stand for."""
    reconcilable: bool = False
    """For `unknown_outcome`, resuming with no answer asks the step's `reconcile` function."""

    @property
    def choices(self) -> tuple[Choice, ...]:
        if self.replacement:
            return ("same", "happened")
        return ("approve", "edit", "reject") if self.editable else CHOICES[self.kind]

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and datetime.fromisoformat(self.expires_at) <= datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class Decision:
    """A decision is a person's answer to a pause."""

    choice: Choice
    pause: str | None = None
    note: str = ""
    result: Any = None
    """This is the `answer` to a question, or what a step that `happened` returned, if that is known."""
    by: str = ""
    arguments: dict[str, Any] | None = None
    """For `edit`, these are the arguments that change. The call is approved with them."""
    at: str | None = None
    """This says when it was given, in ISO 8601. The journal sets it."""

    @property
    def is_superseding(self) -> bool:
        """Says whether a new turn on the thread has rejected the approval. An expiry, the other case, has a time."""
        return self.by == "kajitori" and self.at is None

    def to_data(self) -> DecisionJson:
        return cast("DecisionJson", asdict(self))


@dataclass(frozen=True, slots=True)
class PastEffect:
    """A past effect is one that a run or its sub-agents have had. One that is not `certain` may have happened."""

    run_id: str
    step: str
    name: str
    arguments: dict[str, Any]
    result: str
    """This is the start of what it returned."""
    certain: bool

    def __str__(self) -> str:
        given = ", ".join(
            f"{name}={shorten(dump(value).decode(), 80)}" for name, value in self.arguments.items()
        )
        outcome = " (it may have happened)" if not self.certain else self.result and f" -> {self.result}"
        return f"{self.name}({shorten(given, 300)}){outcome}"


def listed(effects: Sequence[PastEffect], most: int = 20) -> str:
    more = f"; and {len(effects) - most:,} more" if len(effects) > most else ""
    return "; ".join(map(str, effects[:most])) + more


def overridden(earlier: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's `overrides` after a resume has given more. A budget and settings change field by field."""
    merged = dict(earlier)
    for name, value in changes.items():
        merged[name] = {**earlier.get(name, {}), **value} if isinstance(value, dict) else value
    return merged
