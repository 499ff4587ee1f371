"""What a person is shown of a call that needs approval, which is all that their answer is good for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from pydantic_core import to_jsonable_python

from kajitori.core.text import dump, shorten
from kajitori.durable.arguments import fingerprint, glimpse, is_data, shown

MAX_SHOWN_BYTES = 1_000_000


def with_defaults(given: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A model's arguments, and whatever the tool's defaults add to them at any depth."""
    plain = to_jsonable_python(
        values, by_alias=True, bytes_mode="base64", fallback=lambda v: f"<{type(v).__name__}>"
    )
    filled: dict[str, Any] = _filled(given, plain)
    return filled


def of_a_step(values: Mapping[str, Any], deps: object, seed: bytes) -> tuple[dict[str, Any], str]:
    """A step's arguments as they are shown, and a digest of the data among them that is not shown whole."""
    visible = {name: shown(name, value, deps) for name, value in values.items()}
    visible |= {
        name: glimpse(name, values[name]) for name in visible if len(dump(visible[name])) > MAX_SHOWN_BYTES
    }
    data = {name: value for name, value in values.items() if value is not deps and is_data(value)}
    whole = fingerprint("", data)
    if whole == fingerprint("", {name: visible[name] for name in data}):
        return visible, ""
    return visible, blake2b(whole, digest_size=8, key=seed).hexdigest()


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if _json(before, name) != _json(now, name)]


def describe_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Why an earlier approval does not cover the call as it is now."""
    changes = [
        f"{name} was {_brief(before, name)} and is now {_brief(now, name)}"
        if name in before
        else f"it was not shown that {name} is {_brief(now, name)}"
        for name in differing(before, now)[:3]
    ]
    return ", and ".join(changes) or "what it acts on has changed"


def _filled(given: Any, plain: Any) -> Any:
    if isinstance(given, dict) and isinstance(plain, dict):
        added = {name: value for name, value in plain.items() if name not in given}
        return {**{name: _filled(value, plain.get(name)) for name, value in given.items()}, **added}
    if isinstance(given, list) and isinstance(plain, list) and len(given) == len(plain):
        return list(map(_filled, given, plain))
    return given


def _json(arguments: Mapping[str, Any], name: str) -> str:
    return json.dumps(arguments[name], sort_keys=True) if name in arguments else ""


def _brief(arguments: Mapping[str, Any], name: str) -> str:
    return shorten(dump(arguments[name]).decode(), 80) if name in arguments else "left out"
