"""This module finds an error's classes among those that are loaded, and has stand-ins for its live objects."""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any, NoReturn

from kajitori.core.errors import NotStorable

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


class Lost:
    """This stands for an unrecorded value. Any use raises, so that no handler takes another branch unnoticed."""

    def __init__(self, what: str) -> None:
        self.not_recorded = what

    def __repr__(self) -> str:
        return f"<not recorded: {self.not_recorded}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "not_recorded":
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self.not_recorded)

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __str__ = __bytes__ = __int__ = __float__ = __index__ = __call__ = __format__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = _refuse


def _refuse(what: str) -> NoReturn:
    raise NotStorable(
        f"This error was rebuilt from the journal, which does not keep {what}. "
        "Catch the error inside the step, and return or raise what the handler needs."
    )


@dataclass(frozen=True)
class Constant:
    """This stands for a method that always gave this value."""

    value: Any

    def __call__(self) -> Any:
        return self.value


class Headers(Mapping[str, Any]):
    """These are HTTP headers, with the lookups that the common clients offer."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        self._pairs = pairs

    def __getitem__(self, name: str) -> Any:
        if not (values := self.get_list(name)):
            raise KeyError(name)
        return values[0]

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._pairs))

    def __len__(self) -> int:
        return len(dict(self._pairs))

    def __repr__(self) -> str:
        return repr(dict(self._pairs))

    def get_list(self, name: str) -> list[Any]:
        return [value for key, value in self._pairs if key.lower() == name.lower()]

    getall = getlist = get_list


@dataclass(frozen=True)
class ProxyState:
    """This is what is known of an object. `others` names the attributes that it had besides those in `kept`."""

    kind: str
    kept: dict[str, Any]
    others: list[str]
    is_true: bool = True


class Proxy:
    """A proxy stands for a request, a response or the like. It passes `isinstance` for the class that it stands for."""

    def __init__(self, state: ProxyState) -> None:
        self._state, self._kind = state, loaded(state.kind) or Proxy

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __repr__(self) -> str:
        status = self._state.kept.get("status_code")
        return f"<{self._state.kind.rpartition('.')[2]}{f' [{status}]' if status else ''}>"

    def recorded_state(self) -> ProxyState:
        return self._state

    def __bool__(self) -> bool:
        return self._state.is_true

    def __getitem__(self, key: str) -> Any:
        data = self._state.kept.get("data", self._state.kept)
        return data.get(key) if "Slack" in self._state.kind else data[key]

    def __contains__(self, key: str) -> bool:
        return key in self._state.kept.get("data", self._state.kept)

    def __iter__(self) -> NoReturn:
        _refuse(f"the items of a {self._state.kind}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        kept = self._state.kept
        if name in kept:
            return kept[name]
        if name not in self._state.others:
            raise AttributeError(f"{self._state.kind!r} object has no attribute {name!r}")
        if name == "get":
            return kept.get("data", kept).get
        if isinstance(content := kept.get("content"), bytes):
            if name == "text":
                return content.decode(errors="replace")
            if name == "read":
                return Constant(content)
            if name == "json":
                return self._json
        return Lost(f"`{name}` of a {self._state.kind}")

    def _json(self, **options: Any) -> Any:
        try:
            return json.loads(self._state.kept.get("text", self.content), **options)
        except json.JSONDecodeError as error:
            if self._state.kind.startswith("requests.") and (
                own := loaded("requests.exceptions.JSONDecodeError")
            ):
                raise own(error.msg, error.doc, error.pos) from None
            raise
