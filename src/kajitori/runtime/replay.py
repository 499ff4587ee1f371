"""This module runs today's code on a run's recorded results, in memory, and names the first place where it differs."""

from __future__ import annotations

import contextlib
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, runtime_checkable

from kajitori.core.errors import RunFailed
from kajitori.core.events import Decision, Event, Pause
from kajitori.core.messages import Message, Prefix
from kajitori.core.model import Profile, Request
from kajitori.core.secrets import mask_data
from kajitori.core.text import dump, first_difference, shorten
from kajitori.core.typed import shown
from kajitori.core.usage import Budget
from kajitori.durable.execution import CodeStep, Ending, Execution, Outcome, Plan, Step
from kajitori.durable.keys import ancestors_of, model_call_around, parent_of
from kajitori.durable.scope import Scope, current
from kajitori.durable.step_index import StepIndex, StepRecord
from kajitori.journal.log import Command, Log
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.children import ChildStep
from kajitori.runtime.program import Program
from kajitori.runtime.requests import requests_in
from kajitori.runtime.run import RunState

if TYPE_CHECKING:
    from kajitori.events import EndEvent, RunStartedData
    from kajitori.runtime.runtime import Runtime

_END_OF_RECORDING = Ending("stopped", "The recording ends here.", "recording")
_BARRIERS = ("model.finished", "tool.finished")  # what arrived after one of these is not delivered before it
_NOT_REACHED = "the code no longer reaches this step"


@dataclass(frozen=True, slots=True)
class Difference:
    run_id: str
    step: str
    what: str
    recorded: str
    now: str

    def __str__(self) -> str:
        return (
            f"At {self.step or 'the end'}: {self.what}\n  recorded: {self.recorded}\n  now:      {self.now}"
        )


@dataclass(frozen=True, slots=True)
class Replay:
    """A replay's outcome says how far it matched, and names the first difference."""

    steps: int
    """How many steps matched."""
    difference: Difference | None

    @property
    def same(self) -> bool:
        return self.difference is None


@runtime_checkable
class _ModelCall(Protocol):
    request: Request


async def replay(runtime: Runtime, program: Program[Any], run_id: str, deps: Any) -> Replay:
    attempt = await open_replay(runtime, program, run_id, deps, None)
    with contextlib.suppress(RunFailed):
        await attempt.drive()
    return Replay(len(attempt.matched), attempt.difference)


async def open_replay(
    runtime: Runtime, program: Program[Any], run_id: str, deps: Any, parent: Attempt | None
) -> ReplayAttempt:
    return ReplayAttempt(runtime, program, await runtime.journal.events(run_id), deps, parent)


