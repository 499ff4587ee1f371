"""This module writes a run's handoff document, and compacts a thread between its turns.

Each is a small run of its own, so that its model call is journalled and its cost is known.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from kajitori.context.budget import ContextBudget
from kajitori.context.engine import ContextEngine
from kajitori.context.handoff import Handoff
from kajitori.context.projection import Projection
from kajitori.context.recorder import Recorder
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.events import Event
from kajitori.core.labels import Label, representatives
from kajitori.core.model import Model
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.durable.keys import fitting_key
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Program, RunInput, RunOptions, to_models
from kajitori.runtime.run import Run, RunState
from kajitori.runtime.runtime import Runtime

T = TypeVar("T")


class _Summary(Program[T]):
    def __init__(self, name: str, output: Any, engine: ContextEngine, models: list[Model]) -> None:
        super().__init__(name, Budget(), "read", models)
        self.codec, self._engine = Codec(output, f"The output of {name}"), engine

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> tuple[RunInput, RunOptions]:
        async def data(user: str) -> dict[str, Any]:
            return {"arguments": {}, "digest": True}

        return RunInput(self._origin, data), kwargs

    def _context_budget(self, attempt: Attempt, events: Iterable[Event]) -> tuple[ContextBudget, Recorder]:
        projection = Projection(events)
        projection.close_calls()
        context_budget = ContextBudget(
            self._engine, projection, attempt.log, attempt.models, attempt.meter.reserve_and_ask
        )
        return context_budget, Recorder(attempt.log, fitting_key("s"), set())


class Compaction(_Summary[str]):
    """This is a turn in which nothing is said. Its output is the summary, which is empty if there was nothing to do."""

    def __init__(self, engine: ContextEngine, models: list[Model]) -> None:
        super().__init__("compact", str, engine, models)

    async def execute(self, attempt: Attempt) -> str:
        context_budget, recorder = self._context_budget(
            attempt, (*await attempt.earlier.events(), *attempt.log.events)
        )
        attempt.log.fold(context_budget.projection.apply)
        done = await context_budget.compact(recorder, 0, "the user asked for it", needs_model=True)
        return str(context_budget.projection.summary["summary"]) if done else ""


class _HandoffWriter(_Summary[Handoff]):
    def __init__(self, source: RunState, events: list[Event], models: list[Model]) -> None:
        super().__init__("handoff", Handoff, ContextEngine(), models)
        self._source, self._events = source, events

    async def execute(self, attempt: Attempt) -> Any:
        context_budget, recorder = self._context_budget(attempt, self._events)
        parts = context_budget.projection.parts
        data = await context_budget.digest(recorder, parts, needs_model=True)
        await attempt.log.commit("summary", recorder.key, {"model": data["model"], "usage": data["usage"]})
        said = context_budget.own_words(recorder, [part for part in parts if not part.pin])
        for part in [part for part in parts if part.kind != "log"]:
            if part.pin and part.trust == "trusted" and part.state == "clipped":
                said.append(part.message.text)  # as much of it as the run's own model was given
            elif part.pin:
                said += part.said or ([part.message.text] if part.trust == "trusted" else [])
        source = self._source
        labels = [Label.from_data(label) for label in representatives(source.labels)]
        return self.codec.encode(
            Handoff(**data["fields"], run_id=source.created.run_id, said=said, labels=labels)
        )


async def hand_off(runtime: Runtime, run_id: str, options: RunOptions) -> Run[Handoff]:
    journal = runtime.journal
    events = await journal.events(run_id)
    source = RunState(events)
    if "message" not in events[0].data:
        raise UsageError(f"Run {run_id} has no conversation of its own. Name an agent's run.")
    if not source.started:
        raise KajitoriError(f"Run {run_id} has not started, so there is nothing to hand off.")
    history = await journal.earlier_turns(source.started.get("previous"))
    models = to_models(options.get("model") or source.started["models"])
    # With a parent, it is exported and deleted together with its source.
    writer = _HandoffWriter(source, [*history, *events], models).with_origin(parent=run_id)
    return await runtime.run(writer, **{**options, "user": source.created.data["user"]})
