"""This module defines the report as data, which is also its JSON, and as Markdown and HTML."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from kajitori.apps.rendering import render
from kajitori.language import Language

Confidence = Literal["high", "medium", "low"]


class Claim(BaseModel):
    """A Claim is one statement with its evidence.

    `quote` is in the source's own spelling. An unverified claim has no quote and no source.
    """

    text: str
    status: Literal["verified", "repaired", "unverified"]
    quote: str = ""
    source: int | None = None
    location: str = ""
    place: str = ""

    @property
    def is_supported(self) -> bool:
        return self.status != "unverified"


class SubAnswer(BaseModel):
    question: str
    summary: str
    confidence: Confidence = "low"
    sources: list[int] = []
    claims: list[Claim] = []
    leads: list[str] = []
    contradictions: list[str] = []

    @property
    def summary_repeats_claims(self) -> bool:
        return any(claim.is_supported and self.summary.startswith(claim.text) for claim in self.claims)


class Statement(BaseModel):
    """A Statement is a line of the summary or the conclusions, with the sources of the claims behind it."""

    text: str
    sources: list[int] = []
    verified: bool = True


class Source(BaseModel):
    """A Source is one document that a report cites. `location` is a URL, or a path in the folder."""

    number: int
    location: str
    title: str
    fetched_at: datetime

    @property
    def is_web(self) -> bool:
        return self.location.startswith(("http://", "https://"))


class PastReport(BaseModel):
    run: str
    question: str
    date: str


class Report(BaseModel):
    """A Report holds what research found, with its citations.

    `sources` are those cited. `problems` name what could not be searched or read.
    """

    version: Literal[1] = 1
    question: str
    language: Language
    run: str
    created_at: datetime
    summary: list[Statement]
    findings: list[SubAnswer]
    contradictions: list[Statement]
    open_questions: list[str]
    conclusions: list[Statement]
    sources: list[Source]
    sources_read: int
    problems: list[str]
    earlier: list[PastReport]

    @property
    def claims(self) -> list[Claim]:
        return [claim for finding in self.findings for claim in finding.claims]

    def to_markdown(self) -> str:
        return render(__file__, "report.md", self.language, report=self, tally=self._tally())

    def to_html(self) -> str:
        return render(__file__, "report.html", self.language, report=self, tally=self._tally())

    def _tally(self) -> dict[str, int]:
        statuses = [claim.status for claim in self.claims]
        return {status: statuses.count(status) for status in ("verified", "repaired", "unverified")}
