"""This module runs a command, and turns our own errors into a message and an exit code."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator

from kajitori.cli.dotenv import read_dotenv
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.runtime.sync import as_main
from kajitori.terminal.console import say

TELEMETRY_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
    "KAJITORI_LOG",
)


def dispatch(arguments: Namespace) -> int:
    logging.lastResort = _Terminal(logging.WARNING)
    try:
        read_dotenv()
        with telemetry_if_set() if arguments.telemetry else contextlib.nullcontext():
            result = arguments.handler(arguments)
            return int(asyncio.run(as_main(result)) if inspect.iscoroutine(result) else result)
    except KajitoriError as error:
        say(f"kajitori: {error}")
        return 2 if isinstance(error, UsageError) else 1


@contextlib.contextmanager
def telemetry_if_set() -> Iterator[None]:
    """Turns telemetry on if a variable asks for it. Otherwise nothing of it is imported.

    OTEL_ variables are often set for a whole machine, so one that is no use here stops no command.
    """
    if not any(map(os.environ.get, TELEMETRY_VARIABLES)):
        yield
        return
    from kajitori.telemetry import instrument
    from kajitori.telemetry.instrumenting import close_active, logs_only

    try:
        turned_on = instrument()
    except UsageError as error:
        turned_on = logs_only()  # raises, if it was KAJITORI_LOG that was wrong
        say(f"kajitori: No telemetry is sent. {error}")
    _flush_on_termination(close_active)
    with contextlib.closing(turned_on):
        yield


def _flush_on_termination(flush: Callable[[], None]) -> None:
    """Flushes on SIGTERM, which is how a server is stopped, and would lose the last minute's metrics."""
    process = os.getpid()

    def flush_and_end(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() == process:  # not in a forked worker
            flush()
        signal.raise_signal(signal.SIGTERM)

    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, flush_and_end)


class _Terminal(logging.Handler):
    """This handler shows what is logged when nobody has set logging up. A traceback may quote a model or a page."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
