"""An audit as SARIF 2.1.0, in the subset that GitHub code scanning takes."""

from __future__ import annotations

import hashlib
import re
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from kajitori.apps.audit.report import AuditReport, Finding, Site
from kajitori.apps.audit.rules import SERVERS, rank
from kajitori.language import Words

_LEVELS = {"Critical": "error", "High": "error", "Medium": "warning", "Low": "note"}
_SCORES = {"Critical": "9.5", "High": "8.0", "Medium": "5.5", "Low": "2.0"}
_UNVERIFIED = "site-unverified"


def sarif(report: AuditReport) -> dict[str, Any]:
    """Messages may be drawn as Markdown, so what a site wrote goes only into snippets."""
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
