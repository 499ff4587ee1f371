"""Paths confined to a folder, commands confined to a scope, and processes that end when no longer wanted."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kajitori.sandbox.jails import SandboxUnavailable
    from kajitori.sandbox.process import ProcessResult, ProcessTimeout, run_process
    from kajitori.sandbox.scope import WriteScope
    from kajitori.sandbox.shell import CommandResult, Limits, Sandbox

__all__ = [
    "CommandResult",
    "Limits",
    "ProcessResult",
    "ProcessTimeout",
    "Sandbox",
    "SandboxUnavailable",
    "WriteScope",
    "run_process",
]

# Every agent's gate needs the paths, and few need a shell, so these are imported on first use.
_HOMES = {
    "jails": "SandboxUnavailable",
    "process": "ProcessResult ProcessTimeout run_process",
    "scope": "WriteScope",
    "shell": "CommandResult Limits Sandbox",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
