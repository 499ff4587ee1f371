"""This module matches sets of paths below a folder, written as `src/`, `docs/*.md` or `**/test_*.py`."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kajitori.core.errors import UsageError
from kajitori.core.text import shorten

MAX_PATTERNS = 1_000
MAX_PATTERN_CHARS = 1_000
_GLOB = re.compile(r"[*?\[]")
_ABSOLUTE = re.compile(r"/|~/|~$|[A-Za-z]:/")


class Patterns:
    """`Patterns` matches paths that are relative to the root and have forward slashes. It never looks at the disk.

    Args:
        name: What the user calls this list, for error messages.
        below: Whatever is below a match also matches, with or without a final slash.
        any_case: For lists that forbid: on most Macs and on Windows, `KEY` opens `key`.
    """

    def __init__(
        self, entries: Sequence[str], name: str, *, below: bool = False, any_case: bool = False
    ) -> None:
        if isinstance(entries, str | bytes):
            raise UsageError(f"{name} is a list of paths, such as [{entries!r}].")
        if len(entries) > MAX_PATTERNS:
            raise UsageError(f"{name} has over {MAX_PATTERNS:,} entries. Name folders or use globs.")
        self.entries = tuple(_cleaned(entry, name) for entry in entries)
        self._any_case = any_case
        self._patterns = [
            (self._names(entry), below or entry.endswith("/")) for entry in dict.fromkeys(self.entries)
        ]

    @classmethod
    def forbidding(cls, entries: Sequence[str], name: str, root: Path) -> Patterns:
        """Returns patterns for files and folders in any letter case, and for where links in the entries lead."""
        found = list(cls(entries, name).entries)
        for entry in tuple(found):
            fixed, rest = split_at_glob(entry)
            real = Path(os.path.realpath(root.joinpath(*fixed)))
            if real != root.joinpath(*fixed) and real.is_relative_to(root):
                found.append("/".join((*real.relative_to(root).parts, *rest)) or "./")
        return cls(found, name, below=True, any_case=True)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def matches(self, path: str) -> bool:
        names = self._names(path) if self._patterns else ()
        return any(len(pattern) in _states(pattern, names, below) for pattern, below in self._patterns)

    def may_hold(self, folder: str) -> bool:
        """Returns whether anything below the folder could match."""
        names = self._names(folder) if self._patterns else ()
        return any(
            below or state < len(pattern)
            for pattern, below in self._patterns
            for state in _states(pattern, names, below)
        )

    def names(self, folder: str) -> bool:
        """Returns whether an entry that reaches into the folder spells out its name, which a wildcard does not."""
        names = self._names(folder)
        return any(
            names[-1] in pattern and _states(pattern, names, below) for pattern, below in self._patterns
        )

    def _names(self, path: str) -> tuple[str, ...]:
        # macOS spells が as two characters.
        path = unicodedata.normalize("NFC", path.casefold() if self._any_case else path)
        return tuple(name for name in path.split("/") if name not in ("", "."))


def split_at_glob(entry: str) -> tuple[list[str], list[str]]:
    """Returns the names before the first that has a wildcard, and the rest."""
    names = [name for name in entry.split("/") if name not in ("", ".")]
    first = next((at for at, name in enumerate(names) if _GLOB.search(name)), len(names))
    return names[:first], names[first:]


def _states(pattern: tuple[str, ...], names: tuple[str, ...], below: bool) -> set[int]:
    """Returns how far into the pattern the names can lead. A set, so that `**` never backtracks."""
    end = len(pattern)
    states = {0}
    for name in names:
        following = set()
        for at in _past_stars(pattern, states):
            if at == end:
                following.update([end] if below else [])
            elif pattern[at] == "**":
                following.add(at)
            elif name == pattern[at] or fnmatchcase(name, pattern[at]):  # `[id]` is also a real name
                following.add(at + 1)
        if not (states := following):
            break
    return _past_stars(pattern, states)


def _past_stars(pattern: tuple[str, ...], states: set[int]) -> set[int]:
    return states | {at + 1 for at in states if at < len(pattern) and pattern[at] == "**"}


def _cleaned(entry: object, name: str) -> str:
    if isinstance(entry, os.PathLike):
        entry = os.fspath(entry)
    if not isinstance(entry, str) or not entry.strip() or "\0" in entry:
        raise UsageError(f'{name} has {entry!r}, which is not a path. Write one such as "src/".')
    shown = shorten(entry, 80)
    if len(entry) > MAX_PATTERN_CHARS:
        raise UsageError(f"{name} has an entry of over {MAX_PATTERN_CHARS:,} characters: {shown}")
    entry = entry.strip().replace("\\", "/")
    if _ABSOLUTE.match(entry):
        raise UsageError(f'{name} has the absolute path {shown}. Write it from the folder, such as "src/".')
    if ".." in entry.split("/"):
        raise UsageError(f"{name} has {shown}, with `..` in it. Name a path inside the folder.")
    if entry.startswith("!"):
        raise UsageError(f"{name} has {shown}, but `!` cannot exclude. List only the paths that are meant.")
    names: list[str] = []
    for part in entry.split("/"):
        # `**.py` crosses folders too.
        for piece in ("**", part[1:]) if part.startswith("**") and part.strip("*") else (part,):
            if piece not in ("", ".") and not (piece == "**" and names[-1:] == ["**"]):
                names.append(piece)
    return "/".join(names) + "/" * entry.endswith("/") if names else "./"
