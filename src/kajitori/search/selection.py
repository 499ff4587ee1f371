"""This module returns passages chosen for a query, as plain data that a workflow can record and check quotations
against."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kajitori.core.labels import Label
from kajitori.core.text import estimate_tokens
from kajitori.journal.schema import INDEX_TABLES
from kajitori.search import excerpts
from kajitori.search.chunks import Chunk
from kajitori.search.index import Index, Prepared
from kajitori.search.query import Query
from kajitori.search.records import Found, Hit, Source, Space, check_query

_SPACE = Space(None, "given")
_LABEL = Label("given", "untrusted")
WHOLE_CHUNKS_FROM = 2_000
_WEAK = 0.3  # of the best score


@dataclass(frozen=True, slots=True)
class Excerpt:
    """`Excerpt` is the part of a passage that fitted.

    `passage` is as the source has it. `text` is what fitted of it, with `…` where something is left out.
    """

    source: str
    title: str
    headings: tuple[str, ...]
    place: str
    text: str
    passage: str


@dataclass(frozen=True, slots=True)
class Selection:
    """`Selection` holds the excerpts, best first, and the cause for each file that could not be searched."""

    excerpts: list[Excerpt]
    skipped: dict[str, str]


def selected(found: Found, query: str, tokens: int) -> list[Excerpt]:
    def caption(hit: Hit) -> str:
        return " > ".join(hit.chunk.headings[-2:]) or hit.chunk.title

    def excerpt(hit: Hit, text: str) -> Excerpt:
        return Excerpt(hit.source, hit.chunk.title, hit.chunk.headings, hit.chunk.place, text, hit.chunk.text)

    if tokens < WHOLE_CHUNKS_FROM:
        return [excerpt(each.hit, each.text) for each in excerpts.trimmed(found, query, tokens, caption)]
    # The strong hits would do to answer a question. With room to spare, the weaker ones add depth.
    strong = [each.hit for each in excerpts.whole(found, query, tokens, caption)]
    chosen: dict[str, Excerpt] = {}
    for hit in [*strong, *(hit for hit in found.hits if hit.score >= found.hits[0].score * _WEAK)]:
        text = hit.chunk.text
        if text not in chosen and (cost := estimate_tokens(f"{caption(hit)}\n{text}")) <= tokens:
            chosen[text], tokens = excerpt(hit, text), tokens - cost
    return list(chosen.values())


def search_among(documents: Mapping[str, Sequence[Chunk]], query: str) -> Found:
    """Searches by words, in an index that lasts for this search alone."""
    from kajitori.search import (
        chunk_cache,
        ranking,  # they load numpy
    )

    check_query(query)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(INDEX_TABLES)
        index = Index(db)
        for name, chunks in documents.items():
            index.put(_SPACE, Prepared.of(Source(name, _LABEL), list(chunks), ""))
        held, asked = chunk_cache.current(index, _SPACE, None), Query.plain(query)
        ranked = ranking.rank([held], asked, index.postings([held.space], asked.terms), excerpts.CANDIDATES)
        hits = sorted(index.hits(ranked.scores), key=lambda hit: (-hit.score, hit.source, hit.id))
    return Found(hits, ranked.weights)
