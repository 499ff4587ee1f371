"""Today's workers take over what the release's fleet left in PostgreSQL and in Temporal."""

import contextlib
import json
import subprocess

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from kajitori import runs
from kajitori.fleet.delivery import Delivery
from tests import fleet_servers
from tests.fleet.workers import WorkerProcess, reaches
from tests.helpers import cli
from tests.released import programs as p
from tests.released.stores import FOLDER, unpack
from tests.released.test_files import check_ledger


@pytest.fixture(autouse=True)
def stored(tmp_path):
    unpack(FOLDER / "fleet.tar.gz", tmp_path)


async def test_a_restored_backup_has_its_schedule_and_ledger_and_workers_finish_its_runs(
    fleet, postgres, tmp_path, monkeypatch
):
    program = fleet_servers.need("postgres").with_name("pg_restore")
    options = ["--no-owner", "--single-transaction", "--dbname", postgres]
    subprocess.run([program, *options, tmp_path / "backup.dump"], check=True)
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", "released")
    with contextlib.closing(WorkerProcess(tmp_path / "worker.log", files=(p.__name__,))):
        await runs.decide("waiting", "approve")
        assert (await reaches("queued", "completed")).output == "Swapped."
        assert (await reaches("waiting", "completed")).output == "Shipped."
    (schedule,) = json.loads(cli("schedule", "--list", "--json").out)
    assert (schedule["id"], schedule["agent"], schedule["input"]) == ("greetings", "clerk", "Hello.")
    await check_ledger()


async def test_the_history_of_a_temporal_workflow_replays(tmp_path):
    history = WorkflowHistory.from_json("woken", (tmp_path / "history.json").read_text(encoding="utf-8"))
    assert any(event.HasField("timer_fired_event_attributes") for event in history.events)
    await Replayer(workflows=[Delivery]).replay_workflow(history)
