import importlib
import subprocess
import sys

import pytest

import kajitori
from scripts.reference.api import public_modules


@pytest.mark.parametrize("name", public_modules())
def test_every_name_that_a_package_lists_can_be_loaded(name):
    package = importlib.import_module(name)
    assert [each for each in package.__all__ if not hasattr(package, each)] == []


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Agnet'"):
        _ = kajitori.Agnet


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import kajitori; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["kajitori"]
