"""This module keeps standard input and output for the protocol alone."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import json
import os
import re
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, cast

import anyio
from mcp import types
from mcp.server.lowlevel.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

MAX_MESSAGE_BYTES = 4 * 2**20
_EDGE = 300
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[\w.:-]{1,100}")\s*'
# Clients write a request's id first or last. Any other `id` may belong to its arguments.
_FIRST_ID = re.compile(rb'\s*\{\s*(?:"(?:jsonrpc|method)"\s*:\s*"[\w./]*"\s*,\s*)*' + _ID + b",")
_LAST_ID = re.compile(_ID + rb"\}\s*\Z")


@functools.cache
def claim() -> tuple[BinaryIO, BinaryIO]:
    """From now on, what this process and its children print goes to stderr, and their stdin is empty.

    The SDK does this only while it serves, which lets through what is printed on import, what is
    still in a buffer when it stops, and what is printed at exit.
    """
    wire = os.fdopen(os.dup(0), "rb", closefd=False), os.fdopen(os.dup(1), "wb", closefd=False)
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    return wire


class Stdio:
    def __init__(self) -> None:
        self._has_ended = False
        self._task = asyncio.current_task()
        self._replies: Any = None

    def is_closing(self) -> bool:
        return self._has_ended or bool(self._task and self._task.cancelling())

    async def serve(self, server: Server[Any]) -> None:
        source, sink = claim()
        lines = cast("anyio.AsyncFile[str]", self._lines(source))
        text = anyio.wrap_file(io.TextIOWrapper(sink, encoding="utf-8", newline="\n"))
        try:
            async with stdio_server(lines, text) as (requests, self._replies):
                await server.run(requests, self._replies, server.create_initialization_options())
        except* BrokenPipeError:
            pass  # the client has gone

    async def _lines(self, source: BinaryIO) -> AsyncIterator[str]:
        loop, room = asyncio.get_running_loop(), threading.Semaphore()
        queue: asyncio.Queue[tuple[bytes, bytes | None]] = asyncio.Queue()

        def read() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                while room.acquire():
                    loop.call_soon_threadsafe(queue.put_nowait, message := _read_message(source))
                    if not message[0]:
                        return

        # A daemon, because nothing can interrupt the read, and Ctrl-C must not wait for another line.
        threading.Thread(target=read, name="kajitori mcp stdin", daemon=True).start()
        while (message := await queue.get())[0]:
            line, end = message
            if end is not None:
                await self._replies.send(_too_long(line, end))
            elif line.strip():
                yield line.decode("utf-8-sig", "replace")
            room.release()
        self._has_ended = True


def _read_message(source: BinaryIO) -> tuple[bytes, bytes | None]:
    """Returns a line and None or, of one that is too long, its two ends. It is empty at the end of the input."""
    try:
        line = piece = source.readline(MAX_MESSAGE_BYTES + 1)
        if len(line) <= MAX_MESSAGE_BYTES:
            return line, None
        end = line[-_EDGE:]
        while piece and not piece.endswith(b"\n"):
            piece = source.readline(MAX_MESSAGE_BYTES)
            end = (end + piece)[-_EDGE:]
    except OSError:
        return b"", None
    return line[:_EDGE], end


def _too_long(start: bytes, end: bytes) -> SessionMessage:
    found = _FIRST_ID.match(start) or _LAST_ID.search(end)
    error = types.ErrorData(
        code=types.INVALID_REQUEST,
        message=f"A message may have {MAX_MESSAGE_BYTES // 2**20} MiB at most. Let the agent read a file instead.",
    )
    return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=found and json.loads(found[1]), error=error))