class ReplayAttempt(Attempt):
    is_replay = True

    def __init__(
        self,
        runtime: Runtime,
        program: Program[Any],
        events: list[Event],
        deps: Any,
        parent: Attempt | None,
    ) -> None:
        self.recording, self.original = events, RunState(events)
        self.matched: set[str] = set()
        self._fitting: dict[str, list[Event]] = {}
        self.added: dict[str, list[Event]] = {}  # by the step that they happened in
        for event in events[self.original.created.seq :]:
            call = model_call_around(event.step)
            if call and event.kind in ("pruning", "compaction", "clipping", "window"):
                self._fitting.setdefault(call, []).append(event)
            elif parent_of(event.step) and event.kind in ("message", "compaction", "note", "child.finished"):
                for around in ancestors_of(event.step):
                    self.added.setdefault(around, []).append(event)
        self.difference: Difference | None = None
        # A fork is replayed from where it branched: what came before is its base's to replay.
        log = Log(self.original.created.run_id, events[: self.original.created.seq])
        super().__init__(runtime, log, program, overrides={}, models=[], deps=deps, parent=parent)
        self.meter.budget = Budget(steps=None)
        self.follow(self.original.started.get("previous"))

    def _make_execution(self) -> Execution:
        return _ReplayExecution(self)

    async def open_below(self, program: Program[Any], run_id: str, deps: Any) -> Attempt:
        return await open_replay(self.runtime, program, run_id, deps, self)

    def refit(self, key: str) -> None:
        """Summaries are recorded results. So is the rest, or a better engine would differ from every old run."""
        for event in self._fitting.pop(key, ()):
            self.log.append(event.kind, event.step, event.data)

    def differ(self, step: str, what: str, recorded: object, now: object) -> None:
        before, after = (
            value if isinstance(value, str) else dump(value).decode() for value in (recorded, now)
        )
        start = max(0, first_difference(before, after) - 40)
        before, after = (("…" if start else "") + shorten(text[start:], 200) for text in (before, after))
        found = Difference(self.log.run_id, step, what, before, after)
        for attempt in self.line:
            assert isinstance(attempt, ReplayAttempt)
            attempt.difference = attempt.difference or found
            attempt.execution.halt(_END_OF_RECORDING)

    async def _prepare(self, started: RunStartedData) -> None:
        started["labels"] = self.original.started.get("labels", [])

    async def _execute(self) -> Ending:
        ending, progress = await super()._execute(), -1
        while (
            ending.cause in ("loop", "length", "capability")
            and self.missed()
            and len(self.matched) > progress
        ):
            progress = len(self.matched)  # the run stopped here too, and was resumed
            await self._record(ending)
            self.restart()
            ending = await super()._execute()
        self._judge(ending)
        return ending

    def restart(self) -> None:
        self.log.forget_folds()
        self.log.fold(self._count)
        self._install(self._make_execution())

    def missed(self) -> list[tuple[str, StepRecord]]:
        """Returns the recorded steps that the code has not come to. Those inside another step are never entered."""
        steps = self.execution.recorded.steps
        return [
            (key, record)
            for key, record in steps.items()
            if key not in self.matched
            and (record.ended and record.ended.seq > self.original.created.seq)
            and not any(self.execution.recorded.around(key))
        ]

    def _judge(self, ending: Ending) -> None:
        was, missed = self.original, self.missed()
        now = self._describe(ending) if ending.status != "completed" else "it completes"
        if self.execution.ending is _END_OF_RECORDING and (self.difference or was.status != "completed"):
            return
        output = mask_data({"output": shown(ending.output)}, restorable=True)["output"]
        if missed:
            key, record = missed[0]
            self.differ(key, _NOT_REACHED, record.name, now)
        elif was.status == "completed" and ending.status != "completed":
            self.differ("", "the run no longer completes", was.ended.get("output"), now)
        elif was.status == "completed" and output != was.ended.get("output"):
            self.differ("", "the output differs", was.ended.get("output"), output)
        elif (ending.status == "failed" and now != was.ended.get("reason")) or (
            ending.status == "completed" and was.status == "failed"
        ):
            self.differ("", "the run ends differently", was.ended.get("reason") or was.status, now)


