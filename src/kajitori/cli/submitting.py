"""This module submits a run to the workers, and stands in for its code when it is resumed."""

from __future__ import annotations

from argparse import Namespace
from typing import Any, NoReturn

from kajitori import runs
from kajitori.core.errors import UsageError
from kajitori.core.model import Model
from kajitori.core.typed import Codec
from kajitori.core.usage import Budget
from kajitori.journal.journal import Journal
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Launch, ResumeOptions, Runnable, RunOptions
from kajitori.runtime.run import RunState
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.progress import ways_to_attend

_LOCAL_FLAGS = ("dir", "packet", "on_ask", "mcp", "memory", "knowledge", "collection")


class AtWorkers(Runnable[Any]):
    """This class stands for the program of that name which the workers have loaded. Its output is plain JSON."""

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
    """Returns which flags make an agent that the workers do not have."""
    if flags := [f"--{name.replace('_', '-')}" for name in _LOCAL_FLAGS if getattr(arguments, name, None)]:
        return f"the workers' agents cannot be changed by {' or '.join(flags)}"
    return None


def note_if_here(program: Runnable[Any], arguments: Namespace) -> None:
    """Says that a run stays in this process, so that nobody who has set up a fleet takes it for one of the fleet's."""
    if (
        fleet_queue()
        and not program._goes_to_fleet({})
        and (why := why_here(arguments))
        and not arguments.quiet
    ):
        say(f"This runs here and not in the fleet: {why}.")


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
