"""What the commands do with a run that workers execute: submit it, follow it, and resume it without its code."""

from __future__ import annotations

import asyncio
import secrets
from argparse import Namespace
from typing import Any, NoReturn

from kajitori import runs
from kajitori.cli.progress import Progress, conclude, ways_to_attend
from kajitori.cli.terminal import say, show, show_json
from kajitori.core.errors import UsageError
from kajitori.core.model import Model
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import Launch, ResumeOptions, Runnable, RunOptions
from kajitori.runtime.run import Run, RunState

_LOCAL_FLAGS = ("dir", "packet", "on_ask", "mcp", "memory", "knowledge", "collection")


class AtWorkers(Runnable[Any]):
    """Stands for the program of that name which the workers have loaded. Its output is plain JSON."""

    budget = Budget()

    @property
    def _codec(self) -> Codec:
        return Codec(Any, "The output")

    def _can_travel(self, options: ResumeOptions) -> bool:
        return True

    def _models(self, state: RunState | None, parent: Attempt | None) -> list[Model]:
        return []

    async def _main(self, attempt: Attempt) -> NoReturn:
        raise NotImplementedError("`_take_over` makes no runner")

    async def _take_over(
        self, journal: Journal, run_id: str, options: ResumeOptions, parent: Attempt | None = None
    ) -> None:
        if (await journal.row(run_id)).status not in ("completed", "cancelled"):
            raise UsageError(f"Run {run_id} is not one that the workers can take. Add --agent file.py:name.")


def why_here(arguments: Namespace) -> str | None:
    """Which flags make an agent that the workers do not have."""
    if flags := [f"--{name.replace('_', '-')}" for name in _LOCAL_FLAGS if getattr(arguments, name, None)]:
        return f"the workers' agents cannot be changed by {' or '.join(flags)}"
    return None


def note_if_here(program: Runnable[Any], arguments: Namespace) -> None:
    """So that nobody who has set up a fleet takes a run in this process for one of the fleet's."""
    if (
        fleet_queue()
        and not program._goes_to_fleet({})
        and (why := why_here(arguments))
        and not arguments.quiet
    ):
        say(f"This runs here and not in the fleet: {why}.")


async def run_and_follow(
    program: Runnable[Any], launch: Launch, options: RunOptions, progress: Progress
) -> Run[Any]:
    """A fleet run's id is known from the start, since Ctrl-C may come before its first event."""
    if program._goes_to_fleet(options):
        progress.await_workers(run_id := options.get("id") or secrets.token_hex(6))
        options = {**options, "id": run_id}
    return await program._run(launch, options)


def check_detachable(program: Runnable[Any], arguments: Namespace) -> None:
    if not fleet_queue():
        raise UsageError("--detach leaves a run to the workers. Set KAJITORI_DB and TEMPORAL_ADDRESS.")
    if not program._goes_to_fleet({}):
        why = why_here(arguments) or "they run only your own agents, which --agent names"
        raise UsageError(f"--detach leaves a run to the workers, and {why}.")


async def detach(program: Runnable[Any], launch: Launch, options: RunOptions, arguments: Namespace) -> int:
    handle = await program._start(launch, {**options, "on_event": None})
    show_json((await runs.get(handle.id)).to_data(), indent=None) if arguments.json else show(handle.id)
    if not arguments.quiet:
        say(ways_to_attend(handle.id))
    return 0


async def follow(arguments: Namespace) -> int:
    """`runs follow`, which only reads, and so works on a run in any process."""
    journal, progress = current_journal(), Progress(quiet=arguments.quiet, as_json=arguments.json)
    progress.run_id = run_id = (await journal.find(arguments.run)).id
    try:
        async for event in RunHandle[Any](journal, run_id, Codec(Any, "The output")).events():
            progress(event)
    except asyncio.CancelledError:
        say(f"Run {run_id} is left as it is. {ways_to_attend(run_id)}")
        raise
    run = await runs.get(run_id)
    if run.status == "running" and not await journal.is_owned(run_id):
        say(f"Its process has gone. To go on: kajitori runs resume {run_id}")
    return await conclude(progress, run)
