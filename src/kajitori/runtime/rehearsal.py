"""This module resumes a run in memory, with no effects and no model, to learn whether today's code still fits its
journal.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, cast, runtime_checkable

from kajitori.core.errors import RunFailed, RunNotFound, UsageError
from kajitori.core.events import STATUS_AFTER, Decision, Event, Pause
from kajitori.core.model import Profile
from kajitori.core.text import shorten
from kajitori.core.usage import Budget
from kajitori.durable.execution import INTERRUPTED, MISTAKEN, CodeStep, Ending, Execution, Plan, Step
from kajitori.durable.function_step import FunctionStep
from kajitori.durable.keys import QUESTION, first_version, is_asked_again, is_inside, is_namesakes
from kajitori.durable.scope import Scope, current
from kajitori.durable.step_index import StepRecord, is_question
from kajitori.journal.journal import Journal
from kajitori.journal.log import Log
from kajitori.journal.rows import RunRow
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.children import ChildStep
from kajitori.runtime.program import Program
from kajitori.runtime.run import RunState

if TYPE_CHECKING:
    from kajitori.events import EndEvent, RunStartedData
    from kajitori.runtime.runtime import Runtime

ConflictKind = Literal["diverges", "loses_answer", "fails"]
_ANSWERED_BY_A_PERSON = ("approval", "input")
_OVER = Ending("stopped", "The rehearsal ends here.", "rehearsal")


@dataclass(frozen=True, slots=True)
class Conflict:
    """A conflict is a way in which new code does not fit an unfinished run. `step` may be in one of its sub-agents."""

    run_id: str
    name: str
    kind: ConflictKind
    step: str
    reason: str


@runtime_checkable
class _ToolCall(Protocol):
    only_delegates: bool


async def unfinished(journal: Journal) -> list[RunRow]:
    """Returns the top-level runs that can be resumed, oldest first."""
    statuses = ("queued", "running", "paused", "stopped", "failed")
    rows = [row for status in statuses for row in await journal.newest(-1, status=status)]
    return [
        row
        for row in sorted(rows, key=lambda row: row.n)
        if not (row.thread and await journal.later_turns(row))
    ]


async def rehearse(runtime: Runtime, program: Program[Any], run_id: str, deps: Any) -> list[Conflict]:
    learnt: list[Event] = []
    while True:
        known = len(learnt)
        try:
            attempt = await _open(runtime, program, run_id, deps, None, learnt)
        except RunNotFound:  # it was deleted meanwhile
            return []
        with contextlib.suppress(RunFailed):
            await attempt.drive()
        if len(learnt) == known:
            return attempt.conflicts


async def look_ahead(real: Attempt) -> tuple[bool, dict[str, CodeStep]]:
    """Says whether the code goes on to ask for every recorded effect, and the new steps that it meets meanwhile."""
    log = Log(real.log.run_id, list(real.log.events))
    log.append("reopen", "", {"reopens": list(real.execution.recorded.tentative)})
    attempt = _Rehearsal(real.runtime, real.program, log.events, real.deps, None)
    execution, attempt.gates = attempt.execution, []
    execution.wanted = {
        each: None for each in execution.root.unmatched if each in real.execution.root.unmatched
    }
    execution.is_looking_ahead = True
    ending, task = await attempt.run_program(), asyncio.current_task()
    if ending is INTERRUPTED and task and task.cancelling():
        raise asyncio.CancelledError
    return not execution.wanted, execution.assumed


async def _open(
    runtime: Runtime,
    program: Program[Any],
    run_id: str,
    deps: Any,
    parent: Attempt | None,
    learnt: list[Event],
) -> _Rehearsal:
    """`learnt` is what earlier rehearsals have found out before they had to start over."""
    journal = runtime.journal
    events = await journal.events(run_id)
    for event in (each for each in learnt if each.run_id == run_id):
        events.append(replace(event, seq=len(events) + 1))
    attempt = _Rehearsal(runtime, program, events, deps, parent)
    attempt.learnt = learnt
    await attempt.note_questions()
    return attempt


class _Rehearsal(Attempt):
    is_replay = True
    execution: _RehearsedExecution
    learnt: list[Event]

    def __init__(
        self, runtime: Runtime, program: Program[Any], events: list[Event], deps: Any, parent: Attempt | None
    ) -> None:
        log = Log(RunState(events).created.run_id, events)
        super().__init__(runtime, log, program, overrides={}, models=[], deps=deps, parent=parent)
        self.meter.budget, self.profile = Budget(steps=None), Profile(**self.state.started.get("profile", {}))
        self.conflicts: list[Conflict] = parent.conflicts if isinstance(parent, _Rehearsal) else []
        self._has_failed = self.state.status == "failed"

    def _make_execution(self) -> Execution:
        return _RehearsedExecution(self)

    async def open_below(self, program: Program[Any], run_id: str, deps: Any) -> Attempt:
        return await _open(self.runtime, program, run_id, deps, self, self.learnt)

    async def note_questions(self) -> None:
        """Notes the questions that wait, here or in a sub-agent, and the last that was answered."""
        execution, run_id = self.execution, self.log.run_id
        steps = execution.recorded.steps
        children = {each.first.data.get("run"): key for key, each in steps.items() if not each.ended}
        for pause in self.state.pauses:
            if pause.kind not in _ANSWERED_BY_A_PERSON:
                continue
            below = pause.run_id
            while below not in (run_id, *children) and (above := (await self.journal.row(below)).parent):
                below = above
            if key := pause.step if below == run_id else children.get(below):
                execution.wanted[key] = pause
        questions = [each for each in execution.recorded.inside.get("", {}).values() if is_question(each)]
        if questions and questions[-1].ended:
            execution.last_answer = questions[-1].first.step

    def report(self, kind: ConflictKind, step: str, reason: str) -> None:
        root = self.line[-1]
        self.conflicts.append(Conflict(root.log.run_id, root.program.name, kind, step, reason))

    async def _prepare(self, started: RunStartedData) -> None: ...

    async def _execute(self) -> Ending:
        ending, execution = await super()._execute(), self.execution
        why = ""
        if ending.cause == MISTAKEN:
            self.learnt += [
                each for each in self.log.events if each.kind == "value" and is_namesakes(each.step)
            ]
            return ending
        if execution.blind_at:
            why = f" What the code does first depends on {execution.blind_at}, which it would do anew."
        elif ending.status == "failed" and not (execution.assumed or self._has_failed):
            if execution.failures.behind(ending.error):  # a step that had failed, which a resume tries again
                return ending
            reason = f"The code raises on what is recorded: {self._describe(ending)}"
            if self.deps is None and self.line[-1].state.created.data.get("deps"):
                reason += " The run was started with deps=, which runs.check(deps=...) can be given."
            self.report("fails", "", reason)
            return ending
        for key, pause in execution.wanted.items():
            if pause:
                asked = shorten(pause.reason, 100)
                self.report(
                    "loses_answer", key, f"The code does not come to the open question “{asked}”{why}"
                )
            else:
                name = execution.recorded.steps[key].name
                self.report("diverges", key, f"The code does not ask for the recorded effect {name}.{why}")
        if execution.last_answer and execution.blind_at and not execution.wanted:
            self.report(
                "loses_answer", execution.last_answer, f"The code does not come to a given answer.{why}"
            )
        return ending


class _RehearsedExecution(Execution):
    """It goes as far as the journal does. A new read on the way is run, and a new effect is taken to succeed."""

    is_rehearsal = True

    def __init__(self, attempt: _Rehearsal) -> None:
        super().__init__(attempt.log)
        self._owner = attempt
        # What the code must come to: a recorded effect, or the step in which a question waits.
        self.wanted: dict[str, Pause | None] = dict.fromkeys(self.root.unmatched)
        self._asked = {
            pause["id"]
            for event in attempt.log.events
            if event.kind in STATUS_AFTER
            for pause in event.data.get("pauses", ())
        }
        self.last_answer = ""
        self.assumed: dict[str, CodeStep] = {}
        self.blind_at = ""  # the new step whose result the code has tried to use

    async def call(self, step: CodeStep) -> EndEvent:
        parent = current.get() or self.root
        step.key = self.recorded.aliases.get(step.key, step.key)
        record = self.recorded.steps.get(step.key)
        if first_version(step.key) == first_version(self.last_answer):
            self.last_answer = ""
        if step.key in self.wanted and not (self.wanted[step.key] and isinstance(step, FunctionStep)):
            del self.wanted[step.key]
        if self.is_looking_ahead and not self.wanted:
            await self.end(_OVER)
        if record is None and step.effect != "read" and parent is not self.root:
            self.wanted |= dict.fromkeys(parent.unmatched)
        return await super().call(step)

    async def perform(self, step: Step) -> EndEvent:
        record = self.recorded.steps.get(step.key)
        if self.ending or (record and record.ended):
            return await super().perform(step)
        is_asking = (
            isinstance(step, FunctionStep) and step.name == QUESTION and (record or is_asked_again(step.key))
        )
        if (is_asking and not self.is_looking_ahead) or (isinstance(step, _ToolCall) and step.only_delegates):
            return await super().perform(step)
        with Scope(self, current.get() or self.root, step.key, step.effect != "read") as scope:
            await self.waits.for_start(scope)
            if not self.is_looking_ahead and await self._examine(step):
                self._reach(step.key)
            if not (isinstance(step, FunctionStep | ChildStep) and (self.wanted or self.last_answer)):
                await self._park(scope)
            if step.key in self.wanted or (record and record.unknown and not self._is_added(record)):
                await self._park(scope)  # nothing recorded can have come after it
            if step.name == QUESTION:
                await self._let_others_go_first(scope)
        if isinstance(step, FunctionStep) and step.effect == "read" and step.name != QUESTION:
            return await super().perform(step)
        self.assumed[step.key] = step
        is_nothing = isinstance(step, FunctionStep) and step.returns_nothing
        result = None if is_nothing else _Unknown(self, step.name)
        return cast(
            "EndEvent",
            self.log.append(
                "step.finished", step.key, {"name": step.name, "result": result, "unknown": True}
            ),
        )

    async def ask(self, pause: Pause) -> Decision:
        if self.decided(pause) is None and not self.is_looking_ahead:
            if pause.kind == "diverged":
                self.wanted.setdefault(pause.step)
                return await super().ask(pause)
            first = first_version(pause.step)
            versions = [key for key in self.wanted if first_version(key) == first]
            is_waiting = pause.id in self._asked
            if not is_waiting and pause.kind != "unknown_outcome" and (versions or self._is_put_again(pause)):
                self._owner.report("loses_answer", pause.step, pause.reason)
            for key in (pause.step, *versions):
                self._reach(key)
        return await super().ask(pause)

    def unknown_outcomes(self, *, innermost: bool = False) -> list[Pause]:
        return []

    def _needs_matching(self, parent: Scope) -> bool:
        return False  # what stays unmatched is reported at the end

    async def _examine(self, step: Step) -> bool:
        """Looks at what comes before a step's work.

        It returns True if the questions inside it are as good as reached.
        """
        if isinstance(step, ChildStep):
            with contextlib.suppress(RunNotFound):  # it is new, or its parent died before it was recorded
                await step.drive(step.run_id)
            return True
        if step.key in self.recorded.approvals:
            return isinstance(await step.begin(), Plan)  # which does not return if it has to ask
        return step.key in self.recorded.steps

    async def _let_others_go_first(self, scope: Scope) -> None:
        """The code is all but sure to use an answer that nobody has given, which ends the rehearsal."""
        scope.is_effect, size = True, 0  # so that it waits for as long as a recorded effect is unmatched
        while size != (size := len(self.log.events)):
            await self.waits.for_start(scope)
            await asyncio.sleep(0)

    def _is_added(self, record: StepRecord) -> bool:
        """Says whether it began after a step that the code has yet to come to, and so was put ahead of that one."""
        steps = self.recorded.steps
        return any(key in steps and steps[key].first.seq < record.first.seq for key in self.wanted)

    def _is_put_again(self, pause: Pause) -> bool:
        approval = self.recorded.approvals.get(pause.step)
        is_confirmation = pause.kind == "hold" and bool(pause.step)
        return is_asked_again(pause.step) or is_confirmation or bool(approval and approval.data.get("round"))

    def _reach(self, key: str) -> None:
        for each in [
            each for each in self.wanted if each == key or (self.wanted[each] and is_inside(each, key))
        ]:
            del self.wanted[each]

    async def _park(self, scope: Scope) -> NoReturn:
        while True:
            await self.waits.for_person(scope, ())


class _Unknown:
    """This stands for the result of a step that was not run. Code that uses it in any way ends the rehearsal."""

    def __init__(self, execution: _RehearsedExecution, name: str) -> None:
        vars(self).update(_execution=execution, _name=name)

    def _refuse(self, *_: object) -> NoReturn:
        execution: _RehearsedExecution = vars(self)["_execution"]
        execution.blind_at = execution.blind_at or vars(self)["_name"]
        execution.halt(_OVER)
        raise UsageError("The result of a step that has not been run cannot be used.")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __contains__ = __call__ = _refuse
    __str__ = __repr__ = __format__ = __int__ = __float__ = __index__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
