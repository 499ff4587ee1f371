"""`kajitori worker` executes the runs that are submitted to the fleet."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.core.errors import UsageError
from kajitori.terminal.console import say, show_json
from kajitori.terminal.flags import Parser, count, set_handler

if TYPE_CHECKING:
    from kajitori.fleet.worker import Worker
    from kajitori.runtime.program import Program


MAX_CONCURRENCY = 10_000
MAX_DRAIN_SECONDS = 86_400
_EXIT_SECONDS = 10.0


def configure(command: Parser) -> None:
    set_handler(command, work)
    command.add_argument("files", nargs="+", metavar="FILE.py[:NAME]", help="the agents and workflows to run")
    command.add_argument(
        "--concurrency", type=count, default=20, metavar="N", help="runs at work at once (default: 20)"
    )
    command.add_argument(
        "--rate",
        action="append",
        default=[],
        metavar="MODEL=N/UNIT",
        help="calls of a provider or a model by the whole fleet, as in openai=500/min; may be repeated",
    )
    command.add_argument("--spread", action="store_true", help="let other workers execute sub-agents")
    command.add_argument(
        "--drain-seconds",
        type=float,
        default=20,
        metavar="S",
        help="for runs to finish after SIGTERM, before they are handed over (default: 20)",
    )
    command.add_argument(
        "--health", type=count, metavar="PORT", help="answer /healthz and /readyz there; 0 for any"
    )
    command.add_argument("--host", default="127.0.0.1", help="the address of --health (default: 127.0.0.1)")


async def work(arguments: Namespace) -> int:
    from kajitori.fleet import client
    from kajitori.fleet.rates import Rates
    from kajitori.models import retries

    queue, rates = _checked(arguments), Rates(arguments.rate)
    from kajitori.fleet.worker import Worker

    programs = _load(arguments.files)
    worker = Worker(
        kajitori.current_runtime().journal,
        programs,
        queue,
        concurrency=arguments.concurrency,
        spread=arguments.spread,
    )
    with contextlib.suppress(client.TemporalDown):  # only a wrong setting is a reason not to start
        await client.connect()
    retries.pace = rates.pace if rates.gaps else None
    async with _health(worker, arguments) as url:
        _on_signals(lambda: _stop(worker, arguments.drain_seconds))
        if arguments.json:
            show_json({"queue": queue, "names": list(programs), "health": url}, indent=None)
        else:
            say(f"Working on {', '.join(programs)} from the queue {queue!r} at {client.address()}.")
            if url:
                say(f"Health is at {url}/healthz and {url}/readyz.")
        await worker.serve(arguments.drain_seconds)
    # Whatever is still waiting for a server that is down must not keep the process.
    leaving = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    leaving.daemon = True
    leaving.start()
    return 0


def _checked(arguments: Namespace) -> str:
    from kajitori.fleet import client
    from kajitori.journal.outbox import fleet_queue

    if not 1 <= arguments.concurrency <= MAX_CONCURRENCY:
        raise UsageError(f"--concurrency is 1 to {MAX_CONCURRENCY:,}; got {arguments.concurrency}.")
    if not 0 <= arguments.drain_seconds <= MAX_DRAIN_SECONDS:
        raise UsageError(f"--drain-seconds is 0 to {MAX_DRAIN_SECONDS:,}; got {arguments.drain_seconds}.")
    if (queue := fleet_queue()) is None:
        unset = [name for name in ("KAJITORI_DB", "TEMPORAL_ADDRESS") if not os.environ.get(name, "").strip()]
        raise UsageError(
            f"A worker needs PostgreSQL and Temporal. Set {' and '.join(unset)}. "
            "`kajitori services` starts both on this machine."
        )
    client.require_temporal()
    return queue


def _load(specs: list[str]) -> dict[str, Program[Any]]:
    from kajitori.cli.programs import programs_in

    programs: dict[str, Program[Any]] = {}
    for program in (program for spec in specs for program in programs_in(spec)):
        if programs.setdefault(program.name, program) is not program:
            raise UsageError(f"Two agents or workflows are named {program.name!r}. Give each its own name.")
        kajitori.current_runtime().check_start(program, {})  # a misspelt model fails now, not at a run
    return programs


def _on_signals(act: Callable[[], None]) -> None:
    import asyncio

    loop, process = asyncio.get_running_loop(), os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() == process:
            loop.call_soon_threadsafe(act)
        else:  # in a process that a tool has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)


def _stop(worker: Worker, seconds: float) -> None:
    report = worker.report()
    worker.stop()
    if report["draining"]:
        say("Stopping now. An effect that is cut short has an unknown outcome.")
    elif report["running"]:
        say(f"Draining: {report['running']} at work, with {seconds:g} s to finish. A second signal hurries.")


@contextlib.asynccontextmanager
async def _health(worker: Worker, arguments: Namespace) -> AsyncIterator[str | None]:
    import asyncio

    if arguments.health is None:
        yield None
        return
    from kajitori.fleet.health import HealthServer
    from kajitori.network.listening import listen

    listener, url = listen(arguments.host, arguments.health)
    server = HealthServer(worker.report)
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await serving
