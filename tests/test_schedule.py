"""A schedule runs each slot once, and missed slots merge into one."""

import asyncio
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from kajitori import KajitoriError, Schedule, UsageError
from kajitori import schedule as module


def at(text):
    return datetime.fromisoformat(text)


def slots(schedule, start, count):
    found = [at(start)]
    for _ in range(count):
        found.append(schedule.next(found[-1]))
    return [slot.isoformat(" ", "minutes") for slot in found[1:]]


def test_a_time_in_the_repeated_hour_comes_once():
    assert slots(Schedule("30 1 * * *", "America/New_York"), "2026-10-31T12:00Z", 2) == [
        "2026-11-01 01:30-04:00",
        "2026-11-02 01:30-05:00",
    ]


def test_a_time_in_the_skipped_hour_comes_when_the_clock_jumps():
    assert slots(Schedule("30 2 * * *", "America/New_York"), "2026-03-07T12:00Z", 2) == [
        "2026-03-08 03:00-04:00",
        "2026-03-09 02:30-04:00",
    ]


def test_an_hourly_line_keeps_its_pace_through_the_repeated_hour():
    found = slots(Schedule("@hourly", "America/New_York"), "2026-11-01T04:30Z", 3)
    assert found == ["2026-11-01 01:00-04:00", "2026-11-01 01:00-05:00", "2026-11-01 02:00-05:00"]


@pytest.mark.parametrize(
    "cron", ["30 1 * * *", "15,45 1-3 * * *", "*/20 * * * *", ["30 2 * * *", "0 3 * * *"]]
)
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("America/New_York", "2026-11-01T06:00Z"),
        ("America/New_York", "2026-03-08T07:00Z"),
        ("Australia/Lord_Howe", "2026-04-04T15:00Z"),
    ],
)
def test_last_and_next_name_the_same_slots_around_a_change_of_the_clock(cron, zone, change):
    schedule, chance = Schedule(cron, zone), random.Random(0)
    known = [at(slot) for slot in slots(schedule, (at(change) - timedelta(days=2)).isoformat(), 300)]
    for _ in range(40):
        now = at(change) + timedelta(minutes=5 * chance.randint(-40, 40), microseconds=chance.choice([0, 1]))
        assert schedule.last(now) == max(slot for slot in known if slot <= now)
        assert schedule.next(now) == min(slot for slot in known if slot > now)


def test_a_line_and_a_zone_are_read_as_people_type_them():
    assert slots(Schedule(" ３０　６ * * mon ", "asia/tokyo"), "2026-01-01T00:00Z", 1) == [
        "2026-01-05 06:30+09:00"
    ]


@pytest.mark.parametrize(
    ("cron", "zone", "message"),
    [
        ("06:30", "UTC", "wrong number of fields"),
        ("0 25 * * *", "UTC", "bad hour"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        ([], "UTC", "1 to 100 cron lines"),
        ("@daily", "Berlin", "such as Europe/Berlin"),
        ("@daily", "../../etc/passwd", "no time zone"),
    ],
)
def test_a_mistake_is_named(cron, zone, message):
    with pytest.raises(UsageError, match=message):
        Schedule(cron, zone)


@pytest.fixture
def serve_at(monkeypatch):
    """Serves an hourly schedule with the clock at some time, until it has nothing left to do."""
    real_sleep = asyncio.sleep

    async def serve(now, job=None):
        done, idle = [], asyncio.Event()

        async def record(slot):
            done.append(f"{slot.astimezone(UTC):%H:%M}")
            await (job or (lambda: real_sleep(0)))()

        async def sleep(seconds):
            idle.set()
            await real_sleep(60)

        monkeypatch.setattr(module, "_now", lambda: at(f"2026-01-01T{now}Z"))
        monkeypatch.setattr(asyncio, "sleep", sleep)
        task = asyncio.create_task(Schedule("@hourly", "UTC").serve("job", record))
        waiting = asyncio.create_task(idle.wait())
        await asyncio.wait([task, waiting], return_when="FIRST_COMPLETED")
        waiting.cancel()
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return done

    return serve


async def test_ten_missed_slots_merge_and_a_restart_repeats_none(serve_at):
    assert await serve_at("00:30") == []
    assert await serve_at("10:00:05") == ["10:00"]
    assert await serve_at("10:00:10") == []
    assert await serve_at("09:00:10") == []  # the clock was set back
    assert await serve_at("11:00") == ["11:00"]


async def test_a_slot_that_was_cut_short_is_given_again_before_the_latest(serve_at):
    await serve_at("00:30")
    assert await serve_at("01:00", job=lambda: asyncio.sleep(1)) == ["01:00"]
    assert await serve_at("05:30") == ["01:00", "05:00"]


async def test_a_failing_job_is_logged_and_its_slot_is_not_repeated(serve_at, caplog):
    await serve_at("00:30")
    assert await serve_at("01:00", job=lambda: 1 / 0) == ["01:00"]
    assert "ZeroDivisionError" in caplog.text
    assert await serve_at("01:01") == []


async def test_a_damaged_place_is_named_and_kept(serve_at, home):
    await serve_at("00:30")
    (path,) = home.glob("schedules/*.json")
    path.write_bytes(b"{")
    with pytest.raises(KajitoriError, match="is damaged"):
        await serve_at("01:00")
    assert path.read_bytes() == b"{"


def test_the_example_rings_for_three_slots():
    example = Path(__file__).parents[1] / "examples" / "scheduled.py"
    assert len(set(subprocess.check_output([sys.executable, example]).splitlines())) == 3
