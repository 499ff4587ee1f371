"""This module lets Slack reach Bolt over a socket that we open, or by signed requests to a port of ours."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import uvicorn
from slack_bolt.adapter.socket_mode.async_handler import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncAck, AsyncApp, AsyncBoltRequest
from slack_bolt.authorization import AuthorizeResult
from slack_sdk.signature import SignatureVerifier
from slack_sdk.web.async_client import AsyncWebClient
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from kajitori.channels.slack.api import Api, Json, SlackError, library_log, log
from kajitori.channels.slack.cards import ACTION
from kajitori.channels.slack.listener import Listener
from kajitori.channels.slack.setup import EVENTS_PATH
from kajitori.core.errors import UsageError
from kajitori.network import http
from kajitori.network.listening import listen

MAX_REQUEST_BYTES = 2_000_000


def bolt_app(listener: Listener) -> AsyncApp:
    # Bolt's own would ask Slack again, inside the first event's 3 seconds.
    async def authorize() -> AuthorizeResult:
        return AuthorizeResult(enterprise_id=None, team_id=listener.team, bot_user_id=listener.bot)

    async def on_message(body: Json) -> None:
        await listener.on_message(body)

    async def on_click(ack: AsyncAck, body: Json) -> None:
        listener.on_click(body)
        await ack()

    async def on_form(ack: AsyncAck, body: Json) -> None:
        problems = await listener.on_form(body)
        await (ack(response_action="errors", errors=problems) if problems else ack())

    app = AsyncApp(
        name=library_log.name,  # Bolt gives the logger of this name the level of `logger`
        logger=library_log,
        client=AsyncWebClient(base_url=listener.api.client.base_url),
        authorize=authorize,
        process_before_response=True,
        request_verification_enabled=False,  # `respond` does it, before anything is parsed
    )
    app.event("app_mention")(on_message)
    app.event("message")(on_message)
    app.action(re.compile(f"^{ACTION}"))(on_click)
    app.view(ACTION + "form")(on_form)
    return app


async def serve_socket(app: AsyncApp, api: Api, token: str) -> None:
    try:  # Bolt would try a wrong token for ever
        url = (await api.call("apps.connections.open", app_token=token))["url"]
    except SlackError as error:
        if error.is_passing:
            raise
        raise UsageError(
            f"Slack refused SLACK_APP_TOKEN ({error.code}). It starts with xapp- and needs connections:write."
        ) from None
    handler = AsyncSocketModeHandler(app, token, web_client=api.client)
    handler.client.wss_uri = url
    handler.client.proxy = http.request_options(url.replace("ws", "http", 1)).get("proxy")
    try:
        await handler.client.connect()  # type: ignore[no-untyped-call]
        log.info("Connected to Slack in Socket Mode.")
        await asyncio.Event().wait()
    finally:
        await handler.client.close()  # type: ignore[no-untyped-call]


async def serve_http(app: ASGIApp, host: str, port: int) -> None:
    listening, address = listen(host, port)
    server = _Server(
        uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, interface="asgi3")
    )
    log.info("Listening for Slack at %s%s", address, EVENTS_PATH)
    serving = asyncio.create_task(server.serve([listening]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = server.force_exit = True
        await serving
        listening.close()


async def respond(app: AsyncApp, signing_secret: str, request: Request) -> Response:
    if not request.scope["path"].endswith(EVENTS_PATH):
        return PlainTextResponse(f"Slack's events go to {EVENTS_PATH}.", 404)
    if request.method != "POST":
        return PlainTextResponse("Only POST.", 405, {"Allow": "POST"})
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_REQUEST_BYTES:
                return PlainTextResponse(f"A request may have {MAX_REQUEST_BYTES:,} bytes at most.", 413)
        body, headers = content.decode(), dict(request.headers)
        if not SignatureVerifier(signing_secret).is_valid_request(body, headers):
            return PlainTextResponse("The signature is wrong, or over five minutes old.", 401)
        parsed = AsyncBoltRequest(body=body, headers=dict[str, Any](headers))
    except (ClientDisconnect, ValueError, TypeError):
        return PlainTextResponse("That is not a request from Slack.", 400)
    answer = await app.async_dispatch(parsed)
    # An event that nothing listens for is no failure: Slack would retry it, and in the end stop sending any.
    if answer.status == 404:
        return Response()
    return Response(answer.body, answer.status, answer.first_headers())


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that this is a part of."""
        yield
