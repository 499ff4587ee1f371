"""This module runs one process or session of a server, from its start to its end, all on the shared loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import shlex
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.text import shorten
from kajitori.core.users import DEFAULT_USER
from kajitori.mcp.catalog import own_version
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError, McpNoAnswer, McpRefused
from kajitori.mcp.loop_thread import loop_thread
from kajitori.mcp.oauth import stored_auth
from kajitori.mcp.redaction import KeyRedactor
from kajitori.mcp.transports import Diagnostics, transport

_QUOTED = 1_500
_HTTP_ERROR = "Server returned an error response"  # the SDK's words for a status with no JSON-RPC body
_LOST = (ConnectionClosedError, SessionNotFoundError, anyio.ClosedResourceError, anyio.BrokenResourceError)
_BY_CODE: dict[int, type[McpError]] = {
    types.INVALID_REQUEST: McpRefused,
    types.METHOD_NOT_FOUND: McpRefused,
    types.INVALID_PARAMS: McpRefused,
    types.INTERNAL_ERROR: McpNoAnswer,
}

# The SDK logs a traceback for each line of a banner. With no handler, Python would print them.
for _name in ("mcp.client", "mcp.shared.jsonrpc_dispatcher", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Session:
    def __init__(self, server: Server, user: str | None, on_change: Callable[[], None]) -> None:
        """Makes a session that acts with the login of `user`, and with none for None."""
        self.user, self.has_login = user, False
        self.server, self.keys, self._on_change = server, KeyRedactor(server), on_change
        self.is_retired = False
        """It takes no new request, and ends when those that it has are over."""
        self.is_lost = False
        self.client: Client | None = None
        self._failure: BaseException | None = None
        self._diagnostics, self._scope = Diagnostics(self.keys), anyio.CancelScope()
        self._settled, self._stopping = asyncio.Event(), asyncio.Event()
        self._users = 0
        self.task = loop_thread().hold(self._live(), self.stop)

    def stop(self) -> None:
        self.is_retired = True
        self._stopping.set()
        if self.client is None:
            self._scope.cancel()

    def retire(self) -> None:
        self.is_retired = True
        if not self._users:
            self.stop()

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        """Yields the client, for as long as the server's timeout. Whatever goes wrong comes out as our own error."""
        self._users += 1
        try:
            client = await self._started()
            server_errors = self._diagnostics.server_errors
            try:
                async with asyncio.timeout(self.server.entry.timeout):
                    yield client
            except KajitoriError:
                raise
            except Exception as error:
                explained = await self._explained(error)
                if self._diagnostics.server_errors > server_errors:
                    explained = McpNoAnswer(str(explained))
                raise explained from None
        except asyncio.CancelledError:
            # A program may ignore the notice that the SDK sends. Ending it is what stops its work.
            self.is_retired |= bool(self.server.entry.command) or self.client is None
            raise
        finally:
            self._users -= 1
            if self.is_retired and not self._users:
                self.stop()

    async def _started(self) -> Client:
        seconds = self.server.entry.start_timeout
        try:
            async with asyncio.timeout(seconds):
                await self._settled.wait()
        except TimeoutError:
            self.is_retired = True
            raise McpError(self._told(f"did not start in {seconds:g} s (its start_timeout).")) from None
        if self.client is None:
            if isinstance(self._failure, KajitoriError):
                kind = UsageError if isinstance(self._failure, UsageError) else McpError
                raise kind(self.keys.hide(str(self._failure)))
            raise McpError(str(await self._explained(self._failure or anyio.ClosedResourceError())))
        return self.client

    async def _live(self) -> None:
        try:
            with self._scope:
                auth = None if self.user is None else await stored_auth(self.server, self.user)
                self.has_login = auth is not None
                async with Client(
                    transport(self.server, self._diagnostics, auth),
                    client_info=types.Implementation(name="kajitori", version=own_version()),
                    message_handler=self._heard,
                    mode="legacy" if self.server.entry.type == "sse" else "auto",
                    cache=None,
                    validate_tool_results=False,  # by then the tool has run, and its result should be seen
                ) as client:
                    self.client = client
                    self._settled.set()
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._listen, client)
                        await self._stopping.wait()
                        group.cancel_scope.cancel()
        except Exception as error:
            self._failure = _innermost(error)
        finally:
            self.is_retired = True
            self._settled.set()

    async def _heard(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _listen(self, client: Client) -> None:
        """Subscribes to changes. Since 2026-07-28 a server tells of changes only when asked to.
        Each call checks for them anyway."""
        if (tools := client.server_capabilities.tools) and tools.list_changed:
            with contextlib.suppress(ListenNotSupportedError, SubscriptionLost, MCPError, OAuthError):
                async with client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        self._on_change()

    async def _explained(self, raised: BaseException) -> McpError:
        error, status, entry = _innermost(raised), self._diagnostics.status, self.server.entry
        if isinstance(error, TimeoutError | RequestTimeoutError):
            self.is_retired = True
            return McpNoAnswer(self._told(f"did not answer in {entry.timeout:g} s (its timeout)."))
        if isinstance(error, _LOST):
            self.is_retired = self.is_lost = True
            for _ in range(50):  # its last words may still be in the pipe
                if self._diagnostics.may_say_more:
                    await asyncio.sleep(0.01)
            if entry.command:
                when = "before it answered" if self.client else "as it started"
                return McpNoAnswer(self._told(f"ended {when}."))
            why = self._words(error.__cause__ or error)
            return McpNoAnswer(self._told(f"at {self.server.destination} gave no answer: {why}"))
        if isinstance(error, AuthorizationRequiredError) or status == 401:
            self.is_retired = True  # so that the next request finds the tokens of a login
            has_key = "authorization" in map(str.lower, entry.headers)
            advice = "Check its Authorization header" if has_key else self._login_advice(error)
            # The status may be that of another request.
            is_own = isinstance(error, AuthorizationRequiredError | OAuthError) or _is_http_error(error)
            kind: type[McpError] = McpRefused if is_own else McpError
            return kind(self._told(f"refused the request as unauthorized. {advice}."))
        if entry.url and _is_http_error(error):
            # A gateway's 504 says nothing of what the server behind it did.
            kind = McpRefused if 400 <= status < 500 or status == 503 else McpNoAnswer
            hint = ' Check its url. An older server needs "type": "sse".' if status in (404, 405) else ""
            said = f"HTTP {status}" if status >= 400 else "with an HTTP error"  # another request came between
            return kind(self._told(f"at {self.server.destination} answered {said}.{hint}"))
        unreadable = (types.PARSE_ERROR, types.CONNECTION_CLOSED)
        if isinstance(error, OAuthError) or (isinstance(error, MCPError) and error.code not in unreadable):
            kind = _BY_CODE.get(error.code, McpError) if isinstance(error, MCPError) else McpRefused
            return kind(self._told(f"answered with an error: {self._words(error)}", quote=not self.client))
        return McpNoAnswer(self._told(f"gave no usable answer: {self._words(error)}"))

    def _login_advice(self, error: BaseException) -> str:
        advice = f"Log in: kajitori mcp login {shlex.quote(self.server.name)} [FILE]"
        if self.user not in (None, DEFAULT_USER):
            advice = (
                f"The user {self.user!r} needs a login of their own. {advice} --user {shlex.quote(self.user)}, "
                "or in code mcp.login() or mcp.start_login() with user="
            )
        challenge = error.challenge if isinstance(error, AuthorizationRequiredError) else None
        if challenge and challenge.insufficient_scope and challenge.scopes:
            return f'Add the scopes `{shorten(" ".join(challenge.scopes), 500)}` under "oauth". {advice}'
        return advice

    def _words(self, error: BaseException) -> str:
        return shorten(self.keys.hide(str(error)), 500) or type(error).__name__

    def _told(self, what: str, *, quote: bool = True) -> str:
        text = self.keys.hide_all(f"The MCP server {self.server.name} {what}")
        if quote and (stderr := self.keys.hide_all(self._diagnostics.stderr)):
            text += f" Its stderr ends:\n{stderr[-_QUOTED:]}"
        return text


def _is_http_error(error: BaseException) -> bool:
    return isinstance(error, MCPError) and error.message in (_HTTP_ERROR, "Not Found")


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
