"""Makes the runner of a delivered run from the journal, and from the programs that the worker has loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from kajitori.agent.agent import Agent
from kajitori.agent.delegation import capped
from kajitori.agent.spending import share_budget
from kajitori.core.capability import RunContext
from kajitori.core.errors import UsageError
from kajitori.journal.journal import Journal
from kajitori.journal.log import Log, RunWriter
from kajitori.journal.rows import RunRow
from kajitori.runtime.attempt import Attempt, observers
from kajitori.runtime.meter import check_priced
from kajitori.runtime.program import Runnable, check_is_last_turn
from kajitori.runtime.run import RunState

Programs = Mapping[str, Runnable[Any]]


class Lacking(UsageError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"No worker has loaded {name!r}. Start one with the file that defines it, and then resume the run."
        )
        self.name = name


async def check_loaded(journal: Journal, programs: Programs, row: RunRow) -> None:
    """Raises `Lacking`. A run is matched by its name alone: the entry point that it records is never loaded."""
    for each in await _line(journal, row):
        if each.name not in programs:
            raise Lacking(each.name)


async def attempt_for(
    journal: Journal, programs: Programs, row: RunRow, lease: RunWriter, overrides: dict[str, Any]
) -> Attempt:
    await check_is_last_turn(journal, row)
    parent = None
    for above in (await _line(journal, row))[:-1]:
        parent = await _stand_in(journal, programs, above, parent)
    attempt = _attempt(journal, programs, lease, overrides, parent)
    check_priced(attempt.models, [above.budget for above in attempt.meter.line])
    attempt.is_retried = True
    if parent:
        parent.execution.children.add(attempt.execution)
        share_budget(attempt)
    return attempt


async def _stand_in(journal: Journal, programs: Programs, row: RunRow, parent: Attempt | None) -> Attempt:
    """For a run above, which is at work elsewhere. It lends its gate, budget and models, and is never driven."""
    attempt = _attempt(journal, programs, Log(row.id, await journal.events(row.id)), {}, parent)
    attempt.history = await journal.earlier_turns(attempt.state.started.get("previous"))
    if observers:
        _join_trace(attempt)
    if isinstance(attempt.program, Agent):
        attempt.context = cast(RunContext, object())  # those below only ask whether it has one
    if parent:
        parent.execution.children.add(attempt.execution)
    return attempt


def _join_trace(stand_in: Attempt) -> None:
    """Telemetry places a sub-agent by its parent's reader. This one has caught up, and sends nothing."""
    from kajitori.telemetry.instrumenting import _active
    from kajitori.telemetry.reader import Reader

    log = stand_in.log
    for readers in (each._readers for each in _active):
        above = readers.get(stand_in.parent) if stand_in.parent else None
        reader = readers[stand_in] = Reader(log.run_id, log.events, above, stand_in.journal.database.key)
        for event in log.events:
            reader.read(event)


def _attempt(
    journal: Journal, programs: Programs, log: Log, overrides: dict[str, Any], parent: Attempt | None
) -> Attempt:
    state = RunState(log.events)
    state.override(overrides)
    program = programs[state.created.data["name"]]
    if (tokens := state.created.data.get("cap")) and isinstance(program, Agent):
        program = capped(program, tokens)
    # The only model objects that a sub-agent travels with are its parent's.
    inherits = parent is not None and state.overrides.get("model", ()) is None
    models = parent.models if parent and inherits else None
    return Attempt(journal, log, program, overrides=overrides, models=models, parent=parent)


async def _line(journal: Journal, row: RunRow) -> list[RunRow]:
    """From the root down to this run."""
    line = [row]
    while parent := line[0].parent:
        line.insert(0, await journal.row(parent))
    return line
