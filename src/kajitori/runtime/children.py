"""An agent or workflow that is run from inside another run is a run of its own, and a step of its parent."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from kajitori.control.provenance import is_effect
from kajitori.core.errors import RunFailed, RunNotFound, UsageError
from kajitori.core.events import Decision
from kajitori.core.labels import Label, kind_of, representatives
from kajitori.core.usage import Budget
from kajitori.durable.arguments import fingerprint
from kajitori.durable.execution import INTERRUPTED, Outcome, Plan
from kajitori.durable.recovery import Reconciler
from kajitori.durable.scope import Scope, current
from kajitori.durable.step_index import StepIndex, StepRecord, is_question
from kajitori.runtime import opening
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Program, RunInput, RunOptions, overrides_in
from kajitori.runtime.run import Run, RunState, load

if TYPE_CHECKING:
    from kajitori.events import ChildFinishedData, LabelJson

T = TypeVar("T")
MAX_DEPTH = 16
_ORDINARY = kind_of(Label("").to_data())


def labels_of_children(recorded: StepIndex, key: str) -> list[LabelJson]:
    """Returns what the steps and sub-agents inside this step have read: a label of each kind that is not ordinary."""
    if key not in recorded.inside:
        return []
    found: list[LabelJson] = []
    for inner, record in recorded.inside[key].items():
        if record.ended:
            found += record.ended.data.get("labels", ())
        found += labels_of_children(recorded, inner)
    return list({kind_of(label): label for label in found if kind_of(label) != _ORDINARY}.values())


async def run_child(parent: Attempt, program: Program[T], given: RunInput, options: RunOptions) -> Run[T]:
    """Runs a program as a step of the run that the calling code is part of."""
    user, thread = options.get("user") or parent.user, options.get("thread")
    if thread and any((above.user, above.thread) == (user, thread) for above in parent.line):
        raise UsageError(
            f"{program.name} would wait for ever for its turn on thread {thread!r}. Give it another."
        )
    options = {"deps": parent.deps, **options, "user": user}
    opening.check_new(program, options, parent)
    return await ChildStep(parent, program, given, options).result()


class ChildStep:
    """This step is entered again freely, because the child's own journal guards its effects."""

    kind: Literal["step", "child"] = "child"
    repeatable = True
    reconciler: Reconciler | None = None

    def __init__(self, parent: Attempt, program: Program[Any], given: RunInput, options: RunOptions) -> None:
        self.name, self.effect = program.name, program.effect
        if len(parent.line) >= MAX_DEPTH:
            raise UsageError(
                f"Runs may nest {MAX_DEPTH} deep, and {self.name} would go deeper. Does it call itself?"
            )
        scope = current.get()
        assert scope is not None
        self.parent, self._program, self._given, self._options = parent, program, given, options
        identity = options.get("id"), given.identity, options["user"], options.get("thread")
        self.key = scope.key_for(self.name, fingerprint(self.name, identity))
        self.execution = scope.execution
        self.arguments: dict[str, Any] = {}
        self.error: BaseException | None = None

    @property
    def run_id(self) -> str:
        return blake2b(f"{self.parent.log.run_id}/{self.key}".encode(), digest_size=8).hexdigest()

    async def result(self) -> Run[Any]:
        scope, key = current.get() or self.execution.root, self.key
        ended: Mapping[str, Any] = (await self.execution.call(self)).data  # a step's, if it was given up
        if "cancelled" in ended:
            self.execution.failures.add(self.key, timeout := TimeoutError(f"{self.name} was cancelled."))
            raise timeout
        if "unknown" in ended:
            return cast(Run[Any], ended["result"])
        with self.execution.waits.handing_over(Scope(self.execution, scope, self.key)):
            try:
                run = await load(self.parent.journal, ended["run"], self._program.codec, upto=ended["seq"])
            except asyncio.CancelledError:
                scope.give_back(key)
                raise
        failure = RunFailed(run) if run.status == "failed" else None
        if run.status in ("failed", "stopped"):
            self.execution.failures.add(self.key, failure, run.id)
        if failure:
            raise failure from self.error
        return run

    async def holds_answer(self, record: StepRecord) -> bool:
        journal, run_id = self.parent.journal, record.first.data.get("run", "")
        try:
            tree = [run_id, *(row.id for row in await journal.descendants(run_id))]
        except RunNotFound:  # its parent died before it was recorded
            return False
        steps = [step for each in tree for step in StepIndex(await journal.events(each)).steps.values()]
        return any(map(is_question, steps))

    async def begin(self) -> Plan:
        return Plan("child.started", {"name": self.name, "run": self.run_id}, self._work)

    def settle(self, decision: Decision) -> Outcome:
        """Refuses, since it is asked only about the look-alike of a dropped effect that cannot stand for it."""
        raise ValueError(
            f"{self.name} has no run to show. Say `retry` to run it, or take it out of the code."
        )

    async def _work(self) -> Outcome:
        parent, above = self.parent, self.execution
        while True:
            run = await self.drive(self.run_id)
            if above.ending:
                await above.end(above.ending)
            if run.status != "paused":
                break
            scope = current.get()
            assert scope is not None
            await above.waits.for_person(scope, run.pauses)
        seq = await parent.journal.last_seq(await parent.journal.row(run.id))
        labels = representatives(
            replace(each, trust="trusted") if self._program.clears_labels else each for each in run.labels
        )
        data: ChildFinishedData = {"run": run.id, "seq": seq, "status": run.status, "labels": labels}
        if self.effect != "read":
            events = await parent.journal.events(run.id)
            if any(map(is_effect, events)):
                data["acted"] = True
            data["clean"] = not any(record.effects for record in StepIndex(events).steps.values())
        return Outcome("child.finished", data)

    async def drive(self, run_id: str) -> Run[Any]:
        above = self.execution
        child = await self._open(run_id)
        if child is None:
            return await load(self.parent.journal, run_id)  # it ended just before its parent crashed
        if isinstance(child, Run):
            return child  # another worker has executed it
        child.log.listeners.append(self.parent.log.tell)
        above.children.add(child.execution)
        if above.ending:
            child.execution.halt(above.ending.passed_on())
        task = asyncio.create_task(child.drive())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            child.execution.halt(INTERRUPTED)
            await asyncio.gather(task, return_exceptions=True)
            scope = current.get()
            assert scope is not None
            if not child.is_replay:
                left = await load(self.parent.journal, run_id)
                above.cut_off(scope, [pause for pause in left.pauses if pause.kind == "unknown_outcome"])
            raise
        except RunFailed as failure:
            self.error = failure.__cause__
            run: Run[Any] = failure.run
            return run
        finally:
            above.children.discard(child.execution)
            child.log.release()

    async def _open(self, run_id: str) -> Attempt | Run[Any] | None:
        """Returns an attempt to drive, or the run if another worker has executed it, or None if it is final."""
        parent, program, runtime = self.parent, self._program, self.parent.runtime
        if parent.is_replay:
            return await parent.open_below(program, run_id, self._options.get("deps"))
        options = await self._with_more_budget(run_id)
        return (
            await runtime.dispatcher.run_child(parent, program, run_id, self._given, options)
            or await opening.create(runtime, program, run_id, self._given, self._options, parent)
            or await opening.take_over(runtime, program, run_id, options, parent)
        )

    async def _with_more_budget(self, run_id: str) -> RunOptions:
        """Lets a limit that a resume has named also lift a sub-agent that had stopped at that limit of its own."""
        options = self._options
        named: Mapping[str, Any] = self.parent.line[-1].state.started.get("overrides", {}).get("budget", {})
        if not named:
            return options
        try:
            state = RunState(await self.parent.journal.events(run_id))
        except RunNotFound:
            return options
        limit, own = state.ended.get("cause", ""), overrides_in(options).get("budget", {})
        if state.status == "stopped" and limit in named:
            had = getattr(self._program.budget.changed(own), limit)
            own = {**own, limit: None if had is None or named[limit] is None else max(had, named[limit])}
        return {**options, "budget": Budget(**own)} if own else options
