"""This module checks whether the page and what it loads travel over HTTPS, and keep to it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.apps.audit.checks.csp import policies_of
from kajitori.apps.audit.checks.hits import Hit, Seen, Unverified
from kajitori.apps.audit.observation import Response

HSTS = "Strict-Transport-Security"
YEAR = 31_536_000
HALF_A_YEAR = 15_552_000


def https(seen: Seen) -> Iterator[Hit]:
    plain, hops = seen.observation.plain, [*seen.observation.redirects, seen.response]
    if not seen.response.is_https:
        yield Hit(
            "https-missing", lines=_redirect_lines(hops), severity="Critical" if seen.has_password else None
        )
    elif not hops[0].is_https:
        yield Hit("https-ok", lines=_redirect_lines(hops))
    elif plain and plain.is_success:
        yield Hit("https-no-redirect", lines=_redirect_lines([plain]))
    elif plain and (plain.status or 0) < 400 and plain.first("Location").lower().startswith("https://"):
        yield Hit("https-ok", lines=_redirect_lines([plain]))
    else:
        raise Unverified("no-plain")


def hsts(seen: Seen) -> Iterator[Hit]:
    directives, age = _directives(seen.response), max_age(seen.response)
    if not seen.response.is_https:
        yield Hit("hsts-no-https", [HSTS], [seen.response.url])
    elif not seen.response.all(HSTS):
        yield Hit("hsts-missing", [HSTS])
    elif age is None:
        yield Hit("hsts-invalid", [HSTS])
    elif age < HALF_A_YEAR:
        yield Hit("hsts-short", [HSTS], severity=None if age else "High")
    else:
        yield Hit("hsts-ok" if age >= YEAR else "hsts-under-a-year", [HSTS])
        if ("includesubdomains", "") not in directives:
            yield Hit("hsts-no-subdomains", [HSTS])


def max_age(response: Response) -> int | None:
    """Returns HSTS's max-age, or None if a browser would ignore the header: by RFC 6797, no
    directive may come twice.
    """
    directives = _directives(response)
    age = dict(directives).get("max-age", "").strip('"')
    is_valid = len(dict(directives)) == len(directives) and "," not in response.first(HSTS)
    return int(age.lstrip("0")[:18] or 0) if is_valid and re.fullmatch("[0-9]+", age) else None


def mixed_content(seen: Seen) -> Iterator[Hit]:
    page = seen.observation.page
    if seen.kind == "api":
        return
    if not seen.response.is_https:
        raise Unverified("not-https")
    if page is None:
        raise Unverified("no-page")
    if any("upgrade-insecure-requests" in policy.directives for policy in policies_of(seen)):
        return
    if page.mixed_active:
        yield Hit("mixed-active", lines=page.mixed_active)
    if page.mixed_passive:
        yield Hit("mixed-passive", lines=page.mixed_passive)
    if not (page.is_whole or page.mixed_active or page.mixed_passive):
        raise Unverified("no-page")


def _directives(response: Response) -> list[tuple[str, str]]:
    """Returns the directives of the first HSTS header, since browsers read no other."""
    parts = (part.partition("=") for part in response.first(HSTS).lower().split(";") if part.strip())
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _redirect_lines(hops: list[Response]) -> list[str]:
    return [f"{hop.url} {hop.status or ''} {hop.first('Location')}".strip() for hop in hops]