class _ReplayExecution(Execution):
    def __init__(self, attempt: ReplayAttempt) -> None:
        super().__init__(attempt.log, StepIndex(_without_last_reopening(attempt.recording)))
        self._owner = attempt
        self._requests = _Requests(attempt)
        self._written: set[str] = set()  # the steps of the events in the log
        self._counted = 0
        self._arrivals = [event for event in attempt.recording if _arrives(event) or event.kind in _BARRIERS]
        self._barriers = [at for at, event in enumerate(self._arrivals) if event.kind in _BARRIERS]
        self._delivered = range(0)
        self._deliver_after(attempt.log.events[-1].seq if not attempt.matched else 0)

    async def perform(self, step: Step) -> EndEvent:
        attempt, record = self._owner, self.recorded.steps.get(step.key)
        parent = current.get() or self.root
        if self.ending:
            await self.end(self.ending)
        if record is None or record.ended is None:
            return await self._unrecorded(step, record)
        if "cancelled" in record.ended.data:
            attempt.matched.add(step.key)
            return await super().perform(step)
        if isinstance(step, ChildStep) and record.ended.kind == "child.finished":
            with Scope(self, parent, step.key):
                await step.drive(record.ended.data["run"])
        elif record.started or not record.ended.kind.startswith("step."):
            with Scope(self, parent, step.key):
                await self._compare(step, record)
        if self.ending:
            await self.end(self.ending)
        attempt.matched.add(step.key)
        ended = await super().perform(step)
        for event in self._inside(record):
            self.log.append(event.kind, event.step, event.data)
        self._deliver_after(ended.seq)
        return ended

    async def ask(self, pause: Pause) -> Decision:
        if (decision := self.decided(pause)) is None:
            if pause.kind == "diverged":
                self._owner.differ(pause.step, _NOT_REACHED, pause.name, "it goes on without it")
            self._owner.differ(
                pause.step, "it needs a decision that was never made", "no pause", pause.reason
            )
            await self.end(_END_OF_RECORDING)
        return decision

    async def call(self, step: CodeStep) -> EndEvent:
        if self.recorded.aliases.get(step.key, step.key) not in self.recorded.steps:
            await self.perform(step)  # which says how the code differs, and asks nobody
        return await super().call(step)

    def unknown_outcomes(self, *, innermost: bool = False) -> list[Pause]:
        return []

    async def _unrecorded(self, step: Step, record: StepRecord | None) -> NoReturn:
        """Either the recording ends here, or the code has gone another way. Its siblings may settle which."""
        with Scope(self, current.get() or self.root, step.key) as scope:
            await self.waits.for_start(scope)
            missed = self._owner.missed()
            if record is None and (missed or self._owner.original.status == "completed"):
                recorded = f"{missed[0][1].name} ({missed[0][0]})" if missed else "the end of the run"
                self._owner.differ(
                    step.key, "the code asks for a step that was not recorded", recorded, step.key
                )
            if record is not None:
                await self.waits.for_person(scope, ())  # it was cut off, perhaps by a race that it lost
            await self.end(_END_OF_RECORDING)

    async def _compare(self, step: Step, record: StepRecord) -> None:
        assert record.ended is not None
        plan = await step.begin()
        if record.first.kind == "model.started" and isinstance(step, _ModelCall):
            for what, recorded, now in await self._requests.differences(step.key, step.request):
                return self._owner.differ(step.key, f"the request differs in {what}", recorded, now)
            return None
        now = _refused(plan.data) if isinstance(plan, Outcome) else _call(plan.data)
        recorded = _call(record.started.data) if record.started else _refused(record.ended.data)
        if now != recorded and not (
            record.started and isinstance(plan, Plan) and _fits(record.started.data, plan.data)
        ):
            self._owner.differ(step.key, "the call differs", recorded, now)
        return None

    def _inside(self, record: StepRecord) -> list[Event]:
        """Returns the step's own events, and what hooks added to the context while it ran, since they do not run
        again.
        """
        assert record.ended is not None
        added = self._owner.added.get(record.ended.step, [])
        self._written.update(event.step for event in self.log.events[self._counted :])
        self._counted = len(self.log.events)
        began = [record.started] if record.started and record.started.kind == "tool.started" else []
        return [*began, *(event for event in added if event.step not in self._written), record.ended]

    def _deliver_after(self, seq: int) -> None:
        """Brings about what came from outside before the run's next step: messages, and changed options."""
        if not seq:
            return
        start = bisect_right(self._arrivals, seq, key=lambda event: event.seq)
        barrier = bisect_left(self._barriers, start)
        end = self._barriers[barrier] if barrier < len(self._barriers) else len(self._arrivals)
        if start in self._delivered:  # as for each step of a workflow, which has no barriers
            return
        self._delivered = range(start, end)
        for event in self._arrivals[start:end]:
            if event.kind == "run.started":
                self._owner.state.override(event.data["overrides"])
                self._owner.profile = Profile(**event.data["profile"])
            if event.kind == "message" and "command" in event.data:
                text = Message.from_data(event.data["message"]).text
                self.log.inbox[event.data["command"]] = Command(
                    event.data["command"], "message", {"text": text}
                )


