"""Runs generated workflows through kills, lost replies and deploys, and counts their effects outside the journal.

It exits 1 if a property is violated. Its workers shorten the margin of `reconcile` from 2 seconds to 20 ms.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks import command
from benchmarks.effects.cases import COUNTS, VIOLATIONS, Result, run_cases
from benchmarks.effects.worker import MARGIN


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--cases", type=int, default=1_000, metavar="N")
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="of the first case; the rest count up"
    )
    parser.add_argument("--workers", type=int, default=16, metavar="N", help="cases at a time")
    parser.add_argument(
        "--stories", type=Path, metavar="DIR", help="write each failing case's code and events"
    )
    options = parser.parse_args()
    counts, began = Counter[str](), time.monotonic()

    def on_result(result: Result) -> None:
        counts.update(result.counts)
        for violation in dict.fromkeys(result.violations):
            print(f"seed {result.seed}: {violation}", file=sys.stderr)
        if result.violations and options.stories:
            options.stories.mkdir(parents=True, exist_ok=True)
            story = "\n".join([*result.story, *result.violations, ""])
            (options.stories / f"{result.seed}.txt").write_text(story, encoding="utf-8")

    asyncio.run(run_cases(range(options.seed, options.seed + options.cases), options.workers, on_result))
    figures: command.Figures = {name: counts[name] for name in COUNTS}
    figures["reconcile_margin_seconds"] = MARGIN
    figures["cpu_seconds"] = round(counts["worker_cpu_seconds"] + time.process_time(), 1)
    figures["seconds"] = round(time.monotonic() - began, 1)
    command.report(figures, options.json)
    return int(any(counts[name] for name in VIOLATIONS))


if __name__ == "__main__":
    sys.exit(main())
