import pytest

from kajitori.durable import recovery
from tests.effects.service import serving


@pytest.fixture
def service():
    with serving() as running:
        yield running


@pytest.fixture
def no_margin(monkeypatch):
    """The service and the run share one clock here."""
    monkeypatch.setattr(recovery, "MARGIN", 0.0)
