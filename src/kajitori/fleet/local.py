"""PostgreSQL and Temporal on this machine, for trying the fleet and for tests.

`python -m kajitori.fleet.local` only fetches their programs, and prints the folder that holds them.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from kajitori.core.errors import KajitoriError
from kajitori.fleet.local_process import HOST, Server, is_free
from kajitori.fleet.local_programs import fetch, find, is_root


class Postgres(Server):
    """PostgreSQL with pgvector, on the loopback address, behind a password that is made at the first start."""

    title = "PostgreSQL"
    _crash_signal = "SIGQUIT"  # as `pg_ctl -m immediate`: no checkpoint, and recovery at the next start

    @property
    def url(self) -> str:
        """The superuser's, with the password in it."""
        return f"postgresql://postgres:{self._password()}@{HOST}:{self.port}/postgres"

    @property
    def printable_url(self) -> str:
        """The same, naming the file that holds the password."""
        return f"postgresql://postgres@{HOST}:{self.port}/postgres?passfile={quote(bytes(self._passfile))}"

    @property
    def _passfile(self) -> Path:
        return self.folder / "pgpass"

    def _password(self) -> str:
        return self._passfile.read_text(encoding="ascii").strip().rpartition(":")[2]

    def _spawn(self, handle: int) -> subprocess.Popen[bytes]:
        program, account = find("postgres"), _unprivileged()
        place = str(self._data)
        if account:
            shutil.chown(self._data, account["user"], account["group"])
            if sys.platform == "linux":  # the folders above, such as /root, may be closed to that user
                place = f"/proc/self/fd/{handle}"
        if not (self._data / "data").exists():
            self._create(program.with_name("initdb"), place, handle, account)
        self._forget_dead_server()
        settings = ["-c", f"listen_addresses={HOST}", "-c", "max_connections=300", "-k", ""]
        command = [str(program), "-D", f"{place}/data", "-p", str(self.port), *settings]
        return self._run(command, handle, **account)

    def _create(self, initdb: Path, place: str, handle: int, account: dict[str, Any]) -> None:
        """Under another name first, so that an interrupted first start leaves nothing to repair."""
        shutil.rmtree(self._data / "unfinished", ignore_errors=True)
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
    """Temporal's development server, on the loopback address. It has no passwords."""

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


def _unprivileged() -> dict[str, Any]:
    """What makes `Popen` run PostgreSQL as `nobody` in place of root, which it refuses."""
    if sys.platform == "win32" or not is_root():
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


if __name__ == "__main__":
    try:
        print(fetch(lambda text: print(text, file=sys.stderr)))
    except KajitoriError as error:
        sys.exit(f"kajitori: {error}")
