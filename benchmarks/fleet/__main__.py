"""The fleet under faults, with paused runs, and with more workers. Each part has servers of its own."""

from __future__ import annotations

import asyncio
import sys
from argparse import Namespace

from benchmarks import command
from benchmarks.fleet import capacity, chaos
from benchmarks.fleet.cluster import cluster, fetch_servers
from kajitori import KajitoriError

PARTS = ("chaos", "paused", "throughput", "takeover")


async def measure(arguments: Namespace) -> command.Figures:
    figures: command.Figures = {}
    for part in arguments.only:
        print(f"Measuring {part}.", file=sys.stderr)
        async with cluster() as fleet:
            if part == "chaos":
                figures |= await chaos.measure(fleet, arguments.runs, arguments.kills, arguments.seed)
            elif part == "paused":
                figures |= await capacity.paused(fleet, arguments.paused)
            elif part == "throughput":
                figures |= await capacity.throughput(fleet, rounds=8)
            else:
                figures |= await capacity.takeover(fleet, repeats=3)
    return figures


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=1_000, help="under faults (default: 1,000)")
    parser.add_argument("--kills", type=int, default=20, help="of workers (default: 20)")
    parser.add_argument("--paused", type=int, default=10_000, help="runs left paused (default: 10,000)")
    parser.add_argument("--seed", type=int, default=1, help="of the order and timing of the faults")
    arguments = parser.parse_args()
    if arguments.kills < 0 or arguments.runs < 2 * (arguments.kills + 3) or arguments.paused < 2:
        parser.error("each fault needs two runs or more, and --paused is 2 or more")
    try:
        fetch_servers()
        figures = asyncio.run(measure(arguments))
    except KajitoriError as error:
        raise SystemExit(str(error)) from None
    command.report(figures, arguments.json)
    if any(map(figures.get, ("lost", "repeated_effects", "paused_on_unknown_outcome"))):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
