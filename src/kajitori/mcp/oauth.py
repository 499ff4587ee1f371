"""Logging in to a remote server. The SDK runs the flow, refreshes the tokens and keeps them in a private file."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from mcp.client.oauth import (
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    UserAuth,
    authorize_in_browser,
)

from kajitori.core.errors import UsageError
from kajitori.core.places import home
from kajitori.mcp.config import OAuth, Server
from kajitori.mcp.errors import McpError
from kajitori.mcp.keys import Keys
from kajitori.mcp.transports import http_client, url_of
from kajitori.network.http import is_loopback

OpenUrl = Callable[[str], Awaitable[object]]
_FOLDER = "mcp-tokens"


def stored_auth(server: Server) -> UserAuth | None:
    """Sends the tokens of an earlier login. It never opens a browser: nobody may be watching a run."""
    if _why_no_login(server) or not (server.entry.oauth or (home() / _FOLDER).is_dir()):
        return None
    return _auth(server)


async def login(server: Server, open_url: OpenUrl | None) -> None:
    auth = _auth(server, functools.partial(authorize_in_browser, open_url=open_url))
    try:
        await auth.authorize()
    except OAuthError as error:
        raise McpError(Keys(server).hide_all(f"Cannot log in to {server.name}: {error}")) from None


async def logout(server: Server) -> None:
    try:
        await _auth(server).delete_tokens()
    except OAuthError as error:
        raise McpError(Keys(server).hide_all(f"Cannot log out of {server.name}: {error}")) from None


def _why_no_login(server: Server) -> str:
    entry = server.entry
    if entry.command:
        return 'it is a program. Give it its key under "env"'
    if entry.oauth is False or "authorization" in map(str.lower, entry.headers):
        return 'its entry has an Authorization header, or "oauth": false'
    url = urlsplit(url_of(server))
    if url.username or url.password:
        return "its url holds a user name"
    if url.scheme != "https" and not is_loopback(url.hostname or ""):
        return "its url is plain HTTP, which would expose the token"
    return ""


def _auth(server: Server, handler: Callable[..., Awaitable[None]] | None = None) -> UserAuth:
    if why := _why_no_login(server):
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
    url = url_of(server)
    try:
        settings = ServerSettings(
            client=client,
            issuer=server.expand(given.issuer) if given.issuer else None,
            scopes=given.scopes and " ".join(given.scopes).split(),
            redirect_uri=given.redirect_uri,
            allow_fixed_redirect_uri=bool(given.redirect_uri),
        )
        app = OAuthApp(
            "kajitori",
            store=FileOAuthStore(home() / _FOLDER, encryption_key=None),
            authorization_handler=handler,
            client_metadata_url=given.client_metadata_url,
            server_settings={url: settings},
            http_client_factory=http_client,
        )
        return app.auth(url, user_id="local")
    except (ValueError, OSError) as error:
        raise UsageError(Keys(server).hide_all(f"OAuth cannot be used with {server.name}: {error}")) from None
