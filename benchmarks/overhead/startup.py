"""From starting a process until the server has its first request, and `kajitori --help`."""

from __future__ import annotations

import shutil
import subprocess
import sys
import sysconfig
import time
from collections import defaultdict

from benchmarks.command import Figures
from benchmarks.overhead.arena import Arena, Contestant, Invalid, Job
from benchmarks.overhead.peers import PYTHON_PEERS, module
from benchmarks.overhead.samples import Sizes, interleaved, ranked, ratio, spread
from benchmarks.overhead.steps import LISTED_MODEL


def measure(arena: Arena, sizes: Sizes, repeats: int) -> Figures:
    return {"start_repeats": repeats} | _first_request(arena, repeats) | _help(arena, 4 * repeats)


def _first_request(arena: Arena, repeats: int) -> Figures:
    entries = {
        "kajitori": (module("with_kajitori"), {"prune": True}),
        "listed_model": (module("with_kajitori"), {"prune": True, "model": LISTED_MODEL}),
        "bare": (module("bare"), {}),
    } | {name: (peer.command, {}) for name, peer in arena.peers.items()}
    homes = {name: arena.new_home() for name in entries}  # the journal exists, as on any start but the first
    taken = defaultdict(list)
    for name in interleaved(entries, repeats + 1):
        command, options = entries[name]
        with Contestant(arena, name, command, homes[name], steps=1, **options) as contestant:
            arrived = contestant.do(Job(steps=1)).tally["first_request_at"]
        taken[name].append((arrived - contestant.started) * 1000)
    taken = {name: values[1:] for name, values in taken.items()}  # the first round warms up

    figures: Figures = {}
    for name, values in taken.items():
        figures |= spread(f"start_{name}_ms", values)
    figures |= ratio("start_ratio_to_bare", taken["kajitori"], taken["bare"])
    if rivals := ranked([name for name in PYTHON_PEERS if name in arena.peers], taken):
        figures["start_fastest_python_peer"] = rivals[0]
        for prefix, name in (("start", "kajitori"), ("start_listed_model", "listed_model")):
            figures |= ratio(f"{prefix}_ratio_to_fastest_python_peer", taken[name], taken[rivals[0]])
    return figures


def _help(arena: Arena, repeats: int) -> Figures:
    if not (program := shutil.which("kajitori", path=sysconfig.get_path("scripts"))):
        raise Invalid("The kajitori command is not installed beside this Python. Run `uv sync`.")
    commands = {"help": [program, "--help"], "interpreter": [sys.executable, "-c", "pass"]}
    home = arena.new_home()
    variables = arena.variables(home)
    taken = defaultdict(list)
    for name in interleaved(commands, repeats + 1):
        began = time.perf_counter()
        subprocess.run(commands[name], cwd=home, env=variables, stdout=subprocess.DEVNULL, check=True)
        taken[name].append((time.perf_counter() - began) * 1000)
    ours, bare = taken["help"][1:], taken["interpreter"][1:]
    return (
        spread("help_ms", ours)
        | spread("interpreter_ms", bare)
        | ratio("help_ratio_to_interpreter", ours, bare)
    )
