"""This package confines paths to a folder and commands to a scope, and ends processes that are no longer wanted."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.sandbox.jails import SandboxUnavailable
    from kajitori.sandbox.parser_process import ParserProcess
    from kajitori.sandbox.process import ProcessResult, ProcessTimeout, run_process
    from kajitori.sandbox.scope import WriteScope
    from kajitori.sandbox.shell import CommandResult, Limits, Sandbox

__all__ = [
    "CommandResult",
    "Limits",
    "ParserProcess",
    "ProcessResult",
    "ProcessTimeout",
    "Sandbox",
    "SandboxUnavailable",
    "WriteScope",
    "run_process",
]

if not TYPE_CHECKING:  # loaded on first use: every agent's gate needs the paths, and few need a shell
    __getattr__ = exports(__name__)
