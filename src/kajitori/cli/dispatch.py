"""This module runs a command, and turns our own errors into a message and an exit code."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import os
from argparse import Namespace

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


def telemetry_if_set() -> contextlib.AbstractContextManager[object]:
    """Turns telemetry on if a variable asks for it. Otherwise nothing of it is imported."""
    if not any(map(os.environ.get, TELEMETRY_VARIABLES)):
        return contextlib.nullcontext()
    from kajitori.cli.telemetry import turn_on

    return turn_on()


class _Terminal(logging.Handler):
    """This handler shows what is logged when nobody has set logging up. A traceback may quote a model or a page."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
