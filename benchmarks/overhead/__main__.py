"""What kajitori itself costs, beside five other harnesses and a bare loop, on one scripted model server."""

from __future__ import annotations

import argparse
import platform
import sys
import time

from benchmarks import command
from benchmarks.overhead import arena, concurrency, local, long_runs, peers, startup, steps, targets
from benchmarks.overhead.arena import Invalid
from benchmarks.overhead.samples import SMOKE, Sizes

# Each measure, its default number of rounds, and the peers that it runs.
MEASURES = {
    "steps": (steps.measure, 5, peers.PACKAGES),
    "growth": (long_runs.growth, 3, ()),
    "start": (startup.measure, 5, peers.PACKAGES),
    "concurrent": (concurrency.measure, 2, peers.PACKAGES),
    "journal": (long_runs.journal, 1, ("langgraph",)),
    "resume": (long_runs.resume, 3, ()),
    "local": (local.measure, 3, ()),
}


def parse() -> argparse.Namespace:
    parser = command.parser(__doc__)
    parser.prog = "python -m benchmarks.overhead"
    names = list(peers.PACKAGES)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES, help="default: all")
    parser.add_argument("--peers", nargs="+", choices=[*names, "none"], default=names, help="default: all")
    parser.add_argument("--repeats", type=int, metavar="N", help="rounds (default: 2 to 5, by measure)")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it works")
    arguments = parser.parse_args()
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if "none" in arguments.peers and len(arguments.peers) > 1:
        parser.error("--peers takes names or none, not both")
    return arguments


def main() -> None:
    arguments = parse()
    chosen = {name: measure for name, measure in MEASURES.items() if name in arguments.only}
    needed = {name for _, _, names in chosen.values() for name in names}
    figures: command.Figures = {"python_version": platform.python_version()}
    ready, failures = {}, []
    for name in [name for name in peers.PACKAGES if name in needed and name in arguments.peers]:
        try:
            ready[name] = peers.prepare(name)
            figures[f"{name}_version"] = ready[name].version
        except peers.Missing as reason:
            print(f"{name} is missing: {reason}", file=sys.stderr)
            figures[f"{name}_missing"] = str(reason)
    with arena.opened(ready) as opened:
        for name, (measure, repeats, _) in chosen.items():
            began = time.monotonic()
            sizes, repeats = (SMOKE, 1) if arguments.smoke else (Sizes(), repeats)
            try:
                figures |= measure(opened, sizes, arguments.repeats or repeats)
                print(f"Measured {name} in {time.monotonic() - began:.0f} s", file=sys.stderr)
            except Invalid as reason:  # the other measures still stand
                failures.append(f"The measure `{name}` failed. {reason}")
    judged = {} if arguments.smoke else figures  # the targets are not about such sizes
    command.report(figures | targets.totals(judged, ready), arguments.json)
    if not arguments.json:
        print(f"\n{targets.table(judged, ready)}")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
