"""This module executes a run's code once: it performs each step at most once, until the code ends or cannot go on."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Protocol, cast

from kajitori.core.errors import JournalError, StepFailed, UsageError
from kajitori.core.events import Decision, EventKind, Pause, PauseKind, StopCause
from kajitori.core.tools import Effect
from kajitori.durable.arguments import fixed_in
from kajitori.durable.divergence import Matcher, change_since, skipped_results
from kajitori.durable.failures import FailureTracker
from kajitori.durable.keys import join_key, refusal_key
from kajitori.durable.recovery import Reconciler, Recovery
from kajitori.durable.scheduler import Scheduler
from kajitori.durable.scope import Scope, current, here, linger
from kajitori.durable.step_index import StepIndex, StepRecord
from kajitori.journal.log import Log

if TYPE_CHECKING:
    from kajitori.durable.function_step import FunctionStep, Restore
    from kajitori.events import BeginData, EndData, EndEvent, PauseDecidedData

_GRACE = 5.0  # seconds for cancelled code to clean up
Cause = StopCause | Literal["", "mistaken", "superseded"]


class Outcome(NamedTuple):
    """An outcome is the event that ends a step."""

    kind: EventKind
    data: EndData


class Plan(NamedTuple):
    """A plan is the event that begins a step, and its work. Work that returns None has left its outcome unknown."""

    kind: EventKind
    data: BeginData
    work: Callable[[], Awaitable[Outcome | None]]


class Step(Protocol):
    """A step is a model call, a tool call, a sub-agent or a user's step."""

    key: str
    effect: Effect
    repeatable: bool

    @property
    def reconciler(self) -> Reconciler | None: ...

    async def begin(self) -> Plan | Outcome:
        """Does everything short of the work itself. An outcome means that the step was refused."""

    def settle(self, decision: Decision) -> Outcome:
        """Returns the outcome when a person says `happened` or `failed`. Raises `ValueError` for an unfit result."""


class CodeStep(Step, Protocol):
    """A code step is a step or a sub-agent that the user's code calls, and that a change of that code can move."""

    kind: Literal["step", "child"]
    name: str
    arguments: dict[str, Any]

    async def holds_answer(self, record: StepRecord) -> bool:
        """Tells whether a question inside it would not be asked again if it were entered now."""


@dataclass(frozen=True, slots=True)
class Ending:
    status: Literal["completed", "failed", "paused", "stopped", "cancelled"]
    reason: str = ""
    cause: Cause = ""
    output: Any = None
    error: BaseException | None = None
    pauses: Sequence[Pause] = ()
    spares: Literal["steps", "effects", "nothing"] = "effects"  # which work under way is left to finish
    is_handover: bool = False  # another process is to go on with the run
    is_cut_off: bool = False  # the code gave up on an effect, and the run has paused over that

    def passed_on(self) -> Ending:
        """Returns the ending of the sub-agents that are at work."""
        if self.status in ("cancelled", "stopped"):
            return self
        return STOPPED_BY_PARENT


MISTAKEN: Cause = "mistaken"
INTERRUPTED = Ending("stopped", "It was interrupted.", "interrupted", spares="nothing")
LEFT_BY_CALLER = replace(INTERRUPTED, spares="effects")
STOPPED_BY_PARENT = Ending("stopped", "The run that started it has ended.", "parent")


