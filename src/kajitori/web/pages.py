"""This module cuts a page's main text into passages, and chooses those that bear on a query."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass

from kajitori.core.errors import ToolError
from kajitori.sandbox.fetch import Fetched
from kajitori.search.chunks import Chunk
from kajitori.search.selection import Excerpt, search_among, selected
from kajitori.tools.web_text import chunk_lines_of


@dataclass(frozen=True, slots=True)
class Page:
    """`Page` holds a fetched page's main text.

    Each passage has its `text`, the `headings` above it, and a `place` such as `page 2`.
    """

    url: str
    title: str
    passages: tuple[Chunk, ...]


async def page_of(fetched: Fetched) -> Page:
    """Reads HTML, a PDF or text. Raises `ToolError` for anything else, for an error status and for an empty page."""
    if fetched.status >= 300:
        raise ToolError(f"{fetched.url} answered {fetched.status}.")
    if fetched.cut and fetched.body.startswith(b"%PDF-"):
        raise ToolError(f"{fetched.url} is over the limit of {len(fetched.body):,} bytes.")
    lines = await chunk_lines_of(fetched.url, fetched.header("Content-Type") or "", fetched.body)
    rows = [json.loads(line) for line in lines.split("\n") if line]
    if not rows:
        raise ToolError(f"{fetched.url} has no text. It may need JavaScript.")
    passages = tuple(Chunk(text, title, tuple(headings), *rest) for text, title, headings, *rest in rows)
    return Page(fetched.url, passages[-1].title, passages)


def select(pages: Iterable[Page], query: str, tokens: int) -> list[Excerpt]:
    """Returns the passages that best match the query's words, best first, within `tokens`."""
    documents = {page.url: page.passages for page in pages}
    return selected(search_among(documents, query), query, tokens) if documents else []
