"""What a request that has been let in passes before a route sees it: how often it comes, and how large it is."""

from __future__ import annotations

import codecs
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kajitori.network.auth import USER
from kajitori.server.errors import Refusal
from kajitori.server.limits import Limits, Rate

MAX_DEPTH = 64
MAX_VALUES = 100_000  # once parsed and checked, a value of two bytes can take a kilobyte


class LimitMiddleware:
    def __init__(self, app: ASGIApp, *, limits: Limits, on_request: Callable[[], Awaitable[None]]) -> None:
        self._app, self._on_request = app, on_request
        self._most_bytes, self._rate = limits.body_bytes, Rate(limits.requests_per_minute)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            await self._on_request()
            self._rate.take(scope[USER])
            unread = [{"type": "http.request", "body": await self._body(Request(scope, receive))}]
        except Refusal as refusal:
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
        too_large = Refusal(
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
            raise Refusal(415, "not_json", "Send the body as JSON, with `Content-Type: application/json`.")
        if body := bytes(read).removeprefix(codecs.BOM_UTF8):
            _check_json(body)
        return body


def _has_too_many_values(body: bytes) -> bool:
    """Counted without parsing: by the commas and opening brackets outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a value and its name have four at most
        return True
    structure = b"".join(unescaped.split(b'"')[::2])
    return sum(map(structure.count, b",[{")) > MAX_VALUES


def _check_json(body: bytes) -> None:
    if _has_too_many_values(body):
        raise Refusal(413, "too_large", f"JSON may hold {MAX_VALUES:,} values at most.")
    too_deep = Refusal(400, "too_deep", f"JSON may nest {MAX_DEPTH} deep at most.")
    try:
        level: list[Any] = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        not_json = Refusal(400, "not_json", f"The body is not JSON in UTF-8: {error}.")
        raise (too_deep if "recursion limit" in str(error) else not_json) from None
    for _ in range(MAX_DEPTH):
        holders = [
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        level = [value for values in holders for value in values if type(value) in (dict, list)]
    if level:
        raise too_deep
