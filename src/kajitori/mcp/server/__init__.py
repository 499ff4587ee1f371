"""This package offers agents and workflows as the tools of an MCP server."""

from kajitori.mcp.server.server import AgentServer

__all__ = ["AgentServer"]
