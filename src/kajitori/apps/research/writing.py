"""This module writes the report from checked claims alone, numbers its sources, and checks each of its sentences."""

from __future__ import annotations

from pydantic import BaseModel, Field

from kajitori.apps.research import quotes
from kajitori.apps.research.brief import Brief, at_most, untrusted
from kajitori.apps.research.citations import cleaned
from kajitori.apps.research.report import Claim, PastReport, Report, Source, Statement, SubAnswer
from kajitori.apps.research.retrieval import Reader
from kajitori.text import shorten

_FEWEST_LINES, _MOST_LINES = 3, 5
_MOST_ITEMS = 12
_MOST_PROBLEMS = 40
_MOST_SHORT_CLAIMS = 6


class Line(BaseModel):
    text: str
    claims: list[int]


class Draft(BaseModel):
    summary: list[Line]
    contradictions: list[Line] = []
    open_questions: list[str] = []
    conclusions: list[Line] = Field(min_length=1)


class ShortDraft(BaseModel):
    claims: list[int] = Field(min_length=1, max_length=3)
    answer: str = at_most(400)


async def write(brief: Brief, findings: list[SubAnswer], reader: Reader) -> Report:
    sources = _number_sources(findings, reader)
    claims = [claim for finding in findings for claim in finding.claims if claim.is_supported]
    problems = sorted(set(reader.problems))
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [brief.say("more problems", count=len(problems) - _MOST_PROBLEMS)]
    report = Report(
        question=brief.question,
        language=brief.language,
        run=brief.run.id,
        created_at=brief.run.created_at,
        summary=[Statement(text=brief.say("nothing found", count=len(reader.readings)))],
        findings=findings,
        contradictions=[],
        open_questions=[finding.question for finding in findings if not finding.sources],
        conclusions=[Statement(text=brief.say("no conclusion"))],
        sources=sources,
        sources_read=len(reader.readings),
        problems=problems,
        earlier=[PastReport(run=each.run, question=each.question, date=each.date) for each in brief.earlier],
    )
    if not claims:
        advice = [brief.say("see problems" if problems else "no problems"), brief.say("try other sources")]
        report.summary += [Statement(text=text) for text in advice]
        return report

    # A small model is given each quotation once, and only the first few.
    distinct = list({claim.quote: claim for claim in claims[::-1]}.values())[::-1]
    claims = sorted(distinct, key=claims.index)[:_MOST_SHORT_CLAIMS] if brief.run.profile.small else claims
    draft = await _draft(brief, findings, claims)

    def statements(lines: list[Line]) -> list[Statement]:
        made = (_statement(brief, line, claims) for line in lines[:_MOST_ITEMS])
        return [statement for statement in made if statement.text]

    evidence = _evidence(brief, claims)
    asked = [cleaned(text, evidence, brief.say)[0] for text in draft.open_questions[:_MOST_ITEMS]]
    conflicts = dict.fromkeys(text for finding in findings for text in finding.contradictions)
    noted = [Statement(text=text, verified=False) for text in conflicts]
    report.summary = _filled(brief, statements(draft.summary), claims, report)
    report.contradictions = statements(draft.contradictions) or noted
    report.open_questions = list(dict.fromkeys([*filter(None, asked), *report.open_questions]))
    report.conclusions = statements(draft.conclusions) or report.summary[:1]
    return report


def _number_sources(findings: list[SubAnswer], reader: Reader) -> list[Source]:
    """Numbers the sources in the order in which they are first cited, and writes the numbers into the findings."""
    sources: dict[str, Source] = {}
    for finding in findings:
        for claim in finding.claims:
            if claim.location and claim.location not in sources:
                read, number = reader.readings[claim.location], len(sources) + 1
                sources[read.location] = Source(
                    number=number, location=read.location, title=read.title, fetched_at=read.fetched_at
                )
            claim.source = sources[claim.location].number if claim.location else None
        finding.sources = sorted({claim.source for claim in finding.claims if claim.source})
    return list(sources.values())


async def _draft(brief: Brief, findings: list[SubAnswer], claims: list[Claim]) -> Draft:
    if brief.run.profile.small:
        listing = "\n".join(f"[{number}] {claim.text}" for number, claim in enumerate(claims, 1))
        short = await brief.ask("writer", "write", ShortDraft, [untrusted("findings", listing)])
        line = Line(text=short.answer, claims=short.claims)
        return Draft(summary=[line], conclusions=[line])
    lines = []
    for finding in findings:
        lines.append(f"\nQ: {finding.question} ({finding.confidence} confidence)")
        lines += [
            f'[{claims.index(claim) + 1}] {claim.text} ({claim.location}: "{shorten(claim.quote, 400)}")'
            for claim in finding.claims
            if claim.is_supported
        ]
        lines += [f"Conflict: {text}" for text in finding.contradictions]
        lines += [f"Lead: {text}" for text in finding.leads]
    material = [*brief.context(), untrusted("findings", "\n".join(lines).strip())]
    return await brief.ask("writer", "write", Draft, material)


def _statement(brief: Brief, line: Line, claims: list[Claim]) -> Statement:
    """Makes a statement, which is verified if it names real claims and has no number or URL that they lack."""
    cited = [claims[number - 1] for number in line.claims if 1 <= number <= len(claims)]
    text, is_clean = cleaned(line.text, _evidence(brief, claims), brief.say)
    for claim in claims if cited else ():  # a number may be from a claim that it forgot to name
        if (quotes.figures(text) - quotes.figures(_evidence(brief, cited))) & quotes.figures(claim.text):
            cited.append(claim)
    if cited and is_clean and quotes.has_figures(text, _evidence(brief, cited)):
        return Statement(text=text, sources=sorted({claim.source for claim in cited if claim.source}))
    return Statement(text=text, verified=False)


def _evidence(brief: Brief, claims: list[Claim]) -> str:
    return "\n".join([brief.question, *(f"{each.text}\n{each.quote}\n{each.location}" for each in claims)])


def _filled(brief: Brief, lines: list[Statement], claims: list[Claim], report: Report) -> list[Statement]:
    """Returns three to five lines. Too few are made up with checked claims, and then with what the report rests on."""
    if len(lines) >= _FEWEST_LINES:
        return lines[:_MOST_LINES]
    spare = [Statement(text=claim.text, sources=[claim.source or 0]) for claim in claims]
    quoted = brief.say("quoted", words=shorten(claims[0].quote, 300))
    spare.append(Statement(text=quoted, sources=spare[0].sources))
    for statement in spare:
        if len(lines) < _FEWEST_LINES - 1 and all(statement.text not in line.text for line in lines):
            lines.append(statement)
    answered = sum(bool(finding.sources) for finding in report.findings)
    basis = brief.say("basis", answered=answered, asked=len(report.findings), sources=len(report.sources))
    return [*lines, Statement(text=basis)]
