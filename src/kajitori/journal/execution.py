"""One execution of a run: performs each step at most once, and ends when the code does or cannot go on."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from kajitori.core.errors import JournalError
from kajitori.core.events import Decision, Event, EventKind, Pause, PauseKind
from kajitori.core.threads import settle
from kajitori.core.tools import Effect
from kajitori.journal.log import Log
from kajitori.journal.recorded import Recorded, StepRecord
from kajitori.journal.scope import Scope, current
from kajitori.journal.waits import Waits

_GRACE = 5.0  # seconds for cancelled code to clean up


class Outcome(NamedTuple):
    """The event that ends a step."""

    kind: EventKind
    data: dict[str, Any]


class Plan(NamedTuple):
    """The event that begins a step, and its work. Work that returns None has left its outcome unknown."""

    kind: EventKind
    data: dict[str, Any]
    work: Callable[[], Awaitable[Outcome | None]]


class Step(Protocol):
    """A model call, a tool call, a sub-agent or a user's step."""

    key: str
    effect: Effect
    repeatable: bool

    async def begin(self) -> Plan | Outcome:
        """Everything short of the work itself. An outcome means that the step was refused."""

    def settle(self, decision: Decision) -> Outcome:
        """The outcome when a person says `happened` or `failed`. Raises `ValueError` for an unfit result."""


@dataclass(frozen=True, slots=True)
class Ending:
    status: Literal["completed", "failed", "paused", "stopped", "cancelled"]
    reason: str = ""
    cause: str = ""
    output: Any = None
    error: BaseException | None = None
    pauses: Sequence[Pause] = ()
    spares: Literal["steps", "effects", "nothing"] = "effects"  # which work under way is left to finish

    def passed_on(self) -> Ending:
        """The ending of the sub-agents that are at work."""
        if self.status in ("cancelled", "stopped"):
            return self
        return STOPPED_BY_PARENT


INTERRUPTED = Ending("stopped", "It was interrupted.", "interrupted", spares="nothing")
STOPPED_BY_PARENT = Ending("stopped", "The run that started it has ended.", "parent")


