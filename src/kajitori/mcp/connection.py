"""This module sends requests from any event loop to one server, started when first needed and again if it dies."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar

from kajitori.core.paths import journal_location
from kajitori.mcp.catalog import Catalog, catalog_of
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError, McpNoAnswer, McpRefused
from kajitori.mcp.loop_thread import loop_thread

if TYPE_CHECKING:
    from mcp import Client

    from kajitori.mcp.session import Session

T = TypeVar("T")
Check = Callable[[Catalog], Awaitable[None]]
MAX_PAGES = 1_000
MAX_ITEMS = 100_000
MAX_SESSIONS = 100
_Holder = tuple[str, str] | None  # a journal, which has the logins, and a user of it


class Connection:
    """A server that takes logins has a session for each user. Any other has one for all, under the user None."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._known: dict[_Holder, Catalog] = {}
        self._changes = 0
        self._sessions: dict[_Holder, Session] = {}  # the one that was used last is last
        self._open: list[Session] = []  # those, and the retired ones that are still at work
        self._pid = os.getpid()

    def known(self, user: str) -> Catalog | None:
        """Returns the last listing, unless the server has said since that it changed."""
        return self._known.get(self._holder(user))

    def assume(self, user: str, catalog: Catalog) -> None:
        self._known[self._holder(user)] = catalog

    async def catalog(self, user: str) -> Catalog:
        """Asks the server for its catalog, and keeps the tools that the entry allows."""
        return await loop_thread().run(self._request(user, self._catalog))

    async def listing(self, user: str, what: str) -> list[dict[str, Any]]:
        """Returns every page of `resources`, `resource_templates` or `prompts`."""
        return await loop_thread().run(
            self._request(user, lambda session, client: self._pages(session, client, what))
        )

    async def fetch(self, user: str, method: str, *arguments: Any) -> dict[str, Any]:
        """Sends a request that changes nothing, by the name of the SDK's method."""

        async def send(session: Session, client: Client) -> dict[str, Any]:
            return _data_without_keys(session, await getattr(client, method)(*arguments))

        return await loop_thread().run(self._request(user, send))

    async def call(self, user: str, tool: str, arguments: dict[str, Any], check: Check) -> dict[str, Any]:
        """Calls a tool. `check` sees what the very process that is to be called lists now, and may refuse."""
        return await loop_thread().run(self._call(user, tool, arguments, check))

    async def close(self, user: str | None = None) -> None:
        """Closes that user's session, or else all."""
        if self._open:
            await loop_thread().run(self._close(user))

    def abandon(self) -> None:
        """Closes the sessions without waiting."""
        if self._open and self._pid == os.getpid():
            loop_thread().submit(self._close(None))

    async def _close(self, user: str | None) -> None:
        sessions = [session for session in self._open if user in (None, session.user)]
        for session in sessions:
            self._open.remove(session)
            session.stop()
        for holder in [each for each, session in self._sessions.items() if session in sessions]:
            del self._sessions[holder]
            self._known.pop(holder, None)
        if sessions:
            await asyncio.wait([session.task for session in sessions])

    def _holder(self, user: str | None) -> _Holder:
        return None if user is None or self.server.why_no_login else (journal_location(), user)

    def _session(self, user: str) -> Session:
        from kajitori.mcp.session import Session  # the SDK takes a second to import

        if self._pid != os.getpid():
            self._open, self._sessions, self._pid = [], {}, os.getpid()
        session = self._sessions.pop(holder := self._holder(user), None)
        if session is None or session.is_retired:
            if len(self._sessions) >= MAX_SESSIONS:
                self._sessions.pop(oldest := next(iter(self._sessions))).retire()
                self._known.pop(oldest, None)
            session = Session(
                self.server, holder[1] if holder else None, functools.partial(self._changed, holder)
            )
            self._open = [*(each for each in self._open if not each.task.done()), session]
        self._sessions[holder] = session
        return session

    def _changed(self, holder: _Holder) -> None:
        self._known.pop(holder, None)
        self._changes += 1

    async def _request(
        self,
        user: str,
        request: Callable[[Session, Client], Awaitable[T]],
        may_repeat: Callable[[], bool] = lambda: True,
    ) -> T:
        """Sends a request. A server that died or forgot its session while idle gets one more try."""
        session = self._session(user)
        was_idle = session.client is not None
        try:
            async with session.use() as client:
                return await request(session, client)
        except McpNoAnswer:
            if not (was_idle and session.is_lost and may_repeat()):
                raise
        session = self._session(user)
        async with session.use() as client:
            return await request(session, client)

    async def _call(self, user: str, tool: str, arguments: dict[str, Any], check: Check) -> dict[str, Any]:
        is_sent = False

        async def checked_call(session: Session, client: Client) -> dict[str, Any]:
            nonlocal is_sent
            await check(await self._catalog(session, client))
            is_sent = True
            return _data_without_keys(session, await client.call_tool(tool, arguments))

        try:
            return await self._request(user, checked_call, lambda: not is_sent)
        except McpError as error:
            if is_sent:
                raise
            preface = f"{tool} was not called. " if isinstance(error, McpNoAnswer) else ""
            raise McpRefused(f"{preface}{error}") from None

    async def _catalog(self, session: Session, client: Client) -> Catalog:
        changes = self._changes
        listed = await self._pages(session, client, "tools")
        tools = [tool for tool in listed if self.server.allows(tool["name"])]
        has_resources = client.server_capabilities.resources is not None
        catalog = catalog_of(self.server.name, tools, session.keys.hide(client.instructions), has_resources)
        left_out = frozenset(tool["name"] for tool in listed).difference(catalog.definitions)
        viewer = blake2b(str(session.user).encode(), digest_size=2).hexdigest() if session.has_login else ""
        catalog = replace(catalog, left_out=left_out, viewer=viewer)
        if changes == self._changes:
            self._known[self._holder(session.user)] = catalog
        else:
            self._known.pop(self._holder(session.user), None)
        return catalog

    async def _pages(self, session: Session, client: Client, what: str) -> list[dict[str, Any]]:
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
            items += [_data_without_keys(session, item) for item in getattr(page, what)]
            if not page.next_cursor:
                return items
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        raise McpError(
            f"The MCP server {self.server.name} lists its {what} without end: it repeats a page, "
            f"or has over {MAX_PAGES:,} pages or {MAX_ITEMS:,} items."
        )


def _data_without_keys(session: Session, model: Any) -> dict[str, Any]:
    data: dict[str, Any] = session.keys.hide(model.model_dump(mode="json", by_alias=True, exclude_none=True))
    return data
