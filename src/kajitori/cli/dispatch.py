"""Runs a command, and turns our own errors into a message and an exit code."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import inspect
import io
import os
from argparse import Namespace
from pathlib import Path

from kajitori.agent.blocking import as_main
from kajitori.cli.terminal import say
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import decode

MAX_ENV_BYTES = 1_000_000
TELEMETRY_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
    "KAJITORI_LOG",
)


def dispatch(arguments: Namespace) -> int:
    module, _, name = arguments.handler.partition(":")
    try:
        read_dotenv()
        with _telemetry(module):
            result = getattr(importlib.import_module(f"kajitori.cli.{module}"), name)(arguments)
            return int(asyncio.run(as_main(result)) if inspect.iscoroutine(result) else result)
    except KajitoriError as error:
        say(f"kajitori: {error}")
        return 2 if isinstance(error, UsageError) else 1


def _telemetry(module: str) -> contextlib.AbstractContextManager[object]:
    """Nothing of it is imported unless it is asked for. `doctor` and `runs trace` read the settings themselves."""
    if module in ("doctor", "tracing") or not any(map(os.environ.get, TELEMETRY_VARIABLES)):
        return contextlib.nullcontext()
    from kajitori.cli.tracing import turn_on

    return turn_on()


def read_dotenv() -> None:
    """`.env` in the working folder sets the variables that are not set already."""
    path = Path(".env")
    if not path.is_file():
        return
    from dotenv import dotenv_values

    try:
        if path.stat().st_size > MAX_ENV_BYTES:
            raise UsageError(f"it is over {MAX_ENV_BYTES // 10**6} MB")
        for name, value in dotenv_values(stream=io.StringIO(decode(path.read_bytes()), newline=None)).items():
            if value is not None:
                os.environ.setdefault(name, value)
    except UnicodeError:
        raise UsageError(f"Cannot read {path.absolute()}: it is not UTF-8, UTF-16 or cp932 text.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path.absolute()}: {error}.") from None