class Execution:
    def __init__(self, log: Log, recorded: Recorded | None = None) -> None:
        self.log = log
        self.recorded = recorded or Recorded(log.events)
        if recorded is None:
            log.fold(self.recorded.apply, but=["gate.decided"])
        log.on_mail = self._read_mail
        self.waits = Waits(lambda pauses: self.halt(_paused(pauses)))
        self.root = Scope(self, None, "")
        self.ending: Ending | None = None
        self.children: set[Execution] = set()
        self.loop = asyncio.get_running_loop()
        # Asked before a user's step runs, with its key, name and effect. It returns the reason for a refusal.
        self.admit: Callable[[str, str, Effect, dict[str, Any]], Awaitable[str | None]] | None = None
        # Errors that a step raised and that, if they end the run, resuming should not simply raise again.
        self.reopenable: list[tuple[str, Callable[[BaseException], bool]]] = []
        self._over = asyncio.Event()
        self._read_mail()

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        """Run `main` as the root task. Cancelling this ends the execution as interrupted."""
        root = asyncio.create_task(self._main(main))
        try:
            await self._over.wait()
            while self._spares_a_step():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.halt(INTERRUPTED)
        self.waits.close()
        tasks = {root, *(scope.task for scope in self.root.descendants() if scope.task)}
        if unfinished := [task for task in tasks if task.cancel()]:
            await asyncio.wait(unfinished, timeout=_GRACE)
        assert self.ending is not None
        return self.ending

    def halt(self, ending: Ending) -> None:
        """Refuse further steps and wind down. The first ending stands, except that a cancel overrides it."""
        if self.ending is None or (ending.status == "cancelled" and self.ending.status != "completed"):
            self.ending = ending
        elif ending.spares == "nothing":
            self.ending = replace(self.ending, spares="nothing")
        self._over.set()
        for child in self.children:
            child.halt(self.ending.passed_on() if ending.spares != "nothing" else ending)

    def cut_off(self, scope: Scope, doubts: Sequence[Pause]) -> None:
        """A timeout or the user's code has given up on an effect, and might now try it again.

        The steps around it stay unfinished, so that resuming leads back to it with a person's answer.
        """
        if doubts:
            for above in scope.ancestors():
                above.is_cut_off = True
            self.halt(_paused(list(doubts)))

    async def end(self, ending: Ending) -> NoReturn:
        """Halt from inside. Not an exception, because user code on the way up could catch one."""
        self.halt(ending)
        scope = current.get()
        assert scope is not None
        while True:
            await self.waits.for_person(scope, ())

    def scope(self, name: str) -> Scope:
        """A place for the steps of code that is not itself a step, such as a hook."""
        parent = current.get() or self.root
        return Scope(self, parent, parent.path(name))

    async def perform(self, step: Step) -> Event:
        """The event that ended the step, in this execution or in an earlier one."""
        parent = current.get() or self.root
        record = self.recorded.steps.get(step.key)
        parent.unmatched.pop(step.key, None)
        with Scope(self, parent, step.key, step.effect != "read") as scope:
            if self.ending:
                await self.end(self.ending)
            if record and record.ended:
                await self.waits.for_result(scope)
                return record.ended
            try:
                outcome = await self._conclude(step, scope)
            except asyncio.CancelledError:
                if (record := self.recorded.steps.get(step.key)) and record.unknown:
                    self.cut_off(scope, self._undecided([record]))
                raise
            if scope.is_cut_off and self.ending:
                await self.end(self.ending)
            return await self.log.commit(outcome.kind, step.key, outcome.data)

    def pause(self, kind: PauseKind, key: str, name: str, reason: str, about: object, **rest: Any) -> Pause:
        """The same question has the same id in every execution. `about` is what an answer is bound to."""
        question = f"{self.log.run_id} {kind} {key} {about}".encode(errors="replace")
        pause_id = "p" + blake2b(question, digest_size=8, key=self.recorded.seed).hexdigest()
        return Pause(pause_id, self.log.run_id, kind, key, name, reason, **rest)

    def unknown_outcomes(self, *, innermost: bool = False) -> list[Pause]:
        """The effects that began and never finished, and that nobody has spoken for."""
        steps, inside = self.recorded.steps, self.recorded.inside
        return self._undecided([steps[key] for key in steps if not (innermost and key in inside)])

    async def record_afterwards(self, kind: EventKind, reason: str, cause: str = "", **more: Any) -> None:
        """End a run that nothing is executing, with the effects that it has left unknown."""
        pauses = [asdict(pause) for pause in self.unknown_outcomes()]
        data = {"reason": reason, "cause": cause, "pauses": pauses, **more, "afterwards": True}
        await self.log.commit(kind, "", data)

    def _undecided(self, records: list[StepRecord]) -> list[Pause]:
        pauses = [self._unknown(record) for record in records if record.unknown]
        return [pause for pause in pauses if self.decided(pause) is None]

    async def ask(self, pause: Pause) -> Decision:
        scope = current.get() or self.root
        while (decision := self.decided(pause)) is None:
            await self.waits.for_person(scope, [pause])
        return decision

    async def _main(self, main: Callable[[], Awaitable[Any]]) -> None:
        with self.root:
            try:
                if self.ending:
                    return
                output = await main()
                while any(scope.is_effect for scope in self.root.descendants()):  # in a task left behind
                    await self._linger()
                await self._check_matched([self.root])
                self.halt(Ending("completed", output=output))
            except asyncio.CancelledError:
                self.halt(INTERRUPTED)
            except (Exception, SystemExit) as error:
                self.halt(Ending("failed", error=error))

    async def _linger(self) -> None:
        later = self.loop.create_future()  # not `sleep`, which would count as the run being busy
        self.loop.call_later(0.01, settle, later)
        await later

    async def _conclude(self, step: Step, scope: Scope) -> Outcome:
        await self.waits.for_start(scope)
        if scope.is_effect:
            await self._check_matched(scope.ancestors())
        while True:
            record = self.recorded.steps.get(step.key)
            if record and record.started and (record.unknown or not step.repeatable):
                if settled := await self._consult(step, record):
                    return settled
                scope.rewind()
            plan = await step.begin()
            if isinstance(plan, Outcome):
                return plan
            if outcome := await self._attempt(step, plan, scope):
                if scope.unmatched and outcome.kind != "step.failed" and not scope.is_cut_off:
                    await self._check_matched([scope])
                return outcome

    async def _attempt(self, step: Step, plan: Plan, scope: Scope) -> Outcome | None:
        if self.ending:
            await self.end(self.ending)
        scope.acting = True
        try:
            if scope.is_effect:
                began = {**plan.data, "effect": step.effect, "once": not step.repeatable}
                await self.log.commit(plan.kind, step.key, began, fsync=True)
                if self.ending and self.ending.spares == "nothing":  # that commit brought a cancel
                    await self.end(self.ending)
            else:
                self.log.append(plan.kind, step.key, plan.data)
            return await plan.work()
        except JournalError as error:
            await self.end(Ending("failed", error=error))
        finally:
            scope.acting = False

    async def _consult(self, step: Step, record: StepRecord) -> Outcome | None:
        """Ask a person what became of an effect. None means that they want it done again."""
        pause = self._unknown(record)
        while (decision := await self.ask(pause)).choice != "retry":
            try:
                return step.settle(decision)
            except ValueError as error:
                reason = f"The result that was given does not fit: {error}"
                pause = self.pause(
                    pause.kind, step.key, pause.name, reason, pause.id, arguments=pause.arguments
                )
        return None

    def _unknown(self, record: StepRecord) -> Pause:
        started = record.started
        assert started is not None
        reason = f"{record.name} began and did not finish, so it may or may not have happened."
        if started.step in self.recorded.inside:
            reason += (
                " It has steps or sub-agents inside: `retry` goes on with those and repeats only its other code."
                " If that code has no effect, declare it idempotent."
            )
        arguments = started.data.get("arguments", {})
        return self.pause(
            "unknown_outcome", started.step, record.name, reason, started.seq, arguments=arguments
        )

    async def _check_matched(self, around: Iterable[Scope]) -> None:
        """Before a new effect, and before finishing: the code must have asked for every recorded effect."""
        for above in around:
            while above.unmatched:
                key = next(iter(above.unmatched))
                record = self.recorded.steps[key]
                reason = (
                    f"The journal has the effect {record.name} ({key}), which the code no longer asks for. "
                    "Put the code back, or say `happened` to go on without it."
                )
                arguments = record.started.data.get("arguments", {}) if record.started else {}
                await self.ask(self.pause("diverged", key, record.name, reason, "", arguments=arguments))
                above.unmatched.pop(key, None)
                above.order.pop(key, None)

    def decided(self, pause: Pause) -> Decision | None:
        if command := self.log.inbox.get(pause.id):
            decision = Decision(**command.data)
            self.log.append(
                "pause.decided", pause.step, {"decision": asdict(decision), "command": command.id}
            )
        return self.recorded.decisions.get(pause.id)

    def _read_mail(self) -> None:
        for command in list(self.log.inbox.values()):
            if command.kind == "cancel":
                self.halt(Ending("cancelled", command.data["reason"], spares="nothing"))
            elif command.kind == "decision":
                self.waits.wake(command.id)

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
