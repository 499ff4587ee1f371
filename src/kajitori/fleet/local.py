"""This module runs PostgreSQL and Temporal on this machine, for trying the fleet and for tests.

`python -m kajitori.fleet.local` only fetches their programs, and prints the folder that holds them.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from kajitori.core.errors import KajitoriError
from kajitori.fleet.local_process import HOST, Server, is_free
from kajitori.fleet.local_programs import ServiceError, fetch, find, is_root

_SPARE_IDS = range(65_531, 65_519, -1)  # neither Debian nor systemd hands these out


class Postgres(Server):
    """This runs PostgreSQL with pgvector on the loopback address, behind a password that is made at the first start."""

    title = "PostgreSQL"
    _crash_signal = "SIGQUIT"  # as `pg_ctl -m immediate`: no checkpoint, and recovery at the next start

    @property
    def url(self) -> str:
        """Returns the superuser's URL, with the password in it."""
        return f"postgresql://postgres:{self._password()}@{HOST}:{self.port}/postgres"

    @property
    def printable_url(self) -> str:
        """Returns the same URL, naming the file that holds the password."""
        return f"postgresql://postgres@{HOST}:{self.port}/postgres?passfile={quote(bytes(self._passfile))}"

    @property
    def _passfile(self) -> Path:
        return self.folder / "pgpass"

    def _password(self) -> str:
        return self._passfile.read_text(encoding="ascii").strip().rpartition(":")[2]

    def _spawn(self, handle: int) -> subprocess.Popen[bytes]:
        program, account = find("postgres"), _unprivileged()
        place = str(self._data)
        # The folders above, such as /root, may be closed to that user.
        if account and sys.platform == "linux":
            place = f"/proc/self/fd/{handle}"
        if not (self._data / "data").exists():
            # initdb needs a user with a name. The group keeps that user's other processes from looking in.
            self._create(program.with_name("initdb"), place, handle, _unprivileged(named=True))
        _hand_over(self._data, account)
        self._forget_dead_server()
        settings = ["-c", f"listen_addresses={HOST}", "-c", "max_connections=300", "-k", ""]
        command = [str(program), "-D", f"{place}/data", "-p", str(self.port), *settings]
        return self._run(command, handle, **account)

    def _create(self, initdb: Path, place: str, handle: int, account: dict[str, Any]) -> None:
        """Makes the data under another name first, so that an interrupted first start leaves nothing to repair."""
        shutil.rmtree(self._data / "unfinished", ignore_errors=True)
        _hand_over(self._data, account)
        password = secrets.token_urlsafe(24)
        self._passfile.touch(mode=0o600)
        self._passfile.write_text(f"{HOST}:*:*:postgres:{password}\n", encoding="ascii")
        reading, writing = os.pipe()
        try:
            with open(writing, "w", encoding="ascii") as pipe:
                pipe.write(password)
            if sys.platform != "win32" and account:
                os.fchown(reading, account["user"], account["group"])
            command = [
                *(str(initdb), "-D", f"{place}/unfinished", "-U", "postgres", "--no-instructions"),
                *("--auth=scram-sha-256", f"--pwfile=/dev/fd/{reading}"),
                *("--encoding=UTF8", "--locale-provider=builtin", "--builtin-locale=C.UTF-8"),
            ]
            if self._run(command, handle, reading, **account).wait():
                raise self.failure("could not make its data folder")
        finally:
            os.close(reading)
        (self._data / "unfinished").rename(self._data / "data")

    def _forget_dead_server(self) -> None:
        """PostgreSQL will not start while the id that it last had is taken, even by a zombie."""
        if lines := self._pid_lines():
            with contextlib.suppress(psutil.Error, ValueError):
                process = psutil.Process(int(lines[0]))
                if process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE:
                    return
        (self._data / "data" / "postmaster.pid").unlink(missing_ok=True)

    def _is_ready(self, pid: int) -> bool:
        lines = self._pid_lines()
        return lines[:1] == [str(pid)] and lines[-1].strip() == "ready"

    def _pid_lines(self) -> list[str]:
        try:
            return (self._data / "data" / "postmaster.pid").read_text("utf-8", "replace").splitlines()
        except FileNotFoundError:
            return []


class Temporal(Server):
    """This runs Temporal's development server on the loopback address. It has no passwords."""

    title = "Temporal"
    _crash_signal = "SIGKILL"

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def _spawn(self, handle: int) -> subprocess.Popen[bytes]:
        command = [
            *(str(find("temporal")), "server", "start-dev", "--headless"),
            *("--ip", HOST, "--port", str(self.port), "--db-filename", str(self._data / "temporal.db")),
            # Without these two it starts a tenth as many runs a second, and its own tasks time out.
            *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL"),
            *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
        ]
        return self._run(command, handle)

    def _environment(self) -> dict[str, str]:
        return {**super()._environment(), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}

    def _is_ready(self, pid: int) -> bool:
        if is_free(self.port):
            return False
        asking = [str(find("temporal")), "operator", "cluster", "health", "--address", self.address]
        try:
            return not subprocess.run(
                asking, capture_output=True, env=self._environment(), timeout=10
            ).returncode
        except subprocess.TimeoutExpired:
            return False


def _unprivileged(*, named: bool = False) -> dict[str, Any]:
    """Returns what makes `Popen` run PostgreSQL in place of root, which it refuses, under ids that no account has.

    Any process with the same ids could read its files through /proc. With `named`, the user is `nobody`.
    """
    if sys.platform == "win32" or not is_root():
        return {}
    import grp
    import pwd

    for spare in _SPARE_IDS:
        if not (_is_known(pwd.getpwuid, spare) or _is_known(grp.getgrgid, spare)):
            user = pwd.getpwnam("nobody").pw_uid if named else spare
            return {"user": user, "group": spare, "extra_groups": []}
    raise ServiceError("No user id is spare for PostgreSQL. Run this as another user than root.")


def _is_known(look_up: Callable[[int], object], number: int) -> bool:
    try:
        look_up(number)
    except KeyError:
        return False
    return True


def _hand_over(folder: Path, account: dict[str, Any]) -> None:
    """The folder itself goes last, so that its owner shows whether all that it holds has gone."""
    if sys.platform == "win32" or not account or folder.stat().st_uid == account["user"]:
        return
    for path in (*folder.rglob("*"), folder):
        os.lchown(path, account["user"], account["group"])


if __name__ == "__main__":
    try:
        print(fetch(lambda text: print(text, file=sys.stderr)))
    except KajitoriError as error:
        sys.exit(f"kajitori: {error}")
