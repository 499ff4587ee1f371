"""This module defines `Mcp`, which offers an agent the tools of MCP servers whose definitions have been accepted."""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Sequence
from typing import Any, TypedDict

from kajitori.agent.context import AgentContext
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt
from kajitori.core.text import shorten
from kajitori.core.tools import Labelled, Tool
from kajitori.mcp.catalog import INSTRUCTIONS, Catalog, Definition
from kajitori.mcp.client import Servers
from kajitori.mcp.config import Server
from kajitori.mcp.connection import Connection
from kajitori.mcp.errors import McpError
from kajitori.mcp.scanning import Finding, scan
from kajitori.mcp.tools import LIST_RESOURCES, as_tool, classify, introduction, resource_definitions
from kajitori.runtime.replay import ReplayAttempt


class Offered(TypedDict):
    definitions: dict[str, Definition]
    withheld: dict[str, str]
    """Why, by name."""
    resources: bool
    run: str
    turn: int
    revision: int


def _next_offer(
    ctx: RunContext, catalog: Catalog, withheld: dict[str, str], before: Offered | None
) -> Offered:
    """Returns the same object as `before` if nothing has changed."""
    is_ours = before is not None and before["run"] == ctx.run_id
    definitions = {name: each for name, each in catalog.definitions.items() if name not in withheld}
    if before and is_ours and (before["definitions"], before["withheld"]) == (definitions, withheld):
        return before
    return Offered(
        definitions=definitions,
        withheld=withheld,
        resources=catalog.has_resources,
        run=ctx.run_id,
        turn=ctx.turn,
        revision=before["revision"] + 1 if before else 1,
    )


def _recorded_offer(ctx: RunContext, note: str) -> Any:
    """Returns the last offer that the replayed run had itself noted by this turn."""
    assert isinstance(ctx, AgentContext) and isinstance(ctx.attempt, ReplayAttempt)
    notes = (event.data for event in ctx.attempt.recording if event.kind == "note")
    offers = [
        each["value"] for each in notes if each.get("name") == note and each["value"]["turn"] <= ctx.turn
    ]
    return offers[-1] if offers else None


class _Execution:
    """`_Execution` holds what is worked out from a run's notes, for as long as this process has the run in hand."""

    def __init__(self) -> None:
        self.owners: dict[str, Mcp] = {}
        self.tools: dict[str, tuple[int, list[Tool[..., Any]]]] = {}
        self.judged: dict[str, tuple[Catalog, dict[str, Definition] | None]] = {}


_executions: weakref.WeakKeyDictionary[RunContext, _Execution] = weakref.WeakKeyDictionary()


