"""This suite checks whether the citations of past reports are valid. It calls no model."""

from __future__ import annotations

from kajitori import UsageError, runs
from kajitori.apps.research.citations import check_citations
from kajitori.evals import Result, Score, Trial, keep

__all__ = ["research_suite"]

NAME = "research"


async def research_suite() -> Result:
    """Scores the journal, with a case for each completed run in the journal, and a trial for each of its citations."""
    finished = [
        events[0].run_id
        for events in runs.scan()
        if events[0].data.get("name") == NAME and "message" not in events[0].data  # not an agent of that name
        if any(event.kind == "run.completed" for event in events)
    ]
    trials = []
    for run_id in finished:
        try:
            citations = await check_citations(run_id)
        except ValueError:  # a workflow of the user's own that has the same name, or a damaged report
            trials.append(Trial(NAME, run_id, 1, (Score(None, "It holds no report.", "citation"),), run_id))
            continue
        for number, citation in enumerate(citations, 1):
            why = citation.problem and f"{citation.location or 'No source'}: {citation.problem}."
            scores = (Score(citation.is_valid, why, "citation"),)
            trials.append(
                Trial(NAME, run_id, number, scores, run_id, input=citation.claim, output=citation.quote)
            )
    if not trials:
        raise UsageError(
            "The journal has no research report with a citation. Make one with: kajitori research"
        )
    return await keep("research suite", trials)
