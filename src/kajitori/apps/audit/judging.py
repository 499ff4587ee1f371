"""This module turns what was seen of a site into its checks and findings, with no I/O and no model."""

from __future__ import annotations

import re
from datetime import date

from kajitori.apps.audit.checks import CHECKS, Hit, Seen, Unverified
from kajitori.apps.audit.observation import Observation, Response
from kajitori.apps.audit.policy import Policy, requirements
from kajitori.apps.audit.report import Finding, Site, Waived
from kajitori.apps.audit.rules import RULES, fix_for, rank
from kajitori.language import Language, Words
from kajitori.text import shorten

MAX_HEADER_CHARS = 250_000
MAX_EVIDENCE_LINES = 20
MAX_EVIDENCE_CHARS = 2_000

_CHALLENGE_HEADERS = ("cf-mitigated", "x-amzn-waf-action", "x-vercel-mitigated")
_CHALLENGE_TITLE = re.compile(
    r"just a moment\W*|attention required! \| cloudflare|access denied|request rejected|ddos-guard"
    r"|pardon our interruption|vercel security checkpoint|human verification|checking your browser.*"
    r"|しばらくお待ちください\W*",
    re.IGNORECASE,
)


def judge(observation: Observation, language: Language, policy: Policy, today: date) -> Site:
    say, response = Words(__file__, language), observation.response
    site = Site(url=observation.url, source=observation.source, requests=observation.requests)
    site.checks = dict.fromkeys(CHECKS, "unverified")
    if response is None:
        site.problem = say(f"problem.{observation.failure}", detail=_printable(observation.detail))
        return site
    site.final_url, site.status = _printable(response.url), response.status
    if problem := _not_the_page(observation, response):
        site.problem = say(f"problem.{problem}", status=response.status)
        return site
    seen = Seen(observation, response)
    site.kind, site.page = seen.kind, observation.page
    hits: dict[str, list[Hit]] = {}
    for name, check in CHECKS.items():
        try:
            hits[name] = list(check(seen))
        except Unverified as why:
            site.unverified[name] = say(f"unverified.{why}")
    if required := list(requirements(policy.require, seen)):
        site.requirements = [_id(hit) for hit, _ in required]
        hits["policy"] = [hit for hit, is_met in required if not is_met]
    for name, own in hits.items():
        findings = [_finding(hit, name, response, say) for hit in own]
        site.checks[name] = "fail" if any(each.severity != "Info" for each in findings) else "pass"
        site.findings += findings
    site.findings.sort(key=lambda finding: (rank(finding.severity), finding.passed))
    for finding in site.findings:
        if waivers := [waiver for waiver in policy.waivers if waiver.covers(finding.id, site.url)]:
            last = max(waivers, key=lambda waiver: waiver.expires)
            finding.waiver = Waived(
                reason=last.reason, expires=last.expires, has_expired=last.expires < today
            )
    return site


def _not_the_page(observation: Observation, response: Response) -> str | None:
    """Returns why the response is a block page or an error page, whose headers are not the site's, or else None."""
    title = observation.page.title if observation.page else ""
    if not response.is_success:
        return "redirect" if (response.status or 0) < 400 else "status"
    if any(map(response.all, _CHALLENGE_HEADERS)) or _CHALLENGE_TITLE.fullmatch(title):
        return "challenge"
    return "oversized" if sum(len(value) for _, value in response.headers) > MAX_HEADER_CHARS else None


def _finding(hit: Hit, check: str, response: Response, say: Words) -> Finding:
    rule, passed = RULES[hit.rule], hit.rule.endswith("-ok")
    lines = [f"{name}: {value}" for name in hit.headers for value in response.all(name) or [say("not-sent")]]
    lines += hit.lines
    if len(lines) > MAX_EVIDENCE_LINES:
        lines[MAX_EVIDENCE_LINES:] = [f"… (+{len(lines) - MAX_EVIDENCE_LINES})"]
    return Finding(
        id=_id(hit),
        check=check,
        severity=hit.severity or rule.severity,
        passed=passed,
        title=say(hit.rule),
        evidence="\n".join(map(_printable, lines)),
        risk=say(f"risk.{rule.risk}"),
        cwe=[f"CWE-{number}" for number in dict.fromkeys((693, rule.cwe))],
        recommendation=say(f"advice.{rule.fix}"),
        fix={} if passed else hit.fix or fix_for(rule.fix),
    )


def _id(hit: Hit) -> str:
    return f"{hit.rule}:{hit.subject}" if hit.subject else hit.rule


def _printable(text: str) -> str:
    """Escapes control characters. JSON leaves some control characters as they are, and a terminal would obey them."""
    return "".join(each if each.isprintable() else "\ufffd" for each in shorten(text, MAX_EVIDENCE_CHARS))
