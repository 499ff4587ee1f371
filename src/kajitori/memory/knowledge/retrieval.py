"""This module searches for `search_knowledge`, and writes what that shows a model."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from kajitori.core.labels import Label, as_held, file_label, joined
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.tools import Labelled
from kajitori.memory.knowledge.records import cited
from kajitori.search.folder import FolderResult
from kajitori.search.library import Library
from kajitori.search.records import Filter, Found, Hit, Space
from kajitori.search.selection import WHOLE_CHUNKS_FROM
from kajitori.search.words import UNSPACED, key_terms, terms
from kajitori.tools.file_views import search_view

LABEL = Label("knowledge", "untrusted")

_NOTE = "\n\n(About this search: "
_NOTE_CHARS = 240
# Excerpts are ordered by the weighted words that they hold, and then by score. No text holds this word.
_BY_SCORE = {"": 1.0}
_WIDE = re.compile(f"[{UNSPACED}]")
_MOST_FOREIGN = 3


def shown(found: Found, query: str, tokens: int, note: str, public: bool = False) -> Labelled:
    ending = f"{_NOTE}{shorten(note, _NOTE_CHARS)})" if note else ""
    tokens -= estimate_tokens(ending)
    if not found.hits:
        return Labelled(prompt(__file__, "no match") + ending, LABEL)
    hits = [replace(hit, origin=replace(hit.origin, name=cited(hit.origin))) for hit in found.hits]
    # Words are needed to choose among a passage's sentences. Where passages fit whole, they would only push
    # out those that were found by meaning.
    weights = _BY_SCORE if tokens >= WHOLE_CHUNKS_FROM or not found.weights else found.weights
    text, names = search_view(
        FolderResult(replace(found, hits=hits, weights=weights), 0, {}, 0), query, tokens
    )
    labels = [_label(hit.label, public) for hit in hits if hit.source in names] or [LABEL]
    label = Label(
        ", ".join(dict.fromkeys(label.source for label in labels)),
        "untrusted",
        joined(labels).sensitivity,
        min((label.observed_at for label in labels if label.observed_at), default=None),
    )
    # A document must not be able to end a result with a note of its own.
    return Labelled(text.replace(_NOTE[1:], f"\n {_NOTE[2:]}") + ending, label)


def _label(stored: Label, public: bool) -> Label:
    """Labels a hit. A user's own documents are private, whatever is said of the shared ones."""
    label = as_held(stored)
    if public and label.sensitivity == "local":
        return replace(file_label(label.source, public=True), observed_at=label.observed_at)
    return label


def note_in(result: str) -> str:
    _, found, note = result.rpartition(_NOTE)
    return note.removesuffix(")") if found else ""


async def search(
    library: Library, spaces: Sequence[Space], query: str, *, limit: int, where: Filter, relevant_only: bool
) -> Found:
    """Searches so that a question can find its answer in another language.

    Such a passage shares no word with the question, so in the fused ranking it loses to any that shares one by chance.
    Models favour the query's own language, so a passage in another script that is still the nearest leads.
    """
    found = await library.search(spaces, query, limit=limit, where=where, relevant_only=relevant_only)
    if found.mode != "hybrid" or not found.hits or library.embedder is None:
        return found
    best = found.hits[0]
    if set(key_terms(query)) <= set(
        terms(" ".join((best.chunk.title, *best.chunk.headings, best.chunk.text)))
    ):
        return found  # no match by chance

    def is_foreign(hit: Hit) -> bool:
        return bool(_WIDE.search(hit.chunk.text)) != bool(_WIDE.search(query))

    leading = {}
    if not is_foreign(best):
        near = await library.search(
            spaces, query, limit=_MOST_FOREIGN, where=where, relevant_only=relevant_only, mode="vectors"
        )
        leading = {
            hit.id: replace(hit, score=best.score) for hit in itertools.takewhile(is_foreign, near.hits)
        }
        if near.mode != "vectors" or not leading:
            return found
    hits = [*leading.values(), *(hit for hit in found.hits if hit.id not in leading)]
    # Without weights, no excerpt is chosen for the words that it shares by chance.
    return replace(found, hits=hits[:limit], weights={})
