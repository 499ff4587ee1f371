"""This module finds past reports: the one that a question follows, and those of the user's that bear on it."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, cast

from kajitori import CurrentRun, Label, Labelled, Run, UsageError, memory, runs, step
from kajitori.apps.research.brief import Earlier
from kajitori.apps.research.report import Report

_THREAD = "research reports"  # keeps the user's chats, which may be private, out of search queries
_MOST_RECALLED = 3
_TURNS_LOOKED_AT = 50
_MOST_WORDS = 20
_LOOKS_BACK = re.compile(
    r"\b(?:(?:we|you|i) (?:looked (?:into|at)|researched|investigated|found|discussed)"
    r"|last (?:time|week|month)|the other day|(?:earlier|previous|last) (?:report|research))\b"
    r"|前回|以前|この前|先日|先週|先月|調べた|調べてもらった|調査した",
    re.IGNORECASE,
)
_WORD = re.compile("[A-Za-z0-9][A-Za-z0-9.-]+|[一-鿿]{2,}|[ァ-ヺー]{2,}")


async def recall(question: str, run: CurrentRun, follows: str | None) -> list[Earlier]:
    found = await step(
        _recall_reports, question, run, follows, effect="read", returns=list[Earlier], key="past"
    )
    return cast(list[Earlier], found)


async def remember(report: Report, run: CurrentRun) -> None:
    if report.sources:
        await step(_remember_report, report, run.user, idempotent=True, key="report")


def report_of(run: Run[Any]) -> Report:
    if run.name != "research":
        raise UsageError(f"Run {run.id} is a run of {run.name!r}, and not a piece of research.")
    if run.status != "completed":
        raise UsageError(
            f"Run {run.id} is {run.status}, and has no report. Try: kajitori runs resume {run.id}"
        )
    return Report.model_validate(run.output)


async def followed(user: str, thread: str | None, follows: str | None) -> Run[Any] | None:
    """Returns the run that is named, or else the thread's latest piece of research."""
    if follows:
        if (run := await runs.get(follows)).user != user:
            raise UsageError(f"Run {follows} is another user's. Give the --user that it was run with.")
        return run
    if not thread:
        return None
    turns = await runs.recent(_TURNS_LOOKED_AT, status="completed", user=user, thread=thread)
    return next((turn for turn in turns if turn.name == "research"), None)


async def _recall_reports(question: str, run: CurrentRun, follows: str | None) -> Labelled:
    earlier: dict[str, Earlier] = {}
    if before := await followed(run.user, run.thread, follows):
        earlier[before.id] = _in_short(before, is_meant=True)
    most = 1 if run.profile.small else _MOST_RECALLED
    alike = await _search(question, run.user, most)
    looks_back = not before and bool(_LOOKS_BACK.search(question))
    if looks_back and not alike:
        # "The CVE we looked into" shares a single word with its report, too little for a search to count.
        words = list(dict.fromkeys(_WORD.findall(_LOOKS_BACK.sub(" ", question))))[:_MOST_WORDS]
        votes = Counter([each for word in words for each in await _search(word, run.user, most, "none")])
        alike = [run_id for run_id, _ in votes.most_common(most)]
    for run_id in alike:
        if run_id not in earlier and (found := await runs.get(run_id)).status == "completed":
            earlier[run_id] = _in_short(found, is_meant=looks_back and not earlier)
    label = _label(any(each.is_local for each in earlier.values())) if earlier else Label("memory")
    return Labelled(list(earlier.values()), label)


async def _search(query: str, user: str, limit: int, embeddings: str | None = None) -> list[str]:
    found = await memory.search(query, user=user, thread=_THREAD, limit=limit, embeddings=embeddings)
    return [hit.said.run for hit in found.hits if hit.said.run]


async def _remember_report(report: Report, user: str) -> None:
    """Remembers a report under its run, so that it goes when the run is deleted or the user is forgotten."""
    text = f"{report.question}\n{_gist(report)}"
    label = _label(_is_local(await runs.get(report.run)))
    said = memory.Said(f"{report.run}/report", _THREAD, "report", text, report.created_at, label, report.run)
    await memory.add([said], user=user)


def _label(is_local: bool) -> Label:
    return Label("past research", "untrusted", "local" if is_local else "internal")


def _is_local(run: Run[Any]) -> bool:
    return any(label.sensitivity not in ("public", "internal") for label in run.labels)


def _in_short(run: Run[Any], *, is_meant: bool) -> Earlier:
    report = report_of(run)
    date = f"{report.created_at.astimezone():%Y-%m-%d}"
    return Earlier(run.id, report.question, date, _gist(report), is_meant, _is_local(run))


def _gist(report: Report) -> str:
    lines = [each.text for each in (*report.summary, *report.conclusions) if each.sources]
    lines += [claim.text for claim in report.claims if claim.is_supported]
    return "\n".join(dict.fromkeys(lines))
