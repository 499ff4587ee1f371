import pytest

from kajitori.mcp import Mcp
from kajitori.runtime.sync import wait_for
from tests.mcp.client.kit import Puppet
from tests.mcp.client.remote import Authority, Remote


@pytest.fixture
def puppet(tmp_path):
    return Puppet(tmp_path / "shop", "echo", "die", "hang", "wait", "announce", "environment", "returns")


@pytest.fixture
def guarded():
    authority = Authority()
    with Remote(authority).running() as server:
        yield server, authority


@pytest.fixture
def connect():
    """Makes an `Mcp`, and closes it after the test."""
    made = []

    def make(*arguments, **options):
        made.append(Mcp(*arguments, **options))
        return made[-1]

    yield make
    for mcp in made:
        wait_for(mcp.close())