class _Requests:
    """This rebuilds the recorded requests one at a time as the replay comes to them."""

    def __init__(self, attempt: ReplayAttempt) -> None:
        self._owner = attempt
        self._rest: Iterator[tuple[str, Request]] | None = None
        self._tries: Counter[str] = Counter()
        self._last: tuple[Request, Request] | None = None

    async def differences(self, key: str, now: Request) -> list[tuple[str, object, object]]:
        """Returns the first way in which `now` is not the recorded request, if there is one.

        A call that was made again after a failure may have changed, and `now` may be any of its tries.
        """
        recording = self._owner.recording
        if self._rest is None:
            self._rest = requests_in(await self._owner.earlier.events(), recording)
            self._tries = Counter(event.step for event in recording if event.kind == "model.started")
        found: list[tuple[str, object, object]] = []
        for recorded in list(
            islice((request for step, request in self._rest if step == key), self._tries[key])
        ):
            if not (found := list(islice(_differences(recorded, now, self._known_alike(recorded, now)), 1))):
                self._last = recorded, now
                break
        return found

    def _known_alike(self, *requests: Request) -> int:
        """Returns how many messages were found alike last time, if both requests have only grown since."""
        if self._last and all(map(_extends, requests, self._last)):
            return len(self._last[0].messages)
        return 0


def _extends(request: Request, earlier: Request) -> bool:
    now, before = request.messages, earlier.messages
    return isinstance(now, Prefix) and isinstance(before, Prefix) and now.encoded is before.encoded


def _arrives(event: Event) -> bool:
    return event.kind == "run.started" or (event.kind == "message" and "command" in event.data)


def _without_last_reopening(recording: list[Event]) -> list[Event]:
    """The failure that ended a run is part of what is replayed, though a resume would set it aside."""
    return recording[:-1] if recording[-1].kind == "run.failed" else recording


def _fits(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Says whether a step's call is the recorded one, in which an argument may show only its type."""
    before, after = recorded["arguments"], now["arguments"]
    hidden = {name for name, value in before.items() if re.search(r"<\w+>", str(value))}
    is_step = "id" not in recorded and recorded["name"] == now["name"] and before.keys() == after.keys()
    return is_step and all(before[name] == after[name] for name in before.keys() - hidden)


def _refused(data: Mapping[str, Any]) -> str:
    return f"refused: {data['error']['message'] if 'error' in data else data['text']}"


def _call(data: Mapping[str, Any]) -> str:
    return f"{data['name']} {dump(data['arguments']).decode()}"


def _differences(recorded: Request, now: Request, alike: int) -> Iterator[tuple[str, object, object]]:
    before, after = recorded.epoch, now.epoch
    if before.instructions != after.instructions:
        yield "the instructions", before.instructions, after.instructions
    if (names := [tool.name for tool in before.tools]) != (new_names := [tool.name for tool in after.tools]):
        yield "the tools", names, new_names
    for tool, new_tool in zip(before.tools, after.tools, strict=False):
        if tool != new_tool:
            yield f"the tool {tool.name}", tool, new_tool
    if before.settings != after.settings:
        yield "the settings", before.settings.to_data(), after.settings.to_data()
    for number, (message, new) in enumerate(
        zip(recorded.messages[alike:], now.messages[alike:], strict=False), alike + 1
    ):
        if message != new:
            yield f"message {number}", message.to_data(), new.to_data()
    if len(recorded.messages) != len(now.messages):
        yield "its last message", recorded.messages[-1].to_data(), now.messages[-1].to_data()
