"""Right answers, and seconds each, of `kajitori run QUESTION --dir DIR/docs` on the local model."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import command


def ask(question: str, folder: Path, home: str) -> tuple[str, float]:
    """A new process each time, as a user would run it, so the seconds include loading the model."""
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "kajitori", "run", question, "--dir", folder, "--model", "local", "--json"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={**os.environ, "KAJITORI_HOME": home},
    )
    if not done.stdout:
        raise SystemExit(done.stderr.decode(errors="replace"))
    return json.loads(done.stdout)["output"] or "", time.monotonic() - began


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--questions", type=Path, metavar="FILE", help="default: DIR/docs-questions.jsonl")
    arguments = parser.parse_args()
    folder = command.require(arguments.data / "docs")
    listing = command.require(arguments.questions or arguments.data / "docs-questions.jsonl")
    cases = [json.loads(line) for line in listing.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    right, sourced, seconds = [], [], []
    with tempfile.TemporaryDirectory() as home:
        for number, case in enumerate(cases, 1):
            answer, taken = ask(case["question"], folder, home)
            right.append(any(accepted.lower() in answer.lower() for accepted in case["answer_any"]))
            sourced.append(Path(case["file"]).name in answer)
            seconds.append(taken)
            verdict = "right" if right[-1] else "wrong"
            print(f"{number:2} {verdict} {taken:3.0f} s  {case['question']}\n   {answer!r}", file=sys.stderr)
    figures: command.Figures = {
        "questions": len(cases),
        "right": sum(right),
        "accuracy": statistics.fmean(right),
        "names_expected_file": statistics.fmean(sourced),
        "median_seconds": statistics.median(seconds),
        "max_seconds": max(seconds),
    }
    command.report(figures, arguments.json)


if __name__ == "__main__":
    main()