class Mcp(Servers, Capability):
    """`Mcp` gives an agent the servers of an `mcpServers` file, or of a dict of that shape. Their tools are named
    `server__tool`.

    Args:
        lock: The lock file. By default `NAME.lock.json` beside the file `NAME.json`, if it exists.
            With none, definitions are pinned in the journal at their first use.
        servers: The names of those to use. By default, all that are not disabled.
    """

    _scanned: tuple[object, list[Finding]] = (None, [])

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return [tool for each in self._connections.values() for tool in self._tools_of(ctx, each.server)]

    def instructions(self, ctx: RunContext) -> str | None:
        # Only beside a tool, whose `origin` tells the gate who wrote these words.
        texts = [
            introduction(each.server, offer["definitions"].get(INSTRUCTIONS, {}).get("description", ""))
            for each in self._connections.values()
            if self._tools_of(ctx, each.server) and (offer := _offer(ctx, each.server))
        ]
        return "\n\n".join(filter(None, texts))

    async def before_run(self, ctx: RunContext) -> None:
        owners = _executions.setdefault(ctx, _Execution()).owners
        for connection in self._connections.values():
            if owners.setdefault(connection.server.prefix, self) is not self:
                raise UsageError(
                    f"This agent has two MCP servers named {connection.server.name}. Rename one."
                )
        if ctx.turn == 0:
            await self._look(ctx)

    async def before_model(self, ctx: RunContext) -> None:
        await self._look(ctx)

    async def _look(self, ctx: RunContext) -> None:
        connections = list(self._connections.values())
        if ctx.is_replay:
            for server in (connection.server for connection in connections):
                if (offer := _recorded_offer(ctx, _note_name(server))) and offer != _offer(ctx, server):
                    ctx.note(_note_name(server), offer)
            return
        catalogs = await self._of_each(functools.partial(self._catalog, ctx))
        judged = _executions[ctx].judged
        for name, catalog in catalogs.items():
            server, locked = self._connections[name].server, self._pinning.locked(name)
            before = _offer(ctx, server)
            # The journal's pins are read again only while something waits to be accepted.
            if judged.get(name) == (catalog, locked) and not (
                locked is None and before and before["withheld"]
            ):
                continue
            ours = before if before and before["run"] == ctx.run_id else None
            findings = await self._findings(catalogs) if locked is None else []
            withheld = await self._pinning.withheld(name, catalog, findings, ours and ours["definitions"])
            judged[name] = catalog, locked
            if (offer := _next_offer(ctx, catalog, withheld, before)) is not before:
                ctx.note(_note_name(server), offer)
                self._report(ctx, server, offer, ours)

    async def _catalog(self, ctx: RunContext, connection: Connection) -> Catalog:
        """Returns the catalog, asking for it when the run comes to this process or the server tells of a change."""
        server = connection.server
        if server.name in _executions[ctx].judged and (known := connection.known(ctx.user)):
            return known
        try:
            return await connection.catalog(ctx.user)
        except McpError as error:
            if (last := _executions[ctx].judged.get(server.name)) is None:
                raise
            ctx.notice(str(error))  # the run goes on, and a call to this server tries again
            connection.assume(ctx.user, last[0])
            return last[0]

    async def _findings(self, catalogs: dict[str, Catalog]) -> list[Finding]:
        servers = {name: catalog.definitions for name, catalog in catalogs.items()}
        if (scanned := self._scanned)[0] != servers:
            self._scanned = scanned = servers, await asyncio.to_thread(scan, servers)
        return scanned[1]

    def _report(self, ctx: RunContext, server: Server, offer: Offered, before: Offered | None) -> None:
        told = before["withheld"] if before else {}
        by_reason: dict[str, list[str]] = {}
        for name, why in offer["withheld"].items():
            if told.get(name) != why:
                by_reason.setdefault(why, []).append(name)
        for why, names in by_reason.items():
            ctx.notice(self._pinning.report(server.name, why, names))
        if before is None:
            named = [*(server.entry.tools or ()), *server.entry.effects]
            known = {*offer["definitions"], *offer["withheld"]}
            known.update(each["name"] for each in resource_definitions(server))
            plain = [name for name in named if server.allows(name) and not set(name) & set("*?[")]
            if missing := [name for name in plain if name not in known]:
                ctx.notice(f"The MCP server {server.name} has no tool {', '.join(dict.fromkeys(missing))}.")

    def _tools_of(self, ctx: RunContext, server: Server) -> list[Tool[..., Any]]:
        if (offer := _offer(ctx, server)) is None:
            return []
        made = _executions.setdefault(ctx, _Execution()).tools
        if server.name not in made or made[server.name][0] != offer["revision"]:
            made[server.name] = offer["revision"], self._make_tools(server, offer, ctx.user, weakref.ref(ctx))
        return made[server.name][1]

    def _make_tools(
        self, server: Server, offer: Offered, user: str, run: weakref.ref[RunContext]
    ) -> list[Tool[..., Any]]:
        def tell(text: str) -> None:
            if ctx := run():
                ctx.notice(text)

        tools = []
        for name, definition in offer["definitions"].items():
            if name != INSTRUCTIONS and server.allows(name):
                work = functools.partial(self._call, user, server.name, name, offered=definition)
                tools.append(as_tool(server, definition, *classify(server, definition), work, tell))
        for definition in resource_definitions(server) if offer["resources"] else ():
            if (name := definition["name"]) not in (*offer["definitions"], *offer["withheld"]):
                # A URI can carry data to wherever the server then looks it up.
                is_local = server.entry.command and (server.is_vetted or server.effect_of(name) == "read")
                work = functools.partial(self._resource, user, server.name, definition)
                tools.append(
                    as_tool(server, definition, "read", name != LIST_RESOURCES and not is_local, work, tell)
                )
        return tools

    async def _resource(
        self, user: str, server: str, definition: Definition, arguments: dict[str, Any]
    ) -> Labelled:
        if definition["name"] != LIST_RESOURCES:
            return await self.read_resource(server, arguments["uri"], user=user)
        fields = ("uri", "uriTemplate", "name", "mimeType", "description")
        lines = [
            " | ".join(shorten(each[key], 2_000) for key in fields if each.get(key))
            for each in await self.list_resources(server, user=user)
        ]
        return self._labelled(server, "\n".join(lines) or prompt(__file__, "no resources"))


def _note_name(server: Server) -> str:
    return f"mcp:{server.name}"


def _offer(ctx: RunContext, server: Server) -> Offered | None:
    offer: Offered | None = ctx.notes.get(_note_name(server))
    return offer
