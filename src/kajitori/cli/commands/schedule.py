"""`kajitori schedule` starts one run for each slot of a cron line. With a fleet, Temporal keeps the times."""

from __future__ import annotations

import hashlib
import re
from argparse import Namespace
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.core.errors import KajitoriError, RunBusy, RunNotFound, UsageError
from kajitori.core.events import FINAL
from kajitori.core.text import dump, mend, shorten
from kajitori.terminal.console import say, show, show_json, show_table
from kajitori.terminal.flags import Parser, add_starting, count, set_handler
from kajitori.terminal.progress import Progress, conclude, outcome
from kajitori.terminal.wording import EXIT_CODES

if TYPE_CHECKING:
    from kajitori.fleet.schedules import Job, Kept
    from kajitori.runtime.program import Program, ResumeOptions, RunOptions
    from kajitori.runtime.run import Run
    from kajitori.schedule import Schedule


MAX_LISTED = 1_000
_WAKE_SECONDS = 5.0


def configure(parser: Parser) -> None:
    set_handler(parser, schedule)
    cron = parser.add_argument("cron", metavar="CRON", help='when, in quotes, as in "30 6 * * 1-5" or @daily')
    task = parser.add_argument("input", help="the task, or a workflow's first argument, if it has one")
    cron.required = task.required = False  # with nargs="?", argparse refuses an input that comes after a flag
    parser.add_argument(
        "--timezone", "--tz", metavar="ZONE", help="such as Asia/Tokyo (default: this machine's)"
    )
    parser.add_argument("--name", help="keeps the schedule's place when its line or input changes")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--next", type=count, metavar="N", help="print the next N slots, and run nothing")
    mode.add_argument(
        "--once", action="store_true", help="run or finish the latest slot unless it is done, and exit"
    )
    mode.add_argument("--list", action="store_true", help="list the fleet's schedules")
    mode.add_argument("--remove", metavar="NAME", help="end one of the fleet's schedules")
    add_starting(parser)


async def schedule(arguments: Namespace) -> int:
    from kajitori.terminal.running import until_stopped

    if arguments.list or arguments.remove is not None:
        if arguments.cron is not None:
            raise UsageError("--list and --remove take no cron line. A schedule goes by its name.")
        return await (list_schedules if arguments.list else remove)(arguments)
    if arguments.cron is None:
        raise UsageError('Say when, as in: kajitori schedule "30 6 * * 1-5" "What is due today?"')
    times = kajitori.Schedule(arguments.cron, arguments.timezone)
    if arguments.next is not None:
        return _list_slots(times, arguments)
    job = _Job(arguments, times)
    if arguments.once:
        return await job.run(times.last())
    if kajitori.current_runtime().goes_to_workers(job.program):
        return await _hand_over(job.name, times, job.program, job.options, arguments)

    async def run_and_announce(slot: datetime) -> None:
        await job.run(slot)
        say(f"Next at {times.next().isoformat(' ')}.")

    say(f"Serving {job.name}. Next at {times.next().isoformat(' ')}. Ctrl-C stops it.")
    return await until_stopped(times.serve(job.name, run_and_announce), job.wake_sleepers())


def _list_slots(times: Schedule, arguments: Namespace) -> int:
    from kajitori.schedule import stamp

    if arguments.next > MAX_LISTED:
        raise UsageError(f"--next lists {MAX_LISTED:,} slots at most.")
    slots: list[datetime] = []
    for _ in range(arguments.next):
        slots.append(times.next(slots[-1] if slots else None))
    if arguments.json:
        show_json([{"id": stamp(slot), "at": slot.isoformat()} for slot in slots])
    else:
        show("\n".join(f"{slot:%a} {slot.isoformat(' ')}" for slot in slots))
    return 0


