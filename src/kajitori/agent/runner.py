"""Drives one execution of an agent or a workflow, from taking its turn to recording how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from kajitori.agent import commands
from kajitori.agent.admission import refusal
from kajitori.agent.run import Run, RunState, usage_below
from kajitori.control.gate import Action
from kajitori.core.errors import JournalError, KajitoriError, RunFailed, UsageError
from kajitori.core.events import Event, EventKind
from kajitori.core.labels import representatives
from kajitori.core.model import Model
from kajitori.core.text import shorten
from kajitori.core.tools import Effect
from kajitori.core.usage import Budget, Usage
from kajitori.journal.execution import INTERRUPTED, Ending, Execution
from kajitori.journal.log import Log
from kajitori.journal.scope import current
from kajitori.journal.store import Store

if TYPE_CHECKING:
    from kajitori.agent.runnable import Runnable

OnEvent = Callable[[Event], object]
_ENDS: dict[str, EventKind] = {
    "completed": "run.completed",
    "failed": "run.failed",
    "paused": "run.paused",
    "stopped": "run.stopped",
    "cancelled": "run.cancelled",
}
_runners: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()


def enclosing() -> Runner | None:
    """The runner of the run that the calling code is part of."""
    scope = current.get()
    return _runners.get(id(scope.execution)) if scope else None


class Runner:
    """`overrides` is what this execution was asked to change: the model, the settings or the budget."""

    is_replay = False

    def __init__(
        self,
        store: Store,
        log: Log,
        program: Runnable[Any],
        *,
        overrides: dict[str, Any],
        models: list[Model] | None = None,
        deps: Any = None,
        parent: Runner | None = None,
    ) -> None:
        self.store, self.log, self.program, self.deps, self.parent = store, log, program, deps, parent
        self.line: list[Runner] = [self, *(parent.line if parent else ())]
        self.state = RunState(log.events)
        self.state.overrides.update(overrides)
        self.user: str = self.state.created.data["user"]
        self.thread: str | None = self.state.created.data.get("thread")
        self.budget = Budget(**given) if (given := self.state.overrides.get("budget")) else program.budget
        self.models = models or program._models(self.state, parent)
        self.history: list[Event] = []
        self.below = Usage()
        self.watchers = 0  # listeners that want the model's words as they come
        self.noticed: set[str] = set()
        self.after: list[Callable[[Run[Any]], Any]] = []
        self.failed_children: list[tuple[str, RunFailed]] = []
        self._install(self._make_execution())
        self._overrides = overrides
        self._asking = 0
        log.folds.append(self._count)

    def _install(self, execution: Execution) -> None:
        self.execution = execution
        execution.admit = self._admit
        _runners[id(execution)] = self

    def _make_execution(self) -> Execution:
        return Execution(self.log)

    @property
    def usage(self) -> Usage:
        return self.state.usage + self.below

    @property
    def streams(self) -> bool:
        return any(runner.watchers for runner in self.line)

    def watch(self, listener: OnEvent) -> None:
        self.watchers += 1
        self.log.listeners.append(listener)

    async def drive(self) -> Run[Any]:
        """Raises `RunFailed` if the run fails. If this is cancelled, the run is left `stopped`."""
        current.set(None)
        try:
            ending = await self._execute()
            run = await self._record(ending)
        finally:
            self.log.release()
        if ending.status == "cancelled" and not self.is_replay:
            await commands.cancel_descendants(self.store, run.id, ending.reason)
        for hook in self.after:
            await hook(run)
        task = asyncio.current_task()
        if task and task.cancelling():
            raise asyncio.CancelledError
        if ending.status == "failed":
            raise RunFailed(run) from ending.error
        return run

    async def check_budget(self) -> None:
        """Before a model call. Tokens and dollars are known only afterwards, so one call can overshoot."""
        for runner in self.line:
            budget, own, below = runner.budget, runner.state.usage, runner.below
            if budget.steps is not None and own.steps + below.steps + runner._asking >= budget.steps:
                await self._stop_at(runner, "steps")
            if budget.tokens is not None and own.tokens + below.tokens >= budget.tokens:
                await self._stop_at(runner, "tokens")
            if budget.usd is not None and ((usd := runner.usage.usd) is None or usd >= budget.usd):
                await self._stop_at(runner, "usd")

    async def check_tool_budget(self) -> int:
        """How many tool calls may start now: at least one, or the run stops."""
        room = 1 << 30
        for runner in self.line:
            if runner.budget.tool_calls is not None:
                room = min(room, int(runner.budget.tool_calls) - runner.usage.tool_calls)
                if room <= 0:
                    await self._stop_at(runner, "tool_calls")
        return room

    @contextlib.contextmanager
    def reserved_step(self) -> Iterator[None]:
        """Sub-agents that ask at the same moment must not each take the last step."""
        for runner in self.line:
            runner._asking += 1
        try:
            yield
        finally:
            for runner in self.line:
                runner._asking -= 1

    async def _stop_at(self, owner: Runner, limit: str) -> None:
        await self.execution.end(
            owner._out_of(limit) if owner is self else _shared(owner._out_of(limit), owner)
        )

    def _out_of(self, limit: str) -> Ending:
        allowed = getattr(self.budget, limit)
        amount = f"${allowed:g}" if limit == "usd" else f"{allowed:,g} {limit.replace('_', ' ')}"
        if limit == "usd" and self.usage.usd is None:
            return Ending("stopped", f"Its cost is unknown, so its budget of {amount} cannot be kept.", limit)
        return Ending("stopped", f"It has used its budget of {amount}.", limit)

    async def _execute(self) -> Ending:
        started: dict[str, Any] = {
            "budget": asdict(self.budget),
            "models": [model.name for model in self.models],
        }
        try:
            await self._prepare(started)
        except asyncio.CancelledError:
            return INTERRUPTED
        if self.execution.ending:
            return self.execution.ending
        self.log.append("run.started", "", {**started, "overrides": self._overrides})
        timer = None
        if self.budget.seconds is not None:
            out_of_time = self._out_of("seconds")
            if (left := self.budget.seconds - self.state.seconds) <= 0:
                return out_of_time
            timer = self.execution.loop.call_later(left, self.execution.halt, out_of_time)
        try:
            return await self.execution.run(self._main)
        finally:
            if timer:
                timer.cancel()

    async def _main(self) -> Any:
        return self.program._codec.encode(await self.program._main(self))

    async def _prepare(self, started: dict[str, Any]) -> None:
        previous = self.state.started.get("previous")
        if self.state.started:
            self.below = await usage_below(self.store, self.log.run_id)
        elif self.thread and (previous := await self._take_turn()):
            started["previous"] = previous
        self.history = await self.store.earlier_turns(previous)
        if "previous" in started:
            started["labels"] = representatives(RunState(self.history).labels)

    async def _take_turn(self) -> list[Any] | None:
        """Wait for the earlier turns of the thread that are at work, and name the last that took place."""
        earlier = await self.store.turns_before(self.log.run_id)
        for row in earlier:
            while row.status not in ("completed", "cancelled") and self.store.is_owned(row.id):
                if self.execution.ending:
                    return None
                await asyncio.sleep(0.02)
        for row in reversed(await self.store.turns_before(self.log.run_id)):
            if row.status == "paused":
                await commands.supersede(self.store, row.id)
            if any(event.kind == "run.started" for event in await self.store.events(row.id)):
                return [row.id, await self.store.last_seq(row)]
        return None

    async def _record(self, ending: Ending) -> Run[Any]:
        data: dict[str, Any] = {"output": ending.output}
        if ending.status != "completed":
            pauses = {pause.id: pause for pause in (*ending.pauses, *self.execution.unknown_outcomes())}
            reason = self._describe(ending)
            data = {
                "reason": reason,
                "cause": ending.cause,
                "pauses": [asdict(pause) for pause in pauses.values()],
            }
        if reopens := [key for key, error in self.failed_children if _is_due_to(ending.error, error)]:
            data["reopens"] = reopens  # nothing caught it, so resuming tries the sub-agent again
        if ending.status == "cancelled" and "cancel" in self.log.inbox:
            data["command"] = "cancel"
        try:
            await self.log.commit(_ENDS[ending.status], "", data)
        except JournalError as error:
            raise (ending.error if isinstance(ending.error, JournalError) else error) from None
        return self.state.to_run(self.below, self.program._codec)

    @staticmethod
    def _describe(ending: Ending) -> str:
        error = ending.error
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if error is None:
            return ending.reason
        return shorten(
            str(error) if isinstance(error, KajitoriError) else f"{type(error).__name__}: {error}", 2_000
        )

    def _count(self, event: Event) -> None:
        if spent := self.state.apply(event):
            for above in self.line[1:]:
                above.below += spent

    async def _admit(self, key: str, name: str, effect: Effect, arguments: dict[str, Any]) -> str | None:
        action = Action(name, arguments, effect, self.state.labels, chosen_by="code")
        return await refusal(self.execution, self.program._gate, key, action)


def check_priced(models: list[Model], budgets: list[Budget]) -> None:
    if any(budget.usd is not None for budget in budgets):
        for model in models:
            if not model.is_priced():
                raise UsageError(
                    f"The price of {model.name} is unknown, so a budget in dollars cannot be kept. "
                    "Limit tokens instead."
                )


def _shared(ending: Ending, owner: Runner) -> Ending:
    """A budget that ran out above this run stops the run that it belongs to, with all that are under it."""
    owner.execution.halt(ending)
    return replace(ending, cause="parent")


def _is_due_to(error: BaseException | None, cause: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(_is_due_to(inner, cause) for inner in error.exceptions)
    return error is cause
