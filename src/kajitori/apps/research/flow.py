"""This module defines the research workflow. Code searches, fetches and checks; models have no tools."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from kajitori import Budget, UsageError, current_run, parallel, step, workflow
from kajitori.apps.research import lead, past
from kajitori.apps.research.brief import Brief
from kajitori.apps.research.report import Report, SubAnswer
from kajitori.apps.research.researcher import Failure, combined, investigate
from kajitori.apps.research.retrieval import Reader, Sources, Where
from kajitori.apps.research.writing import write
from kajitori.language import Language, language_of

MAX_QUESTION_CHARS = 2_000
MAX_DEPTH = 5


@workflow(budget=Budget(steps=100))
async def research(
    question: str,
    sources: Sources,
    *,
    depth: int | None = None,
    worker_model: str | None = None,
    language: Language | None = None,
    follows: str | None = None,
) -> Report:
    """Look into a question, and write a report whose citations have been checked.

    Args:
        depth: Follow-up rounds at most. By default two, and none on a small model.
        worker_model: The researchers' model. By default the run's.
        language: By default the question's.
        follows: The run whose report this is a question about. By default the thread's latest.
    """
    check_request(question, depth)
    reader, run = Reader(sources), await step(current_run, effect="read")
    earlier = await past.recall(question, run, follows)
    brief = Brief(question.strip(), language or language_of(question), run, worker_model, earlier)
    rounds_left = brief.default_depth if depth is None else depth
    findings: dict[Where, list[SubAnswer]] = {where: [] for where in reader.places}

    planned = await lead.plan(brief, reader.describe(), for_the_web=reader.searches_the_web)
    tasks = [replace(task, where=where) for task in planned for where in findings]
    while tasks:
        assignments = await reader.gather(tasks, brief.reading_tokens)
        results = await parallel(partial(investigate, brief, reader.readings), assignments)
        for task, result in zip(tasks, results, strict=True):
            findings[task.where].append(result.finding if isinstance(result, Failure) else result)
        failures = [result for result in results if isinstance(result, Failure)]
        if failures and not any(finding.claims for each in findings.values() for finding in each):
            # Such as a wrong key for their model. Resuming the run sets them to work again.
            raise ExceptionGroup(failures[0].problem, [failure.error for failure in failures])
        reader.problems += [failure.problem for failure in failures]

        if not (rounds_left and reader.can_search):
            break
        asked = [where for where in findings if any(task.where == where for task in tasks)]
        tasks = [
            task for where in asked for task in await lead.review(brief, findings, where, reader.problems)
        ]
        rounds_left -= 1

    report = await write(brief, combined(findings.values()), reader)
    await past.remember(report, run)
    return report


def check_request(question: str, depth: int | None) -> None:
    if not question.strip():
        raise UsageError("The question is empty. Say what to look into.")
    if len(question) > MAX_QUESTION_CHARS:
        raise UsageError(
            f"A question may have {MAX_QUESTION_CHARS:,} characters at most. Give long text as a source."
        )
    if depth is not None and not 0 <= depth <= MAX_DEPTH:
        raise UsageError(f"The depth is from 0 to {MAX_DEPTH} follow-up rounds; got {depth}.")
