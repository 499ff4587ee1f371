"""This module tells whether a value survives storage: what its annotation involves, and if it came back equal."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, time
from enum import Enum
from pathlib import PurePath
from types import FunctionType
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, TypeAdapter
from pydantic_core import SchemaValidator

_NOT_SCHEMAS = ("metadata", "default", "expected", "config")
_RECORDS = ("model", "dataclass")
_EQUAL_THOUGH_CHANGED = ("datetime", "time")  # which can lose their time zone


class Unfit(ValueError):
    """A part of a value has no snapshot. The message names its place, and never quotes it."""


class MissingSubclass(ValueError):
    pass


def _kept(value: Any) -> Any:
    return value


_VALIDATED = AfterValidator(_kept)


def validated(annotation: Any) -> Any:
    """Returns the annotation, for values that have been through its validators and must not meet them again."""
    return annotation if annotation in (Any, str) else Annotated[annotation, _VALIDATED]


@dataclass(frozen=True)
class Shape:
    adapter: TypeAdapter[list[Any]]

    @functools.cached_property
    def classes(self) -> list[type]:
        found = []
        for node in self._all_nodes:
            found += [node.get("cls"), node.get("generic_origin"), node.get("function")]
            found += [type(each) for each in node.get("expected", ()) if isinstance(each, Enum)]
        return list(dict.fromkeys(each for each in found if isinstance(each, type)))

    @functools.cached_property
    def has_code(self) -> bool:
        """Returns whether validating or dumping runs the user's code, which may give something else the next time."""
        return any(map(_is_code, self._all_nodes))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Returns whether `==` tells that a value has come back as it was."""
        return not (self.classes or any(node["type"] in _EQUAL_THOUGH_CHANGED for node in self._all_nodes))

    @functools.cached_property
    def may_stray(self) -> bool:
        """Returns whether a valid value can differ from its types, as when a validator makes an int a float."""
        return self.has_code and any(
            node["type"] in _RECORDS or _function(node) is _kept for node in self._all_nodes
        )

    @functools.cached_property
    def checker(self) -> SchemaValidator:
        """Checks a value, and takes what has been validated already, such as a model, as it is."""
        return SchemaValidator(_without_revalidation(self.adapter.core_schema))

    @functools.cached_property
    def _all_nodes(self) -> list[dict[str, Any]]:
        return list(_nodes(self.adapter.core_schema))


def _is_node(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _nodes(part: Any) -> Iterator[dict[str, Any]]:
    if is_node := _is_node(part):
        yield part
    if isinstance(part, dict):
        part = [inner for name, inner in part.items() if not (is_node and name in _NOT_SCHEMAS)]
    for inner in part if isinstance(part, list | tuple) else ():
        yield from _nodes(inner)


def _function(node: dict[str, Any]) -> Any:
    function = node.get("function") if node["type"].startswith("function-") else node.get("default_factory")
    function = function["function"] if isinstance(function, dict) else function
    return function.func if isinstance(function, functools.partial) else function


def _is_code(node: dict[str, Any]) -> bool:
    if node.get("post_init") or node.get("custom_init"):
        return True
    if (function := _function(node)) is None or function is _kept:
        return False
    module = getattr(function, "__module__", None) or ""
    if module.startswith("pydantic."):
        return module.endswith("_v1")  # which wraps a user's `@validator`
    return not (isinstance(function, type) and module.partition(".")[0] in sys.stdlib_module_names)


def _without_revalidation(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return type(part)(map(_without_revalidation, part))
    if not isinstance(part, dict):
        return part
    if not _is_node(part):
        return {name: _without_revalidation(inner) for name, inner in part.items()}
    core, ref = part, {"ref": part["ref"]} if "ref" in part else {}
    while core["type"].startswith("function-") and "schema" in core:
        core = core["schema"]
    if core["type"] in _RECORDS:
        return {"type": "is-instance", "cls": core.get("generic_origin") or core["cls"], **ref}
    node = {
        name: inner if name in _NOT_SCHEMAS else _without_revalidation(inner) for name, inner in part.items()
    }
    return {"type": "any", **ref} if _function(node) is _kept and any(map(_is_code, _nodes(node))) else node


_SCALARS = frozenset({str, int, bool, type(None)})


def same(given: Any, back: Any, *, exactly: bool = True) -> bool:
    """Returns whether a value has come back as it was. NaN is the same as NaN, and objects with no `__eq__` are
    compared by their attributes.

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
    """Returns all that an object holds, but for what it has only cached."""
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
