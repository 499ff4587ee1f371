"""This module limits how often a user may call, how large a request may be, and how much may be open at once."""

from __future__ import annotations

import codecs
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kajitori.core.errors import UsageError
from kajitori.network.auth import USER
from kajitori.server.errors import ApiError

MAX_DEPTH = 64
MAX_VALUES = 100_000  # once parsed and checked, a value of two bytes can take a kilobyte


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Limits say how much the server takes from its clients.

    The rate, the open streams and the runs at work are counted for each token's user.
    """

    body_bytes: int = 32_000_000
    requests_per_minute: int = 1_200
    streams: int = 64
    runs: int = 32

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int) and value > 0):
                raise UsageError(f"The limit {name} is a whole number above 0; got {value!r:.80}.")


class RateLimiter:
    """A minute's requests may come at once, and after that they are let in evenly."""

    def __init__(self, per_minute: int) -> None:
        self._most = per_minute
        self._left: dict[str | None, tuple[float, float]] = {}

    def take(self, user: str | None) -> None:
        now = time.monotonic()
        left, then = self._left.get(user, (self._most, now))
        left = min(self._most, left + (now - then) * self._most / 60)
        if left < 1:
            wait = math.ceil((1 - left) * 60 / self._most)
            message = f"That is more than {self._most:,} requests a minute. Try again in {wait} s."
            raise ApiError(429, "rate_limit_exceeded", message, {"Retry-After": str(wait)})
        self._left[user] = left - 1, now


def too_many(most: int, what: str) -> ApiError:
    message = f"One user may have {most} {what} at once. Wait for one to end."
    return ApiError(429, f"too_many_{what}", message, {"Retry-After": "1"})


class ConcurrencyLimiter:
    """This class counts what each user has open."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._taken: Counter[str | None] = Counter()

    def check(self, user: str | None) -> None:
        if self._taken[user] >= self._most:
            raise too_many(self._most, self._what)

    def take(self, user: str | None) -> None:
        self._taken[user] += 1

    def release(self, user: str | None) -> None:
        self._taken -= Counter([user])


class LimitMiddleware:
    def __init__(self, app: ASGIApp, *, limits: Limits, on_request: Callable[[], Awaitable[None]]) -> None:
        self._app, self._on_request = app, on_request
        self._most_bytes, self._rate = limits.body_bytes, RateLimiter(limits.requests_per_minute)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            await self._on_request()
            self._rate.take(scope[USER])
            unread = [{"type": "http.request", "body": await self._body(Request(scope, receive))}]
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def read_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-store")
                MutableHeaders(scope=message).setdefault("X-Content-Type-Options", "nosniff")
            await send(message)

        return await self._app(scope, read_again, send_marked)

    async def _body(self, request: Request) -> bytes:
        too_large = ApiError(
            413, "too_large", f"A request's body may have {self._most_bytes:,} bytes at most."
        )
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > self._most_bytes:
            raise too_large
        read = bytearray()
        async for chunk in request.stream():
            read += chunk
            if len(read) > self._most_bytes:
                raise too_large
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if read and kind != "application/json":  # any page may post a form or plain text to any site
            raise ApiError(415, "not_json", "Send the body as JSON, with `Content-Type: application/json`.")
        if body := bytes(read).removeprefix(codecs.BOM_UTF8):
            _check_json(body)
        return body


def _has_too_many_values(body: bytes) -> bool:
    """Counts without parsing, by the commas and opening brackets outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a value and its name have four at most
        return True
    structure = b"".join(unescaped.split(b'"')[::2])
    return sum(map(structure.count, b",[{")) > MAX_VALUES


def _check_json(body: bytes) -> None:
    if _has_too_many_values(body):
        raise ApiError(413, "too_large", f"JSON may hold {MAX_VALUES:,} values at most.")
    too_deep = ApiError(400, "too_deep", f"JSON may nest {MAX_DEPTH} deep at most.")
    try:
        level: list[Any] = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        not_json = ApiError(400, "not_json", f"The body is not JSON in UTF-8: {error}.")
        raise (too_deep if "recursion limit" in str(error) else not_json) from None
    for _ in range(MAX_DEPTH):
        holders = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        level = [value for values in holders for value in values if type(value) in (dict, list)]
    if level:
        raise too_deep
