"""A fleet of the benchmark's own, with a scripted model behind a real socket."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import psutil

from benchmarks.fleet.payments import VARIABLE, Payments
from kajitori import Agent, JournalError, RunHandle
from kajitori.fleet import local_programs
from kajitori.fleet.local import Postgres, Temporal
from kajitori.journal.journal import current_journal
from kajitori.testing import ModelServer, call

ROOT = Path(__file__).resolve().parents[2]
_PATIENCE = 180.0


class Worker:
    def __init__(self, log: Path, concurrency: int) -> None:
        command = [sys.executable, "-m", "kajitori", "worker", "benchmarks.fleet.programs", "--json"]
        command += ["--health", "0", "--concurrency", str(concurrency)]
        with log.open("ab") as errors:
            self.process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors)
        self._log, self._url = log, ""

    async def health(self) -> dict[str, Any]:
        if not self._url:
            if not (line := await asyncio.to_thread(self.process.stdout.readline)):
                raise SystemExit(f"A worker did not start:\n{self._log.read_text(encoding='utf-8')[-2000:]}")
            self._url = json.loads(line)["health"]
        async with aiohttp.ClientSession() as session, session.get(f"{self._url}/healthz") as response:
            return dict(await response.json())

    async def ready(self) -> None:
        while not (await self.health())["ready"]:
            await asyncio.sleep(0.1)

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


class Cluster:
    """A run's input is its id, how many payments it makes, and the seconds that the model takes to answer."""

    def __init__(self, folder: Path, postgres: Postgres, temporal: Temporal) -> None:
        self.postgres, self.temporal, self.workers = postgres, temporal, list[Worker]()
        self.payments, self.log = Payments(), folder / "workers.log"
        self.asked: dict[str, list[float]] = defaultdict(list)  # when the model was called, by run

    def reply(self, body: dict[str, Any]) -> Any:
        run_id, payments, seconds = body["messages"][0]["content"].split()
        self.asked[run_id].append(time.monotonic())
        time.sleep(float(seconds))
        made = sum(message["role"] == "tool" for message in body["messages"])
        return call("pay", name=f"{run_id}/{made}") if made < int(payments) else "done"

    async def add_workers(self, count: int, concurrency: int) -> None:
        self.workers += [Worker(self.log, concurrency) for _ in range(count)]
        async with asyncio.timeout(_PATIENCE):
            for worker in self.workers:
                await worker.ready()

    def kill(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.kill()

    async def busiest(self) -> tuple[Worker, int]:
        running = {worker: (await worker.health())["running"] for worker in self.workers}
        return max(running.items(), key=lambda pair: pair[1])

    async def submit(self, agent: Agent[str], run_id: str, payments: int, seconds: float) -> RunHandle[str]:
        """As a careful client would: again with the same id, if it cannot tell whether that went through."""
        async with asyncio.timeout(_PATIENCE):
            while True:
                with contextlib.suppress(JournalError):
                    return await agent.start(f"{run_id} {payments} {seconds}", id=run_id)
                await asyncio.sleep(0.2)

    async def value(self, query: str) -> Any:
        return await current_journal().database.submit(
            lambda connection: connection.execute(query).fetchone()[0]
        )

    def processes(self) -> dict[str, list[psutil.Process]]:
        children = psutil.Process().children(recursive=True)
        named = {
            name: [each for each in children if each.name() == name] for name in ("postgres", "temporal")
        }
        return {**named, "worker": [worker.process for worker in self.workers]}


def fetch_servers() -> None:
    local_programs.fetch_if_missing(lambda text: print(text, file=sys.stderr))


@contextlib.asynccontextmanager
async def cluster() -> AsyncIterator[Cluster]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kajitori-fleet-")))
        postgres, temporal = stack.enter_context(Postgres(folder)), stack.enter_context(Temporal(folder))
        made = Cluster(folder, postgres, temporal)
        model = stack.enter_context(ModelServer(made.reply))
        service = stack.enter_context(contextlib.closing(await made.payments.listen()))
        others = {
            name: value for name, value in os.environ.items() if not name.startswith(("TEMPORAL_", "OTEL_"))
        }
        settings = {
            "KAJITORI_DB": postgres.url,
            "TEMPORAL_ADDRESS": temporal.address,
            "KAJITORI_HOME": str(folder / "home"),
            VARIABLE: str(service.sockets[0].getsockname()[1]),
        }
        stack.enter_context(mock.patch.dict(os.environ, {**others, **model.env, **settings}, clear=True))
        try:
            yield made
        finally:
            for worker in made.workers:
                worker.kill()


async def until(condition: Callable[[], Any], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not (await found if asyncio.iscoroutine(found := condition()) else found):
        if time.monotonic() > deadline:
            raise SystemExit(f"After {_PATIENCE:.0f} s, still waiting until {what}.")
        await asyncio.sleep(0.02)
