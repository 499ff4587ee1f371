"""This module lets code use MCP servers' tools, resources and prompts, and check their definitions."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import itertools
import json
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.messages import Image, Message, Text, image_type
from kajitori.core.prompts import prompt
from kajitori.core.text import decode, dump
from kajitori.core.tools import Labelled
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.durable.scope import current
from kajitori.mcp.catalog import INSTRUCTIONS, Catalog, Definition
from kajitori.mcp.config import Server, read_json, servers_in
from kajitori.mcp.connection import Connection
from kajitori.mcp.errors import McpError
from kajitori.mcp.loop_thread import loop_thread
from kajitori.mcp.pinning import Pinning
from kajitori.mcp.pins import Change, Lock
from kajitori.mcp.scanning import Finding, scan
from kajitori.mcp.tools import check_arguments
from kajitori.runtime.attempt import enclosing

StrPath = str | os.PathLike[str]
_Content = str | list[str | Image]
"""Text, or where there are images, the parts in their order."""
_SAMPLED = 50


class Servers:
    """`Servers` is the part of `Mcp` that needs no run. What code calls here passes no gate.

    `user` is whose login a method acts with: by default the user of the run that it is called in.
    """

    def __init__(
        self,
        config: StrPath | Mapping[str, Any],
        *,
        lock: StrPath | None = None,
        servers: str | Sequence[str] | None = None,
    ) -> None:
        only = [servers] if isinstance(servers, str) else servers
        path = beside = None
        if isinstance(config, Mapping):
            found = servers_in(config, "the MCP configuration", Path.cwd(), only)
        elif isinstance(config, str | os.PathLike):
            path = Path(config).expanduser().absolute()
            found = servers_in(read_json(path), str(path), path.parent, only)
            beside = path.with_name(f"{path.stem}.lock.json")
        else:
            raise UsageError(f"Mcp() takes the path of a JSON file, or a dict; got {type(config).__name__}.")
        named = Path(lock).expanduser().absolute() if lock else None
        self._pinning = Pinning(found, path, Lock(named or beside, is_required=named is not None))
        self._connections = {server.name: Connection(server) for server in found}
        for connection in self._connections.values():
            weakref.finalize(self, connection.abandon).atexit = False  # the loop's thread sees to the exit

    @classmethod
    def stdio(
        cls, name: str, command: StrPath, *args: StrPath, lock: StrPath | None = None, **keys: Any
    ) -> Self:
        """Returns one server that is a program. `keys` are those of an entry in the file."""
        return cls({"mcpServers": {name: {"command": command, "args": list(args), **keys}}}, lock=lock)

    @classmethod
    def http(cls, name: str, url: str, *, lock: StrPath | None = None, **keys: Any) -> Self:
        """Returns one remote server. `keys` are those of an entry in the file."""
        return cls({"mcpServers": {name: {"url": url, **keys}}}, lock=lock)

    @property
    def servers(self) -> list[str]:
        return list(self._connections)

    def config_of(self, server: str) -> Server:
        """Returns one server's entry in the configuration."""
        return self._connection(server).server

    @property
    def lock(self) -> Path | None:
        return self._pinning.lock.path

    async def close(self) -> None:
        """Ends every process and session. A later use starts them again."""
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def list_tools(self, server: str, *, user: str | None = None) -> list[dict[str, Any]]:
        """Returns the definitions that the entry allows, pinned or not, in the protocol's spelling."""
        catalog = await self._connection(server).catalog(_acting(user))
        return [definition for name, definition in catalog.definitions.items() if name != INSTRUCTIONS]

    async def call(
        self, server: str, tool: str, arguments: Mapping[str, Any] | None = None, *, user: str | None = None
    ) -> Labelled:
        """Calls a tool. Raises `McpError` if it is withheld, the arguments are wrong or it reports an error."""
        return await self._call(_acting(user), server, tool, dict(arguments or {}), None)

    async def list_resources(self, server: str, *, user: str | None = None) -> list[dict[str, Any]]:
        """Returns resources, which have a `uri`, and then templates, which have a `uriTemplate`."""
        connection, user = self._connection(server), _acting(user)
        resources = await connection.listing(user, "resources")
        return [*resources, *await connection.listing(user, "resource_templates")]

    async def read_resource(self, server: str, uri: str, *, user: str | None = None) -> Labelled:
        result = await self._connection(server).fetch(_acting(user), "read_resource", uri)
        return self._labelled(server, _joined(list(map(_content_of_resource, result["contents"]))))

    async def list_prompts(self, server: str, *, user: str | None = None) -> list[dict[str, Any]]:
        return await self._connection(server).listing(_acting(user), "prompts")

    async def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, Any] | None = None, *, user: str | None = None
    ) -> Labelled:
        """Returns a prompt, whose value is a list of `Message`."""
        texts = {key: str(value) for key, value in (arguments or {}).items()}
        result = await self._connection(server).fetch(_acting(user), "get_prompt", name, texts)
        parts = [(each["role"], _content_of_block(each["content"])) for each in result["messages"]]
        messages = [Message(role, (part if isinstance(part, Image) else Text(part),)) for role, part in parts]
        return self._labelled(server, messages)

    async def scan(self, *, user: str | None = None) -> list[Finding]:
        return scan(await self.definitions(user=user))

    async def changes(self, *, user: str | None = None) -> list[Change]:
        """Returns how the servers differ from their pins now. Show them to a person, and hand them to `accept`."""
        return await self._pinning.changes(await self._catalogs(_acting(user)))

    async def accept(self, changes: Sequence[Change]) -> None:
        """Pins exactly these, whatever the servers say by now: in the lock file, or with none in the journal."""
        await self._pinning.accept(changes)

    def pin(self, changes: Sequence[Change]) -> None:
        """Acts like `accept`, but servers that come from a file get a lock file if they have none."""
        loop_thread().submit(self._pinning.accept(changes, makes_lock=True)).result()

    async def login(
        self,
        server: str,
        *,
        user: str | None = None,
        open_url: Callable[[str], Awaitable[object]] | None = None,
    ) -> None:
        """Logs in by OAuth in this machine's browser, or wherever `open_url` takes the address."""
        from kajitori.mcp import oauth

        connection, user = self._connection(server), _acting(user)
        await oauth.login(connection.server, user, open_url)
        await connection.close(user)

    async def start_login(self, server: str, *, user: str) -> str:
        """Returns the address to which a web service sends this user's browser. It comes back to the `redirect_uri`."""
        from kajitori.mcp import oauth

        check_name("user=", user)
        return await oauth.start_login(self._connection(server).server, user)

    async def finish_login(self, server: str, callback_url: str, *, user: str) -> None:
        """Completes a login. `user` is signed in to your service in the browser that asked for `callback_url`."""
        from kajitori.mcp import oauth

        check_name("user=", user)
        connection = self._connection(server)
        await oauth.finish_login(connection.server, user, callback_url)
        await connection.close(user)

    async def logout(self, server: str, *, user: str | None = None) -> None:
        from kajitori.mcp import oauth

        connection, user = self._connection(server), _acting(user)
        await connection.close(user)
        await oauth.logout(connection.server, user)

    def _connection(self, server: str) -> Connection:
        if server not in self._connections:
            raise UsageError(
                f"There is no MCP server {server!r}. There are: {', '.join(self.servers) or 'none'}."
            )
        return self._connections[server]

    async def definitions(self, *, user: str | None = None) -> dict[str, dict[str, Definition]]:
        """Returns all that is scanned and pinned, a server's instructions included, by server and name."""
        return {name: each.definitions for name, each in (await self._catalogs(_acting(user))).items()}

    async def _catalogs(self, user: str) -> dict[str, Catalog]:
        return await self._of_each(lambda connection: connection.catalog(user))

    async def _of_each(self, listing: Callable[[Connection], Awaitable[Catalog]]) -> dict[str, Catalog]:
        listed = await asyncio.gather(*map(listing, self._connections.values()), return_exceptions=True)
        catalogs = {}
        for name, catalog in zip(self.servers, listed, strict=True):
            if isinstance(catalog, BaseException):
                raise catalog
            catalogs[name] = catalog
        return catalogs

    def _labelled(self, server: str, value: Any) -> Labelled:
        return Labelled(value, replace(self._connections[server].server.label, observed_at=datetime.now(UTC)))

    async def _call(
        self, user: str, server: str, tool: str, arguments: dict[str, Any], offered: Definition | None
    ) -> Labelled:
        """Calls a tool for a user. `offered` is the definition that the model chose the call by."""

        async def check(catalog: Catalog) -> None:
            if tool == INSTRUCTIONS or (now := catalog.definitions.get(tool)) is None:
                raise McpError(prompt(__file__, "gone", tool=tool))
            if why := await self._pinning.objection(server, catalog, tool, offered):
                told = self._pinning.report(server, why, [tool])
                if offered is None:
                    raise McpError(f"{tool} is withheld, and was not called. {told}")
            if why or offered not in (None, now):
                raise McpError(
                    prompt(__file__, "withheld", tool=tool, why=why or "its definition has changed")
                )
            if offered is None:
                try:
                    check_arguments(tool, now["inputSchema"], arguments)
                except ToolError as error:
                    raise McpError(str(error)) from None

        result = await self._connection(server).call(user, tool, arguments, check)
        value = _content_of_result(result)
        if result.get("isError"):
            said = value if isinstance(value, str) else "\n".join(p for p in value if isinstance(p, str))
            raise McpError(said or f"{tool} failed, and the server did not say why.")
        return self._labelled(server, value)


