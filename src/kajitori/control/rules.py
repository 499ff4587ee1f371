"""This module matches calls by tool, argument and destination.

A rule that allows is read narrowly and one that forbids is read widely, so that a doubt never lets a call through.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any
from unicodedata import normalize
from urllib.parse import unquote, urlsplit

from kajitori.core.errors import UsageError
from kajitori.core.text import dump
from kajitori.core.tools import Effect, check_effect
from kajitori.sandbox.paths import MAX_PATH_CHARS, is_valid

if TYPE_CHECKING:
    from kajitori.control.gate import Action

# Each of these can start another recipient or another command.
_JOINERS = re.compile(r"[,;&|`$<>@()\n\r]")
_COMMAND_BREAK = re.compile(r"[,;&|`()<>{}\n\r]+")
_UPWARD = re.compile(r"(?:^|[/\\\s])\.\.(?:[/\\\s]|$)")
_PLAIN_HOST = re.compile(r"[a-z0-9._-]+(?::[0-9]+)?|\[[0-9a-f:.]+\](?::[0-9]+)?")
_URL = re.compile(r"https?://", re.IGNORECASE)


@dataclass(frozen=True)
class Rule:
    """A rule matches a call if all that it names does. Every pattern is a glob.

    Args:
        tool: The name of a tool or a step.
        args: A pattern for each of these arguments.
        destination: A host (`*.example.com`), a URL (`https://example.com/docs/*`) or an address
            (`*@example.com`).
    """

    tool: str = "*"
    args: Mapping[str, Any] = field(default_factory=dict)
    destination: str | None = None
    effect: Effect | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.tool, str) and self.tool and isinstance(self.args, Mapping)):
            raise UsageError(
                'A rule names a tool, and may add arguments: Rule("shell", {"command": "rm *"}).'
            )
        if self.effect is not None:
            check_effect(self.effect)

    def __str__(self) -> str:
        said = [self.tool, *(f"{name}={_text(pattern)}" for name, pattern in self.args.items())]
        said += [f"to {self.destination}"] if self.destination else []
        return " ".join([*said, f"that would {self.effect}"] if self.effect else said)

    def permits(self, action: Action) -> bool:
        """Matches strictly, for a rule that allows: every value must be within its pattern."""
        if not self.names(action.name, action.effect):
            return False
        values = {**action.arguments, **action.values}
        if self.destination and not _all_within(self.destination, _places(action.destination)):
            return False
        return all(
            name in values and _all_within(_text(pattern), list(_leaves(values[name])))
            for name, pattern in self.args.items()
        )

    def catches(self, action: Action) -> bool:
        """Matches loosely, for a rule that asks or denies: one value, in any spelling, is enough."""
        if not self.names(action.name, action.effect):
            return False
        values = {**action.arguments, **action.values}
        if self.destination and not any(
            _matches_loosely(self.destination, to) for to in _places(action.destination)
        ):
            return False
        return all(
            name in values
            and any(
                _matches_loosely(_text(pattern), spelling)
                for leaf in _leaves(values[name])
                for spelling in (leaf, *_as_path(leaf, action.reach.folder))
            )
            for name, pattern in self.args.items()
        )

    def names(self, tool: str, effect: Effect) -> bool:
        """Tells whether the tool and its effect match, whatever the arguments."""
        return fnmatchcase(tool, self.tool) and self.effect in (None, effect)

    def says_where(self, action: Action) -> bool:
        """Tells whether the rule was written with this call's destination in mind, and not only its tool."""
        if self.destination:
            return True
        return action.destination is not None and all(name in self.args for name in action.reach.chosen_in)


def is_within(pattern: str, destination: str | None) -> bool:
    return _all_within(pattern, _places(destination))


def _all_within(pattern: str, values: list[str]) -> bool:
    return bool(values) and all(_within(pattern, value) for value in values)


def _within(pattern: str, value: str) -> bool:
    if pattern in ("*", value):
        return True
    if _URL.match(value):
        return _url_within(pattern, value)
    if "@" in pattern:
        pattern, value = pattern.lower(), value.lower()
        if re.search(r"[\s%!:]", value):  # old ways of routing mail through one host to another
            return False
    is_plain = _JOINERS.findall(value) == _JOINERS.findall(pattern) and not _UPWARD.search(value)
    return is_plain and fnmatchcase(value, pattern)


def _url_within(pattern: str, url: str) -> bool:
    """Matches the host alone, or `https://evil.test/.example.com/` would pass for a subdomain."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    host = parts.netloc.lower()
    if not _PLAIN_HOST.fullmatch(host) or re.search(r"[\s\\]", url) or _UPWARD.search(unquote(parts.path)):
        return False
    scheme, _, rest = pattern.partition("://") if "://" in pattern else (parts.scheme, "", pattern)
    wanted, slash, path = rest.partition("/")
    if not re.search(r":[0-9*]+$", wanted):
        host = re.sub(r":[0-9]+$", "", host)
    target = parts.path[1:] + (f"?{parts.query}" if parts.query else "")
    is_place = fnmatchcase(parts.scheme, scheme.lower()) and fnmatchcase(host, wanted.lower())
    return is_place and (not slash or fnmatchcase(target, path))


def _matches_loosely(pattern: str, value: str) -> bool:
    pattern, value = _folded(pattern), normalize("NFKC", value)
    forms = [value, *_COMMAND_BREAK.split(value)]
    if _URL.match(value := value.strip()):
        authority, _, path = value.partition("://")[2].replace("\\", "/").partition("/")
        host = re.split("[?#]", authority)[0].rpartition("@")[2]
        bare = re.sub(r"\.?(:[0-9]*)?$", "", host)
        forms += [unquote(value), host, bare, f"{bare}/{unquote(path)}"]
    return any(fnmatchcase(_folded(form), pattern) for form in forms)


def _as_path(value: str, folder: Path | None) -> list[str]:
    """Returns where a value would lead if it were a path: in full, and from the tool's folder."""
    is_path = 0 < len(value) <= MAX_PATH_CHARS and is_valid(value)
    if not is_path or PureWindowsPath(value).drive[:1] == "\\" == os.sep:
        return []
    root = os.path.realpath(folder or ".")
    real = Path(os.path.realpath(os.path.join(root, value.replace("\\", "/"))))
    return [real.as_posix(), *([real.relative_to(root).as_posix()] if real.is_relative_to(root) else [])]


def _folded(text: str) -> str:
    return " ".join(re.sub("[\"']", "", normalize("NFKC", text)).casefold().split()).removeprefix("./")


def _places(destination: str | None) -> list[str]:
    if destination is None:
        return []
    # A comma is ordinary inside a URL, but with a space after it a second one begins.
    between = r",\s+" if _URL.match(destination) else r"\s*[,;]\s*"
    return [place for place in re.split(between, destination) if place]


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield _text(value)


def _text(value: Any) -> str:
    value = value.value if isinstance(value, Enum) else value
    return dump(value).decode() if value is None or isinstance(value, bool) else str(value)
