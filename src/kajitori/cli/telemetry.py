"""This module turns telemetry on for the length of a command."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from kajitori import telemetry
from kajitori.core.errors import UsageError
from kajitori.telemetry.instrumenting import close_active, logs_only
from kajitori.terminal.console import say


@contextlib.contextmanager
def turn_on() -> Iterator[None]:
    """Turns telemetry on.

    OTEL_ variables are often set for a whole machine, so one that is no use here stops no command.
    """
    try:
        turned_on = telemetry.instrument()
    except UsageError as error:
        turned_on = logs_only()  # raises, if it was KAJITORI_LOG that was wrong
        say(f"kajitori: No telemetry is sent. {error}")
    _flush_on_termination()
    try:
        yield
    finally:
        turned_on.close()


def _flush_on_termination() -> None:
    """Flushes telemetry on SIGTERM.

    SIGTERM, which is how a server is stopped, would end the process with the last minute's metrics in it.
    """
    process = os.getpid()

    def flush_and_end(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() == process:  # not in a forked worker
            close_active()
        signal.raise_signal(signal.SIGTERM)

    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, flush_and_end)
