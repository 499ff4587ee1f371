"""This module provides the socket and the web server behind every command that serves HTTP."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from kajitori.core.errors import UsageError

SOCKET = "kajitori.socket"  # in the `state` of a scope: our end of the request's connection
_GRACE = 10  # seconds that a shutdown gives to the requests in hand


class _Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """This protocol exposes the socket, since ASGI names a connection's two ends and cannot say if it still stands."""

    app_state: dict[str, Any]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.app_state = {**self.app_state, SOCKET: transport.get_extra_info("socket")}
        super().connection_made(transport)


class WebServer(uvicorn.Server):
    """`WebServer` interrupts the runs before it closes, so that their clients learn how to go on."""

    def __init__(self, app: ASGIApp, interrupt: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(app, http=_Protocol, log_config=None, timeout_graceful_shutdown=_GRACE)
        )
        self._interrupt = interrupt

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._interrupt()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns the socket, and its address as the start of a URL. Port 0 takes any that is free."""
    if not 0 <= port <= 65535:
        raise UsageError(f"A port is 0 to 65535; got {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from None
    return listener, f"http://{in_url(host)}:{listener.getsockname()[1]}"


def in_url(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
