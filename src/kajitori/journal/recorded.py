"""What a run's events say about its steps: which began, how they ended, and what people decided."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kajitori.core.events import Decision, Event

_BEGINS = frozenset({"model.started", "tool.started", "step.started", "child.started"})
_ENDS = frozenset({"model.finished", "tool.finished", "step.finished", "step.failed", "child.finished"})


@dataclass(slots=True)
class StepRecord:
    started: Event | None = None
    ended: Event | None = None
    acted: bool = False  # it is an effect, or one began inside it

    @property
    def name(self) -> str:
        event = self.started or self.ended
        return str(event.data.get("name", event.step)) if event else ""

    @property
    def unknown(self) -> bool:
        """It began, did not finish, and cannot simply be done again."""
        return self.ended is None and self.started is not None and self.started.data.get("once", False)


class Recorded:
    """A step's key is a path: the key of the step or hook that it ran in, a slash, and its own part."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.steps: dict[str, StepRecord] = {}
        self.inside: dict[str, dict[str, StepRecord]] = {}
        self.values: dict[str, Any] = {}
        self.decisions: dict[str, Decision] = {}
        self.seed = b""
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        kind, key = event.kind, event.step
        if kind in _BEGINS:
            self._record(event).started = event
            if event.data.get("effect", "read") != "read":
                for record in (self.steps[key], *self.around(key)):
                    record.acted = True
        elif kind in _ENDS:
            self._record(event).ended = event
        elif kind == "value":
            self.values[key] = event.data["value"]
        elif kind == "pause.decided":
            self.decisions[event.data["decision"]["pause"]] = Decision(**event.data["decision"])
        elif kind == "run.created":
            self.seed = self.seed or bytes.fromhex(event.data["seed"])
            self.decisions.clear()  # a fork inherits no approval
        elif kind == "run.failed":
            for again in event.data.get("reopens", ()):
                self.steps[again].ended = None

    def _record(self, event: Event) -> StepRecord:
        record = self.steps.get(event.step)
        if record is None:
            record = self.steps[event.step] = StepRecord()
            # The loop finds its own place from the journal. Other code has to be led back through its steps.
            if event.kind.startswith(("step.", "child.")):
                self.inside.setdefault(event.step.rpartition("/")[0], {})[event.step] = record
        return record

    def around(self, key: str) -> Iterator[StepRecord]:
        """The steps that this one ran inside."""
        while key := key.rpartition("/")[0]:
            if record := self.steps.get(key):
                yield record