class _Job:
    """A job starts a schedule's runs.

    A slot's run has an id made from the slot, so that the journal refuses to start it twice.
    """

    def __init__(self, arguments: Namespace, times: Schedule) -> None:
        from kajitori.cli.programs import chosen_by, launch_of, note_if_here
        from kajitori.terminal.running import options_of, starting_options

        self._arguments = arguments
        self.program = chosen_by(arguments)
        self._launch = launch_of(self.program, [arguments.input] if arguments.input else [])
        self.options, runtime = options_of(arguments, self._progress()), kajitori.current_runtime()
        self._starting = starting_options(arguments, self._progress())
        runtime.check_start(self.program, self._starting)
        if arguments.name is not None and not re.fullmatch(r"[\w.-]{1,64}", arguments.name, re.ASCII):
            raise UsageError("--name is 1 to 64 ASCII letters, digits and . _ -.")
        what = [
            # The fleet knows an agent by its name, wherever each machine keeps its file.
            self.program.name if runtime.goes_to_workers(self.program) else self.program.origin,
            arguments.input,
            arguments.user,
            arguments.thread,
            times.lines,
            str(times.zone),
        ]
        readable = re.sub(r"[^\w.-]", "", self.program.name, flags=re.ASCII)[:40] or "schedule"
        self.name: str = arguments.name or f"{readable}-{hashlib.sha256(dump(what)).hexdigest()[:8]}"
        note_if_here(self.program, arguments)

    async def run(self, slot: datetime) -> int:
        """Starts the slot's run, or goes on with the one that it has. The exit code is 0 only if that completed."""
        from kajitori.schedule import stamp
        from kajitori.terminal.running import run_and_follow

        run_id, progress = f"{self.name}:{stamp(slot)}", self._progress()
        try:
            run = await kajitori.runs.get(run_id)
        except RunNotFound:
            options: RunOptions = {**self._starting, "on_event": progress, "id": run_id}
            run = await outcome(progress, run_and_follow(self.program, self._launch, options, progress))
        else:
            if run.status in FINAL:
                say(f"The slot {slot.isoformat(' ')} has its run already: {run_id}, {run.status}.")
                if self._arguments.json and self._arguments.once:
                    show_json(run.to_data(), indent=None)
                return EXIT_CODES.get(run.status, 1)
            run = await self._go_on(run_id, progress)
        # It may have been cut short in the process that this one waited for.
        while progress.run_id is None and await kajitori.current_runtime().was_cut_short(run.id):
            run = await self._go_on(run_id, progress)
        return await conclude(progress, run)

    async def wake_sleepers(self) -> None:
        """Resumes this schedule's runs when their `sleep(pause=True)` is over."""
        import asyncio

        while True:
            await asyncio.sleep(_WAKE_SECONDS)
            for row in await kajitori.current_runtime().journal.newest(
                -1, status="paused", name=self.program.name
            ):
                if row.id.startswith(f"{self.name}:") and not row.parent:
                    try:
                        run = await kajitori.runs.get(row.id)
                        if any(pause.kind == "sleep" and pause.has_expired for pause in run.pauses):
                            progress = self._progress()
                            progress.finish(await self._resume(run.id, progress))
                    except KajitoriError as error:
                        say(f"Cannot wake {row.id}: {error}")

    async def _go_on(self, run_id: str, progress: Progress) -> Run[Any]:
        """Resumes the run or, if another process is at work on it, waits to see how it ends there."""
        try:
            return await self._resume(run_id, progress)
        except RunBusy:
            say(f"Run {run_id} is at work in another process. Waiting for it.")
            return await outcome(progress, kajitori.current_runtime().handle(run_id, self.program).wait())

    async def _resume(self, run_id: str, progress: Progress) -> Run[Any]:

        options: ResumeOptions = {**self.options, "on_event": progress}
        return await outcome(progress, kajitori.current_runtime().resume(self.program, run_id, **options))

    def _progress(self) -> Progress:
        return Progress(quiet=self._arguments.quiet, as_json=self._arguments.json)


async def _hand_over(
    name: str, times: Schedule, program: Program[Any], options: ResumeOptions, arguments: Namespace
) -> int:
    from kajitori.runtime.program import overrides_in

    queue = _queue()
    from kajitori.fleet import schedules

    overrides = overrides_in(options)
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
    """Refuses what looks like an edit of a schedule.

    A name that is made from the command changes with it, and the old schedule would run beside the new.
    """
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


async def list_schedules(arguments: Namespace) -> int:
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
    from kajitori.fleet.client import require_temporal
    from kajitori.journal.outbox import fleet_queue

    if (queue := fleet_queue()) is None:
        raise UsageError(
            "Schedules are kept only for a fleet, which KAJITORI_DB and TEMPORAL_ADDRESS name. "
            "Any other lasts as long as its process."
        )
    require_temporal()
    return queue
