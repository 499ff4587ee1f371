"""This module holds a span as plain data, with ids that any process derives from the journal alike."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Literal

from kajitori.core.events import Event
from kajitori.core.text import dump
from kajitori.core.usage import Usage

if TYPE_CHECKING:
    from kajitori.events import CreatedEvent, EpochData, EventData

Operation = Literal["invoke_agent", "invoke_workflow", "chat", "execute_tool", "step"]
RUNS: tuple[Operation, ...] = ("invoke_agent", "invoke_workflow")
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:/#=-]+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Trace:
    """This is the trace that a run is in. It is recorded in `run.started`, since a caller's cannot be derived."""

    id: str
    caller: str | None = None
    """The span that was current when the run began."""
    sampled: bool = True


@dataclass(frozen=True, slots=True)
class Thread:
    name: str
    id: str
    """What stands for it where content is not sent."""

    @classmethod
    def of(cls, name: str, user: str, key: bytes) -> Thread:
        """A plain id stays, to be searched for. A name that says something of a person becomes a keyed hash."""
        from kajitori.control.guards.personal import find_personal

        own = re.escape(user.rpartition(":")[2] or user)
        has_user = re.search(rf"(?<![a-z0-9]){own}(?![a-z0-9])", name, re.IGNORECASE)
        if _UUID.fullmatch(name) or (_PLAIN_ID.fullmatch(name) and not (has_user or find_personal(name))):
            return cls(name, name)
        return cls(name, blake2b(dump(["thread", user, name]), digest_size=16, key=key).hexdigest())


@dataclass(slots=True)
class Span:
    """A span's `name` is that of the agent, workflow, model, tool or step."""

    operation: Operation
    name: str
    trace: Trace
    id: str
    parent: str | None
    began: Event
    start: float
    created: CreatedEvent
    """The run's first event."""
    thread: Thread | None
    ended: Event | None = None
    end: float = 0.0
    outcome: str = ""
    error: str = ""
    """The kind of error, and never its text."""
    is_timed: bool = True
    """False if the journal does not say how long it took."""
    usage: Usage | None = None
    events: list[Event] = field(default_factory=list)
    epoch: EpochData | None = None
    inputs: list[Event] = field(default_factory=list)
    """What a model call is shown that the call before it was not."""
    totals: list[Span] = field(default_factory=list)
    """The spans of the runs that it spends for: its own run's, and those above."""

    @property
    def end_data(self) -> EventData:
        return self.ended.data if self.ended else {}

    def charge(self, usage: Usage) -> None:
        self.usage = self.usage + usage if self.usage else usage


def derived_id(created: CreatedEvent, what: str, size: int) -> str:
    """Returns an id keyed by the run's seed, so that runs of the same id in two journals do not share a trace."""
    seed = bytes.fromhex(created.data["seed"])
    return blake2b(f"telemetry {created.run_id} {what}".encode(), digest_size=size, key=seed).hexdigest()
