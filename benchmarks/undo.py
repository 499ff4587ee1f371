"""What it costs to keep a run undoable in a large folder: commands, a write, the undo and the erasure."""

from __future__ import annotations

import asyncio
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks import command
from kajitori import Agent, Workspace, runs
from kajitori.testing import ScriptedModel, call
from kajitori.tools.workspace import forget

FILE_BYTES = 2_000


async def measure(folder: Path, count: int) -> command.Figures:
    os.environ["KAJITORI_HOME"] = str(home := folder / "home")
    chance, figures = random.Random(0), command.Figures()
    for number in range(count):
        (inner := folder / "project" / f"d{number // 100}").mkdir(parents=True, exist_ok=True)
        (inner / f"{number}.txt").write_bytes(chance.randbytes(FILE_BYTES))
    workspace = Workspace(folder / "project", confined=True)
    for name, made in {
        "first_command": call("shell", command="sh -c true"),
        "later_command": call("shell", command="sh -c true"),
        "write_file": call("write_file", path="new.txt", content="New."),
        "remove_100_files": call("shell", command="rm -r d0"),
    }.items():
        began = time.process_time()
        await Agent(model=ScriptedModel(made, "Done."), use=[workspace]).run("Go.", id=name)
        figures[f"{name}_cpu_seconds"] = time.process_time() - began
    figures["copies_megabytes"] = sum(file.stat().st_size for file in home.rglob("copies.db")) / 10**6
    began = time.process_time()
    assert len(await runs.undo("remove_100_files")) == 101
    figures["undo_100_files_cpu_seconds"] = time.process_time() - began
    for name in ("remove_100_files", "first_command"):
        began = time.process_time()
        forget(name)
        figures[f"forget_{name}_cpu_seconds"] = time.process_time() - began
    return figures


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--files", type=int, default=10_000, help="how many, of 2 kB each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command.report(asyncio.run(measure(Path(folder), arguments.files)), arguments.json)


if __name__ == "__main__":
    main()
