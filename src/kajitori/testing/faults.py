"""This module has script items that make a `ModelServer` misbehave as providers do. `item` is any ordinary item."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from kajitori.core.errors import UsageError
from kajitori.core.text import dump

__all__ = [
    "cut",
    "disconnect",
    "error_in_200",
    "no_final_frame",
    "plain",
    "quirks",
    "raw",
    "silence",
    "status",
    "streamed",
]

Quirk = Literal[
    "no_index",
    "index_always_0",
    "index_from_1",
    "blank_ids",
    "reused_ids",
    "repeats_id_and_name",
    "blanks_id_and_name",
    "empty_arguments",
    "object_arguments",
    "stop_with_calls",
    "no_usage",
]


@dataclass(frozen=True, slots=True)
class Order:
    """An `Order` holds a reply, and how to get it wrong. `stream` is None to answer in the form that was asked for."""

    item: Any
    ending: Literal["whole", "disconnect", "silence", "no_final_frame", "error"] = "whole"
    error: tuple[str, str] = ("", "")
    is_cut: bool = False
    stream: bool | None = None
    quirks: tuple[Quirk, ...] = ()


@dataclass(frozen=True, slots=True)
class Raw:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def order(item: Any) -> Order:
    return item if isinstance(item, Order) else Order(item)


def status(
    status: int,
    message: str = "The script orders this error.",
    *,
    code: str = "",
    retry_after: float | str | None = None,
) -> Raw:
    """Returns an HTTP error, in a body that both OpenAI's and Anthropic's clients read."""
    headers = {"Content-Type": "application/json"}
    if retry_after is not None:
        headers["Retry-After"] = str(retry_after)
    error = {"type": code or "error", "code": code or None, "message": message}
    return Raw(dump({"type": "error", "error": error}), status, headers)


def raw(body: bytes, *, status: int = 200, headers: Mapping[str, str] | None = None) -> Raw:
    """Returns a response of exactly these bytes, such as a recorded response."""
    return Raw(body, status, headers or {})


def disconnect(item: Any = "") -> Order:
    """Sends `item`, then drops the connection."""
    return replace(order(item), ending="disconnect")


def silence(item: Any = "") -> Order:
    """Streams `item`, then holds the connection open and says no more. A plain request gets nothing."""
    return replace(order(item), ending="silence")


def no_final_frame(item: Any = "") -> Order:
    """Sends `item`, then ends the HTTP body properly but without the reply's closing frames."""
    return replace(order(item), ending="no_final_frame")


def error_in_200(item: Any = "", *, message: str = "Overloaded", code: str = "overloaded_error") -> Order:
    """Streams `item`, then an error object, all under the status 200."""
    return replace(order(item), ending="error", error=(code, message))


def cut(item: Any) -> Order:
    """Reaches the output limit: at the end of a text, or halfway through the last call's arguments."""
    return replace(order(item), is_cut=True)


def plain(item: Any) -> Order:
    """Returns a plain JSON body, even to a streaming request."""
    return replace(order(item), stream=False)


def streamed(item: Any) -> Order:
    """Returns a stream, even to a plain request."""
    return replace(order(item), stream=True)


def quirks(item: Any, *names: Quirk) -> Order:
    """Returns a correct reply, framed as some Chat Completions servers frame it. The other formats ignore this."""
    if unknown := [name for name in names if name not in get_args(Quirk)]:
        raise UsageError(f"There is no quirk {unknown[0]!r}. Choose from {', '.join(get_args(Quirk))}.")
    return replace(order(item), quirks=names)
