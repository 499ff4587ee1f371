"""This module writes an exception as JSON, and leaves the HTTP objects that hang off it as readable as they were."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import io
import math
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ValidationError

from kajitori.core.error_kinds import RECORDED_FATE, attribute, message_of
from kajitori.core.masking import holds_secrets, mask_text, mask_url
from kajitori.core.text import mend
from kajitori.durable.snapshot.proxies import Constant, Headers, Lost, Proxy, ProxyState, name_of, slots_of

Node = dict[str, Any]

MAX_CHARACTERS = 100_000  # of one text or body
MAX_TOTAL = 400_000  # after which only numbers and short texts are kept
_SHORT = 200
_MAX_DEPTH = 32
_MAX_ITEMS = 5_000
_MAX_ATTRIBUTES = 200
_MAX_MEMBERS = 500
_NODE_COST = 16
_URL_NAMES = ("url", "real_url", "api_url", "endpoint_url")
_HEADER_CLASSES = ("Header", "CaseInsensitiveDict", "CIMultiDict")
_RESPONSE = (
    *("status_code", "status", "reason", "reason_phrase", "ok", "headers", "url", "api_url", "method"),
    *("encoding", "http_version", "elapsed", "request", "history", "content_type", "has_redirect_location"),
)
_REQUEST = ("method", "url", "real_url")
_BODY_SECONDS = 1.0


class Encoder:
    """An encoder encodes one error. `table` starts with that error, and holds all that it refers to."""

    def __init__(self, error: BaseException) -> None:
        self.table: list[Node] = []
        self._places: dict[int, tuple[int, object]] = {}
        self._left = MAX_TOTAL
        self._value(error, "", 0)

    def _value(self, value: Any, name: str, depth: int) -> Any:
        self._left -= _NODE_COST
        if type(value) is Lost:
            return _lost(value.not_recorded)
        if value is None or type(value) is bool:
            return value
        where = f"`{name[:_SHORT]}`" if name else "a value"
        if holds_secrets(name, value):
            return _lost(f"{where}, which may hold a credential")
        try:
            return self._encoded(value, name, depth + 1)
        except _TooLarge:
            return _lost(f"{where}, which is too large")
        except Exception:  # recording a failure must not fail, whatever its objects do when they are read
            return _lost(f"{where}, a {type(value).__name__}")

    def _encoded(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Enum):
            return {"is": "enum", "type": name_of(type(value)), "name": value.name, "bits": _bits(value)}
        if isinstance(value, str):
            return self._text(str.__str__(value), name)
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else {"is": "int", "text": self._text(hex(value))}
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"is": "float", "text": str(float(value))}
        if known := self._places.get(id(value)):
            return {"is": "shared", "at": known[0]}
        if depth > _MAX_DEPTH or self._left < 0:
            raise _TooLarge
        if isinstance(value, BaseException):
            return self._shared(value, self._error, depth)
        if kept := _proxy_state(value):
            return self._shared(value, lambda _, depth: self._proxy(kept, depth), depth)
        return self._scalar(value, name) or self._object(value, depth) or self._collection(value, name, depth)

    def _text(self, text: str, name: str = "") -> str:
        if len(text) > max(_SHORT, min(MAX_CHARACTERS, self._left)):
            raise _TooLarge
        self._left -= len(text)
        return (mask_url if name in _URL_NAMES else mask_text)(mend(text))

    def _scalar(self, value: Any, name: str) -> Node | None:
        if isinstance(value, bytes | bytearray):
            try:
                return {"is": "bytes", "text": self._text(value.decode())}
            except UnicodeDecodeError:
                content = self._text(value.decode("latin-1")).encode("latin-1")
                return {"is": "bytes", "base64": base64.b64encode(content).decode()}
        if isinstance(value, datetime.datetime):
            return {"is": "datetime", "text": value.isoformat(), "zone": attribute(value.tzinfo, "key")}
        if isinstance(value, datetime.date | datetime.time):
            return {"is": "date" if isinstance(value, datetime.date) else "time", "text": value.isoformat()}
        if isinstance(value, datetime.timedelta):
            return {"is": "timedelta", "parts": [value.days, value.seconds, value.microseconds]}
        if type(value) in (Decimal, Fraction, UUID, complex):
            return {"is": type(value).__name__, "text": self._text(str(value))}
        if isinstance(value, PurePath):
            return {"is": "path", "type": name_of(type(value)), "text": self._text(str(value))}
        if type(value).__name__ == "URL":
            return {"is": "url", "type": name_of(type(value)), "text": self._text(str(value), "url")}
        return None

    def _object(self, value: Any, depth: int) -> Node | None:
        kind = name_of(type(value))
        if type(value) is Constant:
            return {"is": "constant", "value": self._value(value.value, "", depth)}
        if isinstance(value, BaseModel):
            return {
                "is": "model",
                "type": kind,
                "fields": self._fields(vars(value), depth),
                "set": sorted(value.model_fields_set),
                "extra": self._value(value.model_extra, "", depth),
                "private": self._value(value.__pydantic_private__, "", depth),
            }
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"is": "namedtuple", "type": kind, "fields": self._fields(value._asdict(), depth)}
        if is_record(type(value)):
            return {"is": "record", "type": kind, "fields": self._fields(_state(value), depth)}
        return None

    def _collection(self, value: Any, name: str, depth: int) -> Any:
        classes = [kind.__name__ for kind in type(value).__mro__]
        if "Message" in classes and hasattr(value, "get_content_charset"):
            return {"is": "message", "type": name_of(type(value)), "items": self._pairs(value, depth)}
        if isinstance(value, Mapping):
            is_headers = isinstance(value, Headers) or any(word in classes[0] for word in _HEADER_CLASSES)
            return {"is": "headers" if is_headers else "dict", "items": self._pairs(value, depth)}
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                items = [self._value(each, name, depth) for each in self._bounded(value)]
                return items if kind is list else {"is": kind.__name__, "items": items}
        raise TypeError

    def _pairs(self, mapping: Any, depth: int) -> list[list[Any]]:
        return [
            [self._value(key, "", depth), self._value(value, key if isinstance(key, str) else "", depth)]
            for key, value in self._bounded(mapping.items())
        ]

    def _bounded(self, items: Any) -> Iterable[Any]:
        if len(items) > _MAX_ITEMS:
            raise _TooLarge
        for item in items:
            if self._left < 0:
                raise _TooLarge
            yield item

    def _fields(self, state: Mapping[str, Any], depth: int) -> list[list[Any]]:
        return [[name, self._value(state[name], name, depth)] for name in list(state)[:_MAX_ATTRIBUTES]]

    def _shared(self, value: object, encode: Any, depth: int) -> Node:
        at = len(self.table)
        self._places[id(value)] = (at, value)  # held, so that its id is not used again
        self.table.append(_lost(f"a {type(value).__name__}"))
        self.table[at] = encode(value, depth)
        return {"is": "shared", "at": at}

    def _proxy(self, kept: ProxyState, depth: int) -> Node:
        self._left -= sum(map(len, kept.others))
        return {
            "is": "stand_in",
            "type": kept.kind,
            "fields": self._fields(kept.kept, depth),
            "others": kept.others,
            "true": kept.is_true,
        }

    def _error(self, error: BaseException, depth: int) -> Node:
        node = self._outline(error)
        state, args = _state(error), error.args
        state.pop(RECORDED_FATE, None)
        if isinstance(error, BaseExceptionGroup):
            args = ()
            del state["exceptions"], state["message"]
        elif isinstance(error, ValidationError):
            node["title"] = error.title
            node["lines"] = self._value(_lines(error), "", depth)
        elif isinstance(error, UnicodeError) and "object" in state:
            args = _within_limit(error, state)
        elif isinstance(error, AttributeError) and "obj" in state:
            state["obj"] = Lost("the object that lacked an attribute")
        if "urllib.error.HTTPError" in node["types"]:
            node["body"] = self._value(_unread_body(error), "body", depth)
            state = {name: each for name, each in state.items() if not _is_of_the_file(name, each)}
        node["fields"] = self._fields(state | _client_state(error, node["types"]), depth)
        node["args"] = [self._value(each, "args", depth) for each in args[:_MAX_ATTRIBUTES]]
        if isinstance(error, BaseExceptionGroup):
            node |= self._group(error, depth)
        for link in ("cause", "context"):
            if (behind := getattr(error, f"__{link}__")) is not None:
                node[link] = self._value(behind, "", depth)
        return node | {"suppressed": error.__suppress_context__}

    def _outline(self, error: BaseException) -> Node:
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        types = list(dict.fromkeys(map(name_of, kinds)))
        message = mask_text(mend(message_of(error)[: max(_SHORT, min(MAX_CHARACTERS, self._left))]))
        self._left -= len(message) + sum(map(len, types))
        return {"is": "error", "types": types, "message": message}

    def _group(self, group: BaseExceptionGroup[Any], depth: int) -> Node:
        """Encodes a group. Past the limits, one member of each type is kept, so that `except*` still matches."""
        members, kinds = [], set()
        for number, member in enumerate(group.exceptions):
            has_room = number < _MAX_MEMBERS and self._left > 0 and depth < _MAX_DEPTH
            if has_room:
                members.append(self._shared(member, self._error, depth + 1))
            for leaf in () if has_room else _leaves(member):
                if type(leaf) not in kinds:
                    kinds.add(type(leaf))
                    members.append(self._shared(leaf, lambda each, _: self._outline(each), depth))
        return {"title": mask_text(mend(group.message[:MAX_CHARACTERS])), "members": members}


def is_record(kind: type) -> bool:
    """Tells whether instances are plain data, which can be made again by setting their attributes."""
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or kind is SimpleNamespace


class _TooLarge(Exception):
    """A value is beyond one of the limits."""


def _lost(what: str) -> Node:
    return {"is": "lost", "what": what}


def _bits(member: Enum) -> int | None:
    """Returns the number of an enum's member. A combination of flags has no name to be found by."""
    return member.value if isinstance(member.value, int) and abs(member.value) < 2**63 else None


