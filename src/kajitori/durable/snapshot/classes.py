"""This module names classes, and finds them again among those that are loaded. A journal never causes an import."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

_IMITATION = "__kajitori_imitation__"
_BOTOCORE = "botocore.errorfactory."


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def loaded(name: str, base: type = object) -> Any:
    """Returns the subclass of `base` that has this name, or None. Of several local classes, it is the latest."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:cut]))
        for part in parts[cut:]:
            found = getattr(found, "__dict__", {}).get(part)  # a module's `__getattr__` may import
        if isinstance(found, type) and issubclass(found, base) and name_of(found) == name:
            return found
    if name.startswith(_BOTOCORE):
        return _botocore_error(name)
    return next(reversed(_named(name, base)), None)


def imitation(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """Returns a new class that goes by a recorded name."""
    module, _, short = name.rpartition(".")
    return type(short, bases, {**members, "__module__": module, _IMITATION: True})


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """Returns the attributes that live outside `__dict__`: `__slots__`, and the fields of a class written in C."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }


def _botocore_error(name: str) -> Any:
    """Finds the class of a botocore error.

    Each session makes classes of its own, and only when `client.exceptions` is first read.

    An `except` clause reads it too late, so the clients that exist are asked now, and the result is all of theirs.
    """
    if client := vars(sys.modules.get("botocore.client", sys)).get("BaseClient"):
        for each in gc.get_objects():
            if client in type(each).__mro__:
                getattr(each, "exceptions", None)
    kinds = _named(name, Exception)
    return imitation(name, tuple(kinds), {}) if kinds[1:] else next(iter(kinds), None)


def _named(name: str, base: type) -> list[type]:
    short = name.rpartition(".")[2]
    return [
        kind
        for kind in _subclasses(base, set())
        if short in kind.__name__ and name_of(kind) == name and _IMITATION not in vars(kind)
    ]


def _subclasses(kind: type, seen: set[int]) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        if id(subclass) not in seen:
            seen.add(id(subclass))
            yield from _subclasses(subclass, seen)
