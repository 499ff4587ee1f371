"""A step's exception as JSON and back, so that it has the same type on every execution."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from kajitori.core.errors import StepFailed
from kajitori.core.text import dump, mend

_MAX_CHARACTERS = 100_000


def record_failure(error: Exception) -> dict[str, Any]:
    """Names the closest of the error's types that can be made again without running its constructor."""
    message = mend(str(error))[:_MAX_CHARACTERS]
    attributes = {name: value for name, value in vars(error).items() if _is_plain(value)}
    args = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        args = [error.errno, error.strerror, mend(str(error.filename))]
    elif isinstance(error, UnicodeDecodeError):
        args[1] = error.object[: error.end].decode("latin-1")
    if not _is_plain(args):
        args = [message]
    for kind in type(error).__mro__:
        if issubclass(kind, Exception):
            data = {"type": _name(kind), "args": args, "attributes": attributes, "message": message}
            if _build(kind, data):
                return data
    raise AssertionError("Exception itself can always be built")


def rebuild_failure(data: dict[str, Any]) -> Exception:
    """Only a type that is already loaded is used: a journal never causes an import."""
    kinds = [kind for kind in _subclasses(Exception) if _name(kind) == data["type"]]
    return (_build(kinds[-1], data) if kinds else None) or StepFailed(f"{data['type']}: {data['message']}")


def same_type(error: Exception, data: dict[str, Any]) -> bool:
    return bool(_name(type(error)) == data["type"])


def _build(kind: type[Exception], data: dict[str, Any]) -> Exception | None:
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


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def _is_plain(value: Any) -> bool:
    try:
        encoded = dump(value)
        return len(encoded) < _MAX_CHARACTERS and bool(from_json(encoded) == value)
    except (TypeError, ValueError):
        return False
