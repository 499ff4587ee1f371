"""This module submits a run to the workers, and stands in for its code when it is resumed."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from kajitori import runs
from kajitori.core.errors import UsageError
from kajitori.defaults import current_runtime
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.program import Program, RunInput, RunOptions
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.progress import ways_to_attend

_LOCAL_FLAGS = ("dir", "packet", "on_ask", "mcp", "memory", "knowledge", "collection")


def why_here(arguments: Namespace) -> str | None:
    """Returns which flags make an agent that the workers do not have."""
    if flags := [f"--{name.replace('_', '-')}" for name in _LOCAL_FLAGS if getattr(arguments, name, None)]:
        return f"the workers' agents cannot be changed by {' or '.join(flags)}"
    return None


def note_if_here(program: Program[Any], arguments: Namespace) -> None:
    """Says that a run stays in this process, so that nobody who has set up a fleet takes it for one of the fleet's."""
    if (
        fleet_queue()
        and not current_runtime().goes_to_workers(program)
        and (why := why_here(arguments))
        and not arguments.quiet
    ):
        say(f"This runs here and not in the fleet: {why}.")


def check_detachable(program: Program[Any], arguments: Namespace) -> None:
    if not fleet_queue():
        raise UsageError("--detach leaves a run to the workers. Set KAJITORI_DB and TEMPORAL_ADDRESS.")
    if not current_runtime().goes_to_workers(program):
        why = why_here(arguments) or "they run only your own agents, which --agent names"
        raise UsageError(f"--detach leaves a run to the workers, and {why}.")


async def detach(program: Program[Any], launch: RunInput, options: RunOptions, arguments: Namespace) -> int:
    handle = await current_runtime().start(program, launch, **{**options, "on_event": None})
    show_json((await runs.get(handle.id)).to_data(), indent=None) if arguments.json else show(handle.id)
    if not arguments.quiet:
        say(ways_to_attend(handle.id))
    return 0
