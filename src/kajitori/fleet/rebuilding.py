"""Makes the runner of a delivered run from the journal, and from the programs that the worker has loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from kajitori.agent.agent import Agent
from kajitori.agent.delegation import capped
from kajitori.agent.meter import check_priced
from kajitori.agent.run import RunState
from kajitori.agent.runnable import Runnable, check_is_last_turn
from kajitori.agent.runner import Runner, observers
from kajitori.agent.spending import share_budget
from kajitori.core.capability import RunContext
from kajitori.core.errors import UsageError
from kajitori.journal.log import Lease, Log
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store

Programs = Mapping[str, Runnable[Any]]


class Lacking(UsageError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"No worker has loaded {name!r}. Start one with the file that defines it, and then resume the run."
        )
        self.name = name


async def check_loaded(store: Store, programs: Programs, row: RunRow) -> None:
    """Raises `Lacking`. A run is matched by its name alone: the entry point that it records is never loaded."""
    for each in await _line(store, row):
        if each.name not in programs:
            raise Lacking(each.name)


async def runner_for(
    store: Store, programs: Programs, row: RunRow, lease: Lease, overrides: dict[str, Any]
) -> Runner:
    await check_is_last_turn(store, row)
    parent = None
    for above in (await _line(store, row))[:-1]:
        parent = await _stand_in(store, programs, above, parent)
    runner = _runner(store, programs, lease, overrides, parent)
    check_priced(runner.models, [above.budget for above in runner.meter.line])
    runner.is_retried = True
    if parent:
        parent.execution.children.add(runner.execution)
        share_budget(runner)
    return runner


async def _stand_in(store: Store, programs: Programs, row: RunRow, parent: Runner | None) -> Runner:
    """For a run above, which is at work elsewhere. It lends its gate, budget and models, and is never driven."""
    runner = _runner(store, programs, Log(row.id, await store.events(row.id)), {}, parent)
    runner.history = await store.earlier_turns(runner.state.started.get("previous"))
    if observers:
        _join_trace(runner)
    if isinstance(runner.program, Agent):
        runner.context = cast(RunContext, object())  # those below only ask whether it has one
    if parent:
        parent.execution.children.add(runner.execution)
    return runner


def _join_trace(stand_in: Runner) -> None:
    """Telemetry places a sub-agent by its parent's reader. This one has caught up, and sends nothing."""
    from kajitori.telemetry.instrumenting import _active
    from kajitori.telemetry.reader import Reader

    log = stand_in.log
    for readers in (each._readers for each in _active):
        above = readers.get(stand_in.parent) if stand_in.parent else None
        reader = readers[stand_in] = Reader(log.run_id, log.events, above, stand_in.store.database.key)
        for event in log.events:
            reader.read(event)


def _runner(
    store: Store, programs: Programs, log: Log, overrides: dict[str, Any], parent: Runner | None
) -> Runner:
    state = RunState(log.events)
    state.override(overrides)
    program = programs[state.created.data["name"]]
    if (tokens := state.created.data.get("cap")) and isinstance(program, Agent):
        program = capped(program, tokens)
    # The only model objects that a sub-agent travels with are its parent's.
    inherits = parent is not None and state.overrides.get("model", ()) is None
    models = parent.models if parent and inherits else None
    return Runner(store, log, program, overrides=overrides, models=models, parent=parent)


async def _line(store: Store, row: RunRow) -> list[RunRow]:
    """From the root down to this run."""
    line = [row]
    while parent := line[0].parent:
        line.insert(0, await store.row(parent))
    return line