def _state(value: object) -> dict[str, Any]:
    state = {}
    for name, slot in slots_of(type(value)).items():
        try:
            each = slot.__get__(value)
        except AttributeError:
            continue
        # To a built-in error, a field that was never set is not the same as None.
        if each is not None or slot.__objclass__.__module__ != "builtins":
            state[name] = each
    return state | getattr(value, "__dict__", {})


def _leaves(error: BaseException) -> Iterable[BaseException]:
    pending = [error]
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending += each.exceptions
        else:
            yield each


def _lines(error: ValidationError) -> list[dict[str, Any]]:
    is_hidden = "input_value=" not in str(error)
    lines: list[dict[str, Any]] = [dict(line) for line in error.errors(include_url=False)]
    for line in lines:
        if is_hidden:
            line["input"] = Lost("an input that its model hides")
    return lines


def _within_limit(error: Any, state: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments of a codec's error, cut to the limit.

    Only its constructor may set the fields of a codec's error, which C code reads unchecked.
    """
    whole = state["object"]
    for name in ("encoding", "object", "start", "end", "reason"):
        state.pop(name, None)
    cut = whole[: error.end] if len(whole) > MAX_CHARACTERS else whole
    return tuple(cut if each is whole else each for each in error.args)


def _is_of_the_file(name: str, value: object) -> bool:
    return name in ("fp", "file", "name", "delete", "_closer") or hasattr(value, "__wrapped__")


def _client_state(error: Any, types: list[str]) -> dict[str, Any]:
    """Returns what some clients keep in objects of their C libraries, in a form that their own code reads."""
    if "grpc.RpcError" in types:
        methods = {name: attribute(error, name) for name in ("code", "details")}
        return {name: Constant(method()) for name, method in methods.items() if callable(method)}
    if "psycopg.Error" in types and hasattr(vars(error).get("_info"), "error_field"):
        return {"_info": error.__reduce__()[2]["_info"]}
    return {}


def _proxy_state(value: Any) -> ProxyState | None:
    """Returns what is worth keeping of a response, a request or a service's error object. None for anything else."""
    if type(value) is Proxy:
        return value.recorded_state()
    short = type(value).__name__
    is_response = "Response" in short and any(
        isinstance(attribute(value, name), int) for name in ("status_code", "status")
    )
    if is_response and attribute(value, "headers") is not None:
        flags = [name for name in dir(value) if name.startswith("is_")]
        kept = _read(value, (*_RESPONSE, *flags)) | _body(value)
    elif "Request" in short and attribute(value, "method") and attribute(value, "url"):
        kept = _read(value, _REQUEST)  # its headers and its body are where credentials travel
    elif short == "ErrorObject" and callable(attribute(value, "to_dict")):  # Stripe's
        kept = value.to_dict()
    elif short == "ODataV4Format":  # Azure's
        kept = vars(value)
    elif isinstance(value, Future) and value.done() and not value.cancelled():  # tenacity's last attempt
        kept = {"exception": Constant(value.exception()), **_read(value, ("attempt_number", "failed"))}
    else:
        return None
    others = [name for name in dir(value) if not name.startswith("_") and name not in kept]
    return ProxyState(name_of(type(value)), kept, others, bool(value))


def _unread_body(error: Any) -> bytes | Lost:
    """Returns the body of urllib's `HTTPError`, which is still on the socket. The error can be read as before."""
    lost = Lost("a body that was too long or too slow")
    if type(error.fp) is Lost:
        return lost
    if error.fp is None:
        return b""
    ahead = _ReadAhead(error.fp)
    for name, value in list(vars(error).items()):
        if hasattr(value, "__wrapped__"):  # the error caches the methods of its old file
            delattr(error, name)
    error.fp = error.file = _Body(ahead)
    ahead.reader.join(_BODY_SECONDS)
    return bytes(ahead.head) if ahead.is_whole else lost


def _read(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    present = dir(value)
    found = {}
    for name in names:
        try:
            if name in present and not callable(each := getattr(value, name)):
                found[name] = each
        except Exception:  # httpx has properties that raise until they are set
            found[name] = Lost(f"`{name}`, which could not be read")
    return found


def _body(response: object) -> dict[str, Any]:
    """Returns only a body that the client has already read: a stream belongs to the handler."""
    state = getattr(response, "__dict__", {})
    if "data" in state:  # Slack's
        return {"data": state["data"]}
    content = state.get("_content")
    if not isinstance(content, bytes):
        if "_content" not in state or state.get("raw") is not None:
            return {}
        content = b""  # a response of `requests` that was made by hand
    text = attribute(response, "text")
    if callable(text):  # Azure's
        return {"content": content, "text": Constant(content.decode(errors="replace"))}
    is_derived = not isinstance(text, str) or text == content.decode(errors="replace")
    return {"content": content} if is_derived else {"content": content, "text": text}


class _ReadAhead(io.RawIOBase):
    """This stream reads the start of a file in a thread, since a timeout on the socket would spoil it for its owner."""

    def __init__(self, source: Any) -> None:
        self.source, self.head, self.is_whole = source, bytearray(), False
        self._error: Exception | None = None
        self.reader = threading.Thread(target=self._fill, daemon=True)
        self.reader.start()

    def _fill(self) -> None:
        try:
            self.head += self.source.read(MAX_CHARACTERS + 1)
            self.is_whole = len(self.head) <= MAX_CHARACTERS
        except Exception as error:
            self._error = error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.reader.join()
        if self._error:
            raise self._error
        if not self.head and not self.is_whole:
            self.head += self.source.read(len(buffer))
        size = min(len(buffer), len(self.head))
        buffer[:size] = self.head[:size]
        del self.head[:size]
        return size


class _Body(io.BufferedReader):
    def __init__(self, ahead: _ReadAhead) -> None:
        super().__init__(ahead)
        self._source = ahead.source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)
