"""The faults of `benchmarks.fleet`, at a small size."""

import pytest

from benchmarks.fleet import chaos
from benchmarks.fleet.cluster import cluster
from tests import fleet_servers


@pytest.mark.timeout(400)
async def test_kills_a_freeze_and_restarts_lose_no_run_and_repeat_no_effect(monkeypatch):
    for name in ("postgres", "temporal"):
        fleet_servers.need(name)
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    async with cluster() as fleet:
        figures = await chaos.measure(fleet, count=60, kills=2, seed=1)
    faults = [figures[name] for name in ("kills", "freezes", "postgres_restarts", "temporal_restarts")]
    assert faults == [2, 1, 1, 1] and figures["fewest_runs_at_work_at_a_fault"] > 0
    assert (figures["lost"], figures["repeated_effects"], figures["broken_chains"]) == (0, 0, 0)
    assert (figures["completed_after_answers"], figures["effects"]) == (60, 60 * chaos.PAYMENTS)
