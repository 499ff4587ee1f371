"""This module holds the settings of every agent's context engine, and the tool that reads what it has left out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from kajitori.context.parts import READ_RESULT, as_text, excerpt
from kajitori.context.projection import Projection
from kajitori.core.capability import Capability
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.model import Model, Profile
from kajitori.core.text import fitting
from kajitori.core.threads import in_thread
from kajitori.core.tools import Tool, ToolContext
from kajitori.models import resolve
from kajitori.tools.define import tool


class ContextEngine(Capability):
    """This capability keeps what a model is sent within its window and cheap to resend.

    Pass one in `use=` to replace the default.

    Args:
        window: The tokens of request and reply together, in place of the model's own. Less costs less.
        result_tokens: How much of one tool result is shown, in place of the size that suits the model.
        prune: Whether old results and bulky old arguments become stubs.
        keep_results: How many of the latest results are never pruned.
        model: The model that writes summaries, if not the run's own.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        result_tokens: int | None = None,
        prune: bool = True,
        keep_results: int = 10,
        model: str | Model | None = None,
    ) -> None:
        for name, value, least in (
            ("window", window, 1_000),
            ("result_tokens", result_tokens, 50),
            ("keep_results", keep_results, 1),
        ):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"{name} must be a whole number, {least:,} or more; got {value!r}.")
        self.window, self.result_tokens = window, result_tokens
        self.prune, self.keep_results = prune, keep_results
        self.models = [] if model is None else [resolve(model)]


def own_tools(projection: Projection, profile: Profile, has_tools: bool) -> Sequence[Tool[..., Any]]:
    """Returns the engine's tools, which pass no gate. Their context's `deps` is the projection."""
    # Offering the tool later breaks the cache once. Only a slow model pays more for reading it unneeded.
    return (_read_result,) if projection.has_hidden or (has_tools and not profile.reads_slowly) else ()


@tool(effect="read", name=READ_RESULT, keeps_placeholders=True)
async def _read_result(
    context: ToolContext[Projection], id: str = "", offset: int = 0, query: str = ""
) -> object:
    """Read what was cut, pruned or summarised: by id from an offset, or search it by query, with or without id."""
    projection, tokens = context.deps, context.profile.result_tokens
    text = await projection.whole(id) if id else None
    if not id:
        await projection.recover(everything=True)
    if id and text is None:
        raise ToolError(f"Nothing has the id {id[:80]!r}. Use an id from a note, or only a query.")
    if query.strip():
        return await in_thread(
            _search, _everything(projection) if text is None else {id: text}, query, tokens
        )
    if text is None:
        raise ToolError("Give an id, a query or both.")
    if not 0 <= offset < max(1, len(text)):
        raise ToolError(f"offset must be from 0 to {len(text) - 1}.")
    page = excerpt(id, text, offset, offset + fitting(text[offset : offset + tokens * 4], tokens))
    return [page, *images] if not offset and (images := projection.images.get(id)) else page


def _everything(projection: Projection) -> dict[str, str]:
    """Returns every text but what this tool has found and the summaries: both only repeat the originals."""
    found = {handle: text for handle, text in projection.texts.items() if not text.startswith("<summary_of")}
    for call in projection.calls.values():
        if call.name != READ_RESULT:
            found[call.id] = projection.results.get(call.id, "")
            for name, value in call.arguments.items():
                found[f"{call.id}.{name}"] = as_text(value)
    return {handle: text for handle, text in found.items() if text}


def _search(texts: dict[str, str], query: str, tokens: int) -> str:
    from kajitori.search.passages import best_passages

    handles = list(texts)
    starts = [0, *itertools.accumulate(len(text) + 2 for text in texts.values())]
    lines = []
    for at, passage in best_passages("\n\n".join(texts.values()), query, tokens * 9 // 10):
        index = bisect.bisect_right(starts, at) - 1
        lines.append(f"[id {handles[index]}, offset {at - starts[index]}] {passage}")
    return "\n\n".join(lines) or "Nothing matches."
