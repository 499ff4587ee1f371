"""This module answers questions on an audit. Code picks the findings and documents, and a model explains them."""

from __future__ import annotations

import re

from pydantic import BaseModel

from kajitori import Agent, Budget, Capability, Knowledge, Label, RunContext, UsageError, step, workflow
from kajitori.apps.audit.report import AuditReport, Finding
from kajitori.apps.audit.rules import rank
from kajitori.apps.audit.tools import confined_tools
from kajitori.apps.rendering import render
from kajitori.language import Language, language_of
from kajitori.text import fitting, prompt, shorten

MAX_QUESTION_CHARS = 1_500
_ROOM = {True: (300, 300), False: (6_000, 3_000)}  # tokens of findings and of documents, by `profile.small`
# Escaped list markers and citations, which read better as they were. `[1](...)` would be a link.
_HARMLESS = re.compile(r"^\\- |^\d+\\\. |\\\[\d+\\\](?![(:])", re.MULTILINE)
_COMMON_WORDS = {"the", "and", "not", "with", "for"}
_CITATION = re.compile(r"(?<![A-Za-z_])\[(\d{1,2})\]")


class Source(BaseModel):
    name: str
    place: str
    text: str


class Answer(BaseModel):
    """An Answer replies to a question on an audit, and names its sources."""

    language: Language
    question: str
    text: str
    sources: list[Source]
    """The passages that the model was given. `[1]` in the text is the first."""

    def to_markdown(self) -> str:
        # A model may repeat what a site wrote, so its prose is escaped. Fenced code is kept as code.
        pieces = re.split(r"^ *```.*\n?", self.text, flags=re.MULTILINE)
        pieces[::2] = [prose.replace("**", "").replace("`", "") for prose in pieces[::2]]
        text = render(__file__, "answer.md", self.language, pieces=pieces, sources=self.sources)
        return _HARMLESS.sub(lambda escaped: escaped[0].replace("\\", ""), text)


@workflow
async def ask_audit(
    report: AuditReport, question: str, language: Language | None = None, collection: str = "default"
) -> Answer:
    """Answer a question on an audit, from its findings and the documents of a knowledge collection."""
    check_question(question)
    language = language or language_of(question)
    findings = _by_relevance(report, question)
    topics = [f"{finding.id.replace('-', ' ')} {finding.cwe[-1]}" for _, finding in findings[:1]]
    sources = await step(search_knowledge, [question, *topics], collection, effect="read")
    request = prompt(__file__, f"ask {language}", question=question)
    adviser = Agent(
        "adviser",
        instructions=prompt(__file__, "adviser"),
        tools=confined_tools([site.url for site in report.sites if site.source == "fetched"]),
        use=[_Briefing(_describe(report, findings), sources, request)],
        budget=Budget(steps=8),
    )
    text = (await adviser.run(question)).output
    text = _CITATION.sub(lambda cited: cited[0] if 0 < int(cited[1]) <= len(sources) else "", text)
    return Answer(language=language, question=question, text=text, sources=sources)


def check_question(question: str) -> None:
    if not 0 < len(question.strip()) <= MAX_QUESTION_CHARS:
        raise UsageError(f"A question has 1 to {MAX_QUESTION_CHARS:,} characters.")


async def search_knowledge(queries: list[str], collection: str) -> list[Source]:
    knowledge = Knowledge(collection)
    if not (await knowledge.list(shared=True) or await knowledge.list()):
        return []
    found = [passage for query in queries for passage in await knowledge.search(query[:2_000], limit=2)]
    unique = {(each.name, each.place): each.text for each in found}
    return [Source(name=name, place=place, text=text) for (name, place), text in unique.items()][:3]


class _Briefing(Capability):
    """This capability gives the model as much of the audit and the documents as it can read."""

    def __init__(self, audit: str, sources: list[Source], request: str) -> None:
        self._audit, self._sources, self._request = audit, sources, request

    async def before_run(self, ctx: RunContext) -> None:
        for_findings, for_documents = _ROOM[ctx.profile.small]
        parts = [self._audit[: fitting(self._audit, for_findings)]]
        for number, source in enumerate(self._sources, 1):
            size = fitting(source.text, for_documents // len(self._sources))
            parts.append(f"[{number}] {source.name}\n{source.text[:size]}")
        ctx.add("\n\n".join(parts), reason="audit", label=Label("audit", trust="untrusted"))
        ctx.add(self._request, reason="question")


def _by_relevance(report: AuditReport, question: str) -> list[tuple[str, Finding]]:
    """Returns each finding with its site's URL: those sharing most words with the question first, then the worst."""
    words = set(re.findall(r"[a-z0-9]{3,}|[ァ-ー]{3,}", question.lower())) - _COMMON_WORDS

    def order(pair: tuple[str, Finding]) -> tuple[int, int]:
        finding = pair[1]
        about = f"{finding.id} {finding.title} {finding.cwe[-1]} {finding.evidence.partition(':')[0]}".lower()
        return -len(words & set(re.findall(r"[a-z0-9]+|[ァ-ー]+", about))), rank(finding.severity)

    return sorted(((site.url, finding) for site in report.sites for finding in site.findings), key=order)


def _describe(report: AuditReport, findings: list[tuple[str, Finding]]) -> str:
    lines = [prompt(__file__, "audit of", day=report.created_at.date())]
    lines += [f"{site.url}: {site.problem}" for site in report.sites if site.problem]
    for site in report.sites:
        if site.changes and (site.changes.fixed or site.changes.new):
            lines.append(f"{site.url}: {site.changes.model_dump_json(include={'fixed', 'new'})}")
    for at, (url, finding) in enumerate(findings):
        state = "OK" if finding.passed else "waived" if finding.is_waived else finding.severity
        lines.append(f"- {url} {finding.id} ({state}, {finding.cwe[-1]}): {finding.title}")
        lines.append(f"  {shorten(finding.evidence, 300)}")
        if at == 0 and not finding.passed:
            lines.append(f"  {finding.risk} {finding.recommendation}")
    return "\n".join(lines)
