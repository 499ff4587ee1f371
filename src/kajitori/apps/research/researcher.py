"""A researcher takes one sub-question and the passages chosen for it, and gives claims that code has checked."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, Field

from kajitori import Labelled, NoOutput, RunFailed
from kajitori.apps.research import quotes
from kajitori.apps.research.brief import Brief, at_most, untrusted
from kajitori.apps.research.citations import Cited, checked, cleaned
from kajitori.apps.research.report import Claim, Confidence, SubAnswer
from kajitori.apps.research.retrieval import Assignment, SourceTexts
from kajitori.text import shorten
from kajitori.web import Excerpt

SHORTEST_SUMMARY, LONGEST_SUMMARY = 200, 400
_MOST_CLAIMS = 12
_MOST_NOTES = 5
_SENTENCE_END = re.compile(r"[。！？]|[.!?](?= )")
_CAPTION = re.compile(r"^(?=\[\d)", re.MULTILINE)


class Notes(BaseModel):
    claims: list[Cited]
    summary: str = ""
    confidence: Annotated[Confidence, BeforeValidator(lambda word: str(word).lower())]
    leads: list[str] = []
    contradictions: list[str] = []


class ShortCited(BaseModel):
    passage: int
    quote: str = at_most(400)
    answer: str = at_most(240)


class ShortNotes(BaseModel):
    """A small model writes six tokens a second, so its summary is put together by code."""

    evidence: list[ShortCited] = Field(max_length=2)
    confidence: Confidence


class Corrections(BaseModel):
    claims: list[Cited]


@dataclass(frozen=True)
class Failure:
    finding: SubAnswer
    problem: str
    error: Exception


async def investigate(brief: Brief, readings: SourceTexts, assignment: Assignment) -> SubAnswer | Failure:
    question, shown, say = assignment.question, assignment.excerpts, brief.say
    if not shown:
        return SubAnswer(question=question, summary=say("nothing here"))
    try:
        notes = await _read(brief, assignment)
    except (RunFailed, NoOutput) as error:
        problem = say("researcher failed", question=question, cause=shorten(str(error), 300))
        return Failure(SubAnswer(question=question, summary=say("not looked into")), problem, error)

    given = [cited for cited in notes.claims if cited.claim.strip()][:_MOST_CLAIMS]
    claims = [checked(cited, shown, readings, brief.question, say) for cited in given]
    if not brief.worker.small:
        claims = await _corrected(brief, assignment, readings, given, claims)
    claims = list({(claim.text, claim.quote): claim for claim in claims if claim.text}.values())
    evidence = "\n".join([brief.question, *(f"{each.source}\n{each.passage}" for each in shown)])

    def tidy(texts: list[str]) -> list[str]:
        return [line for text in texts[:_MOST_NOTES] if (line := cleaned(text, evidence, say)[0])]

    return SubAnswer(
        question=question,
        summary=_summary(brief, notes.summary, claims, evidence),
        confidence=_bounded(notes.confidence, claims),
        claims=claims,
        leads=tidy(notes.leads),
        contradictions=tidy(notes.contradictions),
    )


def combined(of_places: Iterable[list[SubAnswer]]) -> list[SubAnswer]:
    """Returns one finding for each sub-question, though it was looked into in several places."""
    alike: dict[str, list[SubAnswer]] = {}
    for finding in itertools.chain(*of_places):
        alike.setdefault(finding.question, []).append(finding)
    return [_as_one(each) if each[1:] else each[0] for each in alike.values()]


def _as_one(findings: list[SubAnswer]) -> SubAnswer:
    claims = [claim for finding in findings for claim in finding.claims]
    founded = [finding for finding in findings if any(claim.is_supported for claim in finding.claims)]
    best = max(
        founded or findings,
        key=lambda each: (get_args(Confidence)[::-1].index(each.confidence), len(each.claims)),
    )
    return SubAnswer(
        question=best.question,
        summary=_cut(" ".join(dict.fromkeys(finding.summary for finding in (best, *founded)))),
        confidence=_bounded(best.confidence, claims),
        claims=claims,
        leads=[text for finding in findings for text in finding.leads],
        contradictions=[text for finding in findings for text in finding.contradictions],
    )


async def _read(brief: Brief, assignment: Assignment) -> Notes:
    material, task = [_numbered(brief, assignment.excerpts)], assignment.question
    if not brief.worker.small:
        return await brief.ask("researcher", "read", Notes, material, task=task)
    short = await brief.ask("researcher", "read", ShortNotes, material, task=task)
    claims = [Cited(passage=each.passage, quote=each.quote, claim=each.answer) for each in short.evidence]
    return Notes(claims=claims, confidence=short.confidence)


async def _corrected(
    brief: Brief, assignment: Assignment, readings: SourceTexts, given: list[Cited], claims: list[Claim]
) -> list[Claim]:
    """Makes one more call for the claims that failed. Those that fail again stay, marked."""
    failed = [at for at, claim in enumerate(claims) if not claim.is_supported]
    if not failed:
        return claims
    listing = untrusted("findings", "\n".join(given[at].model_dump_json() for at in failed))
    material = [_numbered(brief, assignment.excerpts), listing]
    try:
        answer = await brief.ask("researcher", "correct", Corrections, material)
    except (RunFailed, NoOutput):
        return claims
    mended = list(claims)
    for at, cited in zip(failed, answer.claims, strict=False):
        again = checked(cited, assignment.excerpts, readings, brief.question, brief.say)
        if again.is_supported:
            mended[at] = again.model_copy(update={"status": "repaired"})
    return mended


def _numbered(brief: Brief, excerpts: list[Excerpt]) -> Labelled:
    def caption(each: Excerpt) -> str:
        if brief.worker.small:
            return " > ".join(each.headings[-2:]) or each.title
        return f"{each.source} | {' > '.join(filter(None, [each.title, *each.headings]))}"

    # A line of a source that reads as a caption is indented, so that it cannot pass for another source.
    blocks = (
        f"[{number}] {shorten(caption(each), 500)}\n{_CAPTION.sub(' ', each.text)}"
        for number, each in enumerate(excerpts, 1)
    )
    return untrusted("sources", "\n\n".join(blocks))


def _summary(brief: Brief, written: str, claims: list[Claim], evidence: str) -> str:
    """Returns the model's summary if it and its claims passed every check, filled up from checked claims if short."""
    supported = [claim for claim in claims if claim.is_supported]
    if not supported:
        return brief.say("nothing verified" if claims else "nothing here")
    text, is_clean = cleaned(written, evidence, brief.say)
    if not (is_clean and len(supported) == len(claims) and quotes.has_figures(text, evidence)):
        text = ""
    quoted = [brief.say("quoted", words=shorten(claim.quote, LONGEST_SUMMARY)) for claim in supported]
    for addition in [*(claim.text for claim in supported), *quoted]:
        if len(text) < SHORTEST_SUMMARY and addition not in text:
            text = f"{text} {addition}".strip()
    return _cut(text)


def _cut(text: str) -> str:
    if len(text) <= LONGEST_SUMMARY:
        return text
    ends = [end.end() for end in _SENTENCE_END.finditer(text, SHORTEST_SUMMARY, LONGEST_SUMMARY)]
    return text[: ends[-1]] if ends else shorten(text, LONGEST_SUMMARY)


def _bounded(confidence: Confidence, claims: list[Claim]) -> Confidence:
    """Limits the model's confidence in its sources: high also takes two of them, and no claim that failed."""
    supported = [claim for claim in claims if claim.is_supported]
    if len(supported) * 2 < len(claims) or not supported:
        return "low"
    is_solid = len({claim.location for claim in supported}) > 1 and len(supported) == len(claims)
    return "medium" if confidence == "high" and not is_solid else confidence