class Execution:
    has_waits = _is_closed = False
    is_rehearsal = False
    is_looking_ahead = False  # a rehearsal that only asks whether the code comes to the recorded effects

    def __init__(self, log: Log, recorded: StepIndex | None = None, began: int | None = None) -> None:
        """Takes up a run's log. If its code has started over, `began` is how many events there were at first."""
        self.log = log
        self.recorded = recorded or StepIndex(log.events)
        if recorded is None:
            log.fold(self.recorded.apply, but=["gate.decided"])
        log.on_command = self._read_mail
        self.root = Scope(self, None, "")
        self.ending: Ending | None = None
        self.is_stopped = False  # it was told to stop or cancel, even if it had ended otherwise by then
        self.children: set[Execution] = set()
        self.loop = asyncio.get_running_loop()
        self.root_calls = 0  # how many steps the root task has asked for
        self._began = began or len(log.events)
        # Asked before a user's step runs, with the defaults that it will get. It returns the reason for a refusal.
        self.admit: Callable[[FunctionStep, dict[str, Any]], Awaitable[str | None]] | None = None
        # Runs the code ahead: whether it asks for every recorded effect, and the new steps that it meets, by key.
        self.look_ahead: Callable[[], Awaitable[tuple[bool, dict[str, CodeStep]]]] | None = None
        # Returns when a pause may have its answer. The program's own also opens and screens a sealed one.
        self.wait_for_answer: Callable[[Scope, Pause], Awaitable[None]] = self._wait_for_answer
        # Awaited before an effect begins, for as long as it is set.
        self.before_effect: Callable[[], Awaitable[None]] | None = None
        # In a guarded run: JSON with a mark in place of each value that must not be journalled.
        self.hide: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
        # In a guarded run: a step's call with real values in place of placeholders.
        self.restore: Restore | None = None
        self.code: Callable[[], Sequence[object]] = tuple  # the functions that the program is made of
        self.origins: dict[int, tuple[object, str]] = {}  # by the id of a function or object, as first seen
        self._fixed: set[int] | None = None
        self._driver: asyncio.Task[Any] | None = None
        self._stop: Ending | None = None
        self._over = asyncio.Event()
        self._read_mail()

    # A run in which nothing waits, fails, is lost or has changed needs none of these four.
    @cached_property
    def waits(self) -> Scheduler:
        self.has_waits = True
        return Scheduler(lambda pauses: self.halt(_paused(pauses)), self._is_closed)

    @cached_property
    def failures(self) -> FailureTracker:
        return FailureTracker(self.recorded, self._began, lambda: self.root_calls)

    @cached_property
    def recovery(self) -> Recovery:
        return Recovery(self)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self)

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        """Runs `main` as the root task. Cancelling this ends the execution as interrupted."""
        self._driver, root = asyncio.current_task(), asyncio.create_task(self._main(main))
        try:
            await self._over.wait()
            while self._spares_a_step():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.halt(INTERRUPTED)
        self._is_closed = True
        if self.has_waits:
            self.waits.close()
        tasks = {root, *(scope.task for scope in self.root.descendants() if scope.task)}
        if unfinished := [task for task in tasks if task.cancel()]:
            _, stuck = await asyncio.wait(unfinished, timeout=_GRACE)
            self.is_stopped |= bool(stuck)
        assert self.ending is not None
        return self._stop if self._stop and self.ending.is_cut_off else self.ending

    def halt(self, ending: Ending) -> None:
        """Refuses further steps and winds down. The first ending stands, except that a cancel overrides it."""
        self.is_stopped |= ending.status in ("stopped", "cancelled")
        if ending.status == "stopped":
            self._stop = self._stop or ending
        self._halt(ending)

    def cut_off(self, scope: Scope, doubts: Sequence[Pause]) -> None:
        """Pauses the run when a timeout or the user's code has given up on an effect, and might now try it again.

        The steps around it stay unfinished, so that resuming leads back to it with a person's answer.
        """
        if doubts:
            for above in scope.ancestors():
                above.is_cut_off = True
            self.halt(replace(_paused(list(doubts)), is_cut_off=True))

    async def end(self, ending: Ending) -> NoReturn:
        """Halts from inside. It raises no exception, because user code on the way up could catch one."""
        self.halt(ending)
        while True:
            await self.waits.for_person(here(), ())

    def start_over(self, reason: str) -> None:
        """Ends an execution that has gone wrong in a way that the next will not."""
        self.halt(Ending("failed", cause=MISTAKEN, error=UsageError(reason)))

    def fixed(self) -> Collection[int]:
        if self._fixed is None:
            self._fixed = fixed_in(self.code())
        return self._fixed

    def scope(self, name: str) -> Scope:
        """Returns a place for the steps of code that is not itself a step, such as a hook."""
        parent = current.get() or self.root
        return Scope(self, parent, join_key(parent.key, name))

    async def call(self, step: CodeStep) -> EndEvent:
        """Performs a step, once it is sure that changed code does not repeat an effect or reuse an answer by it."""
        parent, steps, key = current.get() or self.root, self.recorded.steps, step.key
        step.key = self.recorded.aliases.get(key, key)
        if parent is self.root and parent.task is asyncio.current_task():
            self.root_calls += 1
        if step.effect != "read" and (handled := sys.exception()):
            self.failures.note_fallback(handled)
        ended, arrival = None, len(parent.passed)
        if record := steps.get(step.key):
            parent.unmatched.pop(step.key, None)
            parent.dismissed.pop(step.key, None)
        try:
            if step.effect != "read" and not (record and record.ended) and self._needs_matching(parent):
                ended = await self._match(step, parent)
                record, parent.arrivals[step.key] = steps.get(step.key), arrival
            if record and not ended and (step.kind == "child" or step.key in self.recorded.inside):
                parent.arrivals[step.key] = arrival
                await self._confirm(step, record, parent)
            ended = ended or await self.perform(step)
        except asyncio.CancelledError as cancellation:
            if parent is self.root and not (self.ending or (self._driver and self._driver.cancelling())):
                self.recovery.abandon(step, cancellation)
            if step.effect != "read" and id(cancellation) not in self.failures.by_id:
                parent.give_back(key)
            raise
        parent.passed.append(steps[step.key])
        parent.newest = max(parent.newest, ended.seq)
        return ended

    async def perform(self, step: Step) -> EndEvent:
        """Performs a step, and returns the event that ended it, in this execution or in an earlier one."""
        record = self.recorded.steps.get(step.key)
        with Scope(self, current.get() or self.root, step.key, step.effect != "read") as scope:
            if self.ending and not self._is_spared(scope):
                await self.end(self.ending)
            if record and record.ended:
                if "waited" in record.ended.data:
                    await self.recovery.await_cancel(scope, record.ended.data["waited"])
                await self.waits.for_result(scope)
                return record.ended
            try:
                outcome = await self._conclude(step, scope)
            except asyncio.CancelledError as cancellation:
                await self.recovery.give_up(step, scope, cancellation)
                raise
            if scope.is_cut_off and self.ending:
                await self.end(self.ending)
            try:
                return cast("EndEvent", await self.log.commit(outcome.kind, step.key, outcome.data))
            except asyncio.CancelledError:
                if scope.is_once and not self.ending:  # the code would take a finished effect for a lost one
                    self.cut_off(scope, [self.recovery.about(self.recorded.steps[step.key])])
                raise

    def pause(self, kind: PauseKind, key: str, name: str, reason: str, about: object, **rest: Any) -> Pause:
        """Builds a pause, whose id is the same in every execution. `about` is what an answer is bound to."""
        question = f"{self.log.run_id} {kind} {key} {about}".encode(errors="replace")
        pause_id = "p" + blake2b(question, digest_size=8, key=self.recorded.seed).hexdigest()
        return Pause(pause_id, self.log.run_id, kind, key, name, reason, **rest)

    def unknown_outcomes(self, *, innermost: bool = False) -> list[Pause]:
        """Returns the effects that began and never finished, and that nobody has spoken for."""
        steps, inside = self.recorded.steps, self.recorded.inside
        return self.recovery.undecided([steps[key] for key in steps if not (innermost and key in inside)])

    async def record_afterwards(self, kind: EventKind, reason: str, cause: Cause = "", **more: Any) -> None:
        """Ends a run that nothing is executing, with the effects that it has left unknown."""
        pauses = [asdict(pause) for pause in self.unknown_outcomes()]
        data: Any = {"reason": reason, "cause": cause, "pauses": pauses, **more, "afterwards": True}
        await self.log.commit(kind, "", data)

    async def ask(self, pause: Pause) -> Decision:
        scope = current.get() or self.root
        while (decision := self.decided(pause)) is None:
            await self.wait_for_answer(scope, self.standing(pause))
        return decision

    def refuse(self, pause_id: str, why: str) -> None:
        """Takes an answer out of the inbox unrecorded, so that its question is put again."""
        self.log.append("value", refusal_key(pause_id), {"value": why, "command": pause_id})

    def standing(self, pause: Pause) -> Pause:
        """Returns the pause as it is put now. It has a new id for each refused answer, since an id is answered once."""
        asked = pause
        while why := self.recorded.values.get(refusal_key(asked.id)):
            again = self.pause(pause.kind, pause.step, pause.name, "", refusal_key(asked.id))
            asked = replace(pause, id=again.id, reason=f"{pause.reason}\n{why}")
        return asked

    def reopen(self, keys: Sequence[str]) -> None:
        """Has these failed steps tried again when the code next asks for them."""
        if keys:
            self.log.append("reopen", "", {"reopens": list(keys)})

    async def _wait_for_answer(self, scope: Scope, pause: Pause) -> None:
        await self.waits.for_person(scope, [pause])

    def _halt(self, ending: Ending) -> None:
        if self.ending is None or (ending.status == "cancelled" and self.ending.status != "completed"):
            self.ending = ending
        elif ending.spares == "nothing":
            self.ending = replace(self.ending, spares="nothing")
        self._over.set()
        for child in self.children:
            child.halt(self.ending.passed_on() if ending.spares != "nothing" else ending)

    async def _main(self, main: Callable[[], Awaitable[Any]]) -> None:
        with self.root:
            try:
                if self.ending:
                    return
                output = await main()
                while any(scope.is_effect for scope in self.root.descendants()):  # in a task left behind
                    await linger()
                if self.root.unmatched:
                    await self._matcher.finish(self.root)
                self.halt(Ending("completed", output=output))
            except asyncio.CancelledError:
                self._halt(INTERRUPTED)
            except (Exception, SystemExit) as error:
                self.halt(Ending("failed", error=error))

    def _needs_matching(self, parent: Scope) -> bool:
        if self.recorded.aliases:
            return True
        if parent.parent is None:
            return bool(parent.unmatched or parent.dismissed)
        is_dismissed = parent.dismissed or any(above.dismissed for above in parent.ancestors())
        return bool(is_dismissed) or any(above.unmatched for above in parent.reach())

    async def _match(self, step: CodeStep, parent: Scope) -> EndEvent | None:
        """Returns the event that ends a new effect, if a person settles it without its being done."""
        with Scope(self, parent, step.key, True) as scope:
            try:
                await self.waits.for_start(scope)
                if self.ending and not self._is_spared(scope):
                    await self.end(self.ending)
                outcome = await self._matcher.clear(step, scope)
            except asyncio.CancelledError as cancellation:
                await self.recovery.give_up(step, scope, cancellation)
                raise
            if outcome:
                data: Any = {"name": step.name, **outcome.data}
                return cast("EndEvent", await self.log.commit(outcome.kind, step.key, data))
        parent.unmatched.pop(step.key, None)
        parent.dismissed.pop(step.key, None)
        return None

    async def _confirm(self, step: CodeStep, record: StepRecord, parent: Scope) -> None:
        """Has a person confirm an answer inside a sub-agent or a finished step, where it cannot be asked for again."""
        asked = record.first
        is_plain = parent.newest < asked.seq and next(iter(parent.order.values()), asked.seq) >= asked.seq
        if is_plain and parent.parent is None and "skips" not in asked.data:
            return
        with Scope(self, parent, step.key) as scope:
            if not await step.holds_answer(record):
                return
            await self.waits.for_turn(scope, asked.seq)
            if not (change := change_since(asked, scope)):
                return
            reason = (
                f"A person was asked a question in {step.name}, and since then {change}. "
                "Approve if the answer holds for that too."
            )
            about = [each.first.seq for each in parent.passed[: scope.arrival] if each.first.seq > asked.seq]
            decision = await self.ask(self.pause("hold", step.key, step.name, reason, (change, about)))
        if decision.choice == "reject":
            parent.order.pop(step.key, None)
            raise StepFailed(f"The answer given in {step.name} no longer holds. {decision.note}".strip())

    async def _conclude(self, step: Step, scope: Scope) -> Outcome:
        if not scope.may_start():
            await self.waits.for_start(scope)
        if step.key in self.recorded.tentative:
            self.reopen([step.key])
        tries = 0
        while True:
            if record := self.recorded.steps.get(step.key):
                if record.is_open and (record.unknown or not step.repeatable):
                    if settled := await self.recovery.settle(step, record, scope, tries):
                        return settled
                    tries += 1
                if record.retry_at:
                    await asyncio.sleep(record.retry_at - time.time())
                await scope.next_try()
            plan = await step.begin()
            if isinstance(plan, Outcome):
                return plan
            if self.before_effect and scope.is_effect:
                await self.before_effect()
            outcome = await self._attempt(step, plan, scope)
            if outcome and "retry_at" in outcome.data and not scope.is_cut_off:
                await self.log.commit(outcome.kind, step.key, outcome.data)
            elif outcome:
                if scope.unmatched and outcome.kind != "step.failed" and not scope.is_cut_off:
                    await self._matcher.finish(scope)
                return outcome

    async def _attempt(self, step: Step, plan: Plan, scope: Scope) -> Outcome | None:
        if self.ending and not self._is_spared(scope):
            await self.end(self.ending)
        scope.acting = True
        parent = scope.parent
        began: Any = {**plan.data}  # with the keys that every kind of beginning has
        if parent and (parent.order or parent.parent):
            began |= skipped_results(scope)
        if parent and parent.has_returned:
            began["after"] = True
        try:
            if scope.is_effect:
                scope.is_once = not step.repeatable
                began |= {"effect": step.effect, "once": scope.is_once}
                if step.reconciler:
                    began["timeout"] = step.reconciler.timeout
                started = await self.log.commit(plan.kind, step.key, began, fsync=True)
                if self.ending and self.ending.spares == "nothing":  # that commit brought a cancel
                    await self.end(self.ending)
                if began.get("timeout") and time.time() > started.time + began["timeout"]:
                    return None  # this process stood still meanwhile, and another may have taken its place
            else:
                self.log.append(plan.kind, step.key, began)
            return await plan.work()
        except JournalError as error:
            await self.end(Ending("failed", error=error))
        finally:
            scope.acting = False

    def decided(self, pause: Pause) -> Decision | None:
        asked = self.standing(pause)
        if (command := self.log.inbox.get(asked.id)) and "sealed" not in command.data:
            decision = Decision(**command.data).to_data()
            data: PauseDecidedData = {"decision": decision, "kind": pause.kind, "command": command.id}
            self.log.append("pause.decided", pause.step, data)
        return self.recorded.decisions.get(asked.id) or self.recorded.decisions.get(pause.id)

    def _read_mail(self) -> None:
        for command in list(self.log.inbox.values()):
            if command.kind == "cancel":
                self.halt(
                    Ending(
                        "cancelled", command.data["reason"], command.data.get("cause", ""), spares="nothing"
                    )
                )
            elif command.kind == "decision":
                self.waits.wake(command.id)

    def _is_spared(self, scope: Scope) -> bool:
        """Tells whether a step may start although the run is ending.

        An effect that is left to finish through an interruption may still run the steps that it is made of.
        """
        assert self.ending is not None
        is_gentle = self.ending.cause == INTERRUPTED.cause and self.ending.spares != "nothing"
        return is_gentle and any(above.acting and above.is_once for above in scope.ancestors())

    def _spares_a_step(self) -> bool:
        assert self.ending is not None
        spares = self.ending.spares
        return spares != "nothing" and any(
            scope.acting and (scope.is_effect or spares == "steps") and not scope.is_blocked()
            for scope in self.root.descendants()
        )


def _paused(pauses: list[Pause]) -> Ending:
    distinct = list({pause.id: pause for pause in pauses}.values())
    return Ending("paused", " ".join(pause.reason for pause in distinct), pauses=distinct)
