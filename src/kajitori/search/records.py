"""This module defines what goes into the search index and what comes out of it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.text import mend
from kajitori.search.chunks import Chunk

MAX_QUERY_CHARS = 2_000

Mode = Literal["hybrid", "words", "vectors"]


class Space(NamedTuple):
    """`Space` is one collection of one user, or of everyone if `user` is None. No space affects another's results."""

    user: str | None
    collection: str


@dataclass(frozen=True, slots=True)
class Source:
    """`Source` is a file, a page or a message. `name` is unique in its space, and `stamp` tells its versions apart.

    Sources of one `sequence` are a conversation, in the order they were added: each is the context of those
    around it. A `time` without a zone is local.
    """

    name: str
    label: Label
    stamp: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    time: datetime | None = None
    sequence: str | None = None
    speaker: str = ""


@dataclass(frozen=True, slots=True)
class Listed:
    """`Listed` is a stored source, and how many chunks it has."""

    source: Source
    chunks: int


@dataclass(frozen=True, slots=True)
class Filter:
    """A `Filter` says which sources count: those that meet every condition given.

    `sources` and `exclude` hold names. A value in `metadata` is a string, a number, a boolean or None, or a
    list of such to choose from. `since` is inclusive and `until` is not; a source with no time meets neither.
    """

    sources: Collection[str] | None = None
    exclude: Collection[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    sequence: str | None = None


@dataclass(frozen=True, slots=True)
class Hit:
    """`Hit` is a chunk that a search found.

    `id` is the chunk's, and is never used again. A `score` compares only with those of the same search.
    """

    id: int
    space: Space
    origin: Source
    chunk: Chunk
    score: float

    @property
    def source(self) -> str:
        return self.origin.name

    @property
    def label(self) -> Label:
        return self.origin.label


@dataclass(frozen=True, slots=True)
class Found:
    """`Found` holds the hits, best first, and how much each term of the query weighs. A term that no chunk has is
    absent.

    `note` tells the user why the search was less than it could be, and is empty if it was not.
    """

    hits: list[Hit]
    weights: dict[str, float]
    mode: Mode = "words"
    note: str = ""


def check_query(query: str) -> None:
    if len(query) > MAX_QUERY_CHARS:
        raise UsageError(f"A query may have {MAX_QUERY_CHARS:,} characters at most. Use a few key words.")


def as_json(data: Any) -> str:
    """Returns JSON as the index stores it."""
    return mend(json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
