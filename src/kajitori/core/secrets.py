"""Replaces the secrets of the environment by markers, in whatever is stored or shown.

Data that goes back to the user's own code has them put in again. What a model writes never has, or it could name a key
and have it sent.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import from_json, to_jsonable_python

from kajitori.core.secret_variables import Spelling, in_base64, spellings

SECRETS = "$secrets"
"""The key under which stored data says what its markers stand for: a variable and a form of it, or None if unknown."""
MARKER = re.compile(r"\[secret:[^\s\]]{1,200}\]")
_SHORTEST_END, _LONGEST_END = 8, 60
_MOST_CUTS = 50


class Unavailable(ValueError):
    """What a marker stands for is not in this environment."""


class Secrets:
    """Those of one state of the environment."""

    def __init__(self, variables: Mapping[str, str], more: Iterable[Spelling] = ()) -> None:
        found = [*(each for name in sorted(variables) for each in spellings(name, variables[name])), *more]
        self._found = found
        self._texts = {(each.variable, each.form): each.text for each in found}
        self._by_needle: dict[str, Spelling] = {}
        for each in sorted(found, key=lambda each: -len(each.text)):  # a whole comes before its parts
            self._by_needle.setdefault(each.before + each.text + each.after, each)
        self._encoded = [_dump(needle)[1:-1] for needle in self._by_needle]
        self._markers = set(map(_plain_marker, found))
        self.longest = max(map(len, self._by_needle), default=0)

    @functools.cached_property
    def for_code(self) -> Secrets:
        """For the values of the user's code, whose bytes are stored in base64. Other events are spared that search."""
        plain = [each for each in self._found if each.form.endswith("/") and not each.before]
        return Secrets({}, [*self._found, *(encoded for each in plain for encoded in in_base64(each))])

    def mask_ends(self, text: str) -> str:
        """The start or the end of one, where a library has shortened a value with dots, as pydantic does."""
        for found in itertools.islice(re.finditer(r"\.\.\.", whole := text), _MOST_CUTS):
            for needle, each in self._by_needle.items():
                for size in range(min(len(needle), _LONGEST_END), _SHORTEST_END - 1, -1):
                    if whole.endswith(needle[:size], 0, found.start()):
                        text = text.replace(f"{needle[:size]}...", f"{_plain_marker(each)}...")
                    if whole.startswith(needle[-size:], found.end()):
                        text = text.replace(f"...{needle[-size:]}", f"...{_plain_marker(each)}")
        return text

    def mask(self, text: str, marker: Callable[[Spelling], str] | None = None) -> str:
        for needle, each in self._by_needle.items():
            if needle in text:
                text = text.replace(needle, each.before + (marker or _plain_marker)(each) + each.after)
        return text

    def are_in(self, payload: bytes) -> bool:
        """`payload` is JSON. It is on the path of every event, and nearly always says no."""
        return any(map(payload.__contains__, self._encoded))

    def marker_in(self, payload: bytes) -> str | None:
        """The first marker of one of these. Any other is ordinary text."""
        found = MARKER.findall(payload.decode()) if self._encoded and b"[secret:" in payload else ()
        return next((each for each in found if re.sub(r":\d+\]", "]", each) in self._markers), None)

    def masked(self, payload: bytes, *, restorable: bool = False) -> dict[str, Any]:
        """The JSON object without them."""
        markers: dict[Spelling, str] = {}

        def new_marker(each: Spelling) -> str:
            if each not in markers:
                # Never one that the data has already: a page could plant that, to have the key put in its place.
                numbered = (f"{_plain_marker(each)[:-1]}:{number}]" for number in itertools.count(2))
                markers[each] = next(
                    marker
                    for marker in itertools.chain([_plain_marker(each)], numbered)
                    if marker not in taken
                )
                taken.add(markers[each])
            return markers[each]

        taken = set(MARKER.findall(payload.decode())) if restorable else set()
        data: dict[str, Any] = _each_text(
            from_json(payload), lambda text: self.mask(text, new_marker if restorable else None)
        )
        if markers:
            data[SECRETS] = {marker: [each.variable, each.form] for each, marker in markers.items()}
        return data

    def restored(self, value: Any, markers: Mapping[str, Any]) -> Any:
        def secret(found: re.Match[str]) -> str:
            if found[0] not in markers:
                return found[0]
            if markers[found[0]] is None:
                raise Unavailable(f"{found[0]} stands for a secret that was left out of the run's export")
            variable, form = markers[found[0]]
            if (text := self.for_code._texts.get((variable, form))) is None:
                raise Unavailable(f"it held the value of {variable}, which is never stored. Set it as it was")
            return text

        return _each_text(value, lambda text: MARKER.sub(secret, text))


_known: tuple[Any, Secrets] | None = None


def of_environment() -> Secrets:
    """As it is now: a tool may load or refresh a key while a run is at work."""
    global _known
    # Comparing the variables as they are held takes a microsecond, and decoding them all takes fifty.
    held = getattr(os.environ, "_data", os.environ)
    if _known is None or held != _known[0]:
        _known = (held.copy(), Secrets(os.environ.copy()))
    return _known[1]


def mask(text: str) -> str:
    return of_environment().mask(text)


def mask_json(payload: bytes) -> bytes:
    """For what identifies a step, which is still that step after a key has been replaced."""
    secrets = of_environment()
    return secrets.mask(payload.decode()).encode() if secrets.are_in(payload) else payload


def mask_data(data: dict[str, Any], *, restorable: bool = False) -> dict[str, Any]:
    """Plain data, or a copy of it if it has any."""
    secrets = of_environment().for_code if restorable else of_environment()
    if secrets.longest and secrets.are_in(payload := _dump(data)):
        return secrets.masked(payload, restorable=restorable)
    return data


def restored(value: Any, data: Mapping[str, Any]) -> Any:
    """A part of stored `data`, with the secrets that were taken out of it. Raises `Unavailable`."""
    return of_environment().restored(value, data[SECRETS]) if SECRETS in data else value


def opened(data: Mapping[str, Any] | None) -> dict[str, Any]:
    """The whole of what `mask_data` was given. Raises `Unavailable`."""
    plain: dict[str, Any] = restored(
        {name: each for name, each in (data or {}).items() if name != SECRETS}, data or {}
    )
    return plain


def disowned(value: Any) -> Any:
    """For data from elsewhere, which could name any variable of ours: its markers then stand for nothing."""
    if isinstance(value, dict):
        return {
            name: dict.fromkeys(item) if name == SECRETS and isinstance(item, dict) else disowned(item)
            for name, item in value.items()
        }
    return list(map(disowned, value)) if isinstance(value, list) else value


def _plain_marker(each: Spelling) -> str:
    return f"[secret:{re.sub(r'[^A-Za-z0-9_.-]', '_', each.variable[:100])}]"


def _dump(data: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, default=to_jsonable_python).encode(errors="replace")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_text(name, change): _each_text(item, change) for name, item in value.items()}
    return [_each_text(item, change) for item in value] if isinstance(value, list) else value
