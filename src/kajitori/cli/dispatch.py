"""Runs a command, and turns our own errors into a message and an exit code."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import io
import os
from argparse import Namespace
from pathlib import Path

from kajitori.cli.terminal import say
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import decode

MAX_ENV_BYTES = 1_000_000


def dispatch(arguments: Namespace) -> int:
    module, _, name = arguments.handler.partition(":")
    try:
        read_dotenv()
        result = getattr(importlib.import_module(f"kajitori.cli.{module}"), name)(arguments)
        return int(asyncio.run(result) if inspect.iscoroutine(result) else result)
    except KajitoriError as error:
        say(f"kajitori: {error}")
        return 2 if isinstance(error, UsageError) else 1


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
