"""Checks a finished report's citations again, against the journal alone."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import TypeAdapter

from kajitori import runs
from kajitori.apps.research import quotes
from kajitori.apps.research.past import report_of
from kajitori.apps.research.reading import FolderSearched, PageRead, Readings
from kajitori.apps.research.report import Report
from kajitori.durable.keys import step_name

_READS: dict[str, type[PageRead | FolderSearched]] = {"read_page": PageRead, "search_folder": FolderSearched}


@dataclass(frozen=True)
class Citation:
    """One quote of a report, checked against its source.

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
    """Each citation of the run's report, or of a `report` that claims to come from it. No model is called."""
    report = report or report_of(await runs.get(run_id))
    readings = Readings()
    for event in await runs.events(run_id):
        if event.kind == "step.finished" and (kind := _READS.get(step_name(event.step))):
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
