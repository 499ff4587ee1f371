"""This module opens an attempt: it checks what a run is given, then records a new run or takes over an old one."""

from __future__ import annotations

import asyncio
import os
import secrets
from typing import TYPE_CHECKING, Any, cast

from kajitori.core.errors import RunBusy, UsageError
from kajitori.core.events import FINAL
from kajitori.core.labels import representatives
from kajitori.core.secrets import mask_data
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.durable.step_index import KEY_VERSION
from kajitori.journal.journal import Journal
from kajitori.journal.log import RunWriter
from kajitori.journal.rows import RunRow
from kajitori.journal.transfer import RUN_ID
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.guarding import guards_of, inherited, screen_input
from kajitori.runtime.meter import check_priced
from kajitori.runtime.program import Program, ResumeOptions, RunInput, RunOptions, given_models, overrides_in
from kajitori.runtime.run import RunState

if TYPE_CHECKING:
    from kajitori.events import RunCreatedData
    from kajitori.runtime.runtime import Runtime


def check_run_id(run_id: object) -> None:
    if not (isinstance(run_id, str) and RUN_ID.fullmatch(run_id)):
        raise UsageError(f"A run's id is 1 to 128 ASCII letters, digits and . _ : -; got {run_id!r:.80}.")


def check_new(program: Program[Any], options: RunOptions, parent: Attempt | None) -> None:
    """Refuses what cannot work, before anything is recorded."""
    for what in ("user", "thread"):
        if (value := options.get(what)) is not None:
            check_name(f"{what}=", value)
    if (run_id := options.get("id")) is not None and parent is None:
        check_run_id(run_id)
    budget = program.budget.changed(overrides_in(options).get("budget", {}))
    budgets = [budget, *(above.budget for above in (parent.meter.line if parent else ()))]
    models = given_models(options) or program.models_for(None, parent)
    check_priced([*models, *program.helper_models()], budgets)


async def given_so_far(journal: Journal, run_id: str) -> RunState:
    """Returns a state that knows how a run was created and its overrides, without reading its steps."""
    return RunState(await journal.events(run_id, only=("run.created", "run.started")))


async def check_is_equipped(
    journal: Journal, program: Program[Any], run_id: str, options: ResumeOptions
) -> None:
    state = await given_so_far(journal, run_id)
    program.check_is_mine(run_id, state.created.data["name"])
    if state.created.data.get("deps") and options.get("deps") is None:
        raise UsageError(
            f"Run {run_id} was started with deps=, which are never stored. Resume it from your own program, "
            "and pass them again."
        )
    state.override(overrides_in(options))
    budget = program.budget.changed(state.overrides.get("budget", {}))
    check_priced(given_models(options) or program.models_for(state), [budget])


async def check_is_last_turn(journal: Journal, row: RunRow) -> None:
    if row.thread and (later := await journal.later_turns(row)):
        raise UsageError(
            f"The thread of run {row.id} has gone on in run {later[0].id}, which may have done the same work. "
            "Say what is still wanted in a new turn, or fork this run."
        )


async def created_data(
    program: Program[Any], given: RunInput, options: RunOptions, parent: Attempt | None
) -> RunCreatedData:
    """Returns the data of `run.created`, once hooks and guards have seen the input."""
    user = options.get("user") or DEFAULT_USER
    data: dict[str, Any] = {
        "name": program.name,
        "user": user,
        "thread": options.get("thread"),
        "seed": secrets.token_hex(16),
        "keys": KEY_VERSION,
    }
    data |= {**mask_data(await given.data(user), restorable=True), "overrides": overrides_in(options)}
    if guards := guards_of(program, parent):
        data["guards"] = [each.describe() for each in guards]  # for whoever steers it without its code
    if parent and program.takes_words and guards_of(parent.program, parent.parent):
        data = await screen_input(inherited(program, parent), data, given.identity, parent)
    if options.get("deps") is not None:
        data["deps"] = True  # so that nobody resumes it without them by accident
    if program.result_tokens:
        data["cap"] = program.result_tokens
    if parent:
        data["parent"] = parent.log.run_id
        data["labels"] = [*data.get("labels", ()), *representatives(parent.state.labels)]
    else:
        data |= {"cwd": os.getcwd(), **program.origin}
    return cast("RunCreatedData", data)


async def create(
    runtime: Runtime,
    program: Program[Any],
    run_id: str,
    given: RunInput,
    options: RunOptions,
    parent: Attempt | None = None,
) -> Attempt | None:
    """Records a new run and returns the first attempt at it, or None if the id is taken."""
    writer = await runtime.journal.create(run_id, await created_data(program, given, options, parent))
    if writer is None:
        return None
    created = writer.events[-1]  # a fork's own events come after its base's
    attempt = _attempt(runtime, program, writer, {}, options, parent)
    writer.tell(created)
    return attempt


async def take_over(
    runtime: Runtime,
    program: Program[Any],
    run_id: str,
    options: ResumeOptions,
    parent: Attempt | None = None,
) -> Attempt | None:
    """Becomes the owner of a run and returns the next attempt at it, or None if it is final."""
    journal = runtime.journal
    if (row := await journal.row(run_id)).status in FINAL:
        return None
    await check_is_last_turn(journal, row)
    writer = await (_claim_child(parent, run_id) if parent else journal.claim(run_id))
    if writer.events[-1].kind in ("run.completed", "run.cancelled"):
        writer.release()
        return None
    return _attempt(runtime, program, writer, overrides_in(options), options, parent)


async def _claim_child(parent: Attempt, run_id: str) -> RunWriter:
    """Outwaits a lease, which can outlast the parent's: a process that has lost the parent may still be in it."""
    while True:
        try:
            return await parent.journal.claim(run_id)
        except RunBusy:
            if not parent.journal.database.lease_seconds:
                raise
        if ending := parent.execution.ending:
            await parent.execution.end(ending)
        await asyncio.sleep(0.1)


def _attempt(
    runtime: Runtime,
    program: Program[Any],
    writer: RunWriter,
    overrides: dict[str, Any],
    options: ResumeOptions,
    parent: Attempt | None,
) -> Attempt:
    try:
        models, deps = given_models(options), options.get("deps")
        attempt = Attempt(
            runtime, writer, program, overrides=overrides, models=models, deps=deps, parent=parent
        )
        check_priced(attempt.models, [above.budget for above in attempt.meter.line])
    except BaseException:
        writer.release()
        raise
    if listener := options.get("on_event"):
        attempt.watch(listener)
    return attempt
