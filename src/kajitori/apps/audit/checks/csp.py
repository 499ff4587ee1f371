"""This module checks Content-Security-Policy.

Content must satisfy every policy, so a weakness counts only if all have it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kajitori.apps.audit.checks.hits import Hit, Seen
from kajitori.apps.audit.rules import RULES, Severity, rank

CSP = "Content-Security-Policy"
REPORT_ONLY = f"{CSP}-Report-Only"

_NONCE_OR_HASH = re.compile(r"'(nonce|sha256|sha384|sha512)-[a-z0-9+/_-]+={0,2}'")
_ANY_HOST = re.compile(r"(https?|ftp):|((https?|ftp)://)?\*(\.[a-z]+)?(:[0-9*]+)?(/.*)?")
_DIRECTIVE = re.compile(r"[a-z]+-src(-elem|-attr)?|frame-ancestors|base-uri|form-action")
_UNQUOTED = {"self", "none", "unsafe-inline", "unsafe-eval", "strict-dynamic"}
_WORST_ON: dict[str, Severity] = {"static": "Medium", "api": "Low"}


@dataclass(frozen=True)
class ContentPolicy:
    directives: dict[str, list[str]]
    in_meta: bool
    has_repeats: bool

    def sources(self, *names: str) -> list[str] | None:
        """Returns the sources of the first directive that is there, or None if nothing restricts
        this kind of content.
        """
        return next((self.directives[n] for n in (*names, "default-src") if n in self.directives), None)


def policies_of(seen: Seen) -> list[ContentPolicy]:
    """Returns the policies that are enforced. A comma starts another policy."""
    page = seen.observation.page
    policies = [_parse(text, in_meta=False) for text in seen.response.items(CSP)]
    policies += [_parse(text.lower(), in_meta=True) for text in (page.meta_policies if page else ())]
    return [policy for policy in policies if policy.directives]


def csp(seen: Seen) -> Iterator[Hit]:
    policies, page = policies_of(seen), seen.observation.page
    metas = [f"<meta> {text}" for text in page.meta_policies] if page else []
    headers = [CSP, REPORT_ONLY] if seen.response.all(REPORT_ONLY) and not policies else [CSP]
    rules = _verdict(policies) or ["csp-report-only" if REPORT_ONLY in headers else "csp-missing"]
    for rule in rules:
        severity = max(RULES[rule].severity, _WORST_ON.get(seen.kind, "Critical"), key=rank)
        yield Hit(rule, headers, metas, severity)


def is_any_host(source: str) -> bool:
    return bool(_ANY_HOST.fullmatch(source))


def _verdict(policies: list[ContentPolicy]) -> list[str]:
    if not policies:
        return []
    weak = set.intersection(*map(_weaknesses, policies))
    if "csp-scripts-unrestricted" in weak:
        weak = {"csp-scripts-unrestricted"}
    if "csp-wildcard" in weak:
        weak.discard("csp-insecure-source")
    if any(map(_has_mistake, policies)):
        weak.add("csp-invalid")
    if all(policy.in_meta for policy in policies):
        weak.add("csp-meta-only")
    if all(RULES[rule].severity == "Info" for rule in weak):
        weak.add("csp-ok")
    return [rule for rule in RULES if rule in weak]


def _weaknesses(policy: ContentPolicy) -> set[str]:
    elements = policy.sources("script-src-elem", "script-src")
    handlers = policy.sources("script-src-attr", "script-src")
    code, objects = policy.sources("script-src"), policy.sources("object-src")
    # With 'strict-dynamic', browsers ignore the hosts, which are there for older ones.
    hosts = ["*"] if elements is None else [] if "'strict-dynamic'" in elements else elements
    found = {
        "csp-scripts-unrestricted": elements is None,
        "csp-unsafe-inline": _allows_inline(elements) or _allows_inline(handlers),
        "csp-wildcard": any(is_any_host(host) or host == "data:" for host in hosts),
        "csp-insecure-source": any(host == "*" or host.startswith(("http:", "ftp:")) for host in hosts),
        "csp-unsafe-eval": code is None or "'unsafe-eval'" in code,
        "csp-objects": objects is None or any(map(is_any_host, objects)) or "data:" in objects,
        "csp-base-uri": "base-uri" not in policy.directives,
        "csp-inline-styles": _allows_inline(policy.sources("style-src")),
    }
    if not policy.in_meta and "allow-scripts" not in policy.directives.get("sandbox", ["allow-scripts"]):
        return set()
    return {rule for rule, applies in found.items() if applies}


def _allows_inline(sources: list[str] | None) -> bool:
    """Tells whether the sources allow inline content. A nonce, a hash or 'strict-dynamic' turns 'unsafe-inline' off."""
    if sources is None:
        return True
    return "'unsafe-inline'" in sources and "'strict-dynamic'" not in sources and not _has_nonce(sources)


def _has_nonce(sources: list[str]) -> bool:
    return any(map(_NONCE_OR_HASH.fullmatch, sources))


def _has_mistake(policy: ContentPolicy) -> bool:
    scripts = policy.sources("script-src-elem", "script-src") or []
    lacks_quotes = any(_UNQUOTED.intersection(sources) for sources in policy.directives.values())
    lacks_semicolon = any(
        _DIRECTIVE.fullmatch(each) for sources in policy.directives.values() for each in sources
    )
    trusts_nothing = "'strict-dynamic'" in scripts and not _has_nonce(scripts)
    return policy.has_repeats or lacks_quotes or lacks_semicolon or trusts_nothing


def _parse(text: str, *, in_meta: bool) -> ContentPolicy:
    written = [words for part in text.split(";") if (words := part.split())]
    directives = {name: sources for name, *sources in reversed(written)}  # the first of a name counts
    return ContentPolicy(directives, in_meta, has_repeats=len(directives) < len(written))
