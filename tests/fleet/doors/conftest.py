"""One worker for all the tests of the ways into the fleet."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import fleet_servers

SHOP = Path(__file__).with_name("shop.py")


@pytest.fixture(scope="session")
def _worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    with fleet_servers.fresh_database() as url, open(folder / "log", "wb") as log:
        settings = {
            "KAJITORI_DB": url,
            "KAJITORI_LEASE_SECONDS": "3",
            "TEMPORAL_ADDRESS": fleet_servers.temporal_address(),
            "TEMPORAL_TASK_QUEUE": f"test-{secrets.token_hex(4)}",
        }
        env = {"PATH": os.environ["PATH"], **settings, "KAJITORI_HOME": str(folder), "WHERE": "the worker"}
        env |= {
            name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "SYSTEMROOT"))
        }
        line = [sys.executable, "-m", "kajitori", "worker", SHOP, "--json"]
        with subprocess.Popen(line, env=env, stdout=subprocess.PIPE, stderr=log) as process:
            try:
                assert process.stdout.readline(), (folder / "log").read_text(encoding="utf-8")
                yield settings, folder / "log"
            finally:
                process.kill()


@pytest.fixture
def shop(_worker, home, monkeypatch, tmp_path):
    """This process now submits to the worker. Gives a copy of the worker's file, as another machine has."""
    settings, log = _worker
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield Path(shutil.copy(SHOP, tmp_path))
    print(said := log.read_text(encoding="utf-8"))
    assert "Traceback" not in said
