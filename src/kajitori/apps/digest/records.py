"""This module defines what the archive holds: a digest, how it was made, and what became of sending it."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from kajitori import Usage
from kajitori.apps.digest.items import Item
from kajitori.apps.rendering import render
from kajitori.language import Language, Words

VERSION = 1
ID_FORMAT = "%Y%m%dT%H%M%SZ"


def digest_id(slot: datetime) -> str:
    """Returns a slot's id in UTC, so that ids sort by time and the repeated hour of autumn has two."""
    return slot.astimezone(UTC).strftime(ID_FORMAT)


class Story(Item, frozen=True):
    """A Story is an article, with the others that tell the same story."""

    also: list[Item] = Field(default_factory=list)


class Pick(Story, frozen=True):
    """A Pick is a story that the model chose. Only these three fields are the model's."""

    category: str
    score: int
    summary: str


class SourceReport(BaseModel, frozen=True):
    """A SourceReport says how reading a source went.

    Recipients may see this, so `location` is a URL without its query, or a file's name alone.
    """

    name: str
    location: str
    items: int = 0
    error: str | None = None


class Digest(BaseModel, frozen=True):
    """A Digest holds the picks of one slot. `left_out` counts the new articles for which the model had no room."""

    id: str
    slot: datetime
    language: Language
    picks: list[Pick]
    sources: list[SourceReport]
    considered: int
    left_out: int

    @property
    def title(self) -> str:
        return Words(__file__, self.language)("title", time=f"{self.slot:%Y-%m-%d %H:%M}")

    @property
    def failures(self) -> list[SourceReport]:
        """Returns the sources that could not be read."""
        return [source for source in self.sources if source.error]

    @property
    def footnote(self) -> str:
        say = Words(__file__, self.language)
        if not self.considered:
            return say("nothing_new")
        read = len(self.sources) - len(self.failures)
        note = say("chosen", picks=len(self.picks), considered=self.considered, sources=read)
        return note + (say("left_out", count=self.left_out) if self.left_out else "")

    def by_category(self) -> dict[str, list[Pick]]:
        """Groups the picks by category. The category with the best pick comes first."""
        groups: dict[str, list[Pick]] = {}
        for pick in self.picks:
            groups.setdefault(pick.category, []).append(pick)
        return groups

    def byline(self, pick: Pick) -> str:
        """Returns the sources and the day of a pick."""
        day = f"{pick.date.astimezone(self.slot.tzinfo):%Y-%m-%d}" if pick.date else ""
        sources = ", ".join(dict.fromkeys(item.source for item in (pick, *pick.also)))
        return " / ".join(filter(None, [sources, day]))

    def to_text(self) -> str:
        return render(__file__, "digest.txt", self.language, digest=self)

    def to_markdown(self) -> str:
        return render(__file__, "digest.md", self.language, digest=self)

    def to_html(self) -> str:
        return render(__file__, "digest.html", self.language, digest=self)


class Record(BaseModel, frozen=True):
    """A Record is a digest with all that the model was given and said. In `prompt`, `candidates` count from 1."""

    version: int = VERSION
    digest: Digest
    interests: list[str]
    categories: list[str]
    candidates: list[Story]
    instructions: str = ""
    prompt: str = ""
    answer: dict[str, Any] | None = None
    model: str | None = None
    usage: Usage = Usage()


class Delivery(BaseModel, frozen=True):
    """A Delivery is one try at one destination. `is_new` tells a try that was made just now from one that was found."""

    destination: str
    status: Literal["sent", "failed", "unknown"]
    attempt: int
    time: datetime
    detail: str = ""
    is_new: bool = False


class Outcome(BaseModel, frozen=True):
    """An Outcome holds a digest and its deliveries. `is_new` is False if the archive had this slot's digest already."""

    digest: Digest
    is_new: bool
    deliveries: list[Delivery] = []

    @property
    def problems(self) -> list[str]:
        """Returns a line for each destination that may not have the digest, saying what to do."""
        say = Words(__file__, self.digest.language)
        return [
            say(each.status, destination=each.destination, detail=each.detail, id=self.digest.id)
            for each in self.deliveries
            if each.status != "sent"
        ]

    def to_markdown(self) -> str:
        return self.digest.to_markdown() + render(__file__, "problems.md", "en", problems=self.problems)
