"""A process that starts and resumes runs until it is killed. Each is forked from one that has done the imports."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import kajitori
from benchmarks.effects import application
from benchmarks.effects.application import Job
from kajitori import Event, Pause, RunFailed, runs
from kajitori.core.errors import LeaseLost, RunBusy
from kajitori.durable import recovery

MARGIN = 0.02
"""In place of the engine's two seconds, which allow for another machine's clock. The service here shares ours."""
_LONGEST_JOB = 90.0
_NAMES = {
    **vars(application),
    **{name: getattr(kajitori, name) for name in ("ask_person", "parallel", "sleep", "step", "workflow")},
    "contextlib": contextlib,
    "__name__": "generated",
}


@dataclass(slots=True)
class Report:
    """`status` is the run's, or `killed`, `hung` or `raised`. `conflicts` is None unless the job checked first."""

    status: str
    reason: str = ""
    pauses: tuple[Pause, ...] = ()
    conflicts: list[str] | None = None
    has_struck: bool = False
    foreign_errors: list[str] = field(default_factory=list)
    """Those that ended the run and that no fault accounts for."""
    events: list[str] = field(default_factory=list)
    cpu_seconds: float = 0.0


class Worker:
    """The driver's end of it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["benchmarks.effects.preload"])
        self._process: Any = None

    async def do(self, job: Job) -> Report:
        if self._process is None:
            self._pipe, theirs = self._context.Pipe()
            self._process = self._context.Process(
                target=_serve, args=(theirs, self._environment), daemon=True
            )
            with theirs:
                self._process.start()
        self._is_killed, ready, loop = False, asyncio.Event(), asyncio.get_running_loop()
        self._pipe.send(job)
        loop.add_reader(self._pipe.fileno(), ready.set)
        try:
            await asyncio.wait_for(ready.wait(), _LONGEST_JOB)
            report = Report("killed") if self._is_killed else self._pipe.recv()
        except TimeoutError:
            report = Report("hung")
        except (EOFError, ConnectionError):
            report = Report("killed")
        finally:
            loop.remove_reader(self._pipe.fileno())
        if report.status in ("killed", "hung"):
            await self.close()
        return report

    def kill(self) -> None:
        self._is_killed = True
        self._process.kill()

    async def close(self) -> None:
        if process := self._process:
            process.kill()
            while process.exitcode is None:
                await asyncio.sleep(0.002)
            self._process = None
            process.close()
            self._pipe.close()


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    recovery.MARGIN = MARGIN
    spent = 0.0
    with contextlib.suppress(EOFError):
        while True:
            application.job.set(job := pipe.recv())
            try:
                report = asyncio.run(_do(job))
                run = asyncio.run(
                    runs.get(job.name)
                )  # now, since a run that its caller has left ends with its loop
                report.status, report.reason, report.pauses = run.status, run.reason, run.pauses
            except Exception:
                report = Report("raised", traceback.format_exc())
            report.cpu_seconds, spent = time.process_time() - spent, time.process_time()
            pipe.send(report)


async def _do(job: Job) -> Report:
    exec(compile(job.source, job.name, "exec", dont_inherit=True), names := dict(_NAMES))
    flow, report, numbers = names[job.name], Report(""), itertools.count(1)
    heard = [0]
    if job.checks_first:
        report.conflicts = [f"{each.kind}: {each.reason}" for each in await runs.check(flow)]

    def on_event(event: Event) -> None:
        if event.seq:
            report.events.append(f"{event.run_id[:6]} {event.seq} {event.kind} {event.step}")
        if event.run_id == job.name:
            heard.append(event.seq)
        is_over = (event.run_id, event.kind) == (job.name, "run.completed")
        if event.seq and not is_over and next(numbers) == job.fault_at:
            report.has_struck = True
            if job.fault == "freeze":
                time.sleep(job.patience * 1.1)
            elif job.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif job.fault.startswith("cancel"):
                task.cancel()
                if job.fault == "cancel_twice":
                    task.get_loop().call_later(0.002, task.cancel)

    async def advance() -> None:
        while True:
            try:
                if job.number == 1:
                    await flow.run(id=job.name, on_event=on_event)
                else:
                    await flow.resume(job.name, job.decisions or None, on_event=on_event)
                return
            except RunBusy:  # on PostgreSQL, until the lease of the killed process is over
                await asyncio.sleep(0.1)

    task = asyncio.create_task(advance())
    try:
        await task
    except RunFailed as failure:
        report.foreign_errors = list(_foreign(failure))
    except LeaseLost:
        pass
    except asyncio.CancelledError:
        # A second cancel leaves the last commit under way, and the judge must not read the run before it.
        for _ in range(100):
            if not max(heard) or (await runs.events(job.name))[-1].seq >= max(heard):
                break
            await asyncio.sleep(0.02)
    return report


def _foreign(error: BaseException | None) -> Iterator[str]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _foreign(inner)
    elif isinstance(error, RunFailed):
        yield from _foreign(error.__cause__)
    elif error and not isinstance(error, (*application.HANDLED, LeaseLost)):
        yield repr(error)
