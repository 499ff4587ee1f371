"""This module removes the fields that `do_not_include` names, and their values wherever they are repeated."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from kajitori.control.packet.problems import UnknownName, nearest
from kajitori.core.yaml_reader import Place, Problem, bare

WITHHELD = "[withheld]"
MAX_WITHHELD = 1_000

_FIELD = "do_not_include"
_WORD_START = re.compile(r"(?<=[\s_.-])(?=[^\s_.-])|(?<=[a-z])(?=[A-Z])")
_COMMON = {"true", "false", "none", "null", "unknown", WITHHELD}
# To remove or reword one of these would loosen what is enforced.
_VERBATIM = {"rules", "check", "allowedpaths", "scratchpaths", "never", "contextlint"}
_VERBATIM |= {"runid", "trustlevel", "sensitivity", "forbiddenuse"}
_RULE = {"tool", "args", "destination", "then"}
_MATCHED = {"rules", "check", *_RULE}
# The format's own frame. `do_not_include: [text]` is about a ticket's text, not a condition's.
_FRAME = {
    "goal": {"outcome", "donewhen", "text"},
    "scope": {"outofscope"},
    "constraints": {"approval", "content", "other", "prohibitions"},
    "memory": {"always", "ifneeded"},
    "evidence": {"source", "primarysources"},
    "mcpcontext": {"serverid"},
}


class Withholding:
    """This says what one packet holds back. `names` are as the packet spells them."""

    def __init__(self, data: Any = None, notices: list[UnknownName] | None = None) -> None:
        self.names = list(dict.fromkeys(_names(data, (), [] if notices is None else notices)))
        self._bare = {bare(name.rpartition(".")[2]).removesuffix("s") for name in self.names} - {""}
        values = {part for value in self._values(data, ()) for part in _distinctive(value)}
        if len(values) > MAX_WITHHELD:
            message = f"The fields under do_not_include hold over {MAX_WITHHELD:,} values or lines."
            raise Problem(message, "Take them out of the packet.")
        patterns = map(_pattern, sorted(values, key=len, reverse=True))
        self._repeats = re.compile("|".join(patterns), re.IGNORECASE) if values else None

    def covers(self, key: str) -> bool:
        """Tells whether a field is withheld: `email` covers `E-mail`, `emails` and `contact_email`."""
        if not self._bare or len(key) > 200:
            return False
        starts = (0, *(match.start() for match in _WORD_START.finditer(key)))
        return any(bare(key[start:]).removesuffix("s") in self._bare for start in starts)

    def scrub(self, text: str) -> str:
        return self._repeats.sub(WITHHELD, text) if self._repeats else text

    def apply(self, value: Any, place: Place = ()) -> Any:
        """Returns a copy without the withheld fields, and without the `do_not_include` lists themselves."""
        if isinstance(value, list):
            return [self.apply(each, (*place, index)) for index, each in enumerate(value)]
        if not isinstance(value, dict):
            return value and self.scrub(value)
        kept = {}
        for key, each in value.items():
            if _is_verbatim(key, place):
                if bare(key) in _MATCHED and any(self.scrub(text) != text for text in texts(each)):
                    message = f"{bare(key)} repeats a value that do_not_include withholds."
                    raise Problem(message, "Use a pattern, or a file, in its place.", place=(*place, key))
                kept[key] = each
            elif not (_is_list(key) or self._drops(key, place)):
                kept[self.scrub(key) if len(place) > 1 else key] = self.apply(each, (*place, key))
        return kept

    def _drops(self, key: str, place: Place) -> bool:
        frame = _FRAME.get(bare(str(place[0])), ()) if place else _FRAME
        return self.covers(key) and bare(key) not in frame

    def _values(self, value: Any, place: Place) -> Iterator[str]:
        if isinstance(value, list):
            for index, each in enumerate(value):
                yield from self._values(each, (*place, index))
        elif isinstance(value, dict):
            for key, each in value.items():
                if not (_is_verbatim(key, place) or _is_list(key)):
                    yield from texts(each) if self._drops(key, place) else self._values(each, (*place, key))


def texts(value: Any) -> Iterator[str]:
    """Yields every scalar in plain data."""
    if isinstance(value, str):
        yield value
    elif value:
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts(each)


def _is_verbatim(key: str, place: Place) -> bool:
    """Tells whether the format gives the name its meaning here: `customer_context` may have a `check` of its own."""
    if bare(key) in _RULE:
        return bool(place) and bare(str(place[0])) == "constraints"
    return bare(key) in _VERBATIM and (not place or bare(str(place[0])) in _FRAME)


def _is_list(key: str) -> bool:
    """Matches `do_not_include`, even misspelt: ignoring that would show the model what was to be kept from it."""
    return 9 < len(key) < 20 and key[0] in "dD" and nearest(key, [_FIELD], 0.85) is not None


def _names(value: Any, place: Place, notices: list[UnknownName]) -> Iterator[str]:
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _names(each, (*place, index), notices)
    elif isinstance(value, dict):
        for key, each in value.items():
            if not _is_list(key):
                yield from _names(each, (*place, key), notices)
                continue
            if bare(key) != bare(_FIELD):
                notices.append(UnknownName((*place, key), key, _FIELD))
            for item in each if isinstance(each, list) else [each]:
                for text in list(item) if isinstance(item, dict) else texts(item):
                    yield from filter(None, map(str.strip, re.split("[,、\n]", text)))


def _distinctive(value: str) -> Iterator[str]:
    """Yields the lines of a value, but for those so short that they would match unrelated text."""
    for line in map(str.strip, value.splitlines()):
        if len(line) >= (4 if line.isascii() else 2) and line.lower() not in _COMMON:
            yield from (line[start : start + 500] for start in range(0, max(len(line) - 20, 1), 500))


def _pattern(value: str) -> str:
    if len(value) < 8 and value.isascii():
        return f"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
    return re.escape(value)
