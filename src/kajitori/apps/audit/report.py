"""This module defines the result of an audit, and writes it as Markdown, HTML or SARIF."""

from __future__ import annotations

import hashlib
import re
from datetime import date, datetime
from importlib.metadata import version
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel

from kajitori import UsageError
from kajitori.apps.audit.observation import Page
from kajitori.apps.audit.rules import SERVERS, SEVERITIES, Severity, rank
from kajitori.apps.rendering import render
from kajitori.language import Language, Words

Outcome = Literal["pass", "fail", "unverified"]
_LEVELS = {"Critical": "error", "High": "error", "Medium": "warning", "Low": "note"}
_SCORES = {"Critical": "9.5", "High": "8.0", "Medium": "5.5", "Low": "2.0"}
_UNVERIFIED = "site-unverified"


class Waived(BaseModel):
    reason: str
    expires: date
    has_expired: bool


class Finding(BaseModel):
    """A Finding is one fact about a site's headers, with its evidence, risk and fix."""

    id: str
    check: str
    severity: Severity
    passed: bool
    """It records something that is right."""
    title: str
    evidence: str
    risk: str
    cwe: list[str]
    recommendation: str
    fix: dict[str, str]
    """Lines to paste, under `nginx`, `apache` and `express`. Empty if it passed."""
    waiver: Waived | None = None

    @property
    def is_waived(self) -> bool:
        """Tells whether it has a waiver that has not expired."""
        return self.waiver is not None and not self.waiver.has_expired

    @property
    def counts(self) -> bool:
        """Tells whether it is more than information, and not waived."""
        return self.severity != "Info" and not self.is_waived


class Changes(BaseModel):
    """Changes holds the ids of findings above Info, against the last audit that reached the site."""

    since: datetime
    fixed: list[str]
    new: list[str]
    unverified: list[str]
    """These were found before, and not checked this time."""


class Site(BaseModel):
    """A Site holds the checks and findings of one URL."""

    url: str
    source: Literal["fetched", "pasted"]
    final_url: str | None = None
    status: int | None = None
    requests: int = 0
    problem: str | None = None
    """Why nothing could be checked."""
    kind: str | None = None
    page: Page | None = None
    checks: dict[str, Outcome] = {}
    unverified: dict[str, str] = {}
    """This says why each check could not be made, on a site that was reached."""
    requirements: list[str] = []
    """The ids of the policy's requirements that were checked."""
    findings: list[Finding] = []
    changes: Changes | None = None

    def count(self, severity: Severity) -> int:
        """Returns how many findings of that severity count."""
        return sum(finding.severity == severity and finding.counts for finding in self.findings)

    def fix(self, server: str) -> str:
        """Returns the fixes of all findings that count, each once."""
        ids: dict[str, list[str]] = {}
        counting = [finding for finding in self.findings if finding.counts]
        by_policy = [_header_set_by(each) for each in counting if each.check == "policy"]
        # The fix for mixed content adds to that for the CSP, so it comes last.
        for finding in sorted(counting, key=lambda each: each.check == "mixed_content"):
            # The policy's value for a header replaces ours. Only a CSP may be sent twice.
            if finding.check in ("policy", "csp") or _header_set_by(finding) not in by_policy:
                ids.setdefault(finding.fix[server], []).append(finding.id)
        comment = "//" if server == "express" else "#"
        return "\n".join(f"{comment} {', '.join(names)}\n{lines}" for lines, names in ids.items())


def _header_set_by(finding: Finding) -> str:
    """Returns the header that the fix sets, or the finding's own id if it sets none."""
    header = re.search(r"add_header (\S+)", finding.fix["nginx"])
    return header[1].lower() if header else finding.id


