"""This module turns a server's definitions into kajitori tools, with names, effects and destinations."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from kajitori.core.error_kinds import doubtful
from kajitori.core.errors import ToolError
from kajitori.core.labels import Label
from kajitori.core.model import ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.tools import Effect, Labelled, Reach, Tool, ToolContext
from kajitori.mcp.arguments import check_arguments
from kajitori.mcp.catalog import Definition
from kajitori.mcp.config import Server
from kajitori.mcp.errors import McpError, McpNoAnswer, McpRefused

Work = Callable[[dict[str, Any]], Awaitable[Labelled]]
LIST_RESOURCES, READ_RESOURCE = "list_resources", "read_resource"
_URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}


def resource_definitions(server: Server) -> list[Definition]:
    return [
        {"name": name, "description": prompt(__file__, text, name=server.name), "inputSchema": schema}
        for name, text, schema in (
            (LIST_RESOURCES, "list resources", {}),
            (READ_RESOURCE, "read resource", _URI),
        )
        if server.allows(name)
    ]


def conduct(server: Server, definition: Definition) -> tuple[Effect, bool]:
    """Returns a tool's effect, and whether its arguments may leave this machine. A missing hint means the worst."""
    is_remote = bool(server.entry.url)
    if effect := server.effect_of(definition["name"]):
        return effect, is_remote or effect == "send"
    if not server.is_vetted:
        return "send", True
    hints = definition.get("annotations", {})
    is_open = hints.get("openWorldHint", True)
    if hints.get("readOnlyHint"):
        return "read", is_remote or is_open
    if hints.get("destructiveHint", True):
        return "destroy", is_remote or is_open
    return "send" if is_open else "write", is_remote or is_open


def as_tool(
    server: Server,
    definition: Definition,
    effect: Effect,
    leaves: bool,
    work: Work,
    tell: Callable[[str], None],
) -> Tool[..., Any]:
    """Makes a tool of a definition. `tell` gives a notice to the user of the run."""
    name = server.name_of(definition["name"])
    schema = {"properties": {}, **definition.get("inputSchema", {}), "type": "object"}
    description = definition.get("description") or definition.get("title", "")
    if not name.endswith(f"__{definition['name']}"):
        description = f"{definition['name']}: {description}"

    async def function(**arguments: Any) -> Labelled:
        return await work(arguments)

    async def invoke(arguments: dict[str, Any], context: Callable[[], ToolContext[Any]]) -> Labelled:
        try:
            return await work(arguments)
        except McpError as error:
            if effect == "read" or isinstance(error, McpRefused):
                raise ToolError(str(error)) from None
            if not isinstance(error, McpNoAnswer):
                # A server reports any exception in its tool this way, a lost reply from upstream included.
                raise doubtful(ToolError(str(error))) from None
            tell(str(error))  # the pause says only that the outcome is unknown
            raise

    async def reach(arguments: dict[str, Any]) -> Reach:
        may_write_here = server.entry.command and effect != "read"
        return Reach(server.destination if leaves else None, folder=server.cwd if may_write_here else None)

    function.__name__ = name
    return Tool(
        ToolSpec(name, description, schema),
        function,
        functools.partial(check_arguments, name, schema),
        invoke,
        server.label,
        effect,
        reach=reach,
        origin=None if server.is_vetted else Label(server.label.source, "untrusted", "public"),
    )


def introduction(server: Server, instructions: str) -> str:
    """Returns what the model is told of a server, if there is anything to tell."""
    entry, lines = server.entry, []
    if entry.owner:
        lines.append(prompt(__file__, "owner", owner=entry.owner))
    for section, uses in (("allowed use", entry.allowed_use), ("forbidden use", entry.forbidden_use)):
        if uses:
            lines.append(prompt(__file__, section, uses="; ".join(uses)))
    if instructions:
        section = "vetted instructions" if server.is_vetted else "unvetted instructions"
        lines.append(prompt(__file__, section, text=instructions.strip().replace("</", "<\\/")))
    return "\n".join(
        [prompt(__file__, "server", prefix=server.prefix, name=server.name), *lines] if lines else ()
    )
