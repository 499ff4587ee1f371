"""This module writes a value as JSON as it is in memory, to be rebuilt without running a validator or a constructor.

A snapshot is a JSON scalar, or a list that starts with a tag. It can name only the classes of its annotation,
their subclasses and the types listed here, so reading one imports nothing. Stored runs depend on the tags.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import functools
import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from hashlib import blake2b
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from kajitori.core.json_strings import strings_in
from kajitori.core.paths import journal_location
from kajitori.core.roundtrip import MissingSubclass, Unfit, attributes, same
from kajitori.core.text import mend, shorten

_SECRET_NAME = re.compile("api_?key|token(?!s)|secret|passw|credential|authoriz", re.IGNORECASE)
_SECRETS = (SecretStr, SecretBytes, Secret)
_LONG_TEXT = 40  # characters, from which a text is a reference into the value's own JSON and not a copy
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str)}
_BUILT_IN: tuple[Any, ...] = (str, int, float, dict, list, tuple, set, frozenset)
_ADDRESSES = [f"IPv{version}{kind}" for version in (4, 6) for kind in ("Address", "Network", "Interface")]
_FROM_TEXT: dict[str, type] = {
    **{each.__name__: each for each in (Decimal, Fraction, complex, UUID, ZoneInfo)},
    **{each.__name__: each for each in (PurePosixPath, PureWindowsPath)},
    **{name: getattr(ipaddress, name) for name in _ADDRESSES},
    "Path": type(Path()),
}
_URLS = ("AnyUrl", "AnyHttpUrl", "HttpUrl", "AnyWebsocketUrl", "WebsocketUrl", "FileUrl", "FtpUrl")
_in_the_journal: set[bytes] = set()  # digests of the secrets that a model or a person has put there already


class Snapshots:
    """This class takes and restores one value's snapshot. `shown` is the JSON that is stored beside that."""

    def __init__(self, classes: Sequence[type], shown: Any) -> None:
        self._classes: dict[str, type] = {}
        for kind in classes:
            name = _name(kind)
            while name in self._classes:
                name += "'"
            self._classes[name] = kind
        self._names = {kind: name for name, kind in self._classes.items()}
        self._shown = set(strings_in(shown))
        self._long = sorted(text for text in self._shown if len(text) >= _LONG_TEXT)
        self._places = {text: place for place, text in enumerate(self._long)}
        self._source: set[str] = set()
        self._exactly = True

    def take(self, value: Any, *, source: Any = None, exactly: bool = True) -> Any:
        """Returns a snapshot, or raises `Unfit`. A secret is taken only if the journal has it anyway, in `shown` or in
        `source`.

        Unless `exactly`, an unknown subclass of a built-in type is taken as that type.
        """
        self._source = set(strings_in(source))
        self._exactly = exactly
        return self._take(value, "")

    def _take(self, value: Any, place: str) -> Any:
        kind: Any = type(value)
        if kind is str:
            return ["text", self._places[value]] if value in self._places else mend(value)
        if value is None or kind in (bool, int, float):
            return value
        if kind in _COLLECTIONS.values():
            items = [self._take(item, f"{place}[{index}]") for index, item in enumerate(value)]
            # The order of a set changes with the process's hash seed.
            items = sorted(items, key=repr) if kind in (set, frozenset) else items
            return [kind.__name__, items, *([value.maxlen] if kind is deque else [])]
        if kind in _MAPPINGS.values():
            return [kind.__name__, self._pairs(value, place)]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", self._pairs(value, place), value.default_factory.__name__]
        if kind in _SECRETS:
            self._check_secret(value.get_secret_value(), place)
            return ["secret", kind.__name__, self._take(value.get_secret_value(), place)]
        if leaf := _leaf(value):
            return leaf
        if name := self._reference(kind):
            if isinstance(value, Enum):
                return ["enum", name, self._take(value.value, place)]
            if isinstance(value, tuple) and hasattr(value, "_asdict"):
                return ["record", name, self._fields(kind, value._asdict(), place)]
            if isinstance(value, BaseModel):
                fields = self._fields(kind, attributes(value), place)
                return ["model", name, fields, sorted(value.model_fields_set), [*(value.model_extra or ())]]
            if dataclasses.is_dataclass(value):
                return ["record", name, self._fields(kind, attributes(value), place)]
        for base in () if self._exactly else _BUILT_IN:
            if isinstance(value, base) and (plain := base(value)) == value:
                return self._take(plain, place)
        raise Unfit(
            f"{_called(place)} is a {kind.__name__}, which would not come back as it is. "
            "Name that type in the annotation, or convert the value."
        )

    def _pairs(self, mapping: Any, place: str) -> list[Any]:
        pairs = []
        for key, item in mapping.items():
            inside = f"{place}.{shorten(key, 40)}" if isinstance(key, str) else f"{place}[…]"
            pairs.append([self._take(key, place), self._take(item, inside)])
        return pairs

    def _fields(self, kind: type, held: dict[str, Any], place: str) -> dict[str, Any]:
        fields = {}
        for name, item in held.items():
            try:
                if isinstance(item, str | bytes) and _SECRET_NAME.search(name):
                    self._check_secret(item, f"{place}.{name}")
                fields[name] = self._take(item, f"{place}.{name}")
            except Unfit:
                # A lock, or a key from the environment, is made again as it was made before.
                default = _defaults(kind).get(name)
                if not (default and same(item, default(held))):
                    raise
        return fields

    def _check_secret(self, secret: Any, place: str) -> None:
        text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
        if text in self._shown or not text:
            return
        if text in self._source:
            _in_the_journal.add(_digest(secret))
        elif _digest(secret) not in _in_the_journal:
            raise Unfit(
                f"{_called(place)} is a secret, which is not written to the journal. "
                "Read it inside the step that uses it, or pass it in deps=."
            )

    def _reference(self, kind: type) -> list[str] | None:
        """Returns the name of a class of the annotation, and then that of its subclass if this is one."""
        for base in kind.__mro__:
            if base in self._names and base not in (BaseModel, Enum, tuple, object):
                if base is kind:
                    return [self._names[base]]
                is_findable = "<locals>" not in kind.__qualname__ and _subclass(base, _name(kind)) is kind
                return [self._names[base], _name(kind)] if is_findable else None
        return None

    def restore(self, snapshot: Any) -> Any:
        """Rebuilds the value. Raises `ValueError` if the classes are no longer what they were."""
        match snapshot:
            case None | bool() | int() | float() | str():
                return snapshot
            case ["text", place]:
                return self._long[place]
            case [tag, items, *limit] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](map(self.restore, items), *limit)
            case [tag, pairs] if tag in _MAPPINGS:
                return _MAPPINGS[tag]({self.restore(key): self.restore(item) for key, item in pairs})
            case ["defaultdict", pairs, factory]:
                return defaultdict(_FACTORIES[factory], self.restore(["dict", pairs]))
            case ["secret", name, inner]:
                _in_the_journal.add(_digest(secret := self.restore(inner)))
                return next(kind for kind in _SECRETS if kind.__name__ == name)(secret)
            case ["enum", name, inner]:
                return self._class(name, lambda kind: issubclass(kind, Enum))(self.restore(inner))
            case ["model", name, fields, given, extra]:
                kind = self._class(name, lambda kind: issubclass(kind, BaseModel))
                return _model(kind, self._held(kind, fields), given, extra)
            case ["record", name, fields]:
                kind = self._class(
                    name, lambda kind: dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
                )
                return _record(kind, self._held(kind, fields))
        return _from_leaf(snapshot)

    def _class(self, name: list[str], fits: Callable[[type], bool]) -> Any:
        kind = self._classes.get(name[0])
        if kind is None or not fits(kind):
            raise ValueError(f"it has a {name[0]}, which the annotation no longer names")
        if name[1:] and (kind := _subclass(kind, name[1])) is None:
            raise MissingSubclass(f"it has a {name[1]}, a subclass of {name[0]} that has not been imported")
        return kind

    def _held(self, kind: type, fields: dict[str, Any]) -> dict[str, Any]:
        held = {name: self.restore(item) for name, item in fields.items()}
        for name, item in held.items():
            if isinstance(item, str | bytes) and _SECRET_NAME.search(name) and item not in self._shown:
                _in_the_journal.add(_digest(item))
        for name, default in _defaults(kind).items():
            if name not in held and default:
                held[name] = default(held)
            elif name not in held:
                raise ValueError(f"its {kind.__name__} has no {name}")
        return held


