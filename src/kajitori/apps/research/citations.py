"""This module checks what a model wrote against what the run has read, and repairs what can be."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter

from kajitori import runs
from kajitori.apps.research import quotes
from kajitori.apps.research.past import report_of
from kajitori.apps.research.report import Claim, Report
from kajitori.apps.research.retrieval import FolderSearched, PageRead, SourceTexts
from kajitori.language import Words
from kajitori.text import shorten
from kajitori.web import Excerpt

MAX_TEXT_CHARS = 2_000
_URL = re.compile(
    r"(?:(?:https?|ftp|file)://|www\.)[^\s<>\"'()\[\]\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef]+", re.IGNORECASE
)
_MARK = re.compile(
    r" ?[\[［【]\^?(?:(?i:source|claim|passage|ref\.?) ?|出典)?\d{1,4}(?: ?[,、–-] ?\d{1,4}){0,20}[\]］】]"
)
_READS: dict[str, type[PageRead | FolderSearched]] = {"read_page": PageRead, "search_folder": FolderSearched}


class Cited(BaseModel):
    """A claim as a model gives it. It names a passage by number, so it has no URL to invent."""

    passage: int
    quote: str
    claim: str


def checked(cited: Cited, shown: list[Excerpt], readings: SourceTexts, asked: str, say: Words) -> Claim:
    """Returns a claim, which is supported only if its quote is in a source, with its numbers and URLs beside it."""
    named = shown[cited.passage - 1] if 1 <= cited.passage <= len(shown) else None
    for location, passage, words, is_as_given in _candidates(cited, named, shown, readings):
        headings = [text for each in shown if each.passage == passage for text in each.headings]
        evidence = "\n".join([passage, *headings, readings[location].title, location, asked])
        text, is_clean = cleaned(cited.claim, evidence, say)
        if text and is_clean and quotes.is_substantial(words) and quotes.has_figures(text, evidence):
            is_beside = not quotes.has_figures(text, f"{words}\n{asked}")
            if is_beside and (better := quotes.sentence_with_figures(text, passage)):
                words, is_as_given = better, False  # it quoted the line before the one with the number
            return Claim(
                text=text,
                status="verified" if is_as_given and named and location == named.source else "repaired",
                quote=words.strip(),
                location=location,
                place=readings[location].passages[passage],
            )
    return Claim(text=cleaned(cited.claim, "", say)[0], status="unverified")


def cleaned(text: str, evidence: str, say: Words) -> tuple[str, bool]:
    """Returns the text without marks such as [7], which code alone may write, and with only the URLs that the evidence
    has.

    The second value is False if a URL was taken out.
    """
    text = shorten(text, MAX_TEXT_CHARS)
    known = {_without_end_punctuation(url) for url in _URL.findall(evidence)} if _URL.search(text) else set()

    def mark(match: re.Match[str]) -> str:
        before = text[max(match.start() - 3, 0) : match.start()]
        is_code = match[0][0] == "[" and before[-1:].isalnum() and before + match[0] in evidence  # argv[1]
        return match[0] if is_code else ""

    while (unmarked := _MARK.sub(mark, text)) != text:  # [[1]7] leaves [7]
        text = unmarked
    linked = _URL.sub(
        lambda url: url[0] if _without_end_punctuation(url[0]) in known else say("link removed"), text
    )
    return linked.strip(), linked == text


def _without_end_punctuation(url: str) -> str:
    return url.rstrip(".,;:!?/`")


def _candidates(
    cited: Cited, named: Excerpt | None, shown: list[Excerpt], readings: SourceTexts
) -> Iterator[tuple[str, str, str, bool]]:
    """Yields the quote's possible places, likeliest first: source, passage, real words, and if they are as quoted."""
    quote = cited.quote.strip()
    if len(quote) > quotes.MAX_QUOTE_CHARS:
        return
    seen = [(each.source, each.passage) for each in ([named] if named else []) + shown]
    if not quotes.is_substantial(quote):
        for location, passage in seen:
            if words := quotes.sentence_around(quote, cited.claim, passage):
                yield location, passage, words, False
        return
    rest = [(source, passage) for source in dict(seen) for passage in readings[source].passages]
    for location, passage in dict.fromkeys([*seen, *rest]):
        if words := quotes.find(quote, passage):
            yield location, passage, words, True
    for location, passage in seen:
        if words := quotes.nearest(quote, passage):
            yield location, passage, words, False


@dataclass(frozen=True)
class Citation:
    """A Citation is one quote of a report, checked against its source.

    `problem` is empty if the citation holds. One that only points at a source has no `quote`.
    """

    claim: str
    location: str
    quote: str
    problem: str

    @property
    def is_valid(self) -> bool:
        return not self.problem


async def check_citations(run_id: str, report: Report | None = None) -> list[Citation]:
    """Returns each citation of the run's report, or of a `report` that claims to come from it. No model is called."""
    report = report or report_of(await runs.get(run_id))
    readings = SourceTexts()
    for event in await runs.events(run_id):
        if event.kind == "step.finished" and (kind := _READS.get(runs.step_name(event.step))):
            readings.add(TypeAdapter(kind).validate_python(event.data["result"]))
    locations = {source.number: source.location for source in report.sources}

    def check(claim: str, number: int | None, quote: str | None) -> Citation:
        location, problem = locations.get(number or 0, ""), ""
        if location not in readings:
            problem = "the run did not read this source"
        elif quote is not None and not quotes.is_substantial(quote):
            problem = "the quote is too short or too long"
        elif quote and not any(quotes.find(quote, passage) for passage in readings[location].passages):
            problem = "the quote is not in the source"
        return Citation(claim, location, quote or "", problem)

    statements = [*report.summary, *report.contradictions, *report.conclusions]
    return [
        *(check(claim.text, claim.source, claim.quote) for claim in report.claims if claim.is_supported),
        *(check(each.text, number, None) for each in statements for number in each.sources),
    ]
