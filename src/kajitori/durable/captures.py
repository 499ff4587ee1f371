"""What a lambda, a closure or a bound method carries with it, which tells its step from others of the same name."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass
from hashlib import blake2b
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from kajitori.core.typed import is_hashable
from kajitori.durable.arguments import fingerprint, is_data

_DEEPEST = 4
_MOST_ITEMS = 1_000


@dataclass(slots=True)
class Captures:
    data: dict[str, Any] = field(default_factory=dict)
    """By the name of the variable. It is the same after a restart."""
    containers: dict[str, Any] = field(default_factory=dict)
    """Data that can be changed in place, and that the step or its neighbours may be filling."""
    code: list[str] = field(default_factory=list)
    """The names and constants of a lambda, which has no name of its own, and the names of captured functions."""
    objects: dict[str, object] = field(default_factory=dict)
    """What is no data, or may be a service whose attributes change as it works."""
    functions: list[FunctionType | CodeType] = field(default_factory=list)
    """Those that were there before the run, and the code of the others."""

    def identity(self) -> list[Any]:
        """What must be the same for two calls to be the same step. Containers count where nothing else does."""
        return [*(self.data or self.containers).values(), *self.code]

    def values(self) -> dict[str, Any]:
        """All the data, for a person who approves the call."""
        records = {name: each for name, each in self.objects.items() if is_dataclass(each) and is_data(each)}
        return {**self.data, **self.containers, **records}


def captures(function: Callable[..., Any], fixed: Callable[[], Collection[int]]) -> Captures:
    """What is `fixed` was there before the run, and counts no more than a global."""
    found = Captures()
    _walk(function, found, fixed, 0)
    return found


def origin(found: Captures, seen: dict[int, tuple[object, str]], seed: bytes, *, of_objects: bool) -> str:
    """A digest of where a step's function is from and what it holds, each as it was when first `seen`.

    It is too frail to identify a step, since a function may move and a token change. It tells apart two that would
    otherwise be the same.
    """
    objects = [each for each in found.objects.values() if of_objects or is_dataclass(each)]
    marks = []
    for each in (*found.functions, *(found.containers.values() if found.data else ()), *objects):
        if id(each) not in seen:
            seen[id(each)] = (
                each,
                blake2b(fingerprint("", _traits(each)), digest_size=4, key=seed).hexdigest(),
            )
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
    """The ids of the functions and cells that a program's own code refers to, and that no run has made."""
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
            if depth < _DEEPEST:
                _walk(value, found, fixed, depth + 1)
        elif _is_small(value) and is_data(value):
            (found.containers if isinstance(value, dict | list | set) else found.data)[
                _free(str(name), found)
            ] = value
        elif not isinstance(value, ModuleType):
            found.objects[_free(str(name), found)] = value


def _variables(function: FunctionType, fixed: Collection[int]) -> Iterator[tuple[str, Any]]:
    """One that the function assigns to is left out: it would differ once the step is no longer run."""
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
    """A loop whose steps each captured the whole of its input would otherwise take quadratic time."""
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
    """Any other object may be a service, whose attributes change as it works."""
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
    """From the instructions, since versions of Python keep small numbers in different places."""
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