def _model(kind: type[BaseModel], held: dict[str, Any], given: list[str], extra: list[str]) -> BaseModel:
    model, private = object.__new__(kind), kind.__private_attributes__
    extras = {name: held[name] for name in extra} if kind.model_config.get("extra") == "allow" else None
    for slot, state in {
        "__dict__": {name: held[name] for name in kind.model_fields},
        "__pydantic_fields_set__": {name for name in given if name in kind.model_fields or name in extra},
        "__pydantic_extra__": extras,
        "__pydantic_private__": {name: held[name] for name in private if name in held} if private else None,
    }.items():
        object.__setattr__(model, slot, state)
    return model


def _record(kind: Any, held: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [held[name] for name in kind._fields])
    record = object.__new__(kind)
    for name, item in held.items():
        if hasattr(record, "__dict__") or hasattr(kind, name):
            object.__setattr__(record, name, item)
    return record


Default = Callable[[dict[str, Any]], Any]


@functools.lru_cache(maxsize=512)
def _defaults(kind: Any) -> dict[str, Default | None]:
    """Returns what makes each field's default from the other fields. None if it must have a value."""
    if issubclass(kind, tuple):
        return {name: _default(kind._field_defaults.get(name, PydanticUndefined)) for name in kind._fields}
    if issubclass(kind, BaseModel):
        private = {
            name: _default(each.default, each.default_factory)
            for name, each in kind.__private_attributes__.items()
        }
        fields = {name: _default(each) for name, each in kind.model_fields.items()}
        return fields | {name: default for name, default in private.items() if default}
    return {
        each.name: default
        for each in dataclasses.fields(kind)
        if (default := _default(each.default, each.default_factory)) or each.init
    }


