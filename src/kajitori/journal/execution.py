"""One execution of a run: performs each step at most once, and ends when the code does or cannot go on."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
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
    abrupt: bool = False  # effects under way are cut off, where otherwise they would be left to finish

    def passed_on(self) -> Ending:
        """The ending of the sub-agents that are at work."""
        if self.status in ("cancelled", "stopped"):
            return self
        return Ending("stopped", "The run that started it has ended.", "parent")


INTERRUPTED = Ending("stopped", "It was interrupted.", "interrupted", abrupt=True)


class Execution:
    def __init__(self, log: Log, recorded: Recorded | None = None) -> None:
        self.log = log
        self.recorded = recorded or Recorded(log.events)
        if recorded is None:
            log.folds.append(self.recorded.apply)
        log.on_mail = self._read_mail
        self.waits = Waits(lambda pauses: self.halt(_paused(pauses)))
        self.root = Scope(self, None, "")
        self.ending: Ending | None = None
        self.children: set[Execution] = set()
        self.loop = asyncio.get_running_loop()
        # Asked before a user's step runs, with its key, name and effect. It returns the reason for a refusal.
        self.admit: Callable[[str, str, Effect, dict[str, Any]], Awaitable[str | None]] | None = None
        self._over = asyncio.Event()
        self._abandoned: list[Pause] = []
        self._read_mail()

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        """Run `main` as the root task. Cancelling this ends the execution as interrupted."""
        root = asyncio.create_task(self._main(main))
        try:
            await self._over.wait()
            while self.ending and not self.ending.abrupt and self._is_acting():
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
            self._over.set()
            for child in self.children:
                child.halt(ending.passed_on())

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
                self._note_abandoned(step.key)
                raise
            return await self.log.commit(outcome.kind, step.key, outcome.data)

    def pause(self, kind: PauseKind, key: str, name: str, reason: str, about: object, **rest: Any) -> Pause:
        """The same question has the same id in every execution. `about` is what an answer is bound to."""
        question = f"{self.log.run_id} {kind} {key} {about}".encode(errors="replace")
        pause_id = "p" + blake2b(question, digest_size=8, key=self.recorded.seed).hexdigest()
        return Pause(pause_id, self.log.run_id, kind, key, name, reason, **rest)

    def unknown_outcomes(self) -> list[Pause]:
        """The effects that began and never finished, and that nobody has spoken for."""
        pauses = [self._unknown(record) for record in self.recorded.steps.values() if record.unknown]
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
                await self._check_in(self.root, [self.root])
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
            await self._check_in(scope, list(scope.ancestors()))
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
                if scope.unmatched and outcome.kind != "step.failed":
                    await self._check_in(scope, [scope])
                return outcome

    async def _attempt(self, step: Step, plan: Plan, scope: Scope) -> Outcome | None:
        if self.ending:
            await self.end(self.ending)
        if not scope.is_effect:
            self.log.append(plan.kind, step.key, plan.data)
            return await plan.work()
        scope.acting = True
        try:
            began = {**plan.data, "effect": step.effect, "once": not step.repeatable}
            await self.log.commit(plan.kind, step.key, began, fsync=True)
            if self.ending and self.ending.abrupt:  # that commit brought a cancel
                await self.end(self.ending)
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
        arguments = started.data.get("arguments", {})
        return self.pause(
            "unknown_outcome", started.step, record.name, reason, started.seq, arguments=arguments
        )

    async def _check_in(self, scope: Scope, around: list[Scope]) -> None:
        """Before a new effect, and before finishing: nothing that was done may be unaccounted for."""
        while doubts := [pause for pause in self._abandoned if pause.step != scope.key]:
            await self.waits.for_person(scope, doubts)
            self._abandoned = [pause for pause in self._abandoned if self.decided(pause) is None]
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

    def _note_abandoned(self, key: str) -> None:
        """User code gave up on an effect (`wait_for`, a `TaskGroup`), and might now try it again."""
        record = self.recorded.steps.get(key)
        if self.ending is None and record and record.unknown:
            pause = self._unknown(record)
            if self.decided(pause) is None:
                self._abandoned.append(pause)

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
                self.halt(Ending("cancelled", command.data["reason"], abrupt=True))
            elif command.kind == "decision":
                self.waits.wake(command.id)

    def _is_acting(self) -> bool:
        return any(scope.acting and not scope.is_blocked() for scope in self.root.descendants())


def _paused(pauses: list[Pause]) -> Ending:
    distinct = list({pause.id: pause for pause in pauses}.values())
    return Ending("paused", " ".join(pause.reason for pause in distinct), pauses=distinct)
