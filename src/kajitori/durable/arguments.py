"""This module reads what a call acts on: its arguments, and what its lambda, closure or bound method has captured.

They serve as the identity that finds a step again after a restart, and as a glimpse for a person.
"""

from __future__ import annotations

import dis
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from kajitori.core.errors import UsageError
from kajitori.core.secrets import mask
from kajitori.core.text import mend, shorten
from kajitori.core.typed import is_hashable
from kajitori.durable.redaction import with_placeholders

_SECRET = re.compile("api_?key|token|secret|passw|credential|auth", re.IGNORECASE)
_USERINFO = re.compile(r"://[^/\s:@]{0,200}:[^/\s@]{1,200}@")
_HOLDS_SECRET = re.compile("key|dsn|bearer|cookie|header|session|webhook|signature", re.IGNORECASE)
_SHORTEST_SECRET = 16
_GLIMPSE = 200
_DEEPEST_SHOWN = 20
_NO_PARAMETERS = inspect.Signature()
_signature = functools.lru_cache(maxsize=1_024)(inspect.signature)
_DEEPEST_CAPTURED = 4
_MOST_ITEMS = 1_000


def by_name(call: functools.partial[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments that were given, and the defaults of the parameters that were not."""
    try:
        signature = _signature_of(call.func)
        given = signature.bind_partial(*call.args, **call.keywords).arguments
    except (TypeError, ValueError):  # a built-in with no signature, or a call that is about to fail
        return {**{str(place): value for place, value in enumerate(call.args)}, **call.keywords}, {}
    spread = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), "")
    unfilled = {name: p.default for name, p in signature.parameters.items() if name not in given}
    return {**given.pop(spread, {}), **given}, unfilled


def by_position(call: functools.partial[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns a call's arguments in one form, whether they are passed by position or by name."""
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
    """Returns a short form for a person. Other objects show only their type, since dependencies may hold keys."""
    if _SECRET.search(name):
        return "<hidden>"
    if isinstance(value, str):
        # As recorded, so that the two compare equal.
        return mask(shorten(mend(with_placeholders(value)), _GLIMPSE))
    if isinstance(value, Decimal | date | UUID | PurePath | Enum):
        return shorten(mend(str(value)), _GLIMPSE)
    if type(value) in (list, tuple):
        return [glimpse(name, item) if type(item) not in (list, tuple) else "…" for item in value[:10]]
    return value if value is None or type(value) in (bool, int, float) else f"<{type(value).__name__}>"


def shown(name: str, value: Any, hidden: object, depth: int = 0) -> Any:
    """Returns data in full, for whoever approves it. Anything else, and the `hidden` object, shows only its type."""
    if _SECRET.search(name) or value is None or type(value) in (bool, int, float):
        return glimpse(name, value)
    is_settings = any(kind.__name__ == "BaseSettings" for kind in type(value).__mro__)
    if value is hidden or is_settings or depth > _DEEPEST_SHOWN or not is_data(value):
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
    return _USERINFO.sub("://<hidden>@", mend(with_placeholders(plain))) if isinstance(plain, str) else plain


def without_secrets(captured: dict[str, Any]) -> dict[str, Any]:
    """Returns captured variables that may be shown. Nobody chose to pass them, so more of them count as secrets."""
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
    """Tells whether it has a fingerprint."""
    try:
        _plain(value)
    except (PydanticSerializationError, ValueError, RecursionError):
        return False
    return True


def fingerprint(name: str, value: Any, *, with_defaults: bool = True) -> bytes:
    """Returns the same bytes for equal values in any process and, without defaults, after a model gains a field."""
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
    # Our own types name the fields that they have gained since the release, whose runs must find their steps.
    gained = getattr(type(value), "NOT_IN_STEP_KEYS", ())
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
            if name not in gained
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


@dataclass(slots=True)
class Captures:
    data: dict[str, Any] = field(default_factory=dict)  # by variable; it is the same after a restart
    containers: dict[str, Any] = field(default_factory=dict)
    """Data that can be changed in place, and that the step or its neighbours may be filling."""
    code: list[str] = field(default_factory=list)
    """The names and constants of a lambda, which has no name of its own, and the names of captured functions."""
    objects: dict[str, object] = field(default_factory=dict)
    """What is no data, or may be a service whose attributes change as it works."""
    functions: list[FunctionType | CodeType] = field(default_factory=list)
    """This holds those that were there before the run, and the code of the others."""

    def identity(self) -> list[Any]:
        """Returns what must be the same for two calls to be the same step. Containers count where nothing else does."""
        return [*(self.data or self.containers).values(), *self.code]

    def values(self) -> dict[str, Any]:
        """Returns all the data, for a person who approves the call."""
        records = {name: each for name, each in self.objects.items() if is_dataclass(each) and is_data(each)}
        return {**self.data, **self.containers, **records}


def captures(function: Callable[..., Any], fixed: Callable[[], Collection[int]]) -> Captures:
    """Collects what a function has captured. What is `fixed` predates the run, and counts no more than a global."""
    found = Captures()
    _walk(function, found, fixed, 0)
    return found


def origin(found: Captures, seen: dict[int, tuple[object, str]], seed: bytes, *, of_objects: bool) -> str:
    """Returns a digest of where a step's function is from and what it holds, each as it was when first `seen`.

    It is too frail to identify a step, since a function may move and a token change. It tells apart two that would
    otherwise be the same.
    """
    objects = [each for each in found.objects.values() if of_objects or is_dataclass(each)]
    marks = []
    for each in (*found.functions, *(found.containers.values() if found.data else ()), *objects):
        if id(each) not in seen:
            mark = blake2b(fingerprint("", _traits(each)), digest_size=4, key=seed).hexdigest()
            seen[id(each)] = each, mark
        marks.append(seen[id(each)][1])
    return marks[0] if len(marks) == 1 else blake2b("".join(marks).encode(), digest_size=4).hexdigest()


def _traits(each: object) -> Any:
    if type(each) is FunctionType:
        held = [value for _, _, value in _cells(each)]
        file = PurePath(getattr(inspect.unwrap(each), "__code__", each.__code__).co_filename)
        module = file.parent.name if file.stem == "__init__" else file.stem  # `__name__` may be `__main__`
        return [module, each.__qualname__, *(value for value in held if _is_constant(value))]
    if isinstance(each, CodeType):
        return each.co_qualname
    if isinstance(each, dict | list | set):
        return each if _is_small(each) and is_data(each) else None
    names = [*getattr(each, "__dict__", ()), *getattr(type(each), "__slots__", ())][:_MOST_ITEMS]
    return {name: value for name in names if _is_constant(value := getattr(each, name, None))}


def _is_constant(value: object) -> bool:
    return _is_value(value) and _is_small(value) and is_data(value)


def fixed_in(roots: Iterable[object]) -> set[int]:
    """Returns the ids of the functions and cells that a program's own code refers to, and that no run has made."""
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        each = waiting.pop()
        each = each.func if isinstance(each, functools.partial) else each
        each = each.__func__ if inspect.ismethod(each) else each
        if id(each) in found:
            continue
        if type(each) is FunctionType:
            found.add(id(each))
            for _, cell, value in _cells(each):
                found.add(id(cell))
                waiting.append(value)
            for name in _names(each.__code__):
                value = each.__globals__.get(name)
                is_a_librarys = type(value) is FunctionType and value.__globals__ is not each.__globals__
                if not (is_a_librarys and "<" not in value.__qualname__):  # type: ignore[union-attr]
                    waiting.append(value)
        elif type(each) in (dict, list, tuple) and len(each) <= _MOST_ITEMS:  # type: ignore[arg-type]
            items: Any = each.values() if isinstance(each, dict) else each
            waiting += [item for item in items if type(item) is FunctionType]
        elif type(each).__module__.startswith("kajitori.") and hasattr(each, "function"):
            waiting.append(each.function)  # of a tool or a workflow
    return found


def _walk(function: Any, found: Captures, fixed: Callable[[], Collection[int]], depth: int) -> None:
    if isinstance(function, functools.partial):
        held = [*enumerate(function.args), *function.keywords.items(), ("function", function.func)]
    elif type(function) is FunctionType:
        if function.__name__ == "<lambda>":
            found.code += [*_names(function.__code__), *_constants(function.__code__)]
        if "<" not in function.__qualname__ or id(function) in fixed():
            found.functions.append(function)
            return
        if function.__name__ != "<lambda>":
            found.functions.append(function.__code__)
        held = list(_variables(function, fixed()))
    else:
        owner = getattr(function, "__self__", function)
        if inspect.isclass(owner):
            found.code.append(owner.__qualname__)
        elif not isinstance(owner, ModuleType | None):
            (found.data if _is_constant(owner) else found.objects)[_free("self", found)] = owner
        return
    for name, value in held:
        if type(value) in (str, int):
            found.data[_free(str(name), found)] = value
        elif inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, functools.partial):
            found.code.append(getattr(value, "__name__", ""))
            if depth < _DEEPEST_CAPTURED:
                _walk(value, found, fixed, depth + 1)
        elif _is_small(value) and is_data(value):
            group = found.containers if isinstance(value, dict | list | set) else found.data
            group[_free(str(name), found)] = value
        elif not isinstance(value, ModuleType):
            found.objects[_free(str(name), found)] = value


def _variables(function: FunctionType, fixed: Collection[int]) -> Iterator[tuple[str, Any]]:
    """Yields a closure's variables, but for those that it assigns to, which differ once the step is no longer run."""
    code, defaults = function.__code__, function.__defaults__ or ()
    for name, cell, value in _cells(function):
        if id(cell) not in fixed and name not in _assigned(code):
            yield name, value
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _cells(function: FunctionType) -> Iterator[tuple[str, object, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # it is not set yet
            value = None
        yield name, cell, value


def _is_small(value: object) -> bool:
    """Tells whether a value has few enough items to be hashed.

    A loop whose steps each captured the whole of its input would otherwise take quadratic time.
    """
    waiting, room = [value], _MOST_ITEMS
    while waiting:
        each = waiting.pop()
        if isinstance(each, BaseModel) or (is_dataclass(each) and hasattr(each, "__dict__")):
            each = vars(each)
        if isinstance(each, dict | list | tuple | set | frozenset):
            if (room := room - len(each)) < 0:
                return False
            waiting += each.values() if isinstance(each, dict) else each
    return True


def _is_value(owner: object) -> bool:
    """Tells whether an object is a model or immutable. Any other may be a service, which changes as it works."""
    if is_dataclass(owner):
        return bool(owner.__dataclass_params__.frozen and is_hashable(owner))  # type: ignore[union-attr]
    return isinstance(owner, BaseModel) or (type(owner).__hash__ not in (None, object.__hash__))


def _free(name: str, found: Captures) -> str:
    taken = {*found.data, *found.containers, *found.objects}
    return name if name not in taken else f"{name}.{len(taken)}"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1_024)
def _names(code: CodeType) -> list[str]:
    return sorted({name for each in _codes(code) for name in (*each.co_names, *each.co_freevars)})


@functools.lru_cache(maxsize=1_024)
def _constants(code: CodeType) -> list[str]:
    """Reads the constants from the instructions, since versions of Python keep small numbers in different places."""
    loaded = (
        instruction.argval
        for each in _codes(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
    )
    return sorted({repr(value) for value in loaded if isinstance(value, str | int | float)})


@functools.lru_cache(maxsize=1_024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
