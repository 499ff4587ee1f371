"""Tells whether a value has come back as it was, where `==` would say too much or too little."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pydantic import BaseModel

_SCALARS = frozenset({str, int, bool, type(None)})


def same(given: Any, back: Any, *, exactly: bool = True) -> bool:
    """NaN is the same as NaN, and objects with no `__eq__` are compared by their attributes.

    `exactly` also asks for the same types, but for those that an annotation is meant to convert: an int for a
    float, a string for a path and a tuple for a named one.
    """
    kind = type(given)
    if kind is type(back):
        if kind in _SCALARS:
            return bool(given == back)
        if kind is list:
            return len(given) == len(back) and _all_same(given, back, exactly)
        if isinstance(given, BaseModel):
            return _same_model(given, back, exactly)
    elif isinstance(given, Iterator):
        return True  # it is used up, and its items are all there was to keep
    elif kind is str and isinstance(back, PurePath):
        return type(back)(given) == back
    elif exactly and not (isinstance(given, int) and type(back) in (int, float)) and kind is not tuple:
        return False
    if isinstance(given, list | tuple | deque):
        return (
            isinstance(back, (tuple if kind is tuple else kind) if exactly else list | tuple | deque)
            and len(given) == len(back)
            and _all_same(given, back, exactly)
        )
    if isinstance(given, Mapping):
        return (
            isinstance(back, Mapping)
            and len(given) == len(back)
            and all(key in back and same(item, back[key], exactly=exactly) for key, item in given.items())
        )
    if isinstance(given, datetime | time) and kind is type(back):
        zones = {getattr(each.tzinfo, "key", None) for each in (given, back)}
        return given.isoformat() == back.isoformat() and (len(zones) == 1 or not exactly)
    if given is back or isinstance(given, FunctionType | type):
        return given is back
    if isinstance(given, BaseModel) or dataclasses.is_dataclass(given) or kind.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
        mine, theirs = attributes(given), attributes(back)
        return (bool(mine) or kind is type(back)) and all(
            name in theirs and same(item, theirs[name], exactly=exactly) for name, item in mine.items()
        )
    try:
        return bool(given == back or (given != given and back != back))
    except ValueError:  # an array is compared item by item
        return same(list(given), list(back), exactly=exactly)


def _all_same(given: Iterable[Any], back: Iterable[Any], exactly: bool) -> bool:
    for one, other in zip(given, back, strict=True):
        is_scalar = type(one) in _SCALARS and type(other) is type(one)  # which saves a call for most
        if not (one == other if is_scalar else same(one, other, exactly=exactly)):
            return False
    return True


def _same_model(given: BaseModel, back: BaseModel, exactly: bool) -> bool:
    if exactly and given.__pydantic_fields_set__ != back.__pydantic_fields_set__:
        return False
    mine, theirs = given.__dict__, back.__dict__
    if given.__pydantic_private__ or given.__pydantic_extra__ or [*mine] != [*theirs]:
        return same(attributes(given), attributes(back), exactly=exactly)
    return _all_same(mine.values(), theirs.values(), exactly)


def attributes(value: Any) -> dict[str, Any]:
    """All that an object holds, but for what it has only cached."""
    kind, held = type(value), getattr(value, "__dict__", {})
    if isinstance(value, BaseModel):
        fields = {name: held[name] for name in type(value).model_fields if name in held}
        return {**(value.__pydantic_extra__ or {}), **fields, **(value.__pydantic_private__ or {})}
    slots = [name for each in kind.__mro__ for name in _slots(each) if hasattr(value, name)]
    return {
        name: getattr(value, name)
        for name in (*slots, *held)
        if not (name.startswith("__") or isinstance(getattr(kind, name, None), functools.cached_property))
    }


def _slots(kind: type) -> tuple[str, ...]:
    slots = vars(kind).get("__slots__", ())
    return (slots,) if isinstance(slots, str) else tuple(slots)
