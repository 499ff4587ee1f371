"""This module logs a user in to a remote server. The SDK runs the flow and refreshes the tokens."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator

from mcp.client.oauth import (
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.journal import logins
from kajitori.mcp.config import OAuth, Server
from kajitori.mcp.errors import McpError
from kajitori.mcp.redaction import KeyRedactor
from kajitori.mcp.transports import http_client, url_of

OpenUrl = Callable[[str], Awaitable[object]]
# The SDK's name for the user and for their session. Each user has a store of their own, which keeps them apart.
_LOCAL = "local"


class _Store:
    """`_Store` is the SDK's `OAuthStore` for one user.
    A login that is in the home folder's file stays there until it ends."""

    def __init__(self, user: str) -> None:
        self._user, self._logins = user, logins.Logins(user)

    async def get(self, key: StoreKey, /) -> str | None:
        file = await self._file_with(key)
        return await (file.get(key) if file else self._logins.get(str(key)))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        if file := await self._file_with(key):
            return await file.compare_and_set(key, expected, value, ttl)
        return await self._logins.swap(str(key), expected, value, ttl)

    async def _file_with(self, key: StoreKey) -> FileOAuthStore | None:
        if (path := logins.file_of(self._user)) is None:
            return None
        file = FileOAuthStore(path.parent, encryption_key=None)
        return None if await file.get(key) is None else file


async def stored_auth(server: Server, user: str) -> UserAuth | None:
    """Sends the tokens of this user's earlier login. It never opens a browser: nobody may be watching a run."""
    if server.entry.oauth:
        return _auth(server, user)
    try:
        auth = _auth(server, user)
    except UsageError:  # nobody can have logged in to it
        return None
    with _told(server, "read the login for"):
        return auth if await auth.get_tokens() else None


async def login(server: Server, user: str, open_url: OpenUrl | None) -> None:
    with _told(server, "log in to"):
        await _auth(server, user, functools.partial(authorize_in_browser, open_url=open_url)).authorize()


async def start_login(server: Server, user: str) -> str:
    auth = _auth(server, user)
    if not (isinstance(server.entry.oauth, OAuth) and server.entry.oauth.redirect_uri):
        raise UsageError(
            f'Give the MCP server {server.name} "oauth": {{"redirect_uri": URL}}, with the page of your '
            "service that calls finish_login()."
        )
    with _told(server, "log in to"):
        return (await auth.start_authorization(session_id=_LOCAL)).url


async def finish_login(server: Server, user: str, callback_url: str) -> None:
    with _told(server, "log in to"):
        await _auth(server, user).finish_authorization(callback_url, session_id=_LOCAL)


async def logout(server: Server, user: str) -> None:
    with _told(server, "log out of"):
        await _auth(server, user).delete_tokens()


@contextlib.contextmanager
def _told(server: Server, what: str) -> Iterator[None]:
    try:
        yield
    except OAuthError as error:
        # The journal's own words.
        why = error.__cause__ if isinstance(error.__cause__, KajitoriError) else error
        raise McpError(KeyRedactor(server).hide_all(f"Cannot {what} {server.name}: {why}")) from None


def _auth(server: Server, user: str, handler: Callable[..., Awaitable[None]] | None = None) -> UserAuth:
    url = url_of(server) if server.entry.url else ""
    if why := server.why_no_login:
        raise UsageError(f"There is no logging in to the MCP server {server.name}: {why}.")
    given = server.entry.oauth if isinstance(server.entry.oauth, OAuth) else OAuth()
    client = None
    if given.client_id:
        if not given.issuer:
            raise UsageError(
                f'The "oauth" of the MCP server {server.name} has a client_id. Add "issuer": the URL of the '
                "authorization server that gave it, which alone is sent the client's secret."
            )
        secret = server.expand(given.client_secret) if given.client_secret else None
        client = RegisteredClient(
            issuer=server.expand(given.issuer), client_id=server.expand(given.client_id), client_secret=secret
        )
    try:
        settings = ServerSettings(
            client=client,
            issuer=server.expand(given.issuer) if given.issuer else None,
            scopes=given.scopes and " ".join(given.scopes).split(),
            redirect_uri=server.expand(given.redirect_uri) if given.redirect_uri else None,
            allow_fixed_redirect_uri=bool(given.redirect_uri),
        )
        app = OAuthApp(
            "kajitori",
            store=_Store(user),
            authorization_handler=handler,
            client_metadata_url=given.client_metadata_url,
            server_settings={url: settings},
            http_client_factory=http_client,
        )
        return app.auth(url, user_id=_LOCAL)
    except (ValueError, OSError) as error:
        raise UsageError(
            KeyRedactor(server).hide_all(f"OAuth cannot be used with {server.name}: {error}")
        ) from None
