"""This module indexes what a run's events say about its steps: which began, how they ended, and what people decided."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

from kajitori.core.error_kinds import fate_of
from kajitori.core.events import Decision, Event
from kajitori.core.text import shorten
from kajitori.durable.keys import QUESTION, ancestors_of, parent_of
from kajitori.durable.snapshot import rebuild_failure

if TYPE_CHECKING:
    from kajitori.events import BeginEvent, EndEvent, GateEvent, StepFailedData

BEGINS: Final = ("model.started", "tool.started", "step.started", "child.started")
ENDS: Final = ("model.finished", "tool.finished", "step.finished", "step.failed", "child.finished")
KEY_VERSION = 2
"""How the keys of a new run's steps are made. In version 1 they leave out what a function has captured."""


@dataclass(slots=True)
class StepRecord:
    first: BeginEvent | EndEvent
    started: BeginEvent | None = None  # of its latest try
    ended: EndEvent | None = None
    is_open: bool = False  # nothing says yet whether its latest try happened
    is_effect: bool = False  # it has, or may have, changed something
    effects: int = 0  # how many of itself and the steps inside it have
    failure: str = ""  # the error of its latest try, if that has been set aside
    lacks_result: bool = False  # it is said to have happened, and the code cannot do without its result
    retries: int = 0  # how many it has used
    retry_at: float = 0.0
    reopened: int = 0  # how often a resume has set its failure aside

    @property
    def name(self) -> str:
        return str(self.first.data.get("name", self.first.step))

    @property
    def arguments(self) -> dict[str, Any]:
        return self.started.data.get("arguments", {}) if self.started else {}

    @property
    def unknown(self) -> bool:
        """Tells whether it began, did not finish, and cannot simply be done again."""
        return self.is_open and self.started is not None and self.started.data.get("once", False)


class StepIndex:
    """The index holds a record for each step, by its key, and the run's recorded values and decisions."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.steps: dict[str, StepRecord] = {}
        self.inside: dict[str, dict[str, StepRecord]] = {}
        self.values: dict[str, Any] = {}
        self.sites: dict[str, str] = {}  # the line that asked for each value, where that is known
        self.decisions: dict[str, Decision] = {}
        self.approvals: dict[str, GateEvent] = {}  # by step: where the latest was first asked for
        self.aliases: dict[str, str] = {}  # by the key of a changed step: the recorded one that stands for it
        self.dismissed: dict[str, int] = {}  # the effects that the run goes on without, and since which event
        self.tentative: set[str] = set()  # failures that are set aside, and not yet so in the journal
        self.seed = b""
        self.key_version = 1
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        key = event.step
        if event.kind in BEGINS:
            record = self._record(event)
            record.started, record.is_open, record.retry_at, record.failure = event, True, 0.0, ""
            if event.data.get("effect", "read") != "read":
                self._mark(record, True)
        elif event.kind in ENDS:
            record = self._record(event)
            record.ended, record.is_open, record.lacks_result = event, False, False
            if record.is_effect and _left_nothing(event):
                self._mark(record, False)
            if "retry_at" in event.data:
                self._reopen(record)
                record.retries, record.retry_at = record.retries + 1, event.data["retry_at"]
        elif event.kind == "value":
            self.values[key] = event.data["value"]
            if site := event.data.get("site"):
                self.sites[key] = site
        elif event.kind == "gate.decided":
            earlier = self.approvals.get(key)
            if "pause" in event.data and not (earlier and earlier.data.get("pause") == event.data["pause"]):
                self.approvals[key] = event
        elif event.kind == "pause.decided":
            given = event.data["decision"]
            self.decisions[given["pause"]] = Decision(**given)
            if event.data.get("kind") == "diverged" and given["choice"] == "happened":
                self.dismissed[key] = event.seq
        elif event.kind == "alias":
            self.aliases[key] = event.data["step"]
            self.dismissed.pop(event.data["step"], None)
        elif event.kind == "run.created":
            if not self.seed:
                self.seed, self.key_version = bytes.fromhex(event.data["seed"]), event.data.get("keys", 1)
            for answers in (self.decisions, self.approvals, self.dismissed):
                answers.clear()  # a fork inherits none
        elif event.kind in ("run.failed", "reopen"):
            self.reopen(event.data.get("reopens", ()))

    def reopen(self, keys: Iterable[str]) -> None:
        """Sets these steps' failures aside, so that they are tried again."""
        for key in keys:
            self.tentative.discard(key)
            if ended := (record := self.steps[key]).ended:
                self._reopen(record)
                # A question that was only cancelled is still the same question.
                record.retries, record.reopened = 0, record.reopened + ("cancelled" not in ended.data)

    def around(self, key: str) -> Iterator[StepRecord]:
        """Yields the steps that this one ran inside."""
        for outer in ancestors_of(key):
            if record := self.steps.get(outer):
                yield record

    def within(self, key: str) -> Iterator[StepRecord]:
        """Yields the steps that the code of this one has run, at every depth."""
        for inner, record in self.inside.get(key, {}).items():
            yield record
            yield from self.within(inner)

    def _reopen(self, record: StepRecord) -> None:
        ended, record.ended = record.ended, None
        assert ended is not None
        if ended.kind == "step.failed":
            record.is_open = record.started is not None and not _may_try_again(ended.data)
            error = ended.data["error"]
            record.failure = (
                shorten(f"{error['type'].rpartition('.')[2]}: {error['message']}", 200).rstrip(".: ") + "."
            )
            if record.started and record.started.data.get("once"):
                self._mark(record, record.is_open)
            self.reopen(ended.data.get("reopens", ()))
        elif ended.kind == "step.finished":
            record.is_open = record.lacks_result = record.started is not None

    def _record(self, event: BeginEvent | EndEvent) -> StepRecord:
        record = self.steps.get(event.step)
        if record is None:
            record = self.steps[event.step] = StepRecord(event)
            # The loop finds its own place from the journal. Other code has to be led back through its steps.
            if event.kind.startswith(("step.", "child.")):
                self.inside.setdefault(parent_of(event.step), {})[event.step] = record
        return record

    def _mark(self, record: StepRecord, is_effect: bool) -> None:
        if record.is_effect != is_effect:
            record.is_effect = is_effect
            for each in (record, *self.around(record.first.step)):
                each.effects += 1 if is_effect else -1


def is_question(record: StepRecord) -> bool:
    return record.name == QUESTION and record.first.kind.startswith("step.")


def _left_nothing(ended: EndEvent) -> bool:
    """Tells whether the effect that this event ends is known to have changed nothing."""
    if ended.kind == "tool.finished":
        return bool(ended.data.get("is_error")) and "fate" not in ended.data
    if ended.kind == "child.finished":
        return ended.data.get("clean", ended.data["status"] == "completed" and not ended.data.get("acted"))
    return ended.data.get("fate") == "failed"


def _may_try_again(failure: StepFailedData) -> bool:
    if "fate" in failure:
        return bool(failure.get("again"))
    return fate_of(rebuild_failure(failure["error"])) == "failed"  # version 1 of the event may lack both
