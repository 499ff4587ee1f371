import contextlib
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from kajitori.testing import ModelServer


@pytest.fixture
def serve(monkeypatch):
    """Starts a server with a script, and points every provider at it."""
    with contextlib.ExitStack() as servers:

        def start(*script, **options):
            server = servers.enter_context(ModelServer(*script, **options))
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            return server

        yield start


@pytest.fixture
def price_day(monkeypatch):
    """The price list holds changes that are still to come, so a test of a figure needs a fixed day."""
    day = datetime(2026, 11, 2, 12, tzinfo=UTC)
    monkeypatch.setattr("kajitori.models.prices.datetime", SimpleNamespace(now=lambda zone: day))
    return day


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, recorded and not taken."""
    taken = []

    async def record(seconds):
        taken.append(seconds)

    monkeypatch.setattr("kajitori.models.retries.sleep", record)
    return taken
