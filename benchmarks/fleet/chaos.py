"""Runs with effects, while workers are killed and frozen and both servers crash."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections import Counter
from typing import Any

from benchmarks.command import Figures
from benchmarks.fleet.cluster import Cluster, until
from benchmarks.fleet.programs import payer
from kajitori import Run, RunHandle, RunNotFound, runs
from kajitori.journal.journal import current_journal

PAYMENTS = 3
WORKERS = 3
_CONCURRENCY = 10
_MODEL_SECONDS = 0.3
_STALLED_SECONDS = 120.0
_NO_LAPSED_LEASE = """
    SELECT count(*) = 0 FROM leases JOIN runs ON id = leases.name WHERE until < now() AND status = 'running'
"""


async def measure(cluster: Cluster, count: int, kills: int, seed: int) -> Figures:
    chance, faults = random.Random(seed), Faults(cluster)
    plan = [faults.freeze, faults.restart_postgres, faults.restart_temporal, *[faults.kill] * kills]
    chance.shuffle(plan)
    ids, handles = [f"chaos-{number}" for number in range(count)], list[RunHandle[str]]()
    await cluster.add_workers(WORKERS, _CONCURRENCY)
    began = time.monotonic()

    async def submit(share: list[str]) -> None:
        for run_id in share:
            handles.append(await cluster.submit(payer, run_id, PAYMENTS, _MODEL_SECONDS))

    # Each fault has its share of the runs: half are under way when it comes, and half are submitted during it.
    for number, fault in enumerate(plan):
        share = ids[number :: len(plan)]
        await submit(first := share[::2])
        await until(lambda first=first: any(each in cluster.asked for each in first), "a run has started")
        await asyncio.sleep(_MODEL_SECONDS + chance.random() * 0.4)
        await asyncio.gather(fault(), submit(share[1::2]))
    await _settled(handles)
    seconds, found = time.monotonic() - began, [await _get(run_id) for run_id in ids]
    paid, looked_up = cluster.payments.paid, cluster.payments.looked_up
    doubtful = [run for run in found if run and _is_doubtful(run)]
    completed = sum(is_paid_in_full(run, set(paid)) for run in found)
    return {
        "runs": count,
        **faults.counts,
        "fewest_runs_at_work_at_a_fault": min(faults.at_work),
        "completed": completed,
        "paused_on_unknown_outcome": len(doubtful),
        "lost": count - completed - len(doubtful),
        "repeated_effects": repeats(paid),
        "effects": len(paid),
        "unknown_that_had_happened": sum(looked_up.values()),
        "unknown_that_had_not": len(looked_up) - sum(looked_up.values()),
        "refused_as_late": cluster.payments.late,
        "broken_chains": sum([await runs.verify(run.id) is not None for run in found if run]),
        "chaos_seconds": seconds,
    }


class Faults:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.counts: Counter[str] = Counter()
        self.at_work: list[int] = []

    async def kill(self) -> None:
        worker, running = await self._cluster.busiest()
        self._cluster.kill(worker)
        self._count("kills", running)
        await self._cluster.add_workers(1, _CONCURRENCY)

    async def freeze(self) -> None:
        """Until others have taken its runs over, so that it wakes as their former owner."""
        worker, running = await self._cluster.busiest()
        worker.process.suspend()
        try:
            await asyncio.sleep(current_journal().database.lease_seconds)
            await until(lambda: self._cluster.value(_NO_LAPSED_LEASE), "its runs are taken over")
        finally:
            worker.process.resume()
        self._count("freezes", running)

    async def restart_postgres(self) -> None:
        self._count("postgres_restarts", await self._leases())
        await asyncio.to_thread(self._cluster.postgres.restart, crash=True)

    async def restart_temporal(self) -> None:
        self._count("temporal_restarts", await self._leases())
        await asyncio.to_thread(self._cluster.temporal.restart, crash=True)

    def _count(self, name: str, at_work: int) -> None:
        self.counts[name] += 1
        self.at_work.append(at_work)

    async def _leases(self) -> int:
        return int(await self._cluster.value("SELECT count(*) FROM leases WHERE until > now()"))


def repeats(paid: list[str]) -> int:
    return len(paid) - len(set(paid))


def is_paid_in_full(run: Run[Any] | None, paid: set[str]) -> bool:
    return bool(run and run.status == "completed" and {f"{run.id}/{n}" for n in range(PAYMENTS)} <= paid)


def _is_doubtful(run: Run[Any]) -> bool:
    return run.status == "paused" and {pause.kind for pause in run.pauses} == {"unknown_outcome"}


async def _get(run_id: str) -> Run[Any] | None:
    with contextlib.suppress(RunNotFound):
        return await runs.get(run_id)
    return None


async def _settled(handles: list[RunHandle[str]]) -> None:
    """Until all are at rest, or nothing moves any more. What is left then counts as lost."""
    waiting = {asyncio.create_task(handle.wait()) for handle in handles}
    while waiting:
        done, waiting = await asyncio.wait(waiting, timeout=_STALLED_SECONDS)
        for task in done:
            task.exception()  # a failed run is counted from the journal
        if not done:
            break
    for task in waiting:
        task.cancel()
