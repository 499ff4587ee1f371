"""This package uses servers of the Model Context Protocol, checks them, and serves agents as one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.mcp.capability import Mcp
    from kajitori.mcp.errors import McpError, McpNoAnswer
    from kajitori.mcp.pins import Change
    from kajitori.mcp.scanning import Finding
    from kajitori.mcp.server import AgentServer

__all__ = ["AgentServer", "Change", "Finding", "Mcp", "McpError", "McpNoAnswer"]

# Loaded on first use, and the SDK only when a server is reached.
if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
