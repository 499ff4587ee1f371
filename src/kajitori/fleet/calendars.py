"""This module turns a schedule's cron lines into the calendars that Temporal takes.

Temporal reads cron otherwise than we do: a day of the month and a weekday must both match, there is no `L` or
`#`, and a time in the daylight-saving hour is skipped or comes twice. So it is given times that include every
slot, and at each of them `Schedule.last` says whether a slot has come.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.client import ScheduleCalendarSpec, ScheduleRange, ScheduleSpec

from kajitori.schedule import Schedule

_EVERY_DAY, _EVERY_WEEKDAY = range(1, 32), range(7)
_LAST_DAYS = range(26, 32)  # on which a month's last day, or its last weekday, can fall
_DAYS_AHEAD = 2 * 366
_QUARTER = timedelta(minutes=15)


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
