"""Starts the server and the contestants, gives them jobs, and checks that each did the same work."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.overhead import peers
from benchmarks.overhead.task import QUESTION, RESULT_BYTES

# No setting, account or tracer of whoever runs the benchmark reaches a contestant.
DROPPED = ("KAJITORI_", "OPENAI_", "OTEL_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_", "AGNO_", "MASTRA_")
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "MASTRA_TELEMETRY_DISABLED": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


class Invalid(Exception):
    """A contestant failed or did other work, so its measure has no figures."""


@dataclass(frozen=True)
class Job:
    """`runs` runs at once, each of `steps` tool calls and then an answer."""

    steps: int
    runs: int = 1
    stream: bool = False
    latency: float = 0.0
    question: str = QUESTION

    def questions(self) -> list[str]:
        return [self.question] if self.runs == 1 else [f"{self.question} ({n})" for n in range(self.runs)]

    def work(self) -> dict[str, int]:
        """What the server must have been sent."""
        requests = self.runs * (self.steps + 1)
        resent = requests * self.steps // 2  # each request carries all the results so far
        return {
            "runs": self.runs,
            "requests": requests,
            "streamed_requests": requests if self.stream else 0,
            "requests_offering_the_tool": requests,
            "right_results": self.runs * self.steps,
            "tool_calls_sent": resent,
            "results_sent": resent,
            "result_bytes_sent": resent * RESULT_BYTES,
        }


@dataclass(frozen=True)
class Outcome:
    """Times are in seconds. `tally` is the server's, and the rest is the contestant's."""

    began: float
    cpu: float
    wall: float
    answers: list[str]
    notes: dict[str, Any]
    tally: Counter[str]


class Arena:
    def __init__(self, url: str, server_pid: int, folder: Path, ready: dict[str, peers.Peer]) -> None:
        self.url = url
        self.server = psutil.Process(server_pid)
        self.folder = folder
        self.peers = ready

    def script(self, **script: Any) -> None:
        self._ask("PUT", "script", json.dumps(script).encode())

    def tally(self) -> Counter[str]:
        return Counter(self._ask("GET", "tally"))

    def _ask(self, method: str, path: str, body: bytes | None = None) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(f"{self.url}/{path}", body, method=method)) as response:
            return json.load(response)

    def new_home(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def variables(self, home: Path) -> dict[str, str]:
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(DROPPED) and not name.upper().endswith("_PROXY")
        }
        kept.pop("PYTHONDONTWRITEBYTECODE", None)  # so a warm-up leaves everyone's bytecode compiled
        return {
            **kept,
            **TELEMETRY_OFF,
            "NODE_COMPILE_CACHE": str(self.folder / "node-bytecode"),
            "PYTHONPATH": str(peers.ROOT),
            "KAJITORI_HOME": str(home),
            "KAJITORI_CACHE": str(self.folder / "cache"),
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "none",
        }


@contextlib.contextmanager
def opened(ready: dict[str, peers.Peer], parent: Path = Path()) -> Iterator[Arena]:
    """Files go in `parent`, because the system's temporary folder may be in memory, where an fsync is free."""
    _allow_many_sockets()
    command = [sys.executable, "-m", "benchmarks.scripted_server"]
    with (
        tempfile.TemporaryDirectory(prefix=".overhead-", dir=parent, ignore_cleanup_errors=True) as folder,
        subprocess.Popen(command, cwd=peers.ROOT, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not (url := server.stdout.readline().strip()):
                raise SystemExit("The scripted server did not start.")
            yield Arena(url, server.pid, Path(folder).resolve(), ready)
        finally:
            server.kill()


def _allow_many_sockets() -> None:
    """Every process inherits this. A shell on macOS allows 256 open files, and many on Linux 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8_192 if hard == resource.RLIM_INFINITY else min(8_192, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Contestant:
    """A process that takes jobs as `contestants/jobs.py` does. It keeps its files in `home`."""

    def __init__(
        self, arena: Arena, name: str, command: list[str], home: Path | None = None, **options: Any
    ) -> None:
        self.arena, self.name = arena, name
        self.home = home or arena.new_home()
        self.prunes = options.get("prune", False)
        self._log = tempfile.TemporaryFile(dir=arena.folder)  # noqa: SIM115
        variables = arena.variables(self.home)
        self.started = time.time()
        self.process = subprocess.Popen(
            [*command, json.dumps(options)],
            cwd=self.home,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            encoding="utf-8",
        )

    def __enter__(self) -> Contestant:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:  # an orderly end closes databases, and writes Node's bytecode
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.communicate(timeout=30)
        self.process.kill()
        with contextlib.suppress(OSError):
            self.process.__exit__(None, None, None)
        self._log.close()

    def do(self, job: Job) -> Outcome:
        self.arena.script(steps=job.steps, latency=job.latency)
        self.send(job)
        outcome = self.outcome()
        self.check(job.work(), outcome.tally)
        self.check_answers(job, outcome)
        return outcome

    def send(self, job: Job) -> None:
        line = json.dumps({"questions": job.questions(), "stream": job.stream})
        try:
            print(line, file=self.process.stdin, flush=True)
        except OSError:
            raise self.failure() from None

    def outcome(self) -> Outcome:
        if not (line := self.process.stdout.readline()):
            raise self.failure()
        return Outcome(**json.loads(line), tally=self.arena.tally())

    def failure(self) -> Invalid:
        self._log.seek(0)
        return Invalid(f"{self.name} failed:\n{self._log.read().decode(errors='replace')[-3_000:]}")

    def check(self, work: dict[str, int], tally: Counter[str]) -> None:
        """Pruning may shorten old results, and nothing else."""
        wrong = [
            f"{tally[name]:,} {name.replace('_', ' ')}, not {wanted:,}"
            for name, wanted in work.items()
            if tally[name] != wanted
            and not (self.prunes and name == "result_bytes_sent" and tally[name] < wanted)
        ]
        if wrong:
            raise Invalid(f"{self.name} did not do the same work: the server saw {'; '.join(wrong)}.")

    def check_answers(self, job: Job, outcome: Outcome) -> None:
        wanted = f"{job.steps} results, " + ("" if self.prunes else f"{job.steps * RESULT_BYTES} bytes")
        if sum(str(answer).startswith(wanted) for answer in outcome.answers) != job.runs:
            raise Invalid(f"{self.name} did not return the model's answer: {outcome.answers[:3]}")

    def peak_bytes(self) -> int:
        """Resident memory at its highest. macOS tells only what it is now."""
        if sys.platform == "linux":
            status = Path(f"/proc/{self.process.pid}/status").read_bytes()
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
        memory = psutil.Process(self.process.pid).memory_info()
        return getattr(memory, "peak_wset", memory.rss)
