"""What paused runs cost, how throughput grows with workers, and how long a takeover takes."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import time

import psutil

from benchmarks.command import Figures
from benchmarks.fleet.cluster import Cluster, until
from benchmarks.fleet.programs import asker, payer
from kajitori import Agent, Run
from kajitori.journal.journal import current_journal

CONCURRENCY = 4
MODEL_SECONDS = 1.0
_WORKERS = 3
_IN_FLIGHT = 40
_APPROVED = 10
_DATABASE_BYTES = "SELECT pg_database_size(current_database())"


async def paused(cluster: Cluster, count: int) -> Figures:
    """The first twentieth warms the workers up. Memory is compared between then and the end."""
    await cluster.add_workers(_WORKERS, 20)
    warm, empty = max(1, count // 20), await cluster.value(_DATABASE_BYTES)
    done = await _work(cluster, asker, "warm", warm, 0)
    before, cpu, began = _megabytes(cluster), _cpu_seconds(cluster), time.monotonic()
    done += await _work(cluster, asker, "rest", count - warm, 0)
    seconds, after, spent = time.monotonic() - began, _megabytes(cluster), _cpu_seconds(cluster)
    figures: Figures = {
        "paused_runs": sum(run.status == "paused" for run in done),
        "paused_runs_held_by_workers": sum([(await each.health())["running"] for each in cluster.workers]),
        "worker_mb_after_a_twentieth": before["worker"] / _WORKERS,
        "worker_mb_after_all": after["worker"] / _WORKERS,
        "worker_memory_ratio": after["worker"] / before["worker"],
        "temporal_mb": after["temporal"],
        "database_kb_per_paused_run": (await cluster.value(_DATABASE_BYTES) - empty) / count / 1e3,
        "ceiling_runs_per_second": (count - warm) / seconds,
        **{f"{name}_cpu_ms_per_run": (spent[name] - cpu[name]) * 1e3 / (count - warm) for name in cpu},
    }
    woken = [await asker.resume(run.id, "approve") for run in done[:: max(1, count // _APPROVED)]]
    return {
        **figures,
        "approved_share_completed": sum(run.status == "completed" for run in woken) / len(woken),
    }


async def throughput(cluster: Cluster, rounds: int) -> Figures:
    """Each run makes two model calls and one payment. The slots are always full."""
    figures: Figures = {"concurrency": CONCURRENCY, "model_seconds": MODEL_SECONDS}
    rates = []
    for workers in range(1, _WORKERS + 1):
        await cluster.add_workers(1, CONCURRENCY)
        slots = workers * CONCURRENCY
        await _work(cluster, payer, f"warm{workers}", slots, MODEL_SECONDS / 2)
        began = time.monotonic()
        done = await _work(cluster, payer, f"timed{workers}", rounds * slots, MODEL_SECONDS)
        rates.append(sum(run.status == "completed" for run in done) / (time.monotonic() - began))
        figures[f"runs_per_second_{workers}_workers"] = rates[-1]
    return {**figures, **{f"speedup_{n}_workers": rates[n - 1] / rates[0] for n in range(2, _WORKERS + 1)}}


async def takeover(cluster: Cluster, repeats: int) -> Figures:
    """From `kill -9` in a model call until the model hears that call again, from another worker."""
    await cluster.add_workers(_WORKERS - len(cluster.workers), CONCURRENCY)
    lease, taken = current_journal().database.lease_seconds, []
    for number in range(repeats):
        handle = await cluster.submit(payer, f"takeover-{number}", 0, 0.5 * lease)
        calls = cluster.asked[handle.id]
        await until(calls.__len__, "the run has started")
        await asyncio.sleep(0.25 * lease * number / repeats)  # at different points between two heartbeats
        cluster.kill((await cluster.busiest())[0])
        killed = time.monotonic()
        await handle.wait()
        taken.append(calls[1] - killed)
        await cluster.add_workers(1, CONCURRENCY)
    return {
        "lease_seconds": lease,
        "takeover_seconds": statistics.median(taken),
        "takeover_seconds_max": max(taken),
        "takeover_to_lease": statistics.median(taken) / lease,
    }


async def _work(cluster: Cluster, agent: Agent[str], name: str, count: int, seconds: float) -> list[Run[str]]:
    room = asyncio.Semaphore(_IN_FLIGHT)

    async def one(number: int) -> Run[str]:
        async with room:
            return await (await cluster.submit(agent, f"{name}-{number}", 1, seconds)).wait()

    return await asyncio.gather(*map(one, range(count)))


def _megabytes(cluster: Cluster) -> dict[str, float]:
    processes = cluster.processes()
    return {
        name: sum(each.memory_info().rss for each in processes[name]) / 1e6 for name in ("worker", "temporal")
    }


def _cpu_seconds(cluster: Cluster) -> dict[str, float]:
    """With that of children which have ended, as PostgreSQL's connections do."""
    spent = dict.fromkeys(processes := cluster.processes(), 0.0)
    for name, group in processes.items():
        for process in group:
            with contextlib.suppress(psutil.NoSuchProcess):
                spent[name] += sum(process.cpu_times()[:4])
    return spent
