"""Runs per second and peak memory, with hundreds of runs at once and a model that takes its time."""

from __future__ import annotations

from collections import defaultdict

from benchmarks.command import Figures
from benchmarks.overhead.arena import Arena, Contestant, Job
from benchmarks.overhead.peers import module
from benchmarks.overhead.samples import Sizes, interleaved, ranked, ratio, spread


def measure(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    entries = {
        "kajitori": (module("with_kajitori"), {"prune": True}),
        "bare": (module("bare"), {}),
        "bare_no_journal": (module("bare"), {"journal": False}),  # shows how much the server can take
    } | {name: (peer.command, {}) for name, peer in arena.peers.items()}
    job = Job(sizes.concurrent_steps, sizes.concurrent_runs, latency=sizes.latency)
    rate, memory, cpu, at_once, server = (defaultdict(list) for _ in range(5))
    for name in interleaved(entries, repeats):
        command, options = entries[name]
        # A new process each round, since a peak of memory cannot be unset.
        with Contestant(arena, name, command, steps=job.steps, **options) as contestant:
            contestant.do(Job(job.steps, max(job.runs // 20, 1)))
            before = sum(arena.server.cpu_times()[:2])
            outcome = contestant.do(job)
            server[name].append((sum(arena.server.cpu_times()[:2]) - before) / outcome.wall)
            memory[name].append(contestant.peak_bytes() / 1e6)
        rate[name].append(job.runs / outcome.wall)
        cpu[name].append(outcome.cpu * 1000 / job.runs)
        at_once[name].append(outcome.tally["most_at_once"])

    figures: Figures = {
        "concurrent_runs": job.runs,
        "concurrent_steps": job.steps,
        "concurrent_repeats": repeats,
        "concurrent_latency_ms": job.latency * 1000,
        "concurrent_ceiling_runs_per_second": job.runs / (job.latency * (job.steps + 1)),
    }
    for name in entries:
        figures |= spread(f"concurrent_{name}_runs_per_second", rate[name])
        figures |= spread(f"concurrent_{name}_cpu_ms_per_run", cpu[name])
        figures |= spread(f"concurrent_{name}_peak_mb", memory[name])
        figures[f"concurrent_{name}_most_requests_at_once"] = max(at_once[name])
        figures[f"concurrent_{name}_server_busy_share"] = max(server[name])
    figures |= ratio("concurrent_ratio_to_bare_no_journal", rate["kajitori"], rate["bare_no_journal"])
    if arena.peers:
        best, smallest = ranked(arena.peers, rate)[-1], ranked(arena.peers, memory)[0]
        figures |= {"concurrent_best_peer": best, "concurrent_smallest_peer": smallest}
        figures |= ratio("concurrent_ratio_to_best_peer", rate["kajitori"], rate[best])
        figures |= ratio("concurrent_memory_ratio_to_best_peer", memory["kajitori"], memory[best])
        figures |= ratio("concurrent_memory_ratio_to_smallest_peer", memory["kajitori"], memory[smallest])
    return figures
