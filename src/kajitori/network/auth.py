"""This module decides who is let in over HTTP. The API, Studio and the MCP server all use this one middleware."""

from __future__ import annotations

import hmac
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.network import peers
from kajitori.network.http import is_loopback
from kajitori.network.listening import SOCKET
from kajitori.network.peers import Endpoint, Peer

USER = "kajitori.user"  # in the scope: the token's user, or None for the owner of a server that has no tokens
TOKEN = re.compile(r"[!-~]{16,1000}")
HOW_TO_MAKE = 'Make a token with: python -c "import secrets; print(secrets.token_urlsafe())"'
_FORWARDED = ("forwarded", "via", "x-real-ip", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[^:/@\s\[\]*]+)(:\d{1,5})?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_TEST_CLIENT, _TEST_HOST = "testclient", "testserver"  # as Starlette's `TestClient` names the two ends
_KNOWN_CONNECTIONS = 1_024

Refuse = Callable[[int, str, str, Mapping[str, str]], ASGIApp]
"""Makes the answer to a refused request from its status, code, message and headers."""


def host_names(hosts: Sequence[str]) -> list[str]:
    found = [_HOST.fullmatch(host.lower()) for host in hosts]
    if isinstance(hosts, str) or not all(found):
        raise UsageError(f"Hosts are a list of names such as agents.example.com; got {hosts!r:.80}.")
    return [match[1] for match in found if match]


def origin_names(origins: Sequence[str]) -> list[str]:
    names = [origin.lower().rstrip("/") for origin in origins]
    if not all(map(_ORIGIN.fullmatch, names)):
        raise UsageError(f"Origins are a list of sites such as https://example.com; got {origins!r:.80}.")
    return names


class _Denied(Exception):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(status, code, message, headers)


class AuthMiddleware:
    """`AuthMiddleware` lets in those who have a token or, if there are none, the account that runs this process.

    Args:
        refuse: Words a refusal in the app's own format.
        way_in: What a refusal tells someone to do who has a right to come in, and is not seen to be the owner.
        tokens: The user of each bearer token.
        key: A secret that stands for the owner as the first part of a path, where a browser can carry it.
        hosts: Names besides loopback's that Host may have. None if the app checks Host and Origin itself.
        origins: Other sites whose pages may call.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        refuse: Refuse,
        way_in: str,
        tokens: Mapping[str, str] | None = None,
        key: str | None = None,
        hosts: Sequence[str] | None = (),
        origins: Sequence[str] = (),
    ) -> None:
        self._app, self._refuse, self._way_in = app, refuse, way_in
        self._tokens = None if tokens is None else [(_digest(token), user) for token, user in tokens.items()]
        self._key, self._hosts, self._origins = key, hosts, origins
        self._owners: OrderedDict[int, object] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            scope[USER] = await self._admit(scope, Headers(scope=scope))
        except _Denied as denied:
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            return await self._refuse(*denied.args)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _admit(self, scope: Scope, headers: Headers) -> str | None:
        has_key = self._take_key(scope)
        self._check_site(scope, headers, has_secret=has_key or self._tokens is not None)
        if self._tokens is not None:
            return _user_of(headers.get("authorization", ""), self._tokens)
        if not has_key:
            await self._check_is_owner(scope, headers)
        return None

    def _take_key(self, scope: Scope) -> bool:
        """Takes the key off a path that starts with it, so that neither a route nor the access log sees it."""
        first, slash, rest = scope["path"].removeprefix("/").partition("/")
        if not (self._key and slash and hmac.compare_digest(_digest(first), _digest(self._key))):
            return False
        scope["path"] = f"/{rest}"
        return True

    def _check_site(self, scope: Scope, headers: Headers, *, has_secret: bool) -> None:
        if self._hosts is None:
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        name = match[1] if (match := _HOST.fullmatch(host)) else ""
        # With a secret any name will do unless some are listed: a page that rebinds a name does not have it.
        is_allowed = is_loopback(name) or name in self._hosts or (has_secret and not self._hosts)
        if not (is_allowed or (name == _TEST_HOST and _is_in_process(scope))):
            message = f"This server does not answer to the name {shorten(host, 100)!r}."
            raise _Denied(403, "host_not_allowed", message)
        if origin and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            raise _Denied(
                403, "origin_not_allowed", f"Pages of {shorten(origin, 100)!r} may not call this server."
            )

    async def _check_is_owner(self, scope: Scope, headers: Headers) -> None:
        client = scope.get("client")
        # A bare `proxy_pass` of nginx adds no header, and gives itself away only by speaking HTTP/1.0.
        if scope.get("http_version") == "1.0" or any(name in headers for name in _FORWARDED):
            code, why = "tokens_required", "came through a proxy"
        elif not (client and (is_loopback(client[0]) or client[0] == _TEST_CLIENT)):
            code, why = "tokens_required", "did not come from a loopback address"
        elif (peer := await self._peer(scope)) == "other":
            code, why = "not_owner", "came from another account"
        elif peer == "unknown" and not _is_in_process(scope):
            code, why = "not_owner", "cannot be traced to it, as through WSL's relay or a forwarded port"
        else:
            return
        message = f"This server answers only the account that runs it, and this request {why}. {self._way_in}"
        raise _Denied(403, code, message)

    async def _peer(self, scope: Scope) -> Peer:
        """Asks once for each connection.

        A server gives all the requests of a connection the same `client` object. That is what is remembered,
        and not its value, since the next connection from that port may be anyone's.
        """
        if id(scope["client"]) in self._owners:
            return "owner"
        client, server = Endpoint.of(scope["client"]), Endpoint.of(scope.get("server"))
        peer = await peers.peer_of(client, server) if client and server else "unknown"
        if peer == "owner":
            if _is_reset(scope):  # the port was free again, so the socket that was found may be a later one
                return "unknown"
            self._owners[id(scope["client"])] = scope["client"]
            if len(self._owners) > _KNOWN_CONNECTIONS:
                self._owners.popitem(last=False)
        return peer


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()


def _user_of(authorization: str, tokens: list[tuple[bytes, str]]) -> str:
    """Takes as long whichever token it is, and however much of one is right."""
    scheme, _, given = authorization.partition(" ")
    digest = _digest(given.strip())
    found = [user for known, user in tokens if hmac.compare_digest(known, digest)]
    if not (found and scheme.lower() == "bearer"):
        message = "Send a token of this server in the header `Authorization: Bearer TOKEN`."
        raise _Denied(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
    return found[0]


def _is_reset(scope: Scope) -> bool:
    try:
        if ours := scope.get("state", {}).get(SOCKET):
            ours.getpeername()
    except OSError:
        return True
    return False


def _is_in_process(scope: Scope) -> bool:
    """Returns whether a test client made the request: no web server signed it, and no socket could have taken it."""
    if "spec_version" in scope.get("asgi", {}) or not (scope.get("client") and scope.get("server")):
        return False
    port = scope["server"][1]
    return port is None or not peers.has_socket_on(port)
