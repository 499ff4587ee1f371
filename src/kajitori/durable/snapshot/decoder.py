"""This module makes an exception again from its JSON, without running its constructor."""

from __future__ import annotations

import base64
import contextlib
import datetime
import io
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from kajitori.core.error_kinds import message_of
from kajitori.core.masking import MASK
from kajitori.durable.snapshot.encoder import Node, is_record
from kajitori.durable.snapshot.proxies import (
    Constant,
    Headers,
    Lost,
    Proxy,
    ProxyState,
    imitation,
    loaded,
    name_of,
    slots_of,
)

if TYPE_CHECKING:
    from kajitori.events import ErrorJson

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    **{kind.__name__: kind for kind in (float, complex, Decimal, Fraction, UUID)},
}
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
    "headers": Headers,
}
_URL_PACKAGES = ("httpx", "httpx2", "yarl")
_CODEC_ERRORS: tuple[Any, ...] = (UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError)


class Decoder:
    """A decoder decodes the table of one `Encoder`."""

    def __init__(self, table: list[Node]) -> None:
        self._table = table
        self._made: dict[int, Any] = {}

    def shared(self, at: int) -> Any:
        if at not in self._made:
            node = self._table[at]
            self._made[at] = Lost("an object that contains itself")
            self._made[at] = self._error(node, at) if node["is"] == "error" else self._value(node)
        return self._made[at]

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._value(each) for each in node]
        if not isinstance(node, dict):
            return node
        try:
            return self._decoded(node)
        except Exception:
            return Lost(f"a {node.get('type', node['is'])}, whose class has changed or is not imported")

    def _decoded(self, node: Node) -> Any:
        match kind := node["is"]:
            case "shared":
                return self.shared(node["at"])
            case "lost":
                return Lost(node["what"])
            case "constant":
                return Constant(self._value(node["value"]))
            case "bytes":
                return node["text"].encode() if "text" in node else base64.b64decode(node["base64"])
            case "timedelta":
                return datetime.timedelta(*node["parts"])
            case "datetime":
                moment = datetime.datetime.fromisoformat(node["text"])
                return moment.astimezone(ZoneInfo(node["zone"])) if node["zone"] else moment
            case "stand_in":
                return Proxy(ProxyState(node["type"], self._fields(node), node["others"], node["true"]))
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](node["text"])
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self._value(node["items"]))
        return self._instance(node, loaded(node["type"]))

    def _instance(self, node: Node, kind: Any) -> Any:
        """Rebuilds an instance. A node makes only classes of its own family, so a journal cannot choose what runs."""
        made: Any
        match node["is"]:
            case "url":
                is_known = (
                    kind and kind.__name__ == "URL" and kind.__module__.partition(".")[0] in _URL_PACKAGES
                )
                return kind(node["text"]) if is_known else node["text"]
            case "enum" if issubclass(kind, Enum):
                return kind(node["bits"]) if issubclass(kind, Flag) else kind[node["name"]]
            case "path" if issubclass(kind, PurePath):
                return kind(node["text"])
            case "namedtuple" if issubclass(kind, tuple):
                fields = self._fields(node)
                return tuple.__new__(kind, [fields[name] for name in kind._fields])
            case "message" if kind is None or "email.message.Message" not in map(name_of, kind.__mro__):
                return Headers(self._value(node["items"]))
            case "message":
                made = kind()
                for name, value in self._value(node["items"]):
                    made[name] = value if isinstance(value, str) else MASK
                return made
            case "model" if issubclass(kind, BaseModel):
                made = object.__new__(kind)
                made.__setstate__(
                    {
                        "__dict__": self._fields(node),
                        "__pydantic_fields_set__": set(node["set"]),
                        "__pydantic_extra__": self._value(node["extra"]),
                        "__pydantic_private__": self._value(node["private"]),
                    }
                )
                return made
            case "record" if is_record(kind):
                made = kind.__new__(kind)
                for name, value in self._fields(node).items():
                    object.__setattr__(made, name, value)
                return made
        raise TypeError(node["is"])

    def _fields(self, node: Node) -> dict[str, Any]:
        return {name: self._value(value) for name, value in node.get("fields", ())}

    def _error(self, node: Node, at: int) -> BaseException:
        fields, args = self._fields(node), self._value(node.get("args", [node["message"]]))
        for kind in _candidates(node, fields):
            with contextlib.suppress(Exception):
                error = self._filled(kind, node, args, fields)
                if isinstance(error, ValidationError) or message_of(error) == node["message"]:
                    break
        else:
            error = Exception(node["message"])
        self._made[at] = error
        for link in ("cause", "context"):
            if isinstance(behind := self._value(node.get(link)), BaseException):
                vars(BaseException)[f"__{link}__"].__set__(error, behind)
        vars(BaseException)["__suppress_context__"].__set__(error, node.get("suppressed", False))
        return error

    def _filled(self, kind: Any, node: Node, args: list[Any], fields: dict[str, Any]) -> BaseException:
        error: BaseException
        if "lines" in node and issubclass(kind, ValidationError):
            error = _validation_error(node["title"], self._value(node["lines"]))
        elif "members" in node:
            args = [node["title"], self._value(node["members"])]
            error = BaseExceptionGroup.__new__(kind, *args)
        else:
            error = _blank(kind)
        if codec_error := next((each for each in _CODEC_ERRORS if issubclass(kind, each)), None):
            codec_error.__init__(error, *args)
        if "body" in node and (wrapper := loaded("urllib.response.addbase")) and issubclass(kind, wrapper):
            body = self._value(node["body"])
            wrapper.__init__(error, io.BytesIO(body) if isinstance(body, bytes) else _LostFile(body))
        elif "body" in node:
            vars(error)["read"] = Constant(self._value(node["body"]))
        vars(BaseException)["args"].__set__(error, tuple(args))
        slots = {} if codec_error else slots_of(kind)
        for name, value in fields.items():
            if name in slots and getattr(kind, name) is slots[name]:
                slots[name].__set__(error, value)
            else:
                vars(error)[name] = value
        return error


