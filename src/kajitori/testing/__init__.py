"""Stand-ins for a model, so that an agent can be tested with no key, network or download."""

from typing import TYPE_CHECKING, Any

from kajitori.testing import faults
from kajitori.testing.script import call
from kajitori.testing.scripted import ScriptedModel

if TYPE_CHECKING:
    from kajitori.testing.server import ModelServer

__all__ = ["ModelServer", "ScriptedModel", "call", "faults"]


def __getattr__(name: str) -> Any:
    if name != "ModelServer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kajitori.testing.server import ModelServer

    return ModelServer
