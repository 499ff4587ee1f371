"""The faults of `benchmarks.fleet`, at a small size."""

import pytest

from benchmarks.fleet import chaos, payments
from benchmarks.fleet.cluster import cluster
from tests import fleet_servers


@pytest.mark.timeout(400)
async def test_kills_a_freeze_and_restarts_lose_no_run_repeat_no_effect_and_need_no_person(monkeypatch):
    for name in ("postgres", "temporal"):
        fleet_servers.need(name)
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    async with cluster() as fleet:
        figures = await chaos.measure(fleet, count=60, kills=2, seed=1)
    faults = [figures[name] for name in ("kills", "freezes", "postgres_restarts", "temporal_restarts")]
    assert faults == [2, 1, 1, 1] and figures["fewest_runs_at_work_at_a_fault"] > 0
    assert (figures["lost"], figures["repeated_effects"], figures["broken_chains"]) == (0, 0, 0)
    assert figures["paused_on_unknown_outcome"] == 0
    assert (figures["completed"], figures["effects"]) == (60, 60 * chaos.PAYMENTS)


async def test_the_payment_service_refuses_a_late_request_and_counts_a_repeat(monkeypatch):
    service = payments.Payments()
    async with await service.listen() as server:
        monkeypatch.setenv(payments.VARIABLE, str(server.sockets[0].getsockname()[1]))
        assert await payments.request("pay", "a", 0) == "late"
        assert await payments.request("find", "a") == "absent"
        for _ in range(2):
            await payments.request("pay", "a", "inf")
        assert await payments.request("find", "a") == "paid" and chaos.repeats(service.paid) == 1
