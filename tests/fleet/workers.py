"""Worker processes for tests."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from kajitori import runs
from kajitori.fleet.client import connect
from kajitori.fleet.delivery import journal_tag, workflow_id
from kajitori.journal.journal import current_journal
from kajitori.journal.outbox import fleet_queue

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = "tests.fleet.programs"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WorkerProcess:
    def __init__(self, log, *flags, files=(PROGRAMS,), env=None):
        self._log, self._url = log, None
        with open(log, "wb") as errors:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "kajitori",
                    "worker",
                    *files,
                    *map(str, flags),
                    *("--json", "--health", "0"),
                ],
                cwd=ROOT,
                env={**os.environ, **(env or {})},
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def health(self, path="readyz"):
        """The status and the body."""
        if self._url is None:
            line = self.process.stdout.readline()
            assert line, self.log
            self._url = json.loads(line)["health"]
        try:
            with _direct.open(f"{self._url}/{path}", timeout=30) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    async def ready(self):
        await eventually(lambda: self.health()[0] == 200)
        return self

    async def ended(self):
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.03)


async def reaches(run_id, status):
    async def is_there():
        return (await runs.get(run_id)).status == status and not await current_journal().is_owned(run_id)

    await eventually(is_there)
    return await runs.get(run_id)


async def workflow_of(run_id):
    tag = journal_tag(await current_journal().key())
    return (await connect()).get_workflow_handle(workflow_id(fleet_queue(), tag, run_id))


async def kinds(run_id, prefix="run."):
    return [event.kind for event in await runs.events(run_id) if event.kind.startswith(prefix)]


async def children(run_id):
    return await current_journal().descendants(run_id)
