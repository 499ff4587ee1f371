"""Temporal times these schedules. It knows a schedule's name and times, and PostgreSQL what it runs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim
from pydantic import BaseModel, ValidationError
from temporalio import activity, workflow
from temporalio import client as temporal
from temporalio.client import ScheduleCalendarSpec, ScheduleRange, ScheduleSpec
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from kajitori.core.errors import JournalError, KajitoriError, UsageError
from kajitori.core.model import ModelSettings
from kajitori.core.usage import Budget
from kajitori.core.users import DEFAULT_USER
from kajitori.fleet.client import connect
from kajitori.journal.journal import current_journal
from kajitori.runtime.program import Program, RunOptions
from kajitori.runtime.runtime import Runtime
from kajitori.schedule import Schedule, stamp

_START_SLOT = "kajitori.start_slot"
_AGAIN = RetryPolicy(maximum_interval=timedelta(seconds=10))
# However many slots pass while one waits, a single firing follows it.
_MERGING = temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.BUFFER_ONE)
_log = logging.getLogger("kajitori.fleet")
_EVERY_DAY, _EVERY_WEEKDAY = range(1, 32), range(7)
_LAST_DAYS = range(26, 32)  # on which a month's last day, or its last weekday, can fall
_DAYS_AHEAD = 2 * 366
_QUARTER = timedelta(minutes=15)


class Job(BaseModel):
    """A job says what a schedule runs, and when."""

    version: Literal[1] = 1
    lines: tuple[str, ...]
    timezone: str
    agent: str
    input: str | None
    user: str | None
    thread: str | None
    model: list[str] | None
    budget: dict[str, Any]
    settings: dict[str, Any]

    @property
    def times(self) -> Schedule:
        return Schedule(self.lines, self.timezone)


@dataclass(frozen=True, slots=True)
class Kept:
    name: str
    queue: str
    job: Job
    served: float
    """No slot at or before this moment is due."""
    run: str | None
    """Of the latest slot."""


async def put(name: str, queue: str, job: Job) -> None:
    """Creates the schedule, or changes it. With new times it waits for the next of them."""
    client, before = await connect(), next(iter(await _select(name)), None)
    is_retimed = before is None or (before.job.lines, before.job.timezone) != (job.lines, job.timezone)
    query = """
        INSERT INTO schedules (name, user, queue, job, served)
        VALUES (?, ?, ?, ?, extract(epoch FROM clock_timestamp()))
        ON CONFLICT (name) DO UPDATE SET user = excluded.user, queue = excluded.queue, job = excluded.job,
            served = CASE WHEN ? THEN excluded.served ELSE schedules.served END
    """
    await _change(query, name, job.user or DEFAULT_USER, queue, job.model_dump_json().encode(), is_retimed)
    timer = _timer_id(queue, name)
    action = temporal.ScheduleActionStartWorkflow(Slot.run, name, id=timer, task_queue=queue)
    wanted = temporal.Schedule(action, spec_of(job.times), _MERGING)
    try:
        try:
            await client.create_schedule(timer, wanted)
        except temporal.ScheduleAlreadyRunningError:
            await client.get_schedule_handle(timer).update(lambda _: temporal.ScheduleUpdate(wanted))
    except RPCError as error:
        raise KajitoriError(
            f"Temporal did not take the times of {name}: {error.message}. Give the command again."
        ) from None
    if before and before.queue != queue:
        await _drop_timer(client, before)


async def kept_in(queue: str) -> list[Kept]:
    return [kept for kept in await _select(None) if kept.queue == queue]


async def listed() -> list[tuple[Kept, str]]:
    """Returns each schedule, with the state of its timer: `active`, `paused` in Temporal, or `missing` there."""
    client, found = await connect(), []
    for kept in await _select(None):
        try:
            timer = await client.get_schedule_handle(_timer_id(kept.queue, kept.name)).describe()
            found.append((kept, "paused" if timer.schedule.state.paused else "active"))
        except RPCError as error:
            _raise_unless_missing(error, kept)
            found.append((kept, "missing"))
    return found


async def remove(name: str) -> None:
    """Its runs stay, and one that is under way goes on."""
    if not (found := await _select(name)):
        raise UsageError(
            f"There is no schedule {name!r:.80}. `kajitori schedule --list` shows those there are."
        )
    await _drop_timer(await connect(), found[0])
    await _change("DELETE FROM schedules WHERE name = ?", name)


@workflow.defn(name="kajitori.slot", sandboxed=False)
class Slot:
    @workflow.run
    async def run(self, name: str) -> None:
        await workflow.execute_activity(
            _START_SLOT, name, start_to_close_timeout=timedelta(minutes=2), retry_policy=_AGAIN
        )


WORKFLOWS: list[type] = [Slot]


def activities(runtime: Runtime, programs: Mapping[str, Program[Any]]) -> list[Callable[..., Any]]:
    @activity.defn(name=_START_SLOT)
    async def start_slot(name: str) -> None:
        with runtime.as_current():
            for kept in await _select(name):
                # By the clock that fired.
                await start_due(runtime, kept, programs, activity.info().started_time)

    return [start_slot]


async def start_due(
    runtime: Runtime, kept: Kept, programs: Mapping[str, Program[Any]], now: datetime
) -> None:
    """Submits the run of the latest slot, unless it has one. To wait, this fails, and Temporal tries it again."""
    job, slot = kept.job, kept.job.times.last(now)
    if slot.timestamp() <= kept.served:
        return
    if kept.run and await runtime.journal.is_owned(kept.run):
        raise _later(f"Run {kept.run} is still at work.")
    if job.agent not in programs:
        _log.warning("The schedule %s runs %s, which this worker does not have.", kept.name, job.agent)
        raise _later("This worker does not have the schedule's agent.")
    run_id = f"{kept.name}:{stamp(slot)}"
    try:
        await _submit(runtime, programs[job.agent], job, run_id)
    except JournalError:
        raise _later("The journal is not answering.") from None
    except Exception as error:  # from the agent's hooks too. It may quote the input, so Temporal is not told
        is_ours = isinstance(error, KajitoriError)
        _log.error("%s failed at %s: %s", kept.name, slot.isoformat(), error, exc_info=not is_ours)
    query = "UPDATE schedules SET served = ?1, run = ?2 WHERE name = ?3 AND served < ?1"
    await _change(query, slot.timestamp(), run_id, kept.name)


async def _submit(runtime: Runtime, program: Program[Any], job: Job, run_id: str) -> None:
    options = RunOptions(id=run_id, user=job.user, thread=job.thread, model=job.model)
    options["budget"] = Budget(**job.budget) if job.budget else None
    options["settings"] = ModelSettings(**job.settings) if job.settings else None
    await runtime.start(program, program.input_from_text(job.input or ""), **options)


def _later(why: str) -> ApplicationError:
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


def _timer_id(queue: str, name: str) -> str:
    return f"{queue}/schedule/{name}"


async def _drop_timer(client: temporal.Client, kept: Kept) -> None:
    try:
        await client.get_schedule_handle(_timer_id(kept.queue, kept.name)).delete()
    except RPCError as error:
        _raise_unless_missing(error, kept)


def _raise_unless_missing(error: RPCError, kept: Kept) -> None:
    if error.status != RPCStatusCode.NOT_FOUND:
        raise KajitoriError(
            f"Temporal failed on the schedule {kept.name}: {error.message}. Try again."
        ) from None


async def _select(name: str | None) -> list[Kept]:
    query = "SELECT name, queue, job, served, run FROM schedules WHERE coalesce(name = ?, true) ORDER BY name"
    rows = await current_journal().database.submit(lambda db: db.execute(query, (name,)).fetchall())
    try:
        return [Kept(name, queue, Job.model_validate_json(job), *rest) for name, queue, job, *rest in rows]
    except ValidationError:
        raise JournalError("A schedule was made by a later release. Upgrade kajitori.") from None


async def _change(query: str, *values: object) -> None:
    await current_journal().database.submit(
        lambda db: db.execute(query, values).rowcount, "fsync", about="\0schedules"
    )


def spec_of(schedule: Schedule) -> ScheduleSpec:
    crons = [CronSim(line, datetime.now(UTC)) for line in schedule.lines]
    calendars = [calendar for cron in crons for calendar in _calendars(cron)]
    for skipped, landing in sorted(set(_jumps(schedule.zone))):
        if any(cron.hours.intersection(skipped) for cron in crons):
            hour, minute = landing
            calendars.append(ScheduleCalendarSpec(hour=_ranges([hour]), minute=_ranges([minute])))
    return ScheduleSpec(calendars=calendars, time_zone_name=schedule.zone.key)


def _calendars(cron: CronSim) -> Iterator[ScheduleCalendarSpec]:
    days = {day for each in cron.days for day in ([each] if each in _EVERY_DAY else _LAST_DAYS)}
    weekdays = {(each if isinstance(each, int) else each[0]) % 7 for each in cron.weekdays}
    either: list[tuple[Iterable[int], Iterable[int]]] = [(days, _EVERY_WEEKDAY), (_EVERY_DAY, weekdays)]
    for of_month, of_week in [(days, weekdays)] if cron.day_and else either:
        yield ScheduleCalendarSpec(
            second=_ranges(cron.seconds),
            minute=_ranges(cron.minutes),
            hour=_ranges(cron.hours),
            day_of_month=_ranges(of_month),
            month=_ranges(cron.months),
            day_of_week=_ranges(of_week),
        )


def _jumps(zone: ZoneInfo) -> Iterator[tuple[tuple[int, ...], tuple[int, int]]]:
    """Gives the hours that lose time, and the time that is landed on, whenever the clock is soon put forward."""
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

    def offset(moment: datetime) -> timedelta:
        return moment.astimezone(zone).utcoffset() or timedelta()

    for day in (today + timedelta(days) for days in range(_DAYS_AHEAD)):
        if (gain := offset(day + timedelta(1)) - offset(day)) > timedelta():
            quarters = (day + _QUARTER * number for number in range(97))
            jump = next(moment for moment in quarters if offset(moment) != offset(day))
            landing = jump.astimezone(zone).replace(tzinfo=None)
            skipped = {(landing - _QUARTER * back).hour for back in range(1, gain // _QUARTER + 1)}
            yield tuple(sorted(skipped)), (landing.hour, landing.minute)


def _ranges(values: Iterable[int]) -> list[ScheduleRange]:
    ranges: list[ScheduleRange] = []
    for value in sorted(values):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(ScheduleRange(start, value))
    return ranges
