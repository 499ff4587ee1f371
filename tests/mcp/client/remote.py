"""A remote MCP server on the SDK, with its own authorization server, on a loopback port."""

import asyncio
import contextlib
import secrets
import socket
import threading
import time

import aiohttp
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import Context
from mcp.shared.auth import OAuthToken
from mcp.types import ToolAnnotations

from tests.helpers import until_sync


async def visit(url):
    async with aiohttp.ClientSession() as browser, browser.get(url) as page:
        await page.read()


class Authority:
    """Says yes to everyone. The SDK's handlers check the client, the redirect and PKCE."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh, self.grants = {}, {}, {}, {}, []

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code, asked = secrets.token_hex(), params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, scopes=[], expires_at=time.time() + 300, **asked
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._issue(client, "code")

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.pop(refresh_token, None)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        return self._issue(client, "refresh")

    async def load_access_token(self, token):
        return self.access.get(token)

    def _issue(self, client, grant):
        self.grants.append(grant)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = AccessToken(token=access, client_id=client.client_id, scopes=[])
        self.refresh[refresh] = RefreshToken(token=refresh, client_id=client.client_id, scopes=[])
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)


class Remote:
    def __init__(self, authority=None, sse=False):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.url, self.happened = f"{self.origin}/{'sse' if sse else 'mcp'}", []
        self.refuse_calls_with, self.callers = None, []
        registration = ClientRegistrationOptions(enabled=True)
        auth = authority and AuthSettings(
            issuer_url=self.origin,
            resource_server_url=self.url,
            client_registration_options=registration,
            validate_token_resource=False,
        )
        self.mcp = mcp = MCPServer("crm", auth=auth, auth_server_provider=authority, log_level=None)

        @mcp.tool(annotations=ToolAnnotations(read_only_hint=True))
        def header(name: str, ctx: Context) -> str:
            return ctx.request_context.request.headers.get(name, "")

        @mcp.tool()
        async def grow(ctx: Context) -> str:
            mcp.add_tool(lambda: "new", name="sprout")
            await ctx.notify_tools_changed()
            return "grown"

        @mcp.tool()
        async def hang() -> str:
            self.happened.append("began")
            try:
                await asyncio.sleep(100)
            finally:
                self.happened.append("stopped")

        @mcp.resource("crm://terms")
        def terms() -> str:
            return "支払いは月末締め"

        @mcp.resource("crm://customers/{number}")
        def customer(number: str) -> str:
            return f"customer {number}"

        @mcp.prompt()
        def greet(name: str) -> str:
            return f"Greet {name}."

        self.app = mcp.sse_app() if sse else mcp.streamable_http_app()

    async def _gateway(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if headers.get(b"mcp-method") in (b"tools/call", b"resources/read"):
            self.callers.append(headers.get(b"authorization", b"").decode().removeprefix("Bearer "))
        if self.refuse_calls_with and (b"mcp-method", b"tools/call") in scope.get("headers", ()):
            wanted = [(b"www-authenticate", b'Bearer error="insufficient_scope", scope="crm:write"')]
            await send({"type": "http.response.start", "status": self.refuse_calls_with, "headers": wanted})
            await send({"type": "http.response.body"})
        else:
            await self.app(scope, receive, send)

    @contextlib.contextmanager
    def running(self):
        config = uvicorn.Config(
            self._gateway, interface="asgi3", log_level="critical", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self.socket],), daemon=True)
        thread.start()
        until_sync(lambda: server.started)
        try:
            yield self
        finally:
            server.should_exit = True
            thread.join()
