"""The lead splits the question, and after each round looks for gaps and conflicts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from pydantic import BaseModel, Field

from kajitori import NoOutput, RunFailed
from kajitori.apps.research.brief import MAX_SUB_QUESTIONS, Brief, at_most, untrusted
from kajitori.apps.research.report import SubAnswer
from kajitori.apps.research.retrieval import Task, Where
from kajitori.text import prompt, shorten

_FEWEST, _MOST = 3, 5
_MOST_FOLLOW_UPS = 3
_MOST_QUERIES = 3
_QUERY_CHARS = 400
_QUESTION_END = re.compile(r"(?:[?？]|か。?) ?$")
_ASCII_WORD = re.compile(r"[!-~]+")
_ADDRESS = re.compile(
    r"://|^\W{0,3}(?:www\.|site:|inurl:)|\w:\d{2,5}/|\d\.\d{1,3}\.\d{1,3}\.\d{1,3}/[a-z]"
    r"|\.(?!js/)[a-z]{2,24}[/?]\w",  # Node.js/Deno is a subject, and no host ends in .js
    re.IGNORECASE,
)


class SubQuestion(BaseModel):
    question: str
    queries: list[str] = []


class Plan(BaseModel):
    sub_questions: list[SubQuestion] = Field(min_length=_FEWEST)


class Review(BaseModel):
    gaps_and_conflicts: str = ""
    follow_ups: list[SubQuestion]


class ShortPlan(BaseModel):
    question_on_details: str = at_most(100)
    question_on_risks: str = at_most(100)


class ShortReview(BaseModel):
    is_answered: bool
    next_question: str = at_most(160)


async def plan(brief: Brief, places: str, *, for_the_web: bool) -> list[Task]:
    earlier = brief.context(for_the_web=for_the_web)
    if brief.run.profile.small:
        short = await brief.ask("lead", "plan", ShortPlan, earlier)
        # A small model strays from the question, so the user's own words go first. It may also repeat them,
        # or answer from memory where it should ask, and then a stock question takes that place.
        texts = [text for text in short.model_dump().values() if _QUESTION_END.search(text)]
        texts += [brief.say(stock, question=shorten(brief.question, 300)) for stock in ("risks", "details")]
        asked = [SubQuestion(question=text) for text in texts]
        return [_whole_question(brief), *_tasks(brief, asked, [brief.question])[: _FEWEST - 1]]
    planned = await brief.ask("lead", "plan", Plan, earlier, places=places)
    tasks = _tasks(brief, planned.sub_questions, [])[:_MOST]
    is_short = len(tasks) < _FEWEST and all(task.question != brief.question for task in tasks)
    return [_whole_question(brief), *tasks] if is_short else tasks


async def review(
    brief: Brief, findings: dict[Where, list[SubAnswer]], where: Where, problems: list[str]
) -> list[Task]:
    """Returns the follow-ups for one place. If the review fails, the report is written from what there is."""
    if (most := min(MAX_SUB_QUESTIONS - len(findings[where]), _MOST_FOLLOW_UPS)) <= 0:
        return []
    # What was found on the web may steer a search of the folder, but never the other way round.
    shown = [*findings[where], *(findings["web"] if where == "folder" else [])]
    notes = [untrusted("findings", "\n\n".join(_note(finding) for finding in shown))]
    only = "" if where == "everywhere" else f" {prompt(__file__, f'only the {where}')}"
    try:
        if brief.run.profile.small:
            short = await brief.ask("lead", "review", ShortReview, notes)
            asked = [] if short.is_answered else [SubQuestion(question=short.next_question)]
        else:
            asked = (await brief.ask("lead", "review", Review, notes, most=most, only=only)).follow_ups
    except (RunFailed, NoOutput) as error:
        problems.append(brief.say("review failed", cause=shorten(str(error), 300)))
        return []
    tasks = _tasks(brief, asked, [finding.question for finding in findings[where]])[:most]
    return [replace(task, where=where) for task in tasks]


def _note(finding: SubAnswer) -> str:
    lines = [f"Q: {finding.question}", f"A ({finding.confidence} confidence): {finding.summary}"]
    lines += [f"Lead: {text}" for text in finding.leads]
    return "\n".join([*lines, *(f"Conflict: {text}" for text in finding.contradictions)])


def _whole_question(brief: Brief) -> Task:
    """Makes a task of the whole question, with the one before, without which "and on Apache?" finds nothing."""
    before = [f"{brief.question} {each.question}" for each in brief.earlier if each.is_meant]
    return Task(shorten(brief.question, 1_000), [_query(text) for text in before or [brief.question]])


def _tasks(brief: Brief, asked: Iterable[SubQuestion], done: list[str]) -> list[Task]:
    seen, tasks = {_key(text) for text in done}, []
    for each in asked:
        question = _query(each.question)
        if _key(question) and _key(question) not in seen:
            seen.add(_key(question))
            queries = list(dict.fromkeys(filter(None, map(_query, each.queries)))) or [question]
            tasks.append(Task(question, queries[: 1 if brief.worker.small else _MOST_QUERIES]))
    return tasks


def _key(question: str) -> str:
    return "".join(filter(str.isalnum, question.casefold()))


def _query(text: str) -> str:
    """Returns the query without addresses, by which a page could have the search engine return a URL of its choice."""
    line = shorten(text, _QUERY_CHARS)
    return " ".join(_ASCII_WORD.sub(lambda word: "" if _ADDRESS.search(word[0]) else word[0], line).split())
