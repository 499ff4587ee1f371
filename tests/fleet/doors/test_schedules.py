"""Schedules whose timer is Temporal's."""

import asyncio
import json
import os
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.exceptions import ApplicationError

from kajitori import Schedule, UsageError, current_runtime, runs
from kajitori.fleet import schedules
from kajitori.fleet.client import connect
from kajitori.journal.following import at_rest
from kajitori.journal.journal import current_journal
from kajitori.schedule import stamp
from tests.fleet.doors.shop import clerk
from tests.helpers import cli

pytestmark = pytest.mark.xdist_group("doors")


def job(line, zone="UTC", input="Go."):
    blank = {"user": None, "thread": None, "model": None, "budget": {}, "settings": {}}
    return schedules.Job(lines=(line,), timezone=zone, agent="clerk", input=input, **blank)


async def runs_of(name):
    return [run for run in await runs.recent(200) if run.id.startswith(f"{name}:")]


async def test_the_command_ends_and_the_workers_run_each_slot_until_it_is_removed(shop):
    flags = ("--agent", shop, "--name", "tick", "--user", "ann", "--max-steps", 7)
    cli("schedule", "@yearly", "marmalade", *flags)
    assert cli("schedule", "* * * * * *", "quince", *flags).out == "tick\n"
    async with asyncio.timeout(60):
        while len(done := [run for run in await runs_of("tick") if run.status == "completed"]) < 2:
            await asyncio.sleep(0.2)
    assert {(run.output, run.user, run.budget.steps) for run in done} == {("At the worker: quince", "ann", 7)}
    (listed,) = json.loads(cli("schedule", "--list", "--json").out)
    assert (listed["id"], listed["state"], listed["lines"]) == ("tick", "active", ["* * * * * *"])

    client = await connect()
    timer = await client.get_schedule_handle(f"{os.environ['TEMPORAL_TASK_QUEUE']}/schedule/tick").describe()
    fired = await client.get_workflow_handle(timer.info.recent_actions[0].action.workflow_id).fetch_history()
    known = b"".join(each.SerializeToString() for each in [timer.raw_description, *fired.events])
    assert b"tick" in known and b"quince" not in known

    cli("schedule", "--remove", "tick")
    assert not await schedules.listed()
    with pytest.raises(UsageError, match="no schedule 'tick'"):
        await schedules.remove("tick")


async def test_an_edit_without_a_name_does_not_leave_two_schedules(shop):
    name = cli("schedule", "@yearly", "Invoice.", "--agent", shop).out.strip()
    for edit in [("@monthly", "Invoice."), ("@yearly", "Invoice all.")]:
        assert f"--name {name}" in cli("schedule", *edit, "--agent", shop, expect=2).err
    assert cli("schedule", "@yearly", "Invoice.", "--agent", shop).out.strip() == name
    other = cli("schedule", "@yearly", "Invoice.", "--agent", shop, "--user", "bo").out.strip()
    assert {kept.name for kept, _ in await schedules.listed()} == {name, other}
    for each in (name, other):
        await schedules.remove(each)


async def test_slots_that_pass_while_it_is_down_or_at_work_merge_into_the_latest(shop, tmp_path):
    await schedules.put("merging", "unstaffed", given := job("0 0 1 1 *", input=f"hold {tmp_path / 'gate'}"))

    async def fire(years):
        ((kept, _),) = await schedules.listed()
        now = datetime.now(UTC) + timedelta(366 * years)
        await schedules.start_due(current_runtime(), kept, {"clerk": clerk}, now)
        return f"merging:{stamp(given.times.last(now))}"

    try:
        await fire(0)
        assert not await runs_of("merging")
        first = await fire(10)
        assert await fire(10) == first
        with pytest.raises(ApplicationError, match="still at work"):
            await fire(11)
        (tmp_path / "gate").touch()
        await at_rest(current_journal(), first)
        second = await fire(13)
        assert [run.id for run in await runs_of("merging")] == [second, first]
    finally:
        await schedules.remove("merging")


@pytest.mark.parametrize(
    ("line", "zone"),
    [
        ("30 2 * * *", "America/New_York"),  # skipped in spring
        ("30 1 * * *", "America/New_York"),  # repeated in autumn
        ("15 2 * * 0", "Australia/Lord_Howe"),  # where the clock moves half an hour
        ("0 0 * * *", "America/Santiago"),  # where it skips midnight
        ("0 9 13 * 5", "Asia/Tokyo"),
        ("0 9 */2 * 7", "Asia/Tokyo"),
        ("0 9 L,LW * *", "Europe/Berlin"),
        ("0 9 * * 1#2,5L", "Europe/Berlin"),
    ],
)
async def test_temporal_fires_at_every_slot_of_a_year_and_no_other_firing_makes_one(shop, line, zone):
    await schedules.put("year", "unstaffed", job(line, zone))
    client, times, start = await connect(), Schedule(line, zone), datetime.now(UTC)
    end = start + timedelta(370)
    try:
        matching = await client.workflow_service.list_schedule_matching_times(
            ListScheduleMatchingTimesRequest(
                namespace=client.namespace,
                schedule_id="unstaffed/schedule/year",
                start_time=Timestamp(seconds=int(start.timestamp())),
                end_time=Timestamp(seconds=int(end.timestamp())),
            )
        )
    finally:
        await schedules.remove("year")
    firings = {each.ToDatetime(UTC) for each in matching.start_time}
    slots = [times.next(start)]
    while (slot := times.next(slots[-1])) < end:
        slots.append(slot)
    assert set(slots) <= firings
    assert {times.last(firing) for firing in firings} - {times.last(start)} == set(slots)