def _acting(user: str | None) -> str:
    if user is not None:
        check_name("user=", user)
        return user
    if attempt := enclosing():
        return attempt.user
    if scope := current.get():  # a task that outlives its run must not come to act as the default user
        created = (each for each in reversed(scope.execution.log.events) if each.kind == "run.created")
        return str(next(created).data["user"])
    return DEFAULT_USER


def _content_of_result(result: dict[str, Any]) -> _Content:
    parts = [_content_of_block(block) for block in result.get("content", ())]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if (structured := result.get("structuredContent")) is not None and not _repeats(text, structured, parts):
        parts.append(dump(structured).decode())
    return _joined(parts)


def _joined(parts: list[str | Image]) -> _Content:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _content_of_block(block: dict[str, Any]) -> str | Image:
    match block.get("type"):
        case "text":
            return str(block["text"])
        case "resource":
            return _content_of_resource(block["resource"])
        case "resource_link":
            about = " ".join(filter(None, (block.get("name"), block.get("description"))))
            return prompt(__file__, "link", uri=block["uri"], about=about)
        case _:
            return _binary(block.get("data", ""), block.get("mimeType", "data"))


def _content_of_resource(resource: dict[str, Any]) -> str | Image:
    if "text" in resource:
        return str(resource["text"])
    return _binary(resource.get("blob", ""), resource.get("mimeType", "data"))


def _binary(encoded: str, media_type: str) -> str | Image:
    content = b""
    with contextlib.suppress(ValueError):  # bad base64, an image that is too large, or bytes that are no text
        content = base64.b64decode(encoded)
        if image_type(content):
            return Image.from_bytes(content)
        if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
            return decode(content)
    return prompt(__file__, "left out", size=len(content), media_type=media_type[:80])


def _repeats(text: str, structured: Any, parts: list[str | Image]) -> bool:
    """Returns whether the text repeats the data. Most servers send a result twice, as text and as data.
    Some keep the facts for the data alone."""
    if not text:
        return bool(parts)  # the data beside an image is the image again
    with contextlib.suppress(ValueError, RecursionError):
        if structured in ((parsed := json.loads(text)), {"result": parsed}):
            return True
    return all(leaf in text for leaf in itertools.islice(_leaves(structured), _SAMPLED))


def _leaves(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    elif data is not None:
        yield data if isinstance(data, str) else json.dumps(data)
