"""Writes what a fleet keeps in PostgreSQL and in Temporal. `write.py` runs this on the release's code."""

import asyncio
import contextlib
import re
import sys
from pathlib import Path

from tests.fleet.workers import WorkerProcess, reaches, workflow_of
from tests.helpers import cli
from tests.released import programs as p
from tests.released.write_files import fill_ledger


async def main(folder):
    log = folder.with_name("worker.log")
    with contextlib.closing(await WorkerProcess(log, files=(p.__name__,)).ready()):
        await p.remind.start(2, id="woken")
        await p.clerk.start("Ship the tea.", id="waiting")
        await reaches("woken", "completed")
        await reaches("waiting", "paused")
        await (workflow := await workflow_of("woken")).result()
        history = (await workflow.fetch_history()).to_json()
    (folder / "history.json").write_text(
        re.sub(r'"identity": ".*"', '"identity": ""', history), encoding="utf-8"
    )
    await p.clerk.start("Swap the bowl.", id="queued")
    cli("schedule", "@yearly", "Hello.", "--agent", f"{p.__name__}:clerk", "--name", "greetings")
    await fill_ledger()
    cli("db", "backup", folder / "backup.dump")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
