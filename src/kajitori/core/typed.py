"""This module turns values into JSON and back, by their type annotation. Nothing is ever pickled."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from kajitori.core.errors import NotStorable, UsageError
from kajitori.core.roundtrip import MissingSubclass, Shape, Unfit, attributes, same, validated
from kajitori.core.text import dump, mend, shorten

if TYPE_CHECKING:
    from kajitori.core.snapshots import Snapshots

_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
_ECHO = re.compile(r"input_value=.*, (?=input_type=)")  # pydantic repeats the value, which may be a secret
_CONSTRAINT = re.compile("greater_|less_|multiple_of|too_|string_too_|string_pattern_|literal_|finite_")
_SCALARS = frozenset({str, int, float, bool, type(None)})
_SNAPSHOT = "$snapshot"


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the annotations of a function, a partial, a class or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isclass(function):
        return {**type_hints(function.__init__), "return": function}
    if not inspect.isroutine(function):
        function = type(function).__call__
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"Cannot read the annotations of {function.__name__}: {error}. Define that type at module level."
        ) from None


class Codec:
    """`Codec` stores values of one type, so that each comes back as it was, or is refused.

    What is stored is the JSON that the type dumps. Where validating that might not give the value back, a
    snapshot goes with it. With no annotation, only a value that JSON gives back unchanged is taken.
    """

    def __init__(self, annotation: Any, owner: str) -> None:
        self.annotation, self._owner = annotation, owner
        try:
            self._shape = _shape(annotation) if is_hashable(annotation) else _shape.__wrapped__(annotation)
        except PydanticUserError:
            raise NotStorable(
                f"{owner} is annotated {annotation!r}, which cannot be stored as JSON. "
                "Use a pydantic model, a dataclass or a built-in type."
            ) from None
        self.adapter = self._shape.adapter

    @property
    def has_code(self) -> bool:
        """Returns whether the type has code of the user's, so that parsing the same JSON may give another value."""
        return self._shape.has_code

    def parse(self, data: Any) -> Any:
        """Validates JSON data that comes from outside. Raises `ValueError` if it does not fit the type."""
        return self._validate(dump([data]))

    def accept(self, data: Any) -> Any:
        """Parses and encodes an answer, which the journal has as it was given. Raises as both do."""
        return self.for_validated().encode(self.parse(data), source=data)

    def for_validated(self) -> Codec:
        """Returns a codec for values that `parse` or a host has made, which are not checked a second time."""
        return Codec(validated(self.annotation), self._owner)

    def encode(self, value: Any, source: Any = None) -> Any:
        """Returns the stored form, or raises `NotStorable`. `source` is the journalled JSON that it was parsed from."""
        if self._is_scalar(value):
            return mend(value) if type(value) is str else value
        try:
            return self._encode(value, source)
        except NotStorable:
            raise
        except Unfit as error:
            raise NotStorable(f"{self._owner} cannot be stored: {error}") from None
        except Exception as error:  # the type's own code may raise anything
            raise NotStorable(
                f"{self._owner} is a {type(value).__name__} that cannot be stored as its annotation says: "
                f"{shorten(_ECHO.sub('', str(error)), 300)}"
            ) from None

    def decode(self, stored: Any) -> Any:
        """Returns the value that `encode` was given. Raises `ValueError` if it no longer fits the type."""
        if self._is_scalar(stored):
            return stored
        if not _has_snapshot(stored):
            return self.parse(stored)
        data, snapshot = stored["json"], stored[_SNAPSHOT]
        if not snapshot or self.annotation is Any:
            return self.parse(data)
        try:
            value = self._snapshots(data).restore(snapshot["value"])
            if not snapshot.get("strays"):
                self._dump(value)
            return value
        except MissingSubclass:
            raise
        except ValueError as error:
            # The type has changed since. Its JSON will do, provided that validating it changes nothing.
            if not _agree(data, from_json(self._dump(value := self.parse(data), warnings=False))[0]):
                raise ValueError(_ECHO.sub("", str(error))) from None
            return value

    def _snapshots(self, data: Any) -> Snapshots:
        from kajitori.core.snapshots import Snapshots  # which most programs never need

        return Snapshots(self._shape.classes, data)

    def _encode(self, value: Any, source: Any) -> Any:
        shape, notes = self._shape, {}
        try:
            text = self._dump(value)
        except ValueError:
            if _has_iterator(value):  # which is used up, and would seem empty at a second try
                raise
            value = _mended(value)
            try:
                text = self._dump(value)
            except ValueError:
                if not shape.may_stray:
                    raise
                text, notes = self._dump(value, warnings=False), {"strays": True}
        data = from_json(text)[0]
        plain = {_SNAPSHOT: None, "json": data} if _has_snapshot(data) else data
        if not shape.has_code and self._comes_back(value, text, exactly=True):
            return plain
        if self.annotation is Any:
            if type(data) is type(value) and same(value, data, exactly=False):
                return plain
            raise NotStorable(
                f"{self._owner} is a {type(value).__name__} that would come back changed after a restart. "
                "Annotate its type."
            )
        snapshots = self._snapshots(data)
        try:
            snapshot = snapshots.take(value, source=source)
            shape.checker.validate_python([value])
        except Exception:  # a type with a schema of its own has no snapshot, and its JSON may be enough
            if self._comes_back(value, text, exactly=False):
                return plain
            snapshot = snapshots.take(value, source=source, exactly=False)
            shape.checker.validate_python([value])
        return {_SNAPSHOT: {"value": snapshot, **notes}, "json": data}

    def _comes_back(self, value: Any, text: bytes, *, exactly: bool) -> bool:
        try:
            back = self._validate(text)
            return (self._shape.is_plain and type(back) is type(value) and _equal(value, back)) or same(
                value, back, exactly=exactly
            )
        except ValidationError as error:
            if not self._shape.has_code and any(_CONSTRAINT.match(each["type"]) for each in error.errors()):
                raise
            return False
        except Exception:  # a validator that cannot read what it has made
            return False

    def _is_scalar(self, value: Any) -> bool:
        return type(value) in _SCALARS and (self.annotation is Any or self.annotation is type(value))

    def _dump(self, value: Any, warnings: Literal["error", False] = "error") -> bytes:
        return self.adapter.dump_json([value], warnings=warnings, by_alias=True, round_trip=True)

    def _validate(self, text: bytes) -> Any:
        return self.adapter.validate_json(text, by_alias=True, by_name=True)[0]


