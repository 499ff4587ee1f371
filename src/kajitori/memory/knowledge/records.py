"""This module defines what `Knowledge` returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kajitori.core.errors import KajitoriError
from kajitori.core.labels import Label, as_held
from kajitori.search.records import Hit, Source

# Ours, among the keys of a source's metadata.
NAME, ROOT = "kajitori.name", "kajitori.root"


@dataclass(frozen=True, slots=True)
class Document:
    """A document is one indexed file or page.

    `source` is an absolute path or a URL. `name` is how it is cited: its path from the folder added.
    """

    source: str
    name: str
    passages: int
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Passage:
    """A passage is one hit in a document.

    `place` is like `lines 3-9` or `page 2`. A `score` compares only with those of the same search.
    """

    source: str
    name: str
    place: str
    headings: tuple[str, ...]
    text: str
    score: float
    user: str | None
    label: Label
    metadata: dict[str, Any]

    @classmethod
    def of(cls, hit: Hit) -> Passage:
        chunk, origin = hit.chunk, hit.origin
        return cls(
            source=origin.name,
            name=cited(origin),
            place=chunk.place,
            headings=tuple(filter(None, (chunk.title, *chunk.headings))),
            text=chunk.text,
            score=hit.score,
            user=hit.space.user,
            label=as_held(origin.label),
            metadata=own_metadata(origin),
        )


class Passages(list[Passage]):
    """This holds the hits of a search, best first.

    `note` says why the search was less than it could be, as when it ran on words alone.
    """

    def __init__(self, passages: Iterable[Passage] = (), note: str = "") -> None:
        super().__init__(passages)
        self.note = note


@dataclass(slots=True)
class Added:
    """This says what became of each source.

    `skipped` has the cause for what a folder holds and cannot be read, and `failed` that for what was asked
    for by name. `pending` passages have no vector, and `note` says why.
    """

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    pending: int = 0
    note: str = ""


class NotAdded(KajitoriError):
    """Something that was asked for by name could not be read. The rest was added, as `report` says."""

    def __init__(self, report: Added) -> None:
        super().__init__("\n".join(f"{source} {cause}." for source, cause in report.failed.items()))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Added]]:
        return type(self), (self.report,)


def cited(source: Source) -> str:
    return str(source.metadata.get(NAME, source.name))


def own_metadata(source: Source) -> dict[str, Any]:
    return {key: value for key, value in source.metadata.items() if key not in (NAME, ROOT)}
