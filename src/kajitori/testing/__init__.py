"""Stand-ins for a model, so that an agent can be tested with no key, network or download."""

from kajitori.testing.script import call
from kajitori.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel", "call"]