def shown(stored: Any) -> Any:
    """Returns the JSON of a stored value, for whoever does not have its type."""
    return stored["json"] if _has_snapshot(stored) else stored


def to_event(name: str, stored: Any) -> dict[str, Any]:
    """Returns a stored value as an event's data: its JSON under `name`, where any reader finds it, and its snapshot."""
    return {name: stored["json"], "snapshot": stored[_SNAPSHOT]} if _has_snapshot(stored) else {name: stored}


def from_event(name: str, data: Mapping[str, Any]) -> Any:
    return {_SNAPSHOT: data["snapshot"], "json": data[name]} if "snapshot" in data else data.get(name)


def _has_snapshot(stored: Any) -> bool:
    return type(stored) is dict and _SNAPSHOT in stored


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # an array has no single answer
        return False


def _agree(old: Any, new: Any) -> bool:
    """Returns whether two dumps say the same of every field that both have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(old[name], new[name]) for name in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return same(old, new, exactly=False)


@functools.lru_cache(maxsize=512)
def _shape(annotation: Any) -> Shape:
    # Inside a list, because pydantic refuses a config for a model or a dataclass itself.
    return Shape(TypeAdapter(list[annotation], config=_CONFIG))


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _has_iterator(value: Any) -> bool:
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        value = attributes(value)
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_iterator, value)) if isinstance(value, list | tuple) else isinstance(value, Iterator)


def _mended(value: Any) -> Any:
    if type(value) is str:
        return mend(value)
    if type(value) is dict:
        return {_mended(key): _mended(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_mended, value))
    return value
