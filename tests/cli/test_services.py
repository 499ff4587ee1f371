"""`kajitori services`, with the real servers."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest

from kajitori.fleet import local_programs
from kajitori.fleet.local import Postgres
from tests import fleet_servers
from tests.helpers import NOBODY, cli, needs_root, until_sync


@pytest.fixture(autouse=True)
def programs():
    fleet_servers.need("postgres"), fleet_servers.need("temporal")


@contextlib.contextmanager
def services(*flags):
    command = [sys.executable, "-m", "kajitori", "services", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_servers_are_private_leave_no_orphan_and_keep_their_data_over_a_kill(home):
    with services("--json", "--postgres-port", 0, "--temporal-port", 0) as first:
        settings = json.loads(first.stdout.readline())
        url = settings["KAJITORI_DB"]
        with psycopg.connect(url) as connection:
            connection.execute("CREATE EXTENSION vector; CREATE TABLE kept AS SELECT '[1,2]'::vector AS v")
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(url.partition("?")[0], password="wrong")
        assert "running already" in cli("services", expect=1).err
        started = psutil.Process(first.pid).children(recursive=True)
        servers = [each for each in psutil.Process(first.pid).children() if each.name() != "sh"]
        listening = [c.laddr.ip for each in servers for c in each.net_connections() if c.status == "LISTEN"]
        assert len(listening) > 1 and set(listening) == {"127.0.0.1"}
        first.kill()

    ports = urlsplit(url).port, settings["TEMPORAL_ADDRESS"].partition(":")[2]
    with services("--postgres-port", ports[0], "--temporal-port", ports[1]) as second:
        lines = [second.stdout.readline() for _ in settings]
        assert dict(shlex.split(line)[1].split("=", 1) for line in lines) == settings
        assert all(map(is_gone, started))
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT v::text FROM kept").fetchall() == [("[1,2]",)]
        started = psutil.Process(second.pid).children(recursive=True)
        second.send_signal(signal.SIGTERM)
        assert second.wait() == 0
        said = "".join(lines) + second.stderr.read()
    until_sync(lambda: all(map(is_gone, started)))
    passfile = home / "services" / "pgpass"
    assert passfile.stat().st_mode & 0o777 == 0o600
    assert passfile.read_text().strip().rpartition(":")[2] not in said


def test_a_busy_port_is_named_with_the_flag_that_changes_it():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = cli("services", "--postgres-port", port, "--temporal-port", 0, expect=1).err
    assert f"port {port}" in said and "--postgres-port" in said
    assert "65535" in cli("services", "--temporal-port", 70_000, expect=2).err


def test_postgresql_recovers_from_a_crash_on_the_same_port(tmp_path):
    with Postgres(tmp_path / "a folder 日本語") as server:
        url = server.printable_url
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 1")
        server.restart(crash=True)
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT * FROM kept").fetchall() == [(1,)]
    assert b"automatic recovery" in server.log.read_bytes() and not server.is_running


def test_a_wrong_folder_of_programs_is_not_passed_over(tmp_path):
    said = cli("services", env={"KAJITORI_SERVICES_BIN": str(tmp_path)}, expect=1).err
    assert f"{tmp_path}{os.sep}postgres is missing" in said


def test_half_a_download_is_never_used(tmp_path, monkeypatch):
    monkeypatch.delenv("KAJITORI_SERVICES_BIN", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(local_programs, "_prefix", lambda: tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "temporal").touch(mode=0o755)
    with pytest.raises(local_programs.ProgramMissing):
        local_programs.find("temporal")


@needs_root
def test_no_account_shares_the_ids_of_a_database_that_root_starts(tmp_path):
    def is_open_to_nobody():
        pid = (tmp_path / "postgresql/data/postmaster.pid").read_text(encoding="utf-8").split()[0]
        tries = ["sh", "-c", f"cat /proc/{pid}/cwd/PG_VERSION || kill -0 {pid}"]
        return subprocess.run(tries, capture_output=True, cwd="/", **NOBODY).returncode == 0

    with Postgres(tmp_path) as server:
        assert not is_open_to_nobody()
        server.stop()
        subprocess.run(["chown", "-R", "65534:65534", tmp_path / "postgresql"], check=True)  # as released
        server.start()
        assert not is_open_to_nobody()
        psycopg.connect(server.url).close()
