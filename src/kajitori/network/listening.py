"""The socket and the web server behind every command that serves HTTP."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from kajitori.core.errors import UsageError

_GRACE = 10  # seconds that a shutdown gives to the requests in hand


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`. Stricter than its namesake in `http`: 0.0.0.0 is open to all."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class WebServer(uvicorn.Server):
    """Interrupts the runs before it closes, so that their clients learn how to go on."""

    def __init__(self, app: ASGIApp, interrupt: Callable[[], None]) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=_GRACE))
        self._interrupt = interrupt

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._interrupt()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket, and its address as the start of a URL. Port 0 takes any that is free."""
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
