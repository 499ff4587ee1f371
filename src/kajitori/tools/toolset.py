"""This module holds the tools on offer in one epoch, under names that are unique and that every provider accepts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from kajitori.core.capability import Capability
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.model import ToolSpec
from kajitori.core.text import shorten
from kajitori.core.tools import Tool

_NAME_LENGTH = 64
_NAMES_SHOWN = 20


class Toolset:
    """The harness's `own` tools come last and keep their names. A later tool of the same name is numbered."""

    def __init__(self, tools: Iterable[Tool[..., Any]], own: Sequence[Tool[..., Any]] = ()) -> None:
        self.own = {tool.name: tool for tool in own}
        self.by_name: dict[str, Tool[..., Any]] = {}
        for tool in dict.fromkeys(tools):
            stem = name = _valid_name(tool.name)
            number = 1
            while name in self.by_name or name in self.own:
                number += 1
                name = f"{stem[: _NAME_LENGTH - 4]}_{number}"
            self.by_name[name] = tool
        self.by_name.update(self.own)
        self.specs = tuple(_renamed(tool.spec, name) for name, tool in self.by_name.items())

    def require(self, name: str) -> Tool[..., Any]:
        if tool := self.by_name.get(name):
            return tool
        import difflib

        names = difflib.get_close_matches(name[:200], self.by_name, _NAMES_SHOWN, cutoff=0)
        offer = f"The tools are: {', '.join(names)}." if names else "Answer without tools."
        raise ToolError(f"There is no tool {shorten(name, 80)!r}. {offer}")


class KeepsNames(Capability):
    """This capability announces its tools, or knows their calls, by name, so that none may be numbered."""

    named_tools: Sequence[Tool[..., Any]] = ()


def check_names(agent: str, tools: Iterable[Tool[..., Any]], use: Sequence[Capability]) -> None:
    """Refuses a name that would mean one tool at first, and another once a group has been loaded."""
    named = [
        tool for capability in use if isinstance(capability, KeepsNames) for tool in capability.named_tools
    ]
    if not named:
        return
    functions = {_valid_name(tool.name): tool.function for tool in named}
    for tool in (*named, *tools):
        if functions.get(_valid_name(tool.name), tool.function) != tool.function:
            raise UsageError(
                f"Agent {agent} has two tools called {tool.name}, and one is of a tool group or a plan, so the "
                "model could call the wrong one. Rename yours with tool(name=...)."
            )


def _valid_name(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    if not re.match("[A-Za-z_]", plain):
        plain = f"_{plain}"
    if len(plain) <= _NAME_LENGTH and name.isascii():
        return plain
    mark = blake2b(name.encode(errors="replace"), digest_size=3).hexdigest()
    return f"{plain[: _NAME_LENGTH - 7].strip('_') or 'tool'}_{mark}"


def _renamed(spec: ToolSpec, name: str) -> ToolSpec:
    # A Japanese name tells the model what the tool is for, so it moves to the description.
    description = spec.description if spec.name.isascii() else f"{spec.name}: {spec.description}"
    return ToolSpec(name, description, spec.parameters)
