"""This module holds what a server says of itself, as listed or as saved to a file, in the protocol's own spelling."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.text import dump
from kajitori.mcp.errors import McpError

Definition = dict[str, Any]
INSTRUCTIONS = "(instructions)"
"""The name under which a server's instructions are scanned and pinned, like one more tool."""
MAX_TOOLS = 2_000
MAX_DEFINITION_BYTES = 200_000
MAX_DEPTH = 64
_FIELDS = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


@dataclass(frozen=True, slots=True)
class Catalog:
    definitions: dict[str, Definition] = field(default_factory=dict)
    has_resources: bool = False
    left_out: frozenset[str] = frozenset()
    """The names of the tools that the server lists and the entry does not allow."""
    viewer: str = ""
    """If it was listed under a login, a mark of its user, too short to name them. Others may be shown other tools."""


def own_version() -> str:
    """Returns the version that kajitori says of itself to a server or a client."""
    from importlib import metadata

    try:
        return metadata.version("kajitori")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "0"


def catalog_of(
    server: str, tools: Iterable[Definition], instructions: str | None, has_resources: bool = False
) -> Catalog:
    definitions: dict[str, Definition] = {}
    for tool in tools:
        if (name := tool["name"]) in definitions or name == INSTRUCTIONS:
            raise McpError(f"The MCP server {server} lists two tools named {name!r:.80}. Exclude that name.")
        definitions[name] = {key: tool[key] for key in _FIELDS if tool.get(key) is not None}
    if len(definitions) > MAX_TOOLS:
        raise McpError(f'The MCP server {server} has over {MAX_TOOLS:,} tools. Choose some under "tools".')
    if instructions and instructions.strip():
        definitions[INSTRUCTIONS] = {"description": instructions}
    for name, definition in definitions.items():
        if _is_too_deep(definition) or len(dump(definition)) > MAX_DEFINITION_BYTES:
            raise McpError(
                f"On the MCP server {server}, the definition of {name!r:.80} is over "
                f'{MAX_DEFINITION_BYTES // 1000} kB or {MAX_DEPTH} levels. Put it under "exclude_tools".'
            )
    return Catalog(definitions, has_resources)


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_DEPTH):
        nested = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    return bool(level)


def saved_definitions(data: Any, name: str) -> dict[str, dict[str, Definition]] | None:
    """Returns the definitions by server, from a `tools/list` result, a list of tools or a lock file.
    None for anything else."""
    if isinstance(data, dict) and isinstance(data.get("result"), dict):
        data = data["result"]
    if isinstance(data, dict) and "version" in data and isinstance(data.get("pinned"), dict):
        pinned = [(server, tools) for server, tools in data["pinned"].items() if isinstance(tools, dict)]
        data = [
            {"name": tool, **each, "server": server} if isinstance(each, dict) else each
            for server, tools in pinned
            for tool, each in tools.items()
        ]
    if isinstance(data, dict) and isinstance(data.get("tools"), list):
        said = data.get("instructions")
        data = [*data["tools"], *([{"name": INSTRUCTIONS, "description": said}] if said else [])]
    if not isinstance(data, list):
        return None
    servers: dict[str, list[Definition]] = {} if data else {name: []}
    for number, tool in enumerate(data, 1):
        if not (isinstance(tool, dict) and isinstance(tool.get("name"), str)):
            raise UsageError(f'In {name}, tool {number} should be an object with a "name".')
        # As the Python SDK and model providers spell it.
        schema = tool.get("inputSchema") or tool.get("input_schema") or tool.get("parameters")
        output = tool.get("outputSchema") or tool.get("output_schema")
        spelled = {**tool, "inputSchema": schema, "outputSchema": output}
        servers.setdefault(str(tool.get("server", name)), []).append(spelled)
    return {server: _definitions(server, tools) for server, tools in servers.items()}


def _definitions(server: str, tools: list[Definition]) -> dict[str, Definition]:
    said = [str(tool.get("description", "")) for tool in tools if tool["name"] == INSTRUCTIONS]
    return catalog_of(server, [t for t in tools if t["name"] != INSTRUCTIONS], "\n".join(said)).definitions
