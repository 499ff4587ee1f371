"""This module runs the audit: it visits and judges each site, compares with last time, and lets a model sum up."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, create_model

from kajitori import Agent, Budget, KajitoriError, Run, UsageError, now, parallel, runs, step, workflow
from kajitori.apps.audit import history
from kajitori.apps.audit.judging import judge
from kajitori.apps.audit.observation import Observation
from kajitori.apps.audit.policy import Policy
from kajitori.apps.audit.report import AuditReport, Finding
from kajitori.apps.audit.rules import rank
from kajitori.apps.audit.scanning import Target, scan, scan_sealed
from kajitori.apps.audit.urls import MAX_URLS
from kajitori.language import Language
from kajitori.text import prompt, shorten

AT_ONCE = 4
MAX_PRIORITIES = 5
MAX_SHOWN = 12  # kinds of finding that the model reads, worst first


@workflow
async def audit(
    targets: list[Target], language: Language = "en", policy: Policy | None = None, summarise: bool = True
) -> AuditReport:
    """Audit the security headers of sites. With `summarise=False`, no model is used."""
    unique = list({(target.url, target.sealed): target for target in targets}.values())
    if not 0 < len(unique) <= MAX_URLS:
        raise UsageError(f"An audit takes 1 to {MAX_URLS} URLs; got {len(unique):,}.")
    started = now()
    observations = await parallel(_observe, unique, limit=AT_ONCE)
    sites = [judge(each, language, policy or Policy(), started.date()) for each in observations]
    report = AuditReport(language=language, created_at=started, sites=sites)
    await _compare(report)
    if summarise:
        await step(keep_findings, report, effect="read", key="all")
        await _summarise(report)
    return report


async def report_of(run: Run[Any]) -> AuditReport | None:
    """Returns an audit's report, even if the run ended while the model was at work. None if it has no findings yet."""
    if run.status == "completed":
        return AuditReport.model_validate(run.to_data()["output"])
    for event in await runs.events(run.id):
        if event.kind == "step.finished" and runs.step_name(event.step) == keep_findings.__name__:
            report = AuditReport.model_validate(event.data["result"])
            report.model_error = shorten(run.reason or f"Run {run.id} is {run.status}.", 300)
            return report
    return None


def keep_findings(report: AuditReport) -> AuditReport:
    """Puts the report in the journal, as a step, before a budget or a crash can end the run."""
    return report


async def _observe(target: Target) -> Observation:
    if target.sealed:
        return await step(scan_sealed, target.sealed, effect="read")
    return target.pasted or await step(scan, target.url, effect="read")


async def _compare(report: AuditReport) -> None:
    sites = {history.key_of(site.source, site.url): site for site in report.sites}
    earlier, records = await step(history.read_history, list(sites), effect="read"), {}
    for key, site in sites.items():
        site.changes, record = history.compare(site, earlier.get(key), report.created_at)
        if not site.problem:
            records[key] = record
    await step(history.save_history, records, idempotent=True, key="all")


async def _summarise(report: AuditReport) -> None:
    """Adds a summary. The model reads our titles, nothing that a site wrote, and can name only what was found."""
    found = [finding for site in report.sites for finding in site.findings if finding.counts]
    worst: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda each: rank(each.severity)):
        worst.setdefault(finding.id, finding)
    if not (ids := tuple(worst)[:MAX_SHOWN]):
        return
    finding_id: Any = Literal[ids]
    brief = create_model(
        "Brief",
        summary=(str, Field(min_length=1)),
        priorities=(list[finding_id], Field(min_length=1, max_length=MAX_PRIORITIES)),
    )
    lines = [f"- {name} ({worst[name].severity}): {worst[name].title}" for name in ids]
    request = prompt(
        __file__,
        f"summary {report.language}",
        checked=sum(not site.problem for site in report.sites),
        total=len(report.sites),
        findings="\n".join(lines),
    )
    analyst = Agent("analyst", output=brief, budget=Budget(steps=3))
    try:
        written: Any = (await analyst.run(request)).output
    except KajitoriError as error:
        report.model_error = shorten(str(error), 300)
    else:
        report.summary = shorten(written.summary, 1_500)
        report.priorities = list(dict.fromkeys(written.priorities))
