import pytest


@pytest.fixture
def sent():
    """What the tools of a test were really given."""
    return []
