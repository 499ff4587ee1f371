"""An attempt is one stretch of a run in one process, from taking its turn to recording how it ended."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from kajitori.control.gate import Action, Gate
from kajitori.control.provenance import Provenance
from kajitori.core.capability import RunContext
from kajitori.core.error_reports import log_error, summary
from kajitori.core.errors import JournalError, KajitoriError, RunFailed, UsageError
from kajitori.core.events import FINAL, STATUS_AFTER, Event, EventKind
from kajitori.core.model import Model, Profile
from kajitori.core.secrets import mask
from kajitori.core.text import shorten
from kajitori.core.typed import to_event
from kajitori.durable.arguments import glimpse
from kajitori.durable.execution import INTERRUPTED, MISTAKEN, CodeStep, Ending, Execution
from kajitori.durable.function_step import FunctionStep
from kajitori.durable.keys import is_inside
from kajitori.durable.scope import current, enclosing_scope
from kajitori.durable.step_index import BEGINS
from kajitori.journal import following
from kajitori.journal.folds import EarlierTurns
from kajitori.journal.log import Log, RunWriter
from kajitori.models import resolve
from kajitori.models.registry import profile_for_run
from kajitori.runtime import commands
from kajitori.runtime.admission import admit
from kajitori.runtime.fork_checks import hold_if_copied
from kajitori.runtime.meter import Meter
from kajitori.runtime.program import OnEvent, Program
from kajitori.runtime.run import CUT_SHORT, Run, RunState, ThreadLabels, effects_of, load, states_below

if TYPE_CHECKING:
    from kajitori.events import EndingData, RunStartedData
    from kajitori.runtime.runtime import Runtime

_MOST_CUT_OFFS = 100
_EVENT_FOR = {status: cast(EventKind, kind) for kind, status in STATUS_AFTER.items()}
_attempts: weakref.WeakValueDictionary[int, Attempt] = weakref.WeakValueDictionary()
# Each is shown every execution before it starts, with the data of its `run.started`, which it may add to.
# With None, it only stands in for a run that is at work elsewhere.
observers: list[Callable[[Attempt, RunStartedData | None], None]] = []


def enclosing() -> Attempt | None:
    """Returns the attempt at the run that the calling code is part of."""
    scope = enclosing_scope()
    return _attempts.get(id(scope.execution)) if scope else None


def at_work() -> list[Attempt]:
    """Returns the attempts that own a run in this process."""
    return [
        attempt
        for attempt in list(_attempts.values())
        if isinstance(attempt.log, RunWriter) and not attempt.log.is_released
    ]


class Attempt:
    """An attempt drives a program.

    `overrides` is what it was asked to change: the model, the settings or the budget.
    """

    is_replay = False

    def __init__(
        self,
        runtime: Runtime,
        log: Log,
        program: Program[Any],
        *,
        overrides: dict[str, Any],
        models: list[Model] | None = None,
        deps: Any = None,
        parent: Attempt | None = None,
    ) -> None:
        self.runtime, self.journal, self.log = runtime, runtime.journal, log
        self.program, self.deps, self.parent = program, deps, parent
        self.line: list[Attempt] = [self, *(parent.line if parent else ())]
        # A sub-agent never gets more than the runs above it.
        self.gates: list[Gate] = [*filter(None, [program.gate]), *(parent.gates if parent else ())]
        # The fleet executes it again if the journal is lost, so that is not recorded as its failure.
        self.is_retried: bool = parent is not None and parent.is_retried
        self.context: RunContext | None = None  # of an agent that is at work
        self.state = RunState(log.events)
        self.state.override(overrides)
        self.user: str = self.state.created.data["user"]
        self.thread: str | None = self.state.created.data.get("thread")
        self.models = program.models_for(self.state, parent) if models is None else models
        self.profile = self.models[0].profile if self.models else Profile()
        self.follow(self.state.started.get("previous"))
        self.watchers = 0  # listeners that want the model's words as they come
        self.noticed: set[str] = set()
        self.ending: Ending | None = None  # as it was recorded
        self.after: list[Callable[[Run[Any]], Any]] = []
        self._install(self._make_execution())
        budget = program.budget_for(self.state, parent).changed(self.state.overrides.get("budget", {}))
        self.meter: Meter = Meter(budget, self.state.usage, self.execution, parent.meter if parent else None)
        self._overrides = overrides
        log.fold(self._count, but=["gate.decided"])

    def follow(self, previous: list[Any] | None) -> None:
        """Names the turn that this run comes after. Nothing of it is read until it is needed."""
        self.earlier = EarlierTurns(self.journal.database, previous)
        self._provenance: Provenance | None = None

    @property
    def provenance(self) -> Provenance:
        self._provenance = self._provenance or Provenance(self.earlier, self.log.events)
        return self._provenance

    def _install(self, execution: Execution) -> None:
        self.execution = execution
        execution.admit, execution.code = self._admit, self.program.code
        if not self.is_replay:
            execution.look_ahead = self._look_ahead
            # A run that is new has no copy and no fork, and is spared the search for them.
            if not self.parent and (len(self.log.events) > 1 or self.log.inbox):
                execution.before_effect = partial(hold_if_copied, self)
        _attempts[id(execution)] = self

    def _make_execution(self) -> Execution:
        return Execution(self.log)

    @property
    def streams(self) -> bool:
        return any(attempt.watchers for attempt in self.line)

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the settings that the run was given.

        A workflow, which has no context, was given its own for its agents.
        """
        own: dict[str, Any] = self.state.overrides.get("settings", {})
        return {**self.parent.settings, **own} if self.parent and not self.parent.program.is_agent else own

    def refit(self, key: str) -> None:
        """Lets a replay do to the context what was done to it before this model call."""

    async def open_below(self, program: Program[Any], run_id: str, deps: Any) -> Attempt:
        """Lets a replay or a rehearsal make the same of a sub-agent."""
        raise NotImplementedError

    def watch(self, listener: OnEvent) -> None:
        self.watchers += 1
        self.log.listeners.append(listener)

    async def drive(self) -> Run[Any]:
        """Raises `RunFailed` if the run fails. If this is cancelled, the run is left `stopped`."""
        current.set(None)
        try:
            ending = self.ending = await self._execute()
            run = await self._record(ending)
        finally:
            self.meter.release()
            self.log.release()
        if ending.error and not (self.is_replay or isinstance(ending.error, KajitoriError)):
            # A host shows only the reason, which is one line.
            log_error(ending.error, self.program.name, run.id)
        recorded = self.execution.recorded
        if ending.status in CUT_SHORT and not (recorded.inside or self.is_replay):
            run = replace(
                run, effects=tuple(await effects_of(self.journal, recorded, recorded.steps.values()))
            )
        elif ending.status != "completed" and not self.is_replay and recorded.inside:
            if ending.status == "cancelled":
                await commands.cancel_descendants(self.journal, run.id, ending.reason)
            run = await load(
                self.journal, run.id, self.program.codec
            )  # with what its sub-agents left unknown
        for hook in self.after:
            try:
                await hook(run)
            except Exception as error:  # the run has ended, and its caller must still learn how
                self.execution.loop.call_exception_handler(
                    {"message": "after_run failed", "exception": error}
                )
        task = asyncio.current_task()
        if task and task.cancelling():
            raise asyncio.CancelledError
        if ending.status == "failed":
            raise RunFailed(run) from ending.error
        return run

    async def _execute(self) -> Ending:
        started: RunStartedData = {
            "overrides": cast(Any, self._overrides),
            "budget": cast(Any, self.meter.budget.to_data()),
            "profile": cast(Any, self.profile.to_data()),
            "models": [model.name for model in self.models],
        }
        for observe in () if self.is_replay else tuple(observers):
            observe(self, started)
        try:
            await self._prepare(started)
        except asyncio.CancelledError:
            return INTERRUPTED
        if self.execution.ending:
            return self.execution.ending
        has_failed = self.state.has_failed
        self.log.append("run.started", "", started)
        timer = None
        if self.meter.budget.seconds is not None:
            out_of_time = self.meter.out_of("seconds")
            if (left := self.meter.budget.seconds - self.state.seconds) <= 0:
                return out_of_time
            timer = self.execution.loop.call_later(left, lambda: self.execution.halt(out_of_time))
        try:
            began, tried = len(self.log.events), set[str]()
            ending = await self.run_program()
            while self._can_go_on(ending, began if has_failed else None, tried):
                self._start_over(began)
                ending = await self.run_program()
            return ending
        finally:
            if timer:
                timer.cancel()

    def _can_go_on(self, ending: Ending, resumed_at: int | None, tried: set[str]) -> bool:
        """Says whether a workflow's code gets further if it is run again at once.

        It does if it gave up on an effect that has just finished, or that its service can settle. So it does if it
        had failed and has only met that failure again, which is then set aside.
        """
        execution = self.execution
        if self.program.is_agent or self.is_replay or execution.is_stopped:
            return False
        if ending.cause == MISTAKEN:
            keys = [str(ending.error)]
        elif ending.is_cut_off:
            doubts = (*ending.pauses, *execution.unknown_outcomes()) if len(tried) < _MOST_CUT_OFFS else ()
            keys = [pause.id for pause in doubts if pause.reconcilable]
            own = (pause.step for pause in doubts if pause.run_id == self.log.run_id)
            keys += [key for key in own if execution.recorded.steps[key].ended]
            if any(pause.reconcilable and pause.run_id != self.log.run_id for pause in doubts):
                keys.append(str(len(tried)))  # a sub-agent waits for its service only while it is at work
        elif ending.status == "failed" and resumed_at is not None:
            if any(event.kind in BEGINS for event in self.log.events[resumed_at:]):
                return False
            if keys := execution.failures.behind(ending.error):
                execution.reopen([key for key in keys if key not in tried])
            elif not tried.issuperset(keys := execution.failures.suspects(execution.root.task)):
                # They stay handled if it turns out that the code cannot do without what it did about them.
                execution.recorded.reopen(keys)
                execution.recorded.tentative.update(keys)
        else:
            return False
        is_new = not tried.issuperset(keys)
        tried.update(keys)
        return is_new

    def _start_over(self, began: int) -> None:
        """Starts a new execution: a task that the last one has left behind must start no step."""
        last = self.execution
        self._install(Execution(self.log, last.recorded, began))
        self.meter.execution = self.execution
        if self.parent and last in (siblings := self.parent.execution.children):
            siblings.remove(last)
            siblings.add(self.execution)

    async def _look_ahead(self) -> tuple[bool, dict[str, CodeStep]]:
        return (False, {}) if self.program.is_agent else await self.runtime.look_ahead(self)

    async def run_program(self) -> Ending:
        """Runs the program from its top in the present execution."""
        return await self.execution.run(partial(self.program.execute, self))

    async def _prepare(self, started: RunStartedData) -> None:
        if self.models:
            self.profile = await profile_for_run(self.models[0], self.state.started)
            started["profile"] = cast(Any, self.profile.to_data())
        if self.state.started:
            for below in await states_below(self.journal, self.log.run_id):
                self.meter.tally.add(below.usage.to_data())
        # With no thread, it may follow a history that its caller keeps.
        elif previous := await self._take_turn() if self.thread else self.state.created.data.get("follows"):
            started["previous"] = previous
            self.follow(previous)
            started["labels"] = (await self.earlier.fold("labels", ThreadLabels)).to_data()

    async def _take_turn(self) -> list[Any] | None:
        """Waits for the earlier turns of the thread that are at work, and names the last that took place."""
        earlier = await self.journal.turns_before(self.log.run_id)
        for row in earlier:
            if row.status not in FINAL and not await self._outwait(row.id):
                return None
        for row in reversed(await self.journal.turns_before(self.log.run_id)):
            if row.status == "paused":
                await commands.supersede(self.journal, row.id)
            if row.status == "completed" or RunState(await self.journal.events(row.id)).started:
                return [row.id, await self.journal.last_seq(row)]
        return None

    async def _outwait(self, run_id: str) -> bool:
        """Waits until a run rests, and returns False if this one was halted first."""
        if not await self.journal.is_owned(run_id):
            return True
        rested = asyncio.create_task(following.at_rest(self.journal, run_id))
        try:
            with self.runtime.dispatcher.waiting():
                while not (rested.done() or self.execution.ending):
                    await asyncio.wait([rested], timeout=0.05)
        finally:
            rested.cancel()
        if rested.done():
            rested.result()  # which raises if the journal was lost
        return rested.done()

    async def _record(self, ending: Ending) -> Run[Any]:
        for lost in _leaves(ending.error) if self.is_retried else ():
            if isinstance(lost, JournalError):
                raise lost
        data: dict[str, Any] = to_event("output", ending.output)
        if reopens := self.execution.failures.behind(ending.error) if ending.error else []:
            self.execution.recorded.reopen(reopens)  # now, since one that may have happened is listed below
        if ending.status != "completed":
            # A step that only holds the pause is asked about afterwards, so that one answer is enough now.
            unknown = self.execution.unknown_outcomes(innermost=ending.status == "paused")
            if ending.status == "paused":  # its service is asked first, once the code comes to it
                unknown = [pause for pause in unknown if not pause.reconcilable]
            unknown = [
                each
                for each in unknown
                if not any(is_inside(pause.step, each.step) for pause in ending.pauses)
            ]
            pauses = {pause.id: pause for pause in ending.pauses}
            pauses |= {pause.id: pause for pause in unknown if pause.id not in pauses}
            reason = self._describe(ending)
            data = {
                "reason": reason,
                "cause": ending.cause,
                "pauses": [asdict(pause) for pause in pauses.values()],
            }
        if ending.status == "failed":
            raised = _sole(ending.error)
            data["error_type"] = "" if isinstance(raised, KajitoriError | None) else type(raised).__name__
        if reopens:
            data["reopens"] = reopens  # nothing caught the error, so resuming enters that step again
        if ending.status == "cancelled" and "cancel" in self.log.inbox:
            data["command"] = "cancel"
        try:
            await self.log.commit(_EVENT_FOR[ending.status], "", cast("EndingData", data))
        except JournalError as error:
            raise (ending.error if isinstance(ending.error, JournalError) else error) from None
        return self.state.to_run(self.meter.spent, self.program.codec)

    @staticmethod
    def _describe(ending: Ending) -> str:
        if (error := _sole(ending.error)) is None:
            return ending.reason
        return mask(shorten(str(error), 2_000)) if isinstance(error, KajitoriError) else summary(error, 2_000)

    def _count(self, event: Event) -> None:
        if spent := self.state.apply(event):
            self.meter.add(event.step, spent)

    async def _admit(self, step: FunctionStep, defaults: dict[str, Any]) -> str | None:
        if not (self.gates or step.key in self.execution.recorded.approvals):
            return None
        arguments = {**step.arguments, **{name: glimpse(name, value) for name, value in defaults.items()}}
        action = Action(step.name, arguments, step.effect, self.state.labels, chosen_by="code")
        return (await admit(self, step.key, action, values=partial(step.to_approve, defaults))).refusal


def _sole(error: BaseException | None) -> BaseException | None:
    """Returns the error itself, or the only one in its group."""
    errors = _leaves(error)
    return errors[0] if len(errors) == 1 else error


def _leaves(error: BaseException | None) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error] if error else []


@dataclass(frozen=True, slots=True)
class CurrentRun:
    """This says which run the calling code is part of, and whose it is."""

    id: str
    user: str
    thread: str | None
    created_at: datetime
    profile: Profile
    """Of the run's model, or of the default one for a workflow that was given none."""


def current_run() -> CurrentRun:
    """Returns the run that the calling code is part of.

    A fork has another id, and a resumed run may have another model: to branch on those, make this a step.
    """
    if (attempt := enclosing()) is None:
        raise UsageError("current_run() works inside a run: call it from a @workflow, a tool or a hook.")
    return CurrentRun(
        attempt.log.run_id,
        attempt.user,
        attempt.thread,
        datetime.fromtimestamp(attempt.state.created.time, UTC),
        attempt.profile if attempt.models or attempt.is_replay else resolve(None).profile,
    )
