"""A run as its caller sees it, folded from its events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from kajitori.core.errors import NoOutput, NotStorable, RunNotFound
from kajitori.core.events import STATUS_AFTER, Event, PastEffect, Pause, Status, overridden
from kajitori.core.labels import Label, as_held, kind_of, representatives
from kajitori.core.secrets import Unavailable, of_environment
from kajitori.core.text import dump, shorten
from kajitori.core.typed import Codec, from_event, shown
from kajitori.core.usage import Budget, Tally, Usage
from kajitori.durable.step_index import BEGINS, StepIndex, StepRecord
from kajitori.journal.journal import Journal
from kajitori.journal.rows import LAST_SEQ

if TYPE_CHECKING:
    from kajitori.events import (
        BeginEvent,
        CreatedEvent,
        EndingData,
        LabelJson,
        RunStartedData,
        ToolFinishedData,
    )

T = TypeVar("T", covariant=True)
CUT_SHORT: tuple[Status, ...] = ("stopped", "failed", "cancelled")
_TOOL_CALL = {"tool_calls": 1}
_PARTIAL_CHARACTERS = 1_000
_RESULT_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Run(Generic[T]):
    """This is a run at one moment. `usage` includes its sub-agents' and not, for a fork, what came before the fork."""

    NOT_IN_STEP_KEYS: ClassVar = ("effects",)
    id: str
    name: str
    status: Status
    usage: Usage
    user: str
    thread: str | None
    created_at: datetime
    reason: str = ""
    """Why it failed, stopped, paused or was cancelled."""
    partial: str = ""
    """The model's latest words or, if it has said nothing, the start of the latest result."""
    pauses: tuple[Pause, ...] = ()
    """What a paused run waits for. On a run that has ended otherwise, the effects of unknown outcome."""
    effects: tuple[PastEffect, ...] = field(default=(), repr=False)
    """What a failed, stopped or cancelled run has done already, with its sub-agents."""
    labels: tuple[Label, ...] = field(default=(), repr=False)
    budget: Budget | None = field(default=None, repr=False)
    notes: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What its capabilities have recorded with `note`."""
    cause: str = field(default="", repr=False, compare=False)
    """Code decides by this and not by `reason`. For a stopped run it is a limit, `interrupted`, `loop` and so on."""
    _stored: Any = field(default=None, repr=False)
    _codec: Codec | None = field(default=None, repr=False, compare=False)
    _secrets: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def output(self) -> T:
        """Returns the result, which is plain JSON data where the run was loaded without its agent or workflow."""
        if self.status != "completed":
            error = NoOutput(
                f"Run {self.id} is {self.status} and has no output. {self.reason} See `.partial`."
            )
            error.run_id = self.id
            raise error
        output: T = self._codec.decode(self._restored()) if self._codec else shown(self._stored)
        return output

    def _restored(self) -> Any:
        try:
            return of_environment().restored(self._stored, self._secrets) if self._secrets else self._stored
        except Unavailable as error:
            raise NotStorable(f"The output of run {self.id} cannot be used: {error}.") from None

    def to_data(self) -> dict[str, Any]:
        """Returns the run as `--json` prints it."""
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "output": shown(self._stored),
            "usage": {**asdict(self.usage), "seconds": round(self.usage.seconds, 3)},
            "reason": self.reason or None,
            "cause": self.cause or None,
            "partial": self.partial if self.status != "completed" else None,
            "pauses": [{**asdict(pause), "choices": list(pause.choices)} for pause in self.pauses],
            "effects": [asdict(effect) for effect in self.effects],
            "user": self.user,
            "thread": self.thread,
            "created_at": self.created_at.isoformat(),
        }


def shown_output(run: Run[T]) -> T:
    """Returns the output for a person or a client, in which the environment's secrets stay markers."""
    return replace(run, _secrets=None).output


class ThreadLabels:
    """This fold keeps the first label of each kind in a thread, which its next turn starts with."""

    def __init__(self) -> None:
        self._carried: list[Label] = []
        self._state = RunState(())

    def apply(self, event: Event) -> None:
        if "labels" in event.data:
            self._state.add_labels(event)

    def to_data(self) -> list[LabelJson]:
        return representatives([*self._carried, *self._state.labels])

    def restore(self, data: list[LabelJson]) -> None:
        self._carried = [Label.from_data(label) for label in data]


