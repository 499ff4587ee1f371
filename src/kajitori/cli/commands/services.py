"""`kajitori services` runs a PostgreSQL and a Temporal on this machine until it is stopped."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kajitori.core import paths
from kajitori.core.errors import UsageError
from kajitori.terminal.console import say, show, show_json
from kajitori.terminal.flags import Parser, count, set_handler

if TYPE_CHECKING:
    from kajitori.fleet.local import Postgres, Temporal


_WATCH_SECONDS = 0.5
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def configure(command: Parser) -> None:
    set_handler(command, services)
    command.description = "Run a local PostgreSQL and Temporal for trying the fleet, until Ctrl-C."
    for name, port in (("postgres", 15432), ("temporal", 7233)):
        command.add_argument(
            f"--{name}-port", type=_port, default=port, metavar="N", help=f"0 for any (default: {port})"
        )


def _port(text: str) -> int:
    if (port := count(text)) > 65_535:
        raise argparse.ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return port


def services(arguments: Namespace) -> int:
    from kajitori.fleet.local import Postgres, Temporal
    from kajitori.fleet.local_programs import fetch_if_missing

    folder = paths.home() / "services"
    postgres, temporal = Postgres(folder, arguments.postgres_port), Temporal(folder, arguments.temporal_port)
    if postgres.port == temporal.port:
        raise UsageError("--postgres-port and --temporal-port must differ.")
    with _alone_in(folder):
        fetch_if_missing(say)
        with (
            _until_told_to_stop(),
            _started(postgres, "--postgres-port"),
            _started(temporal, "--temporal-port"),
        ):
            say(f"PostgreSQL and Temporal are running, with their data in {folder}. Ctrl-C stops them.")
            settings = {"KAJITORI_DB": postgres.printable_url, "TEMPORAL_ADDRESS": temporal.address}
            if arguments.json:
                show_json(settings, indent=None)
            else:
                say("In another terminal, or in .env:")
                show("\n".join(f"export {name}={shlex.quote(value)}" for name, value in settings.items()))
            while postgres.is_running and temporal.is_running:
                time.sleep(_WATCH_SECONDS)
            raise (temporal if postgres.is_running else postgres).failure("has stopped")
    return 0


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    from kajitori.fleet.local_programs import ServiceError

    lock = FileLock(folder / "lock", blocking=False)
    try:
        paths.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ServiceError(f"`kajitori services` is running already, in {folder}. Use that one.") from None
    except OSError as error:
        raise ServiceError(f"Cannot keep data in {folder}: {error.strerror}. Set KAJITORI_HOME.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _started(server: Postgres | Temporal, flag: str) -> Iterator[None]:
    from kajitori.fleet.local_process import PortBusy
    from kajitori.fleet.local_programs import ServiceError

    try:
        server.start()
    except PortBusy as error:
        raise ServiceError(f"{error} Stop what holds it, or choose another with {flag}.") from None
    try:
        yield
    finally:
        server.stop()


@contextlib.contextmanager
def _until_told_to_stop() -> Iterator[None]:
    def stop(*_: object) -> None:
        for name in _STOP_SIGNALS:  # a second one must not cut the stopping short
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        raise KeyboardInterrupt

    for name in _STOP_SIGNALS:
        if name != "SIGHUP" or signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.Signals[name], stop)
    with contextlib.suppress(KeyboardInterrupt):
        yield
