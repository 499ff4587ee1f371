import contextlib
import secrets

import pytest

from tests import fleet_servers
from tests.fleet.workers import WorkerProcess


@pytest.fixture
def start_worker(tmp_path, monkeypatch):
    """Starts workers of the test's own, with short leases."""
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    started = []

    def start(*flags, **named):
        started.append(WorkerProcess(tmp_path / f"worker-{len(started)}.log", *flags, **named))
        return started[-1]

    yield start
    for worker in started:
        worker.close()
        print(worker.log)


@pytest.fixture(scope="module")
def _staffed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with fleet_servers.fresh_database() as url, contextlib.ExitStack() as stack:
        settings = {
            "KAJITORI_DB": url,
            "KAJITORI_HOME": str(folder),
            "KAJITORI_LEASE_SECONDS": "4",
            "KAJITORI_LOG": "json",
            "KAJITORI_MODEL": "openai/none",
            "TEMPORAL_ADDRESS": fleet_servers.temporal_address(),
            "TEMPORAL_TASK_QUEUE": f"test-{secrets.token_hex(4)}",
        }
        workers = [
            stack.enter_context(contextlib.closing(WorkerProcess(folder / f"{n}.log", *flags, env=settings)))
            for n, flags in enumerate(request.module.WORKERS)
        ]
        yield settings, workers


@pytest.fixture
def workers(_staffed, home, monkeypatch):
    """Those that a module's tests share, with the flags in its WORKERS. This process submits to them."""
    settings, started = _staffed
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield started
    for worker in started:
        print(worker.log)
        assert "Traceback" not in worker.log
