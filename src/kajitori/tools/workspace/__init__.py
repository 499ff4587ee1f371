"""This package holds the tools that act: write, edit and a sandboxed shell, and the account of what they changed."""

from kajitori.sandbox.retention import forget
from kajitori.sandbox.shell import CommandResult, Limits
from kajitori.tools.workspace.capability import Workspace
from kajitori.tools.workspace.changes import Change, Changes
from kajitori.tools.workspace.undoing import UndoneFile

__all__ = ["Change", "Changes", "CommandResult", "Limits", "UndoneFile", "Workspace", "forget"]
