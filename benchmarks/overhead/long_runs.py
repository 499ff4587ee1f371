"""What a long run costs: its late steps, its journal, and resuming it after a crash."""

from __future__ import annotations

import sqlite3
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks.command import Figures
from benchmarks.overhead.arena import Arena, Contestant, Invalid, Job
from benchmarks.overhead.peers import module
from benchmarks.overhead.samples import Sizes, interleaved, ratio, spread

WINDOW = 10_000_000  # tokens: nothing is ever summarised, so the history keeps growing
PRUNING = {"": False, "pruning_": True}
# A process that has waited longer spends more CPU on the same code, and an instant server takes longer over a
# longer history. A wait of its own makes early and late steps alike in that, as a real model does.
GROWTH = {
    "": (False, 0.01),
    "pruning_": (True, 0.01),
    "instant_": (False, 0.0),
    "instant_pruning_": (True, 0.0),
}
STEPS_AVERAGED = 15
LANGGRAPH_MOST_STEPS = 100  # its file grows with the square of the steps


def growth(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    steps = sizes.long_steps
    width = min(STEPS_AVERAGED, (steps - 2) // 2)
    windows = {"early": slice(2, 2 + width), "late": slice(steps - width, steps)}  # 3 to 17, around step 10
    taken = defaultdict(list)
    with ExitStack() as stack:
        processes = {}
        for prefix, (prune, _) in GROWTH.items():
            options = {"steps": steps, "window": WINDOW, "prune": prune}
            contestant = Contestant(arena, "kajitori", module("kajitori_timed"), **options)
            processes[prefix] = stack.enter_context(contestant)
            contestant.do(Job(sizes.steps))
        for prefix in interleaved(GROWTH, repeats):
            job = Job(steps, latency=GROWTH[prefix][1])
            for part, costs in _step_costs(processes[prefix].do(job).notes, steps).items():
                for when, window in windows.items():
                    taken[f"growth_{prefix}{when}_{part}_ms"].append(statistics.mean(costs[window]) * 1000)

    figures: Figures = {"growth_steps": steps, "growth_repeats": repeats}
    for name, values in taken.items():
        figures |= spread(name, values)
    for prefix in GROWTH:
        late, early = (taken[f"growth_{prefix}{when}_harness_ms"] for when in ("late", "early"))
        figures |= ratio(f"growth_{prefix}ratio_late_to_early", late, early)
    return figures


def _step_costs(clocks: dict[str, list[float]], steps: int) -> dict[str, list[float]]:
    """The CPU from each request to the next, in three parts."""
    if any(len(readings) != steps + 1 for readings in clocks.values()):
        raise Invalid("The clocks in contestants/kajitori_timed.py no longer see each request once.")
    began, joining, exchange = clocks["began"], clocks["joining"], clocks["exchange"]
    harness = [began[n + 1] - began[n] - joining[n] - exchange[n] for n in range(steps)]
    return {"harness": harness, "joining": joining, "exchange": exchange}


def journal(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    """Sizes do not vary, so nothing is repeated."""
    figures: Figures = {}
    stored = {}
    for steps in sizes.journal_steps:
        stored[steps], conversation = _stored(
            arena, "kajitori", module("with_kajitori"), steps, window=WINDOW
        )
        figures[f"journal_{steps}_steps_bytes"] = stored[steps]
        figures[f"journal_{steps}_steps_conversation_bytes"] = conversation
        figures[f"journal_{steps}_steps_ratio_to_conversation"] = stored[steps] / conversation
        if "langgraph" in arena.peers and steps <= LANGGRAPH_MOST_STEPS:
            theirs, _ = _stored(
                arena, "langgraph", arena.peers["langgraph"].command, steps, checkpointer=True
            )
            figures[f"journal_{steps}_steps_langgraph_bytes"] = theirs
            figures[f"journal_{steps}_steps_ratio_to_langgraph"] = stored[steps] / theirs
    first, *_, middle, last = sizes.journal_steps
    early = (stored[middle] - stored[first]) / (middle - first)
    late = (stored[last] - stored[middle]) / (last - middle)
    figures |= {"journal_early_bytes_per_step": early, "journal_late_bytes_per_step": late}
    if early:  # a file grows by whole pages
        figures["journal_ratio_late_to_early"] = late / early
    return figures


def _stored(arena: Arena, name: str, command: list[str], steps: int, **options: object) -> tuple[int, int]:
    """The bytes of every file that one run leaves, and those of its conversation."""
    with Contestant(arena, name, command, steps=steps, **options) as contestant:
        conversation = contestant.do(Job(steps)).tally["conversation_bytes"]
    (database,) = contestant.home.glob("*.db")
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(file.stat().st_size for file in contestant.home.rglob("*") if file.is_file()), conversation


def resume(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    taken = defaultdict(list)
    job = Job(sizes.long_steps, question="Look everything up, and survive.")
    for prefix in interleaved(PRUNING, repeats):
        home, options = arena.new_home(), {"steps": job.steps, "window": WINDOW, "prune": PRUNING[prefix]}
        for name, seconds in (_crash(arena, home, job, options) | _resume(arena, home, job, options)).items():
            taken[f"resume_{prefix}{name}_ms"].append(seconds * 1000)

    figures: Figures = {"resume_steps": job.steps, "resume_repeats": repeats}
    for name, values in taken.items():
        figures |= spread(name, values)
    for name in (f"resume_{prefix}" for prefix in PRUNING):
        figures |= ratio(
            f"{name}ratio_to_run_overhead", taken[f"{name}wall_ms"], taken[f"{name}run_overhead_ms"]
        )
        if all(taken[f"{name}run_cpu_ms"]):  # it is read in ticks of 10 ms
            figures |= ratio(f"{name}cpu_ratio_to_run", taken[f"{name}cpu_ms"], taken[f"{name}run_cpu_ms"])
    return figures


def _crash(arena: Arena, home: Path, job: Job, options: dict) -> dict[str, float]:
    """Kills the process while it waits for the run's last reply."""
    with Contestant(arena, "kajitori", module("kajitori_resuming"), home, **options) as contestant:
        contestant.do(Job(steps=2, question="Warm up."))
        process = psutil.Process(contestant.process.pid)
        before = sum(process.cpu_times()[:2])
        arena.script(steps=job.steps, answers=False)
        contestant.send(job)
        while not (tally := arena.tally())["runs"]:
            if contestant.process.poll() is not None:
                raise contestant.failure()
            time.sleep(0.1)
        cpu = sum(process.cpu_times()[:2]) - before
        contestant.process.kill()
    contestant.check(job.work(), tally)
    overhead = tally["last_request_at"] - tally["first_request_at"] - tally["server_seconds"]
    return {"run_overhead": overhead, "run_cpu": cpu}


def _resume(arena: Arena, home: Path, job: Job, options: dict) -> dict[str, float]:
    """In a process that has never seen the run. `wall` ends when the server has the whole history again."""
    command = module("kajitori_resuming")
    with Contestant(arena, "resume", command, home, resume=job.question, **options) as contestant:
        contestant.do(Job(steps=2, question="Warm up again."))
        arena.script(steps=job.steps)
        contestant.send(job)
        outcome = contestant.outcome()
    contestant.check({"requests": 1, "right_results": 1, "results_sent": job.steps}, outcome.tally)
    contestant.check_answers(job, outcome)
    return {"wall": outcome.tally["first_request_at"] - outcome.began, "cpu": outcome.cpu}
