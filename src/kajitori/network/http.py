"""This module makes the one HTTP client, with a session per event loop, the system's trust store and proxies."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import sys
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kajitori.core.errors import UsageError

if TYPE_CHECKING:
    import ssl

    import aiohttp
    from aiohttp.abc import AbstractResolver

CONNECT_SECONDS = 30.0

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


async def session() -> aiohttp.ClientSession:
    """Returns this loop's session. It has no time limit but on connecting, and it closes when the loop shuts down."""
    loop = asyncio.get_running_loop()
    if (known := _sessions.get(loop)) and not known[0].closed:
        return known[0]
    for other in list(_sessions):
        if other.is_closed():  # it was closed by hand, without `shutdown_asyncgens`
            _sessions.pop(other, None)
    client = new_session()
    closer = _close_with(loop, client)
    _sessions[loop] = client, closer
    await anext(closer)
    return client


def new_session(resolver: AbstractResolver | None = None) -> aiohttp.ClientSession:
    """Returns a session that shares no connection with any other, for the caller to close. It keeps no cookies."""
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, resolver=resolver),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        headers={"User-Agent": "kajitori"},
    )


async def _close_with(
    loop: asyncio.AbstractEventLoop, client: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    """Closes the client with its loop, which has no shutdown hook but does finish suspended async generators."""
    try:
        yield
    finally:
        if _sessions.get(loop, (None,))[0] is client:
            del _sessions[loop]
        await client.close()


def request_options(url: str) -> dict[str, Any]:
    """Returns the `proxy` and `ssl` arguments for a request to `url`. Keep them for further requests to that host.

    aiohttp's own `trust_env` would read `.netrc`, send loopback traffic to the proxy, and hop to a thread on
    every request.
    """
    parts = urlsplit(url)
    options: dict[str, Any] = {}
    if proxy := _proxy(parts.scheme, parts.hostname or "", parts.port):
        options["proxy"] = proxy
    if parts.scheme == "https" or (proxy or "").startswith("https:"):
        options["ssl"] = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return options


async def read_up_to(stream: aiohttp.StreamReader, limit: int) -> bytes:
    """Reads in small pieces: aiohttp decompresses only as far ahead as it is asked to read."""
    body = bytearray()
    while len(body) < limit and (piece := await stream.read(min(65_536, limit - len(body)))):
        body += piece
    return bytes(body)


def is_loopback(host: str) -> bool:
    """Returns whether `host` is surely the loopback interface, both to listen on and to send a secret to."""
    try:
        address = ipaddress.ip_address(host.strip("[]") if ":" in host else host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_this_machine(host: str) -> bool:
    """Returns whether a URL's host means this machine, as 0.0.0.0 and the names under `localhost` also do."""
    return is_loopback(host) or host in ("0.0.0.0", "::") or f".{host}".rstrip(".").endswith(".localhost")


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper()) or "").strip()


def _proxy(scheme: str, host: str, port: int | None) -> str | None:
    proxy = _variable(f"{scheme}_proxy")
    if not proxy or is_this_machine(host):
        return None
    port = port or (443 if scheme == "https" else 80)
    if any(_exempts(entry, host, port) for entry in _variable("no_proxy").lower().replace(",", " ").split()):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UsageError(f"{scheme.upper()}_PROXY must name an http:// or https:// proxy.")
    return proxy


def _exempts(entry: str, host: str, port: int) -> bool:
    """Matches an entry of NO_PROXY, which is `*`, a domain with its subdomains, an address or a network."""
    if entry == "*":
        return True
    name = entry.removesuffix(f":{port}").strip("[]")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False)
    except ValueError:
        name = name.lstrip("*.")
        return host == name or host.endswith(f".{name}")


_contexts: dict[tuple[str | None, str | None], ssl.SSLContext] = {}


def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Returns one context per setting, because aiohttp reuses a connection only for the same context object."""
    if known := _contexts.get((file, folder)):
        return known
    import ssl

    uses_openssl = sys.platform not in ("darwin", "win32")
    if uses_openssl and ssl.get_default_verify_paths().cafile:
        # truststore would use this same file, but take 30 ms to read it again for each connection.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    try:
        if file:
            context.load_verify_locations(cafile=file)
        # OpenSSL finds the folder by itself, but it is not what verifies on macOS and Windows.
        if folder and not uses_openssl:
            context.load_verify_locations(capath=folder)
    except OSError as error:
        raise UsageError(f"Cannot load certificates from SSL_CERT_FILE={file}: {error}") from error
    return _contexts.setdefault((file, folder), context)
