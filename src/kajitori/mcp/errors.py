"""This module defines what goes wrong between kajitori and an MCP server."""

from __future__ import annotations

from kajitori.core.errors import KajitoriError, ToolError


class McpError(KajitoriError):
    """A server could not be reached, refused a request, or reported that its tool failed."""


class McpRefused(McpError, ToolError):
    """It is certain that the server did nothing: it was not asked, or it turned the request down."""


class McpNoAnswer(McpError, TimeoutError):
    """A request was sent and no usable answer came, so the server may have acted on it.

    It is a `TimeoutError`, which for a step with an effect means an unknown outcome.
    """
