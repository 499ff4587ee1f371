"""Measures what erasing and the server's reads cost in a large SQLite journal, and how long they hold up other runs.

The journal has 100 real runs, copied with SQL. A tenth of the copies are one user's, and a hundredth are old.
While each thing is erased, an agent makes run after run in the same process, and another in a second process.
A stall is the longest time that any one of those runs took from start to end, its own work included.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.command import Figures, parser, report
from kajitori import Agent, Knowledge, Recall, Request, memory, runs, tool
from kajitori.journal.journal import current_journal
from kajitori.memory.pruning import prune_runs
from kajitori.server import queries
from kajitori.server.routes.usage import get_usage
from kajitori.testing import ScriptedModel, call

SIZES = (10_000, 100_000)
_REAL = 100
_REST_SECONDS = 0.02  # between the runs of a bystander
_LONG_AGO = 1e9
_MARK = "zqxprivate"


@tool(effect="read")
async def look(query: str) -> str:
    """Look it up."""
    return "An ordinary page of text. " * 100


def _reply(request: Request) -> Any:
    _model.requests.clear()
    return "Here is the answer. " * 10 if request.messages[-1].role == "tool" else call("look", query="x")


_model = ScriptedModel(_reply)
_agent = Agent("support", model=_model, tools=[look])


async def _first_runs() -> None:
    for n in range(_REAL):
        await _agent.run("Hello", user=f"u{n % 50}", thread=f"t{n}")


def _multiply(path: Path, size: int) -> None:
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
        for first in range(_REAL, size, _REAL):
            long_ago = _LONG_AGO if first <= size // 100 else None
            db.execute(
                "INSERT INTO runs (n, id, name, user, thread, status, created, head) SELECT n + ?1, id || ?1, name, "
                "CASE n % 10 WHEN 0 THEN 'large' ELSE user END, thread || '-' || ?1, status, coalesce(?2, created), "
                "head FROM runs WHERE n <= ?3",
                (first, long_ago, _REAL),
            )
            db.execute(
                "INSERT INTO events SELECT id + (?1 << 32), version, kind, step, coalesce(?2, time), digest, chain, "
                "salt, payload FROM events WHERE id < (?3 + 1) << 32",
                (first, long_ago, _REAL),
            )
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")
    with path.open("r+b") as file:  # or the first checkpoint would wait for all of it to reach the disk
        os.fsync(file.fileno())


async def _longest_run(until: asyncio.Future[Any]) -> float:
    """A rest that lasts too long counts too, since a run could have come then."""
    longest, due = 0.0, time.perf_counter()
    while not (longest and until.done()):
        await _agent.run("Hello", user="bystander")
        longest = max(longest, time.perf_counter() - due)
        due = time.perf_counter() + _REST_SECONDS
        await asyncio.sleep(_REST_SECONDS)
    return longest * 1000


async def _stand_by() -> None:
    """Each line of input ends a measurement and begins the next."""
    while True:
        line = asyncio.ensure_future(asyncio.to_thread(sys.stdin.readline))
        longest = await _longest_run(line)
        if not line.result():
            return
        print(longest, flush=True)


async def _measure_reads(size: int) -> Figures:
    """Measures the server's reads of every run: their CPU time, and the part of it for which no run could commit."""
    database, held = current_journal().database, [0.0]
    submit = database.submit

    def timed(work: Callable[[Any], Any], connection: Any) -> Any:
        began = time.thread_time()
        result = work(connection)
        held.append(time.thread_time() - began)
        return result

    await current_journal().lookup("opens the journal")
    reads: dict[str, Callable[[], Awaitable[Any]]] = {
        "usage": partial(get_usage, None),
        "sweep": partial(queries.unfinished, ""),
        "list_by_status": partial(queries.page, 20, status="paused"),
        "approvals": partial(queries.open_pauses, None),
    }
    figures: Figures = {}
    with mock.patch.object(database, "submit", lambda work: submit(partial(timed, work))):
        for name, read in reads.items():
            held.clear()
            began = time.process_time()
            await read()
            figures[f"{name}_{size}_cpu_ms"] = (time.process_time() - began) * 1000
            figures[f"{name}_{size}_writer_held_ms"] = sum(held) * 1000
    return figures


async def _measure(home: Path, size: int) -> Figures:
    figures: Figures = {f"journal_{size}_mb": (home / "journal.db").stat().st_size // 10**6}
    remembering = Agent("support", model=_model, tools=[look], use=[Recall(embeddings="none")])
    await remembering.run(f"My number is {_MARK}", id="private", user="one")
    for _ in range(10):
        await remembering.run(f"My name is {_MARK}", user="small")
    (document := home.with_name("contract.md")).write_text(
        f"{_MARK} is a party.\n\n" * 2_000, encoding="utf-8"
    )
    await (knowledge := Knowledge(embeddings="none")).add(document)
    jobs: dict[str, Callable[[], Awaitable[Any]]] = {
        "nothing": partial(asyncio.sleep, 5),
        "delete_run": partial(runs.delete, "private"),
        "forget_10_runs": partial(memory.forget, "small"),
        "remove_document": partial(knowledge.remove, document),
        "read_usage": partial(get_usage, None),
        "prune_a_hundredth": partial(prune_runs, current_journal(), _LONG_AGO + 1),
        "forget_a_tenth": partial(memory.forget, "large"),
    }
    pipe = subprocess.PIPE
    other = await asyncio.create_subprocess_exec(*_again("stand-by"), stdin=pipe, stdout=pipe)
    assert other.stdin and other.stdout

    async def other_stall() -> float:
        assert other.stdin and other.stdout
        other.stdin.write(b"\n")
        return float(await other.stdout.readline())

    try:
        for name, job in jobs.items():
            await other_stall()
            began, work = time.perf_counter(), asyncio.ensure_future(job())
            here = asyncio.ensure_future(_longest_run(work))
            await work
            figures[f"{name}_{size}_seconds"] = time.perf_counter() - began
            figures[f"{name}_{size}_stall_ms"] = await here
            figures[f"{name}_{size}_other_process_stall_ms"] = await other_stall()
        figures[f"traces_{size}"] = int(subprocess.check_output(_again("count")))
    finally:
        other.stdin.close()
        await other.wait()
    del figures[f"nothing_{size}_seconds"]
    return figures


def _count_traces() -> int:
    """In a process of its own, since to close these files drops a process's locks on them."""
    files = Path(os.environ["KAJITORI_HOME"]).glob("journal.db*")
    return sum(file.read_bytes().count(_MARK.encode()) for file in files)


def _again(role: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.erasing", "--role", role]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, nargs="+", default=SIZES, help="the sizes of the journal")
    arguments.add_argument("--reads", action="store_true", help="measure the server's reads instead")
    arguments.add_argument("--role", choices=["fill", "stand-by", "count"], help="for its own processes")
    options = arguments.parse_args()
    if options.role == "count":
        return print(_count_traces())
    if options.role:
        return asyncio.run(_first_runs() if options.role == "fill" else _stand_by())
    figures: Figures = {}
    for size in options.runs:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            home = Path(folder, "home")
            os.environ.update(KAJITORI_HOME=str(home), KAJITORI_CACHE=str(Path(folder, "cache")))
            subprocess.run(_again("fill"), check=True)
            _multiply(home / "journal.db", size)
            figures |= asyncio.run(_measure_reads(size) if options.reads else _measure(home, size))
    if hasattr(os, "getloadavg"):
        figures["load_average"] = os.getloadavg()[0]
    return report(figures, options.json)


if __name__ == "__main__":
    main()
