"""Requests to one server, from any event loop. It is started when first needed, and again after it has died."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from kajitori.mcp.catalog import Catalog, catalog_of
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError, McpNoAnswer, McpRefused
from kajitori.mcp.hub import hub

if TYPE_CHECKING:
    from mcp import Client

    from kajitori.mcp.link import Link

T = TypeVar("T")
MAX_PAGES = 1_000
MAX_ITEMS = 100_000


class Connection:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.known: Catalog | None = None
        """The last listing, unless the server has said since that it changed."""
        self._changes = 0
        self._links: list[Link] = []
        self._pid = os.getpid()

    async def catalog(self) -> Catalog:
        """Always from the server, and only of the tools that the entry allows."""
        return await hub().run(self._request(self._catalog))

    async def listing(self, what: str) -> list[dict[str, Any]]:
        """Every page of `resources`, `resource_templates` or `prompts`."""
        return await hub().run(self._request(lambda link, client: self._pages(link, client, what)))

    async def fetch(self, method: str, *arguments: Any) -> dict[str, Any]:
        """A request that changes nothing, by the name of the SDK's method."""

        async def send(link: Link, client: Client) -> dict[str, Any]:
            return _data_without_keys(link, await getattr(client, method)(*arguments))

        return await hub().run(self._request(send))

    async def call(
        self, tool: str, arguments: dict[str, Any], check: Callable[[Catalog], None]
    ) -> dict[str, Any]:
        """`check` sees what the very process that is to be called lists now, and may refuse."""
        return await hub().run(self._call(tool, arguments, check))

    async def close(self) -> None:
        if self._links:
            await hub().run(self._close())

    def abandon(self) -> None:
        """Close, without waiting."""
        if self._links and self._pid == os.getpid():
            hub().submit(self._close())

    async def _close(self) -> None:
        links, self._links, self.known = self._links, [], None
        for link in links:
            link.stop()
        if links:
            await asyncio.wait([link.task for link in links])

    def _link(self) -> Link:
        from kajitori.mcp.link import Link  # the SDK takes a second to import

        if self._pid != os.getpid():
            self._links, self._pid = [], os.getpid()
        if not self._links or self._links[-1].is_retired:
            self._links = [link for link in self._links if not link.task.done()]
            self._links.append(Link(self.server, self._changed))
        return self._links[-1]

    def _changed(self) -> None:
        self.known = None
        self._changes += 1

    async def _request(
        self, request: Callable[[Link, Client], Awaitable[T]], may_repeat: Callable[[], bool] = lambda: True
    ) -> T:
        """A server that died or forgot its session while idle is found out here, and gets one more try."""
        link = self._link()
        was_idle = link.client is not None
        try:
            async with link.use() as client:
                return await request(link, client)
        except McpNoAnswer:
            if not (was_idle and link.is_lost and may_repeat()):
                raise
        link = self._link()
        async with link.use() as client:
            return await request(link, client)

    async def _call(
        self, tool: str, arguments: dict[str, Any], check: Callable[[Catalog], None]
    ) -> dict[str, Any]:
        is_sent = False

        async def checked_call(link: Link, client: Client) -> dict[str, Any]:
            nonlocal is_sent
            check(await self._catalog(link, client))
            is_sent = True
            return _data_without_keys(link, await client.call_tool(tool, arguments))

        try:
            return await self._request(checked_call, lambda: not is_sent)
        except McpError as error:
            if is_sent:
                raise
            preface = f"{tool} was not called. " if isinstance(error, McpNoAnswer) else ""
            raise McpRefused(f"{preface}{error}") from None

    async def _catalog(self, link: Link, client: Client) -> Catalog:
        changes = self._changes
        tools = [
            tool for tool in await self._pages(link, client, "tools") if self.server.allows(tool["name"])
        ]
        has_resources = client.server_capabilities.resources is not None
        catalog = catalog_of(self.server.name, tools, link.keys.hide(client.instructions), has_resources)
        self.known = catalog if changes == self._changes else None
        return catalog

    async def _pages(self, link: Link, client: Client, what: str) -> list[dict[str, Any]]:
        from mcp import MCPError, types

        items: list[dict[str, Any]] = []
        cursors: list[str | None] = [None]
        while len(cursors) <= MAX_PAGES and len(items) <= MAX_ITEMS:
            try:
                page = await getattr(client, f"list_{what}")(cursor=cursors[-1])
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and not items:
                    return []
                raise
            items += [_data_without_keys(link, item) for item in getattr(page, what)]
            if not page.next_cursor:
                return items
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        raise McpError(
            f"The MCP server {self.server.name} lists its {what} without end: it repeats a page, "
            f"or has over {MAX_PAGES:,} pages or {MAX_ITEMS:,} items."
        )


def _data_without_keys(link: Link, model: Any) -> dict[str, Any]:
    data: dict[str, Any] = link.keys.hide(model.model_dump(mode="json", by_alias=True, exclude_none=True))
    return data