class _LostFile(io.BytesIO):
    def __init__(self, lost: Lost) -> None:
        vars(self).update(read=lost, readline=lost, readlines=lost)


def _candidates(node: Node, fields: dict[str, Any]) -> Iterator[type]:
    """Yields the error's own class, then imitations of it, on fewer and fewer of its loaded ancestors.

    An imitation has the recorded message, and serves where the class is missing or cannot be filled in.
    """
    name = node["types"][0]
    if own := loaded(name, BaseException):
        yield own
    kinds = [kind for kind in (own, *(loaded(each, BaseException) for each in node["types"][1:])) if kind]
    for start in range(len(kinds)):
        rest = kinds[start:]
        bases = tuple(kind for kind in rest if not any(kind in other.__mro__[1:] for other in rest))
        # A field of a class written in C may be read-only, so it is hidden behind a plain attribute.
        members = {each: None for each in fields if each in slots_of(bases[0]) and not hasattr(OSError, each)}
        try:
            kind = imitation(name, bases, {**members, "__str__": lambda self: node["message"]})
        except Exception:
            continue
        yield kind


def _blank(kind: type[BaseException]) -> BaseException:
    """Makes an empty error by the nearest built-in class that fits, since its own `__new__` may want arguments."""
    for base in kind.__mro__:
        if base.__module__ == "builtins" and issubclass(base, BaseException):
            with contextlib.suppress(TypeError):
                return base.__new__(kind)
    return kind.__new__(kind)


def _validation_error(title: str, lines: list[dict[str, Any]]) -> ValidationError:
    def detail(line: Any) -> Any:
        with contextlib.suppress(Exception):  # a type that pydantic does not know
            if ValidationError.from_exception_data(title, [line]).errors()[0]["msg"] == line["msg"]:
                return line
        return {**line, "type": PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}

    is_hidden = all(type(line["input"]) is Lost for line in lines)
    return ValidationError.from_exception_data(title, [detail(line) for line in lines], hide_input=is_hidden)


def from_arguments(data: ErrorJson) -> Exception | None:
    """Reads the first stored form, which has only plain arguments and attributes."""
    kind: type[Exception] | None = loaded(data["type"], Exception)
    if kind is None:
        return None
    args = list(data["args"])
    try:
        if kind is UnicodeDecodeError:
            args[1] = args[1].encode("latin-1")
        if kind.__module__ == "builtins":
            error = kind(*args)
        else:
            error = kind.__new__(kind, *args)
            error.args = tuple(args)
        vars(error).update(data["attributes"])
        str(error)
    except Exception:
        return None
    return error
