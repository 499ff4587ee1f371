"""This package holds the ready agents. Each is built on the public API alone, and has its command in `command.py`."""

import importlib
from types import ModuleType

COMMANDS = {
    "research": "look into a question, and report with checked citations",
    "audit": "check the security headers of your own sites",
    "mail": "find mail, and draft replies for your approval",
    "digest": "make and deliver a news digest",
    "logs": "show where an agent's tokens and money went",
}
# These commands have a `suite(arguments, listener)`, for `kajitori eval --suite`.
SUITES = ("digest", "research", "mail")
# These record their own name as a run's entry point, and have a `recorded_agent(options, on_ask)` that makes the agent
# again. The text says what the options choose, which an imported run may not.
RESTORED = {"mail": "which mailbox is opened here"}


def command_of(app: str) -> ModuleType:
    """Imports an app's command. Its `configure(parser)` adds the flags and names the handlers."""
    return importlib.import_module(f"kajitori.apps.{app}.command")
