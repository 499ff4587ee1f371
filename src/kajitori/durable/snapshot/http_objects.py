"""This module reads the HTTP objects that hang off an error, and leaves them as readable as they were."""

from __future__ import annotations

import io
import threading
from concurrent.futures import Future
from typing import Any

from kajitori.core.error_kinds import attribute
from kajitori.durable.snapshot.classes import name_of
from kajitori.durable.snapshot.proxies import Constant, Lost, Proxy, ProxyState

_RESPONSE = (
    *("status_code", "status", "reason", "reason_phrase", "ok", "headers", "url", "api_url", "method"),
    *("encoding", "http_version", "elapsed", "request", "history", "content_type", "has_redirect_location"),
)
_REQUEST = ("method", "url", "real_url")
_BODY_SECONDS = 1.0


def state_of(value: Any) -> ProxyState | None:
    """Returns what is worth keeping of a response, a request or a service's error object. None for anything else."""
    if type(value) is Proxy:
        return value.recorded_state()
    short = type(value).__name__
    is_response = "Response" in short and any(
        isinstance(attribute(value, name), int) for name in ("status_code", "status")
    )
    if is_response and attribute(value, "headers") is not None:
        kept = _read(value, (*_RESPONSE, *(name for name in dir(value) if name.startswith("is_")))) | _body(
            value
        )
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


def unread_body(error: Any, limit: int) -> bytes | Lost:
    """Returns the body of urllib's `HTTPError`, which is still on the socket. The error can be read as before."""
    lost = Lost("a body that was too long or too slow")
    if type(error.fp) is Lost:
        return lost
    if error.fp is None:
        return b""
    ahead = _ReadAhead(error.fp, limit)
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

    def __init__(self, source: Any, limit: int) -> None:
        self.source, self.head, self.is_whole = source, bytearray(), False
        self._error: Exception | None = None
        self.reader = threading.Thread(target=self._fill, args=(limit,), daemon=True)
        self.reader.start()

    def _fill(self, limit: int) -> None:
        try:
            self.head += self.source.read(limit + 1)
            self.is_whole = len(self.head) <= limit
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
