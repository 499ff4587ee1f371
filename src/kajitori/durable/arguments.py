"""A step's arguments: as the identity that finds it again, and as a glimpse for a person."""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import FunctionType
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from kajitori.core.errors import UsageError
from kajitori.core.secrets import mask
from kajitori.core.text import mend, shorten
from kajitori.durable.stand_ins import with_stand_ins

_SECRET = re.compile("api_?key|token|secret|passw|credential|auth", re.IGNORECASE)
_USERINFO = re.compile(r"://[^/\s:@]{0,200}:[^/\s@]{1,200}@")
_HOLDS_SECRET = re.compile("key|dsn|bearer|cookie|header|session|webhook|signature", re.IGNORECASE)
_SHORTEST_SECRET = 16
_GLIMPSE = 200
_DEEPEST = 20
_NO_PARAMETERS = inspect.Signature()
_signature = functools.lru_cache(maxsize=1_024)(inspect.signature)


def by_name(call: functools.partial[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that were given, and the defaults of the parameters that were not."""
    try:
        signature = _signature_of(call.func)
        given = signature.bind_partial(*call.args, **call.keywords).arguments
    except (TypeError, ValueError):  # a built-in with no signature, or a call that is about to fail
        return {**{str(place): value for place, value in enumerate(call.args)}, **call.keywords}, {}
    spread = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), "")
    unfilled = {name: p.default for name, p in signature.parameters.items() if name not in given}
    return {**given.pop(spread, {}), **given}, unfilled


def by_position(call: functools.partial[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same for a call whether its arguments are passed by position or by name."""
    if not call.keywords:
        return call.args, {}
    try:
        bound = _signature_of(call.func).bind_partial(*call.args, **call.keywords)
    except (TypeError, ValueError):
        return call.args, call.keywords
    return bound.args, bound.kwargs


def _signature_of(function: Any) -> inspect.Signature:
    if type(function) is not FunctionType:
        return inspect.signature(function)
    if function.__name__ == "<lambda>" and not function.__code__.co_varnames:
        return _NO_PARAMETERS
    # A closure is not kept, since it would keep what it has captured.
    return inspect.signature(function) if "<" in function.__qualname__ else _signature(function)


def glimpse(name: str, value: Any) -> Any:
    """Other objects show only their type: the caller's dependencies may hold keys."""
    if _SECRET.search(name):
        return "<hidden>"
    if isinstance(value, str):
        # As recorded, so that the two compare equal.
        return mask(shorten(mend(with_stand_ins(value)), _GLIMPSE))
    if isinstance(value, Decimal | date | UUID | PurePath | Enum):
        return shorten(mend(str(value)), _GLIMPSE)
    if type(value) in (list, tuple):
        return [glimpse(name, item) if type(item) not in (list, tuple) else "…" for item in value[:10]]
    return value if value is None or type(value) in (bool, int, float) else f"<{type(value).__name__}>"


def shown(name: str, value: Any, hidden: object, depth: int = 0) -> Any:
    """Data in full, for whoever approves it. What is no data, or is the `hidden` object, shows only its type."""
    if _SECRET.search(name) or value is None or type(value) in (bool, int, float):
        return glimpse(name, value)
    is_settings = any(kind.__name__ == "BaseSettings" for kind in type(value).__mro__)
    if value is hidden or is_settings or depth > _DEEPEST or not is_data(value):
        return glimpse(name, value)
    if isinstance(value, BaseModel):
        value = {each: item for each, item in value.__repr_args__() if each}
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {str(each): shown(str(each), item, hidden, depth + 1) for each, item in value.items()}
    if isinstance(value, list | tuple):
        return [shown(name, item, hidden, depth + 1) for item in value]
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    plain = _plain(value)
    return _USERINFO.sub("://<hidden>@", mend(with_stand_ins(plain))) if isinstance(plain, str) else plain


def without_secrets(captured: dict[str, Any]) -> dict[str, Any]:
    """Captured variables that may be shown. Nobody chose to pass them, so more of them count as secrets."""
    return {
        name: value
        for name, value in captured.items()
        if not (isinstance(value, str) and _may_be_secret(name, value))
    }


def _may_be_secret(name: str, value: str) -> bool:
    is_long = len(value) >= _SHORTEST_SECRET
    return is_long and bool(
        _HOLDS_SECRET.search(name) or _USERINFO.search(value) or value in os.environ.values()
    )


def is_data(value: Any) -> bool:
    """Whether it has a fingerprint."""
    try:
        _plain(value)
    except (PydanticSerializationError, ValueError, RecursionError):
        return False
    return True


def fingerprint(name: str, value: Any, *, with_defaults: bool = True) -> bytes:
    """The same bytes for equal values, in any process. Without defaults, also once a model has gained a field."""
    try:
        return json.dumps(_plain(value, with_defaults), sort_keys=True).encode()
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The arguments of {name} cannot identify it after a restart ({shorten(str(error), 120)}). "
            "Pass key= with a string that does."
        ) from None


def _plain(value: Any, with_defaults: bool = True) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    defaults: dict[str, Any] = {}
    if isinstance(value, BaseModel):
        defaults = {name: each.default for name, each in type(value).model_fields.items()}
        value = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        defaults = {field.name: field.default for field in fields(value)}
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
    if isinstance(value, Mapping):
        return {
            str(name): _plain(item, with_defaults)
            for name, item in value.items()
            if with_defaults
            or not (name in defaults and type(item) is type(defaults[name]) and item == defaults[name])
        }
    if isinstance(value, list | tuple):
        return [_plain(item, with_defaults) for item in value]
    if isinstance(value, set | frozenset):  # whose order changes with the process's hash seed
        return sorted((_plain(item, with_defaults) for item in value), key=repr)
    if hasattr(value, "__next__"):
        raise ValueError("an iterator would be used up")
    return to_jsonable_python(value, bytes_mode="base64")
