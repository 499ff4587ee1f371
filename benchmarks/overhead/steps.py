"""The client's CPU and wall time per step."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack

from benchmarks.command import Figures
from benchmarks.overhead.arena import Arena, Contestant, Job
from benchmarks.overhead.peers import module
from benchmarks.overhead.samples import Sizes, interleaved, ranked, ratio, spread

# A name with a listed price and window, which kajitori looks up.
LISTED_MODEL = "gpt-4.1"
OURS = {
    "kajitori": {},
    "pruning": {"prune": True},
    "effect_tool": {"effect": "write"},
    "sync_tool": {"sync": True},
    "listed_model": {"model": LISTED_MODEL},
}
OURS_STREAMED = {"streamed": "kajitori", "pruning_streamed": "pruning"}


def measure(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    others = {"bare": module("bare")} | {name: peer.command for name, peer in arena.peers.items()}
    entries = {name: (module("with_kajitori"), options) for name, options in OURS.items()}
    entries |= {name: (command, {}) for name, command in others.items()}
    streamed = OURS_STREAMED | {f"{name}_streamed": name for name in others}
    cases = {name: name for name in entries} | streamed
    cpu, wall, sent = defaultdict(list), defaultdict(list), {}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(Contestant(arena, name, command, steps=sizes.steps, **options))
            for name, (command, options) in entries.items()
        }
        for case in interleaved(cases, repeats + 1):
            outcome = processes[cases[case]].do(Job(sizes.steps, stream=case in streamed))
            if case in sent:  # the first round warms up
                cpu[case].append(outcome.cpu * 1000 / sizes.steps)
                wall[case].append(outcome.wall * 1000 / sizes.steps)
            sent[case] = outcome.tally["request_bytes"]

    figures: Figures = {"steps": sizes.steps, "repeats": repeats}
    for case in cases:
        figures |= spread(f"{case}_cpu_ms_per_step", cpu[case])
        figures |= spread(f"{case}_wall_ms_per_step", wall[case])
        figures[f"{case}_request_bytes"] = sent[case]
    for case in [*OURS, *OURS_STREAMED]:
        prefix = "" if case == "kajitori" else f"{case}_"
        suffix = "_streamed" if case in streamed else ""
        figures |= ratio(f"{prefix}ratio_to_bare", cpu[case], cpu[f"bare{suffix}"])
        if arena.peers:
            fastest = ranked([name + suffix for name in arena.peers], cpu)[0]
            figures[f"fastest_peer{suffix}"] = cases[fastest]
            figures |= ratio(f"{prefix}ratio_to_fastest_peer", cpu[case], cpu[fastest])
    return figures
