"""This package provides stand-ins for a model, so that an agent can be tested with no key, network or download."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports
from kajitori.testing import faults
from kajitori.testing.script import ScriptedModel, call

if TYPE_CHECKING:
    from kajitori.testing.server import ModelServer

__all__ = ["ModelServer", "ScriptedModel", "call", "faults"]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
