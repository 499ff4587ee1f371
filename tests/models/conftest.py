import contextlib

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
def waits(monkeypatch):
    """The pauses between tries, recorded and not taken."""
    taken = []

    async def record(seconds):
        taken.append(seconds)

    monkeypatch.setattr("kajitori.models.retries.sleep", record)
    return taken
