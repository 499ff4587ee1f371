"""This module runs a parser in a process of its own.

A few hundred kilobytes of odd markup can keep a parser busy for an hour or fill the memory, and a thread cannot be
stopped. `multiprocessing` would run the caller's script again, or fork its threads. A request is two frames, the
arguments as JSON and the body, and an answer is two as well, a refusal or nothing and the result.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_START = f"import sys; sys.path += sys.argv[4:]; from {__name__} import serve; serve(*sys.argv[1:4])"
_MAX_FRAME_BYTES = 1 << 31


class ParserProcess:
    """`ParserProcess` is a child process that calls `function(body, *arguments)` for each request, and can be stopped
    at any time.

    It starts when it is first needed, and again after it has died. It takes one request at a time. Close it.

    Args:
        function: Stands at the top of a module that can be imported, and returns bytes.
        refusal: An error of this class that the function raises is raised here too, with the same message.
        memory_bytes: The most that the process may allocate, on Linux. 0 sets no limit.
    """

    def __init__(
        self,
        function: Callable[..., bytes],
        *,
        refusal: type[Exception] = ChildProcessError,
        memory_bytes: int = 0,
    ) -> None:
        self._arguments = [
            *(f"{each.__module__}:{each.__name__}" for each in (function, refusal)),
            f"{memory_bytes:d}",
        ]
        self._refusal = refusal
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    async def parse(self, body: bytes, *arguments: Any, timeout: float) -> bytes:
        """Returns the function's result. Raises like `parse_sync`, and `TimeoutError` after `timeout` seconds."""
        import asyncio

        from kajitori.core.threads import in_thread

        process = self._started()
        try:
            async with asyncio.timeout(timeout):
                return await in_thread(self._exchange, process, body, arguments)
        except (TimeoutError, asyncio.CancelledError):
            _end(process)
            raise

    def parse_sync(self, body: bytes, *arguments: Any) -> bytes:
        """Blocks until the result is there. Raises `ChildProcessError` if the process dies or cannot start."""
        return self._exchange(self._started(), body, arguments)

    def close(self) -> None:
        """Ends the process for good. Any thread may call it."""
        with self._lock:
            self._is_closed = True
        if self._process:
            _end(self._process)

    def _started(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise ChildProcessError("The parser is closed.")
            if self._process is None or self._process.returncode is not None:
                try:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-c", _START, *self._arguments, *_import_path()],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                    )
                except OSError as error:
                    raise ChildProcessError(f"The parser cannot start: {error}") from error
            return self._process

    def _exchange(self, process: subprocess.Popen[bytes], body: bytes, arguments: tuple[Any, ...]) -> bytes:
        assert process.stdin and process.stdout
        request = json.dumps(arguments).encode()
        try:
            _send(process.stdin, request, body)
            refusal, result = _receive(process.stdout), _receive(process.stdout)
        except (OSError, ValueError, EOFError):
            _end(process)
            raise ChildProcessError("The parser ended without an answer.") from None
        if refusal:
            raise self._refusal(json.loads(refusal))
        return result


def serve(function: str, refusal: str, memory_bytes: str) -> None:
    """Answers requests in the child, until its input ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    if sys.platform == "linux" and int(memory_bytes):
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (int(memory_bytes), int(memory_bytes)))
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    parse, refused = _imported(function), _imported(refusal)
    while True:
        arguments, body = json.loads(_receive(requests)), _receive(requests)
        try:
            _send(answers, b"", parse(body, *arguments))
        except refused as error:
            _send(answers, json.dumps(str(error)).encode(), b"")


def _import_path() -> list[str]:
    """Returns what the child needs where the path was set from inside the interpreter, as on AWS Lambda.

    Like `-P`, it leaves out the working folder, where a model may have written a module.
    """
    paths = []
    with contextlib.suppress(OSError):
        paths = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(os.getcwd())]
    return [*paths, str(Path(__file__).parents[2])]


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), process:
        process.kill()


def _send(pipe: IO[bytes], *frames: bytes) -> None:
    for frame in frames:
        pipe.writelines([len(frame).to_bytes(8), frame])
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    head = pipe.read(8)
    length = int.from_bytes(head)
    # Too great a length is text that something printed while the interpreter started.
    if len(head) < 8 or length >= _MAX_FRAME_BYTES or len(frame := pipe.read(length)) < length:
        raise EOFError
    return frame