class RunState:
    def __init__(self, events: Iterable[Event]) -> None:
        self.created: CreatedEvent
        self.status: Status = "queued"
        self.started = cast(
            "RunStartedData", {}
        )  # what they have all said, the latest winning; empty at first
        self.ended = cast("EndingData", {})  # empty while it is queued or running
        self.has_failed = False  # and it has begun no step since
        self.overrides: dict[str, Any] = {}
        self._tally = Tally()
        self.seconds = 0.0
        self.labels: list[Label] = []
        self._sources: set[tuple[str, tuple[str, ...]]] = set()
        self.notes: dict[str, Any] = {}
        self._said = ""
        self._result: ToolFinishedData | None = None
        self._time = 0.0
        for event in events:
            self.apply(event)

    @property
    def usage(self) -> Usage:
        return self._tally.usage

    @property
    def is_interrupted(self) -> bool:
        """Says whether it stopped for no reason of its own, such as Ctrl-C or a shutdown."""
        return self.status == "stopped" and self.ended.get("cause") == "interrupted"

    @property
    def was_cut_short(self) -> bool:
        """Says whether it has not come to an end or a pause of its own."""
        return self.status in ("queued", "running") or self.is_interrupted

    @property
    def pauses(self) -> list[Pause]:
        return [Pause(**pause) for pause in self.ended.get("pauses", ())]

    def apply(self, event: Event) -> Mapping[str, Any] | None:
        """Returns what the event cost."""
        if self.status == "running" and event.kind != "run.started" and "afterwards" not in event.data:
            self.seconds += max(0.0, event.time - self._time)
        self._time = event.time
        if "labels" in event.data:
            self.add_labels(event)
        spent: Mapping[str, Any] | None = None
        if self.has_failed and event.kind in BEGINS:
            self.has_failed = False
        if event.kind == "tool.finished" and not event.data.get("answer"):
            spent = None if "kept" in event.data else _TOOL_CALL
            self._result = self._result if event.data.get("is_error") else event.data
        elif event.kind == "model.finished":
            spent = {**event.data["usage"], "steps": 1}
            texts = [part["text"] for part in event.data["message"]["parts"] if part["type"] == "text"]
            self._said = "".join(filter(str.strip, texts)) or self._said
        elif event.kind == "note":
            self.notes[event.data["name"]] = event.data["value"]
        elif event.kind in STATUS_AFTER:
            self._change_status(event)
        else:
            spent = event.data.get("usage")
        if spent:
            self._tally.add(spent)
        return spent

    def add_labels(self, event: Event) -> None:
        for label in event.data.get("labels", ()):
            if (source := (label["source"], kind_of(label))) not in self._sources:
                self._sources.add(source)
                self.labels.append(as_held(Label.from_data(label, datetime.fromtimestamp(event.time, UTC))))

    def to_run(self, usage: Usage, codec: Codec | None = None) -> Run[Any]:
        created, budget = self.created.data, self.started.get("budget")
        partial = self._said
        if not partial and self._result:
            partial = f"{self._result['name']}: {shorten(self._result['text'], _PARTIAL_CHARACTERS)}"
        return Run(
            id=self.created.run_id,
            name=created["name"],
            status=self.status,
            usage=replace(usage, seconds=self.seconds),
            user=created["user"],
            thread=created.get("thread"),
            created_at=datetime.fromtimestamp(self.created.time, UTC),
            reason=self.ended.get("reason", ""),
            cause=self.ended.get("cause", ""),
            partial=partial,
            pauses=tuple(self.pauses),
            labels=tuple(self.labels),
            budget=Budget(**budget) if budget else None,
            notes=dict(self.notes),
            _stored=from_event("output", self.ended),
            _codec=codec,
            _secrets=self.ended.get("$secrets"),
        )

    def override(self, changes: Mapping[str, Any]) -> None:
        self.overrides = overridden(self.overrides, changes)

    def _change_status(self, event: Event) -> None:
        self.status, self.ended = STATUS_AFTER[event.kind], cast("EndingData", {})
        self.override(event.data.get("overrides", {}))
        if event.kind == "run.created":
            self.created, self._tally, self.seconds = event, Tally(), 0.0
        elif event.kind == "run.started":
            self.started.update(event.data)
        else:
            self.ended = cast("EndingData", event.data)
            self.has_failed |= event.kind == "run.failed"


async def states_below(journal: Journal, run_id: str) -> list[RunState]:
    return [RunState(await journal.events(row.id)) for row in await journal.descendants(run_id)]


async def load(journal: Journal, run_id: str, codec: Codec | None = None, upto: int = LAST_SEQ) -> Run[Any]:
    events = await journal.events(run_id, upto=upto)
    known = {row.id: await journal.events(row.id) for row in await journal.descendants(run_id)}
    state, below = RunState(events), [RunState(each) for each in known.values()]
    run = state.to_run(sum((each.usage for each in below), state.usage), codec)
    if run.status in CUT_SHORT:
        unknown = [pause for each in below for pause in each.pauses if pause.kind == "unknown_outcome"]
        pauses, recorded = {pause.id: pause for pause in (*run.pauses, *unknown)}, StepIndex(events)
        effects = await effects_of(journal, recorded, recorded.steps.values(), known)
        run = replace(run, pauses=tuple(pauses.values()), effects=tuple(effects))
    return run


async def effects_of(
    journal: Journal,
    recorded: StepIndex,
    records: Iterable[StepRecord],
    known: Mapping[str, Sequence[Event]] = {},
) -> list[PastEffect]:
    """Returns the effects of these steps, in order.

    `known` has the events of the sub-agents that have been read already.
    """
    found: list[PastEffect] = []
    for record in records:
        if not (record.is_effect and (started := record.started)):
            continue
        if started.kind == "child.started":
            run_id = started.data["run"]
            with contextlib.suppress(RunNotFound):  # its parent died before it was recorded
                below = StepIndex(known.get(run_id) or await journal.events(run_id))
                own = (each for each in below.steps.values() if each.first.run_id == run_id)
                found += await effects_of(journal, below, own, known)
        elif not _only_holds_others(recorded, record):
            found.append(_described(record, started))
    return found


def _only_holds_others(recorded: StepIndex, record: StepRecord) -> bool:
    assert record.started is not None
    return not record.started.data.get("once") and record.first.step in recorded.inside


def _described(record: StepRecord, started: BeginEvent) -> PastEffect:
    ended, result = record.ended, ""
    is_certain = ended is not None and ended.kind != "step.failed" and not ended.data.get("is_error")
    if ended and is_certain:
        value = ended.data.get("text", ended.data.get("result"))
        result = "" if value is None else value if isinstance(value, str) else dump(value).decode()
    return PastEffect(
        started.run_id,
        started.step,
        record.name,
        record.arguments,
        shorten(result, _RESULT_CHARACTERS),
        is_certain,
    )
