"""`kajitori schedule`: one run for each slot of a cron line."""

from __future__ import annotations

import asyncio
import hashlib
import re
from argparse import Namespace
from datetime import datetime
from typing import Any

from kajitori import runs
from kajitori.cli import fleet_schedules, submitting
from kajitori.cli.programs import chosen_by
from kajitori.cli.progress import Progress, conclude, outcome
from kajitori.cli.stopping import until_stopped
from kajitori.cli.terminal import say, show, show_json
from kajitori.cli.wording import EXIT_CODES
from kajitori.cli.working import launch_of, options_of, starting_options
from kajitori.core.errors import KajitoriError, RunBusy, RunNotFound, UsageError
from kajitori.core.events import FINAL
from kajitori.core.text import dump
from kajitori.durable.execution import INTERRUPTED
from kajitori.journal.journal import current_journal
from kajitori.runtime.handle import RunHandle
from kajitori.runtime.program import RunOptions
from kajitori.runtime.run import Run
from kajitori.schedule import Schedule, stamp

MAX_LISTED = 1_000
_WAKE_SECONDS = 5.0


async def schedule(arguments: Namespace) -> int:
    if arguments.list or arguments.remove is not None:
        if arguments.cron is not None:
            raise UsageError("--list and --remove take no cron line. A schedule goes by its name.")
        return await (fleet_schedules.list_ if arguments.list else fleet_schedules.remove)(arguments)
    if arguments.cron is None:
        raise UsageError('Say when, as in: kajitori schedule "30 6 * * 1-5" "What is due today?"')
    times = Schedule(arguments.cron, arguments.timezone)
    if arguments.next is not None:
        return _list_slots(times, arguments)
    job = _Job(arguments, times)
    submitting.note_if_here(job.program, arguments)
    if arguments.once:
        return await job.run(times.last())
    if job.program._goes_to_fleet({}):
        options = starting_options(arguments, Progress(quiet=True, as_json=False))
        return await fleet_schedules.hand_over(job.name, times, job.program, options, arguments)

    async def run_and_announce(slot: datetime) -> None:
        await job.run(slot)
        say(f"Next at {times.next().isoformat(' ')}.")

    say(f"Serving {job.name}. Next at {times.next().isoformat(' ')}. Ctrl-C stops it.")
    return await until_stopped(times.serve(job.name, run_and_announce), job.wake_sleepers())


def _list_slots(times: Schedule, arguments: Namespace) -> int:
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
    """A slot's run has an id made from the slot, so that the journal refuses to start it twice."""

    def __init__(self, arguments: Namespace, times: Schedule) -> None:
        self._arguments = arguments
        self.program = chosen_by(arguments)
        self._launch = launch_of(self.program, [arguments.input] if arguments.input else [])
        self.program._check(starting_options(arguments, self._progress()), None)
        if arguments.name is not None and not re.fullmatch(r"[\w.-]{1,64}", arguments.name, re.ASCII):
            raise UsageError("--name is 1 to 64 ASCII letters, digits and . _ -.")
        what = [
            # The fleet knows an agent by its name, wherever each machine keeps its file.
            self.program.name if self.program._goes_to_fleet({}) else self.program._entry,
            arguments.input,
            arguments.user,
            arguments.thread,
            times.lines,
            str(times.zone),
        ]
        readable = re.sub(r"[^\w.-]", "", self.program.name, flags=re.ASCII)[:40] or "schedule"
        self.name: str = arguments.name or f"{readable}-{hashlib.sha256(dump(what)).hexdigest()[:8]}"

    async def run(self, slot: datetime) -> int:
        """Starts the slot's run, or goes on with the one that it has. The exit code is 0 only if that completed."""
        run_id, progress = f"{self.name}:{stamp(slot)}", self._progress()
        try:
            run = await runs.get(run_id)
        except RunNotFound:
            options: RunOptions = {**starting_options(self._arguments, progress), "id": run_id}
            working = submitting.run_and_follow(self.program, self._launch, options, progress)
            run = await outcome(progress, working)
        else:
            if run.status in FINAL:
                say(f"The slot {slot.isoformat(' ')} has its run already: {run_id}, {run.status}.")
                if self._arguments.json and self._arguments.once:
                    show_json(run.to_data(), indent=None)
                return EXIT_CODES.get(run.status, 1)
            run = await self._go_on(run_id, progress)
        while _was_cut_short(run) and progress.run_id is None:  # in the process that this one waited for
            run = await self._go_on(run_id, progress)
        return await conclude(progress, run)

    async def wake_sleepers(self) -> None:
        """Resume this schedule's runs when their `sleep(pause=True)` is over."""
        while True:
            await asyncio.sleep(_WAKE_SECONDS)
            for row in await current_journal().newest(-1, status="paused", name=self.program.name):
                if row.id.startswith(f"{self.name}:") and not row.parent:
                    try:
                        run = await runs.get(row.id)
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
            return await outcome(
                progress, RunHandle[Any](current_journal(), run_id, self.program._codec).wait()
            )

    async def _resume(self, run_id: str, progress: Progress) -> Run[Any]:
        return await outcome(progress, self.program.resume(run_id, **options_of(self._arguments, progress)))

    def _progress(self) -> Progress:
        return Progress(quiet=self._arguments.quiet, as_json=self._arguments.json)


def _was_cut_short(run: Run[Any]) -> bool:
    return run.status in ("queued", "running") or run.reason == INTERRUPTED.reason