def _default(value: Any, factory: Any = None) -> Default | None:
    if isinstance(value, FieldInfo):
        make = functools.partial(value.get_default, call_default_factory=True)
        return None if value.is_required() else lambda held: make(validated_data=held)
    if callable(factory):
        return lambda held: factory()
    return (
        None if value is PydanticUndefined or value is dataclasses.MISSING else lambda held: copy.copy(value)
    )


def _leaf(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind in (datetime, time):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return [kind.__name__, value.isoformat(), zone, value.fold]
    if kind is date:
        return ["date", value.isoformat()]
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if kind is re.Pattern and isinstance(value.pattern, str):
        return ["pattern", value.pattern, value.flags]
    if kind.__name__ in _URLS and kind is getattr(pydantic, kind.__name__):
        return [kind.__name__, str(value)]
    return next(([name, mend(str(value))] for name, each in _FROM_TEXT.items() if each is kind), None)


def _from_leaf(snapshot: Any) -> Any:
    match snapshot:
        case ["datetime" | "time" as tag, text, zone, fold]:
            moment = (datetime if tag == "datetime" else time).fromisoformat(text)
            return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)
        case ["date", text]:
            return date.fromisoformat(text)
        case ["timedelta", *parts]:
            return timedelta(*parts)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["pattern", text, flags]:
            return re.compile(text, flags)
        case [tag, text] if tag in _URLS or tag in _FROM_TEXT:
            return (_FROM_TEXT.get(tag) or getattr(pydantic, tag))(text)
    raise ValueError("it was stored by a later release")


def _name(kind: type) -> str:
    """Returns a class's name without its type arguments or its module, which may be `__main__` in one process only."""
    return kind.__name__.partition("[")[0]


def _subclass(base: type, name: str) -> type | None:
    """Returns the latest subclass of that name, since a notebook or a reload defines a class again."""
    below: list[type] = type.__subclasses__(base)
    for kind in reversed(below):
        if found := kind if _name(kind) == name else _subclass(kind, name):
            return found
    return None


def _digest(secret: Any) -> bytes:
    return blake2b(ascii((journal_location(), secret)).encode(), digest_size=16).digest()


def _called(place: str) -> str:
    return f"its {place.removeprefix('.')}" if place else "it"
