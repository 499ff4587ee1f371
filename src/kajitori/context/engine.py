"""The context engine that every agent has: a large result is stored whole and shown in part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kajitori.context.projection import READ_RESULT, Projection, excerpt
from kajitori.core.capability import Capability
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.model import Profile
from kajitori.core.text import fitting
from kajitori.core.threads import in_thread
from kajitori.core.tools import Tool, ToolContext
from kajitori.tools.define import tool


class ContextEngine(Capability):
    """Pass one in `use=` to replace the default. `result_tokens` overrides the size that suits the model."""

    def __init__(self, *, result_tokens: int | None = None) -> None:
        if result_tokens is not None and result_tokens < 50:
            raise UsageError(f"result_tokens must be 50 or more; got {result_tokens!r}.")
        self.result_tokens = result_tokens

    def projection(self) -> Projection:
        """A new fold, for one execution of one run."""
        return Projection()

    def own_tools(
        self, projection: Projection, profile: Profile, has_tools: bool
    ) -> Sequence[Tool[..., Any]]:
        """The engine's tools. They pass no gate, and their context's `deps` is the projection."""
        # Offering the tool later breaks the cache once. Only a small model pays more for reading it unneeded.
        return (_read_result,) if projection.has_clipped or (has_tools and not profile.small) else ()


@tool(effect="read", name=READ_RESULT)
async def _read_result(context: ToolContext[Projection], id: str, offset: int = 0, query: str = "") -> str:
    """Read more of a tool result that was cut: from a character offset, or the passages that match a query."""
    text = context.deps.results.get(id)
    if text is None:
        raise ToolError(f"No result has the id {id[:80]!r}. Use the id in the note at the end of the result.")
    tokens = context.profile.result_tokens
    if query.strip():
        from kajitori.search.passages import best_passages

        passages = await in_thread(best_passages, text, query, tokens)
        return "\n\n".join(f"[offset {at}] {passage}" for at, passage in passages) or "Nothing matches."
    if not 0 <= offset < len(text):
        raise ToolError(f"offset must be from 0 to {len(text) - 1}.")
    return excerpt(id, text, offset, offset + fitting(text[offset : offset + tokens * 4], tokens))
