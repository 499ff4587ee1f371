"""A server's process has its data folder to itself and never outlives the process that started it."""

from __future__ import annotations

import abc
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, ClassVar, Self

from kajitori.fleet.local_programs import ServiceError, refuse_windows

HOST = "127.0.0.1"
_START_SECONDS = 120.0  # recovery after a crash counts too
_STOP_SECONDS = 30.0
_POLL_SECONDS = 0.05
# The system lends higher ports to outgoing connections, one of which could take ours during a restart.
_FREE_PORTS = range(20_000, 32_000)
# Waits for the end of a pipe that only we hold, which comes even when we die by `kill -9`.
_WATCHDOG = 'read line; kill -INT "$1"'


class PortBusy(ServiceError):
    """Another port would do."""


class Server(abc.ABC):
    """A server keeps its data in `folder/NAME` and its log in `folder/NAME.log`. Port 0 means any that is free."""

    title: ClassVar[str]
    _crash_signal: ClassVar[str]

    def __init__(self, folder: str | os.PathLike[str], port: int = 0) -> None:
        refuse_windows()
        self.folder = Path(folder).absolute()
        self.port = port or free_port()
        self.log = self.folder / f"{self.title.lower()}.log"
        self._data = self.folder / self.title.lower()
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns when the server takes requests."""
        if self.is_running:
            return
        self.stop()
        try:
            self._launch()
            self._wait_until_ready()
        except OSError as error:
            self.stop()
            raise ServiceError(f"Cannot start {self.title} in {self.folder}: {error}") from None
        except BaseException:
            self.stop()
            raise

    def stop(self, *, crash: bool = False) -> None:
        """With `crash`, the server gets no time to save anything."""
        if process := self._process:
            process.send_signal(signal.Signals[self._crash_signal] if crash else signal.SIGINT)
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        if watchdog := self._watchdog:
            watchdog.kill()
            watchdog.communicate()
        self._process = self._watchdog = None

    def restart(self, crash: bool = True) -> None:
        """Starts it again on the same port, with the same data."""
        self.stop(crash=crash)
        self.start()

    def failure(self, what: str) -> ServiceError:
        last_lines = self.log.read_bytes()[-2000:].decode(errors="replace").splitlines()[-5:]
        return ServiceError("\n  ".join([f"{self.title} {what}. The end of {self.log}:", *last_lines]))

    @abc.abstractmethod
    def _spawn(self, handle: int) -> subprocess.Popen[bytes]:
        """Starts the server with `_run`. `handle` is the open, locked data folder."""

    @abc.abstractmethod
    def _is_ready(self, pid: int) -> bool: ...

    def _launch(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._data.mkdir(mode=0o700, exist_ok=True)
        handle = os.open(self._data, os.O_RDONLY)
        try:
            self._lock(handle)
            if not is_free(self.port):
                raise PortBusy(
                    f"{self.title} cannot listen on port {self.port}: it is in use, or not allowed."
                )
            self._process = self._spawn(handle)
        finally:
            os.close(handle)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "kajitori-watchdog", str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _lock(self, handle: int) -> None:
        """The server's processes inherit this lock, so it waits for the last one of an earlier start."""
        if sys.platform == "win32":
            return refuse_windows()
        import fcntl

        deadline = time.monotonic() + _STOP_SECONDS
        while True:
            try:
                return fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ServiceError(f"Another {self.title} uses {self._data}. Stop it first.") from None
                time.sleep(_POLL_SECONDS)

    def _run(self, command: list[str], *handles: int, **options: Any) -> subprocess.Popen[bytes]:
        """Runs it in a session of its own, so that Ctrl-C reaches us alone and the servers stop in order."""
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=self._environment(),
                pass_fds=handles,
                start_new_session=True,
                **options,
            )

    def _environment(self) -> dict[str, str]:
        """Leaves out the caller's keys, and its settings for some other server."""
        return {"PATH": os.defpath, "HOME": str(self._data), "LC_ALL": "C"}

    def _wait_until_ready(self) -> None:
        assert self._process
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready(self._process.pid):
            if not self.is_running:
                raise self.failure("did not start")
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {_START_SECONDS:.0f} s")
            time.sleep(_POLL_SECONDS)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """Chooses a port apart from `random`, whose seed two processes may share."""
    for _ in range(100):
        if is_free(port := secrets.choice(_FREE_PORTS)):
            return port
    raise ServiceError(f"No port of {HOST} can be listened on.")
