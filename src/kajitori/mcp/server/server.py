"""This module defines `AgentServer`: the SDK's server, with agents and workflows among its tools."""

from __future__ import annotations

import os
import secrets
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import Field
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from kajitori.core.errors import KajitoriError, RunBusy, ToolError, UsageError
from kajitori.core.labels import Label, Trust
from kajitori.core.prompts import prompt
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.defaults import HostRuntime, current_runtime, in_own_runtime
from kajitori.mcp.catalog import own_version
from kajitori.mcp.server.calls import RESUME, Call, error_result, result_of
from kajitori.mcp.server.offers import Offer
from kajitori.mcp.server.stdio import MAX_MESSAGE_BYTES, Stdio
from kajitori.network.auth import HOW_TO_MAKE, TOKEN, AuthMiddleware
from kajitori.network.http import is_loopback
from kajitori.network.listening import WebServer, listen
from kajitori.runtime.program import Models, Program, RunOptions, to_models
from kajitori.runtime.run import Run
from kajitori.runtime.runtime import Runtime
from kajitori.tools.define import tool

MAX_CALLS = 64
_RunId = Annotated[str, Field(description=prompt(__file__, "run"), max_length=128)]
_VARIABLE = "KAJITORI_MCP_TOKEN"
_WAY_IN = f"Set {_VARIABLE} for the server, and send it as a bearer token."


@tool(name=RESUME, description=prompt(__file__, "resume"))
def _resuming(run: _RunId) -> None:
    """Only a signature, and one with no place for a decision."""


