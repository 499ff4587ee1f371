"""This module finds the files of a folder that are worth searching: not dependencies, nor what git ignores."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kajitori.core.errors import ToolError
from kajitori.core.text import decode
from kajitori.sandbox.paths import Entry, Folder, Unreadable

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 50_000
MAX_DEPTH = 64
_MAX_RULES_BYTES = 1_000_000
_DEPENDENCIES = {"node_modules", "bower_components", "site-packages", "__pycache__", "__MACOSX", ".git"}
# Folders that go by any name, or by a name that people also give to their own, are known by what they hold.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_VENDOR_MARKERS = ("modules.txt", "autoload.php", "bundle")

_Rules = tuple[tuple[str, "GitIgnoreSpec"], ...]


@dataclass(frozen=True, slots=True)
class Discovered:
    """`Discovered` holds the files to search, and why each path that a user would expect among them is not."""

    files: dict[str, os.stat_result] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def discover(folder: Folder) -> Discovered:
    found = Discovered()
    unhidden = Folder(folder.root, hidden=True)
    waiting: list[tuple[str, _Rules]] = [("", ())]
    visited = 0
    while waiting:
        path, rules = waiting.pop()
        try:
            entries = folder.entries(path)
        except Unreadable as error:
            found.skipped[f"{path}/"] = error.cause
            continue
        visited += len(entries)
        rules = _with_rules_of(unhidden, path, rules)
        for entry in entries:
            if _is_ignored(entry, rules):
                visited -= 1
            elif entry.status is None:
                found.skipped[entry.path] = entry.problem
            elif not entry.is_folder:
                found.files[entry.path] = entry.status
            elif entry.path.count("/") >= MAX_DEPTH:
                found.skipped[f"{entry.path}/"] = f"is over the limit of {MAX_DEPTH} folders deep"
            # What a link leads to is inside the folder, so it is found under its own name.
            elif not entry.is_link and not holds_dependencies(folder, entry):
                waiting.append((entry.path, rules))
        if visited > MAX_FILES:
            raise ToolError(
                f"The folder has over {MAX_FILES:,} files and folders, too many to search. "
                "Choose a smaller one, or list what to leave out in .gitignore."
            )
    return found


def holds_dependencies(folder: Folder, entry: Entry) -> bool:
    name = entry.path.rpartition("/")[2]
    markers = _VENDOR_MARKERS if name == "vendor" else _MARKERS
    return name in _DEPENDENCIES or any(os.path.lexists(folder.root / entry.path / file) for file in markers)


def _with_rules_of(folder: Folder, path: str, rules: _Rules) -> _Rules:
    prefix = f"{path}/" if path else ""
    if not os.path.lexists(folder.root / prefix / ".gitignore"):
        return rules
    from pathspec import GitIgnoreSpec

    try:
        lines = decode(folder.read(f"{prefix}.gitignore", _MAX_RULES_BYTES)).splitlines()
    except (Unreadable, UnicodeError):
        return rules
    valid = []
    for line in lines:
        with contextlib.suppress(ValueError, re.error):  # git too passes over a malformed pattern
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return ((prefix, GitIgnoreSpec.from_lines(valid)), *rules)


def _is_ignored(entry: Entry, rules: _Rules) -> bool:
    """Returns whether git ignores the entry. The nearest `.gitignore` that mentions a path decides."""
    path = f"{entry.path}/" if entry.is_folder else entry.path
    for prefix, spec in rules:
        if (verdict := spec.check_file(path.removeprefix(prefix)).include) is not None:
            return verdict
    return False
