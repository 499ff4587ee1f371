"""This module keeps the lock file: the accepted definitions, in full, so that a change can be shown."""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kajitori.core.errors import UsageError
from kajitori.core.saving import save_shared
from kajitori.mcp.catalog import Definition
from kajitori.mcp.config import read_json
from kajitori.mcp.scanning import Finding, visible

Pinned = dict[str, dict[str, Definition]]
_VERSION = 1


@dataclass(frozen=True, slots=True)
class Change:
    """A `Change` says how one definition differs from its pin, and what the scan finds in the new one."""

    server: str
    tool: str
    before: Definition | None
    after: Definition | None
    findings: Sequence[Finding] = ()

    @property
    def kind(self) -> Literal["new", "changed", "removed"]:
        return "new" if self.before is None else "removed" if self.after is None else "changed"

    @property
    def diff(self) -> str:
        """Returns a unified diff, with every invisible character spelled out."""
        before, after = (
            _visible_json(each).split("\n") if each else [] for each in (self.before, self.after)
        )
        return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])


def applied(pinned: Mapping[str, Definition], changes: Sequence[Change]) -> dict[str, Definition]:
    """Returns one server's pins, after the changes."""
    after = {**pinned, **{change.tool: change.after for change in changes}}
    return {name: definition for name, definition in after.items() if definition is not None}


def unpinned(name: str, definition: Definition, pinned: Mapping[str, Definition]) -> str:
    """Returns why the lock file does not cover a definition, if it does not."""
    if name not in pinned:
        return "it is not in the lock file"
    return "" if pinned[name] == definition else "its definition differs from the lock file"


class Lock:
    """A file that was named must exist. One that merely could lie beside the configuration need not."""

    def __init__(self, path: Path | None, *, is_required: bool) -> None:
        self.path, self._is_required = path, is_required
        self._read: tuple[object, Pinned] = (None, {})

    def read(self) -> Pinned | None:
        """Returns the pins, or None if nothing is pinned and nothing has to be."""
        if self.path is None:
            return None
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return {} if self._is_required else None
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from None
        self._is_required = True  # deleting it does not lift the pins from a process that has seen them
        if (version := (status.st_mtime_ns, status.st_size, status.st_ino)) != self._read[0]:
            self._read = version, _pinned(read_json(self.path), self.path)
        return self._read[1]

    def accept(self, changes: Sequence[Change], start: Pinned | None = None) -> None:
        """Writes the changes to the file. `start` is what a new file holds before the changes."""
        assert self.path is not None
        pinned = {**(self.read() or start or {})}
        for server in {change.server for change in changes}:
            pinned[server] = applied(pinned.get(server, {}), [c for c in changes if c.server == server])
        try:
            save_shared(self.path, _visible_json({"version": _VERSION, "pinned": pinned}).encode() + b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None


def _pinned(data: object, path: Path) -> Pinned:
    pinned = data.get("pinned") if isinstance(data, dict) and data.get("version") == _VERSION else None
    if isinstance(pinned, dict) and all(
        isinstance(tools, dict) and all(isinstance(each, dict) for each in tools.values())
        for tools in pinned.values()
    ):
        return pinned
    raise UsageError(
        f"{path} is not a lock file of version {_VERSION}. Restore it, or delete it and pin again."
    )


def _visible_json(data: Mapping[str, object]) -> str:
    return visible(json.dumps(data, ensure_ascii=False, indent=2, sort_keys=True))
