"""This module holds every finding that an audit can make. The ids are stable: waivers, SARIF and comparisons name them.

The title of each is in words.toml under its id, beside `risk.<risk>` and `advice.<fix>`.
"""

from __future__ import annotations

import functools
import tomllib
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Severity = Literal["Critical", "High", "Medium", "Low", "Info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
SERVERS = {"nginx": "nginx", "apache": "Apache", "express": "Express"}


class Rule(NamedTuple):
    severity: Severity
    """The page may make it another."""
    cwe: int
    risk: str
    fix: str


RULES = {
    "https-missing": Rule("High", 319, "plain", "https"),
    "https-no-redirect": Rule("Medium", 319, "plain", "https"),
    "https-ok": Rule("Info", 319, "plain", "https"),
    "hsts-missing": Rule("High", 319, "strip", "hsts"),
    "hsts-no-https": Rule("Medium", 319, "strip", "hsts"),
    "hsts-invalid": Rule("High", 319, "strip", "hsts"),
    "hsts-short": Rule("Medium", 319, "lapse", "hsts"),
    "hsts-under-a-year": Rule("Info", 319, "lapse", "hsts"),
    "hsts-no-subdomains": Rule("Info", 319, "subdomain", "hsts"),
    "hsts-ok": Rule("Info", 319, "strip", "hsts"),
    "csp-missing": Rule("Critical", 79, "xss", "csp"),
    "csp-report-only": Rule("Critical", 79, "xss", "csp"),
    "csp-scripts-unrestricted": Rule("High", 79, "xss", "csp"),
    "csp-unsafe-inline": Rule("High", 79, "xss", "csp"),
    "csp-wildcard": Rule("High", 829, "any-host", "csp"),
    "csp-insecure-source": Rule("Medium", 319, "mixed", "csp"),
    "csp-unsafe-eval": Rule("Medium", 95, "eval", "csp"),
    "csp-objects": Rule("Low", 829, "objects", "csp"),
    "csp-invalid": Rule("Low", 79, "ignored", "csp"),
    "csp-base-uri": Rule("Info", 829, "base", "csp"),
    "csp-inline-styles": Rule("Info", 79, "styles", "csp"),
    "csp-meta-only": Rule("Info", 79, "meta", "csp"),
    "csp-ok": Rule("Info", 79, "xss", "csp"),
    "framing-missing": Rule("Medium", 1021, "clickjacking", "framing"),
    "framing-invalid": Rule("Medium", 1021, "clickjacking", "framing"),
    "framing-wildcard": Rule("Medium", 1021, "clickjacking", "csp"),
    "framing-ok": Rule("Info", 1021, "clickjacking", "framing"),
    "nosniff-missing": Rule("Medium", 430, "sniffing", "nosniff"),
    "nosniff-invalid": Rule("Medium", 430, "sniffing", "nosniff"),
    "nosniff-ok": Rule("Info", 430, "sniffing", "nosniff"),
    "referrer-missing": Rule("Info", 200, "referrer", "referrer"),
    "referrer-invalid": Rule("Low", 200, "ignored", "referrer"),
    "referrer-unsafe": Rule("Medium", 200, "referrer", "referrer"),
    "referrer-origin": Rule("Low", 200, "origin", "referrer"),
    "referrer-ok": Rule("Info", 200, "referrer", "referrer"),
    "permissions-missing": Rule("Low", 250, "devices", "permissions"),
    "permissions-invalid": Rule("Low", 250, "devices", "permissions"),
    "permissions-wildcard": Rule("Low", 250, "devices", "permissions"),
    "permissions-ok": Rule("Info", 250, "devices", "permissions"),
    "coop-missing": Rule("Low", 653, "opener", "coop"),
    "coop-ok": Rule("Info", 653, "opener", "coop"),
    "coep-missing": Rule("Info", 653, "process", "coep"),
    "coep-ok": Rule("Info", 653, "process", "coep"),
    "corp-missing": Rule("Info", 653, "process", "corp"),
    "corp-ok": Rule("Info", 653, "process", "corp"),
    "cookie-no-secure": Rule("Low", 614, "cookie-plain", "cookies"),
    "cookie-session-no-secure": Rule("High", 614, "cookie-plain", "cookies"),
    "cookie-session-no-httponly": Rule("High", 1004, "cookie-script", "cookies"),
    "cookie-samesite-invalid": Rule("Low", 1275, "csrf", "cookies"),
    "cookie-csrf-no-samesite": Rule("Low", 1275, "csrf", "cookies"),
    "cookie-session-cross-site": Rule("Info", 1275, "csrf", "cookies"),
    "cookies-ok": Rule("Info", 614, "cookie-plain", "cookies"),
    "cors-reflects-origin": Rule("High", 942, "cors", "cors"),
    "cors-null-origin": Rule("Medium", 942, "cors", "cors"),
    "cors-public": Rule("Info", 942, "public", "cors"),
    "cors-ok": Rule("Info", 942, "cors", "cors"),
    "version-server": Rule("Low", 497, "version", "server"),
    "version-framework": Rule("Low", 497, "version", "framework"),
    "deprecated-headers": Rule("Low", 477, "deprecated", "deprecated"),
    "mixed-active": Rule("High", 319, "mixed", "mixed"),
    "mixed-passive": Rule("Low", 319, "mixed", "mixed"),
    "policy-hsts": Rule("Medium", 319, "policy", "policy"),
    "policy-required": Rule("Medium", 693, "policy", "policy"),
    "policy-forbidden": Rule("Medium", 693, "policy", "policy"),
}


def rank(severity: Severity) -> int:
    """Returns a severity's rank, where 0 is the worst."""
    return SEVERITIES.index(severity)


def fix_for(name: str) -> dict[str, str]:
    """Returns the lines to paste, by server. Nothing in them comes from a site."""
    fix = _fixes()[name]
    if "header" in fix:
        return setting(fix["header"], fix["value"])
    if "remove" in fix:
        return removing(*fix["remove"].split())
    return {server: fix[server].strip() for server in SERVERS}


def setting(name: str, value: str) -> dict[str, str]:
    """Returns the lines that set a header, by server. They drop the application's copy, so only this value is sent."""
    return {
        "nginx": f'proxy_hide_header {name};\nadd_header {name} "{value}" always;',
        "apache": f'Header unset {name}\nHeader always set {name} "{value}"',
        "express": _middleware([f'res.setHeader("{name}", "{value}");']),
    }


def removing(*names: str) -> dict[str, str]:
    return {
        "nginx": "\n".join(f"proxy_hide_header {name};\nfastcgi_hide_header {name};" for name in names),
        "apache": "\n".join(f"Header unset {name}\nHeader always unset {name}" for name in names),
        "express": _middleware([f'res.removeHeader("{name}");' for name in names]),
    }


def _middleware(statements: list[str]) -> str:
    return "\n  ".join(["app.use((req, res, next) => {", *statements, "next();\n});"])


@functools.cache
def _fixes() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("fixes.toml").read_text(encoding="utf-8"))