class AgentServer(MCPServer[Any]):
    """This MCP server has agents and workflows as its tools.

    Add tools, resources and prompts, and `run` it, as with any server of the SDK.

    Args:
        programs: Agents and workflows, each of which becomes a tool.
        user: Whose runs they are. Every client acts as this user.
        model: Replaces the programs' own.
        deps: Given to every run.
        trust: The label of what clients send. A client is usually a model, which may have read anything.
        token: The bearer token for HTTP. By default, `KAJITORI_MCP_TOKEN`.
        runtime: Where its runs are stored and execute. By default, the current one.
    """

    def __init__(
        self,
        *programs: Program[Any],
        name: str = "kajitori",
        instructions: str | None = None,
        user: str | None = None,
        model: Models | None = None,
        deps: Any = None,
        trust: Trust = "untrusted",
        token: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self.runtime = HostRuntime(runtime)
        self._offers: dict[str, Offer] = {}
        super().__init__(name, instructions=instructions, version=own_version(), log_level=None)
        self._user = DEFAULT_USER if user is None else user
        check_name("user=", self._user)
        if model is not None:
            to_models(model)  # a misspelt name fails now, and not at the first call
        self._model, self._deps = model, deps
        self._label, self._token = Label("mcp client", trust), token
        self._calls = 0
        self._live: weakref.WeakSet[Call] = weakref.WeakSet()
        self._is_closing: Callable[[], bool] = lambda: False
        for program in programs:
            self.offer(program)

    def offer(
        self, program: Program[Any], *, name: str | None = None, description: str | None = None
    ) -> None:
        """Adds an agent or a workflow, if need be under a name or description of your choice."""
        offer = Offer(program, self.name, name, description)
        self._check_is_free(offer.name, self._tool_manager.get_tool(offer.name) is not None)
        self._offers[offer.name] = offer

    def add_tool(self, fn: Callable[..., Any], name: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._check_is_free(name or fn.__name__)
        super().add_tool(fn, name, *args, **kwargs)

    async def list_tools(self) -> list[types.Tool]:
        spec = _resuming.spec
        resume = types.Tool(name=RESUME, description=spec.description, input_schema=spec.parameters)
        return [*(offer.tool for offer in self._offers.values()), resume, *await super().list_tools()]

    @in_own_runtime
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> types.CallToolResult | types.InputRequiredResult:
        if name != RESUME and name not in self._offers:
            return await super().call_tool(name, arguments, context)
        if self._calls >= MAX_CALLS:
            return error_result(prompt(__file__, "busy", limit=MAX_CALLS))
        self._calls += 1
        try:
            if name == RESUME:
                return await self._resume(_resuming.validate(arguments)["run"].strip(), context)
            return await self._start(self._offers[name], arguments, context)
        except KajitoriError as error:
            return error_result(str(error))
        finally:
            self._calls -= 1

    async def run_stdio_async(self) -> None:
        stdio = Stdio()
        self._is_closing = stdio.is_closing
        await stdio.serve(self._lowlevel_server)

    async def run_streamable_http_async(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        on_ready: Callable[[str], object] | None = None,
        **options: Any,
    ) -> None:
        """`on_ready` is given the URL, which is otherwise said on stderr."""
        app = self.streamable_http_app(host=host, **options)
        listener, address = listen(host, port)
        with listener:
            server = WebServer(app, self._interrupt)
            self._is_closing = lambda: server.should_exit
            (on_ready or _announce)(address + options.get("streamable_http_path", "/mcp"))
            await server.serve([listener])

    def streamable_http_app(self, *, host: str = "127.0.0.1", **options: Any) -> Starlette:
        token = _token_for(host, self._token)
        own_rules = options.get("transport_security")
        unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        options["transport_security"] = own_rules or unchecked  # or the SDK would check Host and Origin again
        options.setdefault("max_request_body_size", MAX_MESSAGE_BYTES)
        app = super().streamable_http_app(host=host, **options)
        app.add_middleware(
            AuthMiddleware,
            refuse=_refuse,
            way_in=_WAY_IN,
            tokens={token: self._user} if token else None,
            hosts=None if own_rules else (),
        )
        return app

    def sse_app(self, **options: Any) -> NoReturn:
        raise UsageError('The old SSE transport is not offered. Use run("streamable-http").')

    async def _start(
        self, offer: Offer, arguments: dict[str, Any], context: Context[Any, Any] | None
    ) -> types.CallToolResult:
        run_input, thread = offer.run_input(arguments, self._label)
        call = self._call(run_id := secrets.token_hex(6), context)
        options = RunOptions(
            id=run_id, user=self._user, thread=thread, model=self._model, deps=self._deps, on_event=call.hear
        )
        run = await call.attend(current_runtime().run(offer.program, run_input, **options))
        return await result_of(run, offer)

    async def _resume(self, run_id: str, context: Context[Any, Any] | None) -> types.CallToolResult:
        runtime, offer = current_runtime(), None
        row = await runtime.journal.lookup(run_id)
        if row and row.user == self._user and not (row.erased or row.imported or row.parent):
            mark = (await runtime.journal.created(row)).get("mcp")
            offer = next((each for each in self._offers.values() if each.mark == mark), None)
        if offer is None:  # the same words whether or not it exists
            raise ToolError(prompt(__file__, "unknown run", run=run_id))
        call, program = self._call(run_id, context), offer.program

        async def go_on() -> Run[Any]:
            run = await runtime.get(run_id, program)
            # A limit or a monitor is not the client's to lift, and asking after a pause must not grow the journal.
            is_held = run.status in ("stopped", "paused") and not await runtime.can_go_on(run)
            if is_held and not await runtime.journal.is_owned(run_id):
                return await runtime.get(run_id, program)  # another process may just have ended it
            try:
                return await runtime.resume(
                    program, run_id, model=self._model, deps=self._deps, on_event=call.hear
                )
            except RunBusy:  # as when `kajitori approvals approve` has gone on with it
                return await runtime.handle(run_id, program).wait()

        return await result_of(await call.attend(go_on()), offer)

    def _call(self, run_id: str, context: Context[Any, Any] | None) -> Call:
        self._live.add(call := Call(run_id, context.report_progress if context else None, self._is_closing))
        return call

    def _interrupt(self) -> None:
        for call in self._live:
            call.interrupt()

    def _check_is_free(self, name: str, is_taken: bool = False) -> None:
        if is_taken or name == RESUME or name in self._offers:
            raise UsageError(
                f"Two tools would be called {name}. Give one another name, as in Agent(name) or offer(name=)."
            )


def _announce(url: str) -> None:
    print(f"Serving MCP at {url}", file=sys.stderr, flush=True)


def _token_for(host: str, given: str | None) -> str | None:
    token = (given or os.environ.get(_VARIABLE, "")).strip()
    if token and not TOKEN.fullmatch(token):
        raise UsageError(f"{_VARIABLE} is 16 to 1,000 ASCII characters with no space. {HOW_TO_MAKE}")
    if not token and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach {host or 'every address'} and run your agents. "
            f"Set {_VARIABLE} to the bearer token that clients must send. {HOW_TO_MAKE}"
        )
    return token or None


def _refuse(status: int, code: str, message: str, headers: Mapping[str, str]) -> ASGIApp:
    return PlainTextResponse(message, 421 if code == "host_not_allowed" else status, headers)  # as the SDK
