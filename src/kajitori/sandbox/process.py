"""This module runs a command so that a cancel or a timeout ends it together with everything that it started."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import decode, mend

MAX_OUTPUT_BYTES = 2_000_000
_DRAIN_SECONDS = 0.5
_REAP_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class ProcessResult:
    """A `ProcessResult` holds a program's exit code and output.
    On POSIX, a negative `exit_code` is the signal that ended the process."""

    exit_code: int
    stdout: str
    stderr: str


class ProcessTimeout(KajitoriError, TimeoutError):
    """The command was ended at its time limit. `stdout` and `stderr` hold what it had written."""

    stdout = ""
    stderr = ""


async def run_process(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    timeout: float | None = 120.0,
    input: str | bytes | None = None,
    env: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Runs a program, with no shell, and waits for it. It reads `input` and then the end of its input.

    Of each output stream the first and the last megabyte are kept. Raises `ProcessTimeout`, and `OSError`
    if the program cannot be started. With `env`, the program gets those variables and none of ours.
    """
    feed = mend(input).encode() if isinstance(input, str) else input
    return await _run(argv, cwd, timeout, env, _Child(feed))


async def run_supervised(
    argv: Sequence[str], *, cwd: Path, timeout: float, env: Mapping[str, str], started: Callable[[int], None]
) -> ProcessResult:
    """Acts like `run_process`, but the input stays open and silent for as long as this process lives, and the
    program's group ends with the program."""
    return await _run(argv, cwd, timeout, env, _Child(None, started))


async def _run(
    argv: Sequence[str | os.PathLike[str]],
    cwd: str | os.PathLike[str] | None,
    timeout: float | None,
    env: Mapping[str, str] | None,
    child: _Child,
) -> ProcessResult:
    if isinstance(argv, str | bytes) or not argv:
        raise UsageError(f'Give a command as a list, such as ["git", "status"]; got {argv!r}.')
    if timeout is not None and not timeout > 0:
        raise UsageError(f"A timeout is a number of seconds above zero, or None; got {timeout!r}.")
    starting = asyncio.ensure_future(
        asyncio.get_running_loop().subprocess_exec(
            lambda: child,
            *[os.fspath(argument) for argument in argv],
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE if child.feed is not None or child.supervised else subprocess.DEVNULL,
            **_own_group(),
        )
    )
    try:
        # Cancelled halfway, asyncio would end the program but not what the program has already started.
        transport, _ = await asyncio.shield(starting)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):  # it never started
            await _end((await starting)[0], child)
        raise
    try:
        in_time = await _is_set_within(child.exited, timeout)
        if in_time:
            if child.supervised:
                kill_tree(transport.get_pid(), running=False)
            # Not until the pipes close: a background child may hold them open for ever.
            await _is_set_within(child.closed, _DRAIN_SECONDS)
    except BaseException:
        await _end(transport, child)
        raise
    if not in_time:
        await _end(transport, child)
        error = ProcessTimeout(f"{os.fspath(argv[0])} did not finish in {timeout:g} s and was ended.")
        error.stdout, error.stderr = child.output[1].text(), child.output[2].text()
        raise error
    transport.close()
    return ProcessResult(transport.get_returncode() or 0, child.output[1].text(), child.output[2].text())


class Output:
    """`Output` holds the start and the end of a stream, where a command says what it does and how it went."""

    def __init__(self) -> None:
        self.head = bytearray()
        self.tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = MAX_OUTPUT_BYTES // 2 - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[: -MAX_OUTPUT_BYTES // 2]

    def text(self) -> str:
        left_out = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{left_out:,} bytes left out]\n".encode() if left_out else b""
        content = bytes(self.head + gap + self.tail)
        # After a cut inside a character, UTF-8 could pass for cp932.
        if not left_out:
            with contextlib.suppress(UnicodeError):
                return decode(content)
        return content.decode("utf-8", "replace")


class _Child(asyncio.SubprocessProtocol):
    def __init__(self, feed: bytes | None, supervised: Callable[[int], None] | None = None) -> None:
        self.supervised = supervised
        self.feed = feed
        self.output = {1: Output(), 2: Output()}
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.supervised:
            self.supervised(cast(asyncio.SubprocessTransport, transport).get_pid())
        if self.feed is not None:
            pipe = cast(asyncio.SubprocessTransport, transport).get_pipe_transport(0)
            cast(asyncio.WriteTransport, pipe).write(self.feed)
            cast(asyncio.WriteTransport, pipe).close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd].add(data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


def _own_group() -> dict[str, Any]:
    """Returns the options for a group of its own. Without our terminal, a password prompt fails and does not wait."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


async def _is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def _end(transport: asyncio.SubprocessTransport, child: _Child) -> None:
    try:
        # Before any await, so that a second cancel cannot come between.
        kill_tree(transport.get_pid(), running=not child.exited.is_set())
        await _is_set_within(child.exited, _REAP_SECONDS)
    finally:
        transport.close()


def kill_tree(pid: int, *, running: bool) -> None:
    """Kills a process and all that it started.
    The family tree finds those that left the process group; the group finds those whose parent died."""
    import psutil

    family = []
    if running:  # otherwise the number may be another process's by now
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            family = [root, *root.children(recursive=True)]
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
