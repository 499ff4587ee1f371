"""This module wraps the SDK's transports, to keep a server's stderr, watch it and apply our network rules."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlsplit

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from kajitori.core.errors import UsageError
from kajitori.core.text import decode
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError
from kajitori.mcp.redaction import KeyRedactor
from kajitori.network.http import CONNECT_SECONDS, request_options

MAX_EVENT_BYTES = 64_000_000
_KEPT_BYTES = 16_000
_LOCALE = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")


class Diagnostics:
    """`Diagnostics` holds what a server said outside the protocol: the end of its stderr, or its last HTTP status."""

    def __init__(self, keys: KeyRedactor) -> None:
        self.status, self._keys = 0, keys
        self.server_errors = 0
        """How many answers left it open whether the server acted. Concurrent requests share `status`."""
        self._tail = b""
        self._reader: threading.Thread | None = None

    def pipe(self) -> TextIO:
        """Returns a pipe that is always read, so a server that fills it never blocks."""
        source, sink = os.pipe()
        self._reader = threading.Thread(target=self._drain, args=(source,), daemon=True)
        self._reader.start()
        return open(sink, "w", encoding="utf-8")

    def _drain(self, source: int) -> None:
        with open(source, "rb", buffering=0) as pipe:
            while chunk := pipe.read(65_536):
                self._tail = (self._tail + chunk)[-_KEPT_BYTES:]

    @property
    def may_say_more(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    @property
    def stderr(self) -> str:
        tail = self._tail
        if len(tail) == _KEPT_BYTES:
            tail = tail.partition(b"\n")[2] or tail  # the first line was cut, perhaps inside a character
        try:
            text = decode(tail)
        except UnicodeError:
            text = tail.decode(errors="replace")
        return re.sub(r"\x1b\[[0-9;]{0,30}[A-Za-z]|[\x00-\x08\x0b-\x1f]", "", text).strip()

    async def heard(self, response: httpx2.Response) -> None:
        self._keys.add(response.request.headers.get("authorization", "").rpartition(" ")[2])  # from OAuth
        if response.request.method == "POST" or not self.status:
            self.status = response.status_code
        if response.request.method == "POST" and self.status >= 500 and self.status != 503:
            self.server_errors += 1


class _Routed(httpx2.AsyncBaseTransport):
    """This transport follows the proxy variables and the system's trust store, as everywhere else in kajitori."""

    def __init__(self) -> None:
        self._routes: dict[str, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if (origin := f"{request.url.scheme}://{request.url.netloc.decode()}") not in self._routes:
            options = request_options(origin)
            self._routes[origin] = httpx2.AsyncHTTPTransport(
                proxy=options.get("proxy"), verify=options.get("ssl", True)
            )
        return await self._routes[origin].handle_async_request(request)

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.aclose()


def http_client(**options: Any) -> httpx2.AsyncClient:
    timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)  # each request has a limit of its own
    return httpx2.AsyncClient(transport=_Routed(), trust_env=False, timeout=timeout, **options)


def url_of(server: Server) -> str:
    url = server.expand(server.entry.url).strip()
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise UsageError(f"The url of the MCP server {server.name} should look like https://host/path.")


@contextlib.asynccontextmanager
async def transport(server: Server, diagnostics: Diagnostics, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
    if server.entry.command:
        parameters = _program(server)
        with diagnostics.pipe() as stderr:
            async with stdio_client(parameters, errlog=stderr) as streams:
                stderr.close()  # the server has its own copy, whose closing tells that all has been read
                yield streams
        return
    url = url_of(server)
    client = http_client(headers=_headers(server), auth=auth, event_hooks={"response": [diagnostics.heard]})
    if server.entry.type == "sse":
        async with sse_client(
            url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=MAX_EVENT_BYTES
        ) as streams:
            yield streams
        return
    async with (
        client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _headers(server: Server) -> dict[str, str]:
    headers = {name: server.expand(value).strip() for name, value in server.entry.headers.items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise UsageError(f"The header {name!r} of the MCP server {server.name} is not one line of ASCII.")
    return headers


def _program(server: Server) -> StdioServerParameters:
    """Returns how to start the server. The SDK adds HOME, PATH and a few more to `env`, and nothing else of ours."""
    entry = server.entry
    server.expand(entry.cwd)
    env = {name: os.environ[name] for name in _LOCALE if name in os.environ}
    env |= {name: server.expand(value) for name, value in entry.env.items()}
    command, *args = map(server.expand, (entry.command, *entry.args))
    if not server.cwd.is_dir():
        raise McpError(f"The MCP server {server.name} cannot start: its cwd {server.cwd} is not a folder.")
    place = str(server.cwd / command) if os.path.dirname(command) else command
    if not (found := shutil.which(place, path=env.get("PATH"))):
        advice = 'Put its arguments under "args"' if " " in command else "Install it, or give its full path"
        raise McpError(
            f"The MCP server {server.name} cannot start: there is no program {command!r}. {advice}."
        )
    if sys.platform != "win32":
        watchdog = str(Path(__file__).with_name("watchdog.py"))
        found, args = sys.executable, ["-I", "-S", watchdog, str(os.getpid()), found, *args]
    return StdioServerParameters(command=found, args=args, env=env, cwd=server.cwd)
