"""This module makes the attempt at a delivered run from the journal, and from the programs that the worker has
loaded.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.fleet.shared_budget import share_budget
from kajitori.journal.journal import Journal
from kajitori.journal.log import Log, RunWriter
from kajitori.journal.rows import RunRow
from kajitori.runtime.attempt import Attempt, observers
from kajitori.runtime.meter import check_priced
from kajitori.runtime.opening import check_is_last_turn
from kajitori.runtime.program import Program, has_model_object
from kajitori.runtime.run import RunState
from kajitori.runtime.runtime import Runtime

Programs = Mapping[str, Program[Any]]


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
    runtime: Runtime, programs: Programs, row: RunRow, lease: RunWriter, overrides: dict[str, Any]
) -> Attempt:
    await check_is_last_turn(runtime.journal, row)
    parent = None
    for above in (await _line(runtime.journal, row))[:-1]:
        parent = await _stand_in(runtime, programs, above, parent)
    attempt = _attempt(runtime, programs, lease, overrides, parent)
    check_priced(attempt.models, [above.budget for above in attempt.meter.line])
    attempt.is_retried = True
    if parent:
        parent.execution.children.add(attempt.execution)
        share_budget(attempt)
    return attempt


async def _stand_in(runtime: Runtime, programs: Programs, row: RunRow, parent: Attempt | None) -> Attempt:
    """Stands in for a run above that is at work elsewhere.

    It lends its gate, budget and models, and is never driven.
    """
    attempt = _attempt(runtime, programs, Log(row.id, await runtime.journal.events(row.id)), {}, parent)
    for observe in tuple(observers):
        observe(attempt, None)
    if parent:
        parent.execution.children.add(attempt.execution)
    return attempt


def _attempt(
    runtime: Runtime, programs: Programs, log: Log, overrides: dict[str, Any], parent: Attempt | None
) -> Attempt:
    state = RunState(log.events)
    state.override(overrides)
    program = programs[state.created.data["name"]]
    if tokens := state.created.data.get("cap"):
        program = program.with_result_tokens(tokens)
    # The only model objects that a sub-agent travels with are its parent's.
    inherits = parent is not None and has_model_object(state.overrides)
    models = parent.models if parent and inherits else None
    return Attempt(runtime, log, program, overrides=overrides, models=models, parent=parent)


async def _line(journal: Journal, row: RunRow) -> list[RunRow]:
    """Returns the runs from the root down to this run."""
    line = [row]
    while parent := line[0].parent:
        line.insert(0, await journal.row(parent))
    return line
