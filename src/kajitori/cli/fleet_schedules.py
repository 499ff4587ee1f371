"""`kajitori schedule` where there is a fleet: the command ends, and Temporal keeps the times."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kajitori.cli.terminal import say, show, show_json, show_table
from kajitori.core.errors import UsageError
from kajitori.core.text import mend, shorten
from kajitori.fleet.client import require_temporal
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.program import Runnable, RunOptions, _overrides
from kajitori.schedule import Schedule

if TYPE_CHECKING:
    from kajitori.fleet.schedules import Job, Kept


async def hand_over(
    name: str, times: Schedule, program: Runnable[Any], options: RunOptions, arguments: Namespace
) -> int:
    queue = _queue()
    from kajitori.fleet import schedules

    overrides = _overrides(options)
    job = schedules.Job(
        lines=times.lines,
        timezone=times.zone.key,
        agent=program.name,
        input=arguments.input and mend(arguments.input),
        user=arguments.user,
        thread=arguments.thread,
        model=overrides.get("model"),
        budget=overrides.get("budget", {}),
        settings=overrides.get("settings", {}),
    )
    if arguments.name is None:
        _refuse_an_edit(name, job, await schedules.kept_in(queue))
    await schedules.put(name, queue, job)
    show_json({"id": name, "next": times.next().isoformat()}) if arguments.json else show(name)
    say(
        f"The workers run it, next at {times.next().isoformat(' ')}. To end it: kajitori schedule --remove {name}"
    )
    return 0


def _refuse_an_edit(name: str, job: Job, existing: Sequence[Kept]) -> None:
    """A name that is made from the command changes with it, and the old schedule would run beside the new."""
    if any(kept.name == name for kept in existing):
        return
    for kept in existing:
        old = kept.job
        is_unnamed = kept.name[:-8] == name[:-8] and re.fullmatch("[0-9a-f]{8}", kept.name[-8:])
        is_alike = old.input == job.input or old.lines == job.lines
        if is_unnamed and is_alike and (old.agent, old.user, old.thread) == (job.agent, job.user, job.thread):
            raise UsageError(
                f"This looks like an edit of the schedule {kept.name}, which would go on running beside it. "
                f"To change that one, add --name {kept.name}. To have both, give this one a --name of its own."
            )


async def list_(arguments: Namespace) -> int:
    _queue()
    from kajitori.fleet import schedules

    found = await schedules.listed()
    if arguments.json:
        show_json(
            [
                {
                    "id": kept.name,
                    **kept.job.model_dump(exclude={"version"}),
                    "queue": kept.queue,
                    "state": state,
                    "next": kept.job.times.next().isoformat() if state == "active" else None,
                    "run": kept.run,
                }
                for kept, state in found
            ]
        )
    elif not found:
        say("No schedules.")
    else:
        rows = [("NAME", "AGENT", "CRON", "ZONE", "NEXT", "INPUT")]
        for kept, state in found:
            job = kept.job
            coming = f"{job.times.next():%Y-%m-%d %H:%M}" if state == "active" else f"{state} in Temporal"
            when = "; ".join(job.lines), job.timezone, coming
            rows.append((kept.name, job.agent, *when, shorten(job.input or "", 40)))
        show_table(rows)
    return 0


async def remove(arguments: Namespace) -> int:
    _queue()
    from kajitori.fleet import schedules

    await schedules.remove(mend(arguments.remove))
    if arguments.json:
        show_json({"id": arguments.remove})
    say(f"The schedule {arguments.remove} is removed. A run that it has started goes on.")
    return 0


def _queue() -> str:
    if (queue := fleet_queue()) is None:
        raise UsageError(
            "Schedules are kept only for a fleet, which KAJITORI_DB and TEMPORAL_ADDRESS name. "
            "Any other lasts as long as its process."
        )
    require_temporal()
    return queue