class AuditReport(BaseModel):
    """An AuditReport holds the findings for each site, and the model's summary if there is one."""

    format: Literal[1] = 1
    language: Language
    created_at: datetime
    sites: list[Site]
    summary: str | None = None
    priorities: list[str] = []
    """Ids of findings, in the order in which the model would fix them."""
    model_error: str | None = None

    def fails(self, fail_on: str | None = None) -> bool:
        """Tells whether a site could not be checked, or has a finding of that severity or worse that is not waived."""
        names = [severity.lower() for severity in SEVERITIES]
        if fail_on is not None and fail_on.lower() not in names:
            raise UsageError(f"A severity is one of {', '.join(names)}; got {fail_on!r}.")
        limit = names.index(fail_on.lower()) if fail_on else -1
        return any(site.problem for site in self.sites) or any(
            rank(finding.severity) <= limit and not (finding.passed or finding.is_waived)
            for site in self.sites
            for finding in site.findings
        )

    def to_markdown(self) -> str:
        return self._render("report.md")

    def to_html(self) -> str:
        return self._render("report.html")

    def to_sarif(self) -> dict[str, Any]:
        """Returns the findings as a SARIF log, for code scanning."""
        return _sarif(self)

    def _render(self, template: str) -> str:
        titles = {finding.id: finding.title for site in self.sites for finding in site.findings}
        columns = tuple(dict.fromkeys(name for site in self.sites for name in site.checks))
        values = {"titles": titles, "columns": columns, "servers": SERVERS, "levels": SEVERITIES[:-1]}
        return re.sub("\n{3,}", "\n\n", render(__file__, template, self.language, report=self, **values))


def _sarif(report: AuditReport) -> dict[str, Any]:
    """Returns SARIF 2.1.0, in the subset that GitHub code scanning takes.

    Messages may be drawn as Markdown, so what a site wrote goes only into snippets.
    """
    say = Words(__file__, report.language)
    found = [(site, each) for site in report.sites for each in site.findings if each.severity != "Info"]
    rules: dict[str, dict[str, Any]] = {}
    results = []
    for site, finding in sorted(found, key=lambda pair: rank(pair[1].severity)):
        rules.setdefault(finding.id, _rule(finding))  # a rule has one score: that of its worst finding
        result = _result(site, finding.id, _LEVELS[finding.severity], finding.title, finding.evidence)
        if finding.waiver and finding.is_waived:
            reason = f"{finding.waiver.reason} ({finding.waiver.expires})"
            result["suppressions"] = [{"kind": "external", "status": "accepted", "justification": reason}]
        results.append(result)
    # Without a result of its own, a site that was not reached would look as if all had been fixed.
    for site in report.sites:
        if site.problem:
            text = {"text": say("site-unverified")}
            rules[_UNVERIFIED] = {
                "id": _UNVERIFIED,
                "shortDescription": text,
                "fullDescription": text,
                "help": text,
            }
            results.append(_result(site, _UNVERIFIED, "error", text["text"], site.problem))
    driver = {"name": "kajitori audit", "version": version("kajitori"), "rules": list(rules.values())}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": results}],
    }


def _rule(finding: Finding) -> dict[str, Any]:
    fixes = [f"{name}:\n\n```\n{finding.fix[server]}\n```" for server, name in SERVERS.items()]
    return {
        "id": finding.id,
        "shortDescription": {"text": finding.title},
        "fullDescription": {"text": finding.risk},
        "help": {"text": finding.recommendation, "markdown": "\n\n".join([finding.recommendation, *fixes])},
        "defaultConfiguration": {"level": _LEVELS[finding.severity]},
        "properties": {
            "tags": ["security", *(f"external/cwe/{name.lower()}" for name in finding.cwe)],
            "security-severity": _SCORES[finding.severity],
        },
    }


def _result(site: Site, rule: str, level: str, title: str, evidence: str) -> dict[str, Any]:
    # GitHub refuses a location with a scheme, and takes `host:port` for one.
    path = "sites/" + re.sub(r"[^A-Za-z0-9.-]+", "_", site.url).strip("_")[:200]
    region = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 1, "snippet": {"text": evidence}}
    return {
        "ruleId": rule,
        "level": level,
        "message": {"text": f"{title}: {quote(site.url, safe='%/:?=&')}"},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": path}, "region": region}}],
        "partialFingerprints": {
            "primaryLocationLineHash": hashlib.sha256(f"{site.url} {rule}".encode()).hexdigest()[:32]
        },
    }
