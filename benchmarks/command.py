"""The command line and the output that all benchmarks share."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

Figures = dict[str, float | int | str]


def parser(description: str | None) -> argparse.ArgumentParser:
    """It also unsets `KAJITORI_DB`, so that no benchmark fills a shared journal or submits to its workers."""
    os.environ.pop("KAJITORI_DB", None)
    arguments = argparse.ArgumentParser(description=description)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    arguments.add_argument("--data", type=Path, default=default, metavar="DIR", help="the data sets")
    arguments.add_argument("--json", action="store_true", help="print one flat JSON object")
    return arguments


def require(path: Path) -> Path:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Name the folder of the data sets with --data.")
    return path


def report(figures: Figures, as_json: bool) -> None:
    rounded = {
        name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()
    }
    if as_json:
        print(json.dumps(rounded))
        return
    width = max(map(len, rounded))
    for name, value in rounded.items():
        print(f"{name:{width}}  {value}")
