"""This module checks the headers other than CSP and HSTS: cookies, CORS, framing, isolation and the simple ones."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.apps.audit.checks.csp import CSP, is_any_host, policies_of
from kajitori.apps.audit.checks.hits import Hit, Seen, Unverified
from kajitori.apps.audit.observation import DELETED
from kajitori.apps.audit.rules import Severity

# The fixes in fixes.toml have the same pattern.
_SESSION = re.compile(r"sess|login|auth(?!or)|jwt|(access|refresh|remember|id)[._-]?token|(^|[._-])sid$")
_ANTI_CSRF = re.compile("[cx]srf")
_HOST = re.compile(r"(?<=//)(\[[^\]]*\]|[^:/]*)")
ORIGIN = "Access-Control-Allow-Origin"
CREDENTIALS = "Access-Control-Allow-Credentials"
OPTIONS = "X-Frame-Options"
NOSNIFF = "X-Content-Type-Options"
REFERRER = "Referrer-Policy"
_REFERRER_RULES = {
    "no-referrer": "referrer-ok",
    "same-origin": "referrer-ok",
    "strict-origin": "referrer-ok",
    "strict-origin-when-cross-origin": "referrer-ok",
    "origin": "referrer-origin",
    "origin-when-cross-origin": "referrer-origin",
    "no-referrer-when-downgrade": "referrer-unsafe",
    "unsafe-url": "referrer-unsafe",
}
_OLD_META_VALUES = {
    "never": "no-referrer",
    "always": "unsafe-url",
    "default": "strict-origin-when-cross-origin",
    "origin-when-crossorigin": "origin-when-cross-origin",
}
_VERSION = re.compile(r"/v?\d|\d\.\d")
_FRAMEWORKS = ("X-Powered-By", "X-AspNet-Version", "X-AspNetMvc-Version", "X-Generator")
_DEPRECATED = (
    *("X-XSS-Protection", "Expect-CT", "Public-Key-Pins", "Public-Key-Pins-Report-Only"),
    *("Feature-Policy", "X-Content-Security-Policy", "X-WebKit-CSP"),
)
PERMISSIONS = "Permissions-Policy"
_MEMBER = re.compile(r"""([a-z*][a-z0-9_.*-]*+)\s*+=(\([^()']*+\)|\*|self|"[^"]*+")(;.*)?""")
_SENSITIVE = {"camera", "microphone", "geolocation", "payment", "usb", "display-capture"}
_PROTECTIVE = {
    "coop": (
        "Cross-Origin-Opener-Policy",
        ("same-origin", "same-origin-allow-popups", "noopener-allow-popups"),
    ),
    "coep": ("Cross-Origin-Embedder-Policy", ("require-corp", "credentialless")),
    "corp": ("Cross-Origin-Resource-Policy", ("same-origin", "same-site")),
}


def cookies(seen: Seen) -> Iterator[Hit]:
    """Checks the flags of the cookies that the page sets, and that the same host set on the way to it."""
    host = _HOST.findall(seen.response.url)[:1]
    hops = [hop for hop in seen.observation.redirects if _HOST.findall(hop.url)[:1] == host]
    lines: dict[str, list[str]] = {}
    for cookie in dict.fromkeys(each for hop in [*hops, seen.response] for each in hop.all("Set-Cookie")):
        for rule in _faults(cookie) or ["cookies-ok"]:
            lines.setdefault(rule, []).append(f"Set-Cookie: {cookie}")
    if not lines:
        yield Hit("cookies-ok", ["Set-Cookie"])
    for rule, evidence in lines.items():
        if rule != "cookies-ok" or len(lines) == 1:
            yield Hit(rule, lines=evidence)


def _faults(cookie: str) -> list[str]:
    if cookie.endswith(f"; {DELETED}"):  # nothing is stored, so there is nothing to protect
        return []
    (name, _, _), *attributes = (part.partition("=") for part in cookie.lower().split(";"))
    flags = {key.strip(): value.strip() for key, _, value in attributes}
    is_anti_csrf = bool(_ANTI_CSRF.search(name))
    is_session = bool(_SESSION.search(name)) and not is_anti_csrf
    is_secure, same_site = "secure" in flags, flags.get("samesite")
    valid = (None, "lax", "strict", "none") if is_secure else (None, "lax", "strict")
    found = {
        "cookie-session-no-secure" if is_session else "cookie-no-secure": not is_secure,
        "cookie-session-no-httponly": is_session and "httponly" not in flags,
        "cookie-samesite-invalid": same_site not in valid,
        "cookie-csrf-no-samesite": is_anti_csrf and same_site is None,
        "cookie-session-cross-site": is_session and same_site in (None, "none"),
    }
    return [rule for rule, applies in found.items() if applies]


def cors(seen: Seen) -> Iterator[Hit]:
    """Checks which other origins may read the response."""
    sent, answer = seen.observation.origin, seen.observation.cross_origin or seen.response
    allowed, with_cookies = answer.first(ORIGIN), answer.first(CREDENTIALS) == "true"
    lines = [f"Origin: {sent}"] if sent else []
    lines += [f"{name}: {value}" for name in (ORIGIN, CREDENTIALS) for value in answer.all(name)]
    if allowed == "null":
        yield Hit("cors-null-origin", lines=lines, severity="High" if with_cookies else None)
    elif sent and allowed == sent and with_cookies:
        yield Hit("cors-reflects-origin", lines=lines)
    elif allowed == "*" or (sent and allowed == sent):  # browsers refuse `*` with cookies
        yield Hit("cors-public", lines=lines)
    elif sent and not (seen.observation.cross_origin and answer.is_success):
        raise Unverified("no-cross-origin")
    elif not sent and allowed and with_cookies:
        raise Unverified("no-origin")
    else:
        yield Hit("cors-ok", [] if allowed else [ORIGIN], lines)


def framing(seen: Seen) -> Iterator[Hit]:
    """Checks whether another site can put the page in a frame. A `<meta>` tag has no say in that."""
    severity: Severity | None = "High" if seen.has_password else "Low" if seen.kind == "api" else None
    ancestors = [
        policy.directives["frame-ancestors"]
        for policy in policies_of(seen)
        if "frame-ancestors" in policy.directives and not policy.in_meta
    ]
    if ancestors:  # browsers then ignore X-Frame-Options
        lines = [f"{CSP}: frame-ancestors {' '.join(sources)}" for sources in ancestors]
        if all(any(map(is_any_host, sources)) for sources in ancestors):
            yield Hit("framing-wildcard", lines=lines, severity=severity)
        else:
            yield Hit("framing-ok", lines=lines)
    # By the HTML standard, a repeated value counts once, and values that conflict forbid framing.
    elif {"deny", "sameorigin"}.intersection(seen.response.items(OPTIONS)):
        yield Hit("framing-ok", [OPTIONS])
    else:
        yield Hit(
            "framing-invalid" if seen.response.all(OPTIONS) else "framing-missing", [OPTIONS], (), severity
        )


def nosniff(seen: Seen) -> Iterator[Hit]:
    if seen.response.items(NOSNIFF)[:1] == ["nosniff"]:  # browsers read only the first value
        yield Hit("nosniff-ok", [NOSNIFF])
    else:
        yield Hit("nosniff-invalid" if seen.response.all(NOSNIFF) else "nosniff-missing", [NOSNIFF])


def referrer(seen: Seen) -> Iterator[Hit]:
    """Checks the referrer policy.

    The last value that a browser knows counts, and a `<meta>` tag comes after the header.
    """
    metas = seen.observation.page.meta_referrers if seen.observation.page else []
    written = [value.strip().lower() for meta in metas for value in meta.split(",")]
    values = seen.response.items(REFERRER) + [_OLD_META_VALUES.get(value, value) for value in written]
    known = [_REFERRER_RULES[value] for value in values if value in _REFERRER_RULES]
    rule = known[-1] if known else "referrer-invalid" if any(values) else "referrer-missing"
    yield Hit(rule, [REFERRER], [f"<meta> {meta}" for meta in metas])


def versions(seen: Seen) -> Iterator[Hit]:
    if any(map(_VERSION.search, seen.response.all("Server"))):
        yield Hit("version-server", ["Server"])
    if sent := [name for name in _FRAMEWORKS if seen.response.first(name)]:
        yield Hit("version-framework", sent)


def deprecated(seen: Seen) -> Iterator[Hit]:
    """Checks for headers that should no longer be sent.

    `X-XSS-Protection: 0` turns the old filter off, which is right.
    """
    if sent := [name for name in _DEPRECATED if set(seen.response.items(name)) - {"0"}]:
        yield Hit("deprecated-headers", sent)


def permissions(seen: Seen) -> Iterator[Hit]:
    members = [_MEMBER.fullmatch(item) for item in seen.response.items(PERMISSIONS)]
    allowed = {member[1]: member[2].strip("()").split() for member in members if member}
    has_stray_comma = any(value.endswith(",") for value in seen.response.all(PERMISSIONS))
    if not members:
        rule = "permissions-missing"
    elif has_stray_comma or not all(members):  # browsers then ignore the whole header
        rule = "permissions-invalid"
    elif any("*" in allowed.get(feature, ()) for feature in _SENSITIVE):
        rule = "permissions-wildcard"
    else:
        rule = "permissions-ok"
    yield Hit(rule, [PERMISSIONS], severity="Info" if seen.kind == "api" else None)


def isolation(seen: Seen) -> Iterator[Hit]:
    """Checks COOP, COEP and CORP. Each of the three takes one value, so browsers ignore a header that is sent twice."""
    for name, (header, protective) in _PROTECTIVE.items():
        values = seen.response.all(header)
        is_set = len(values) == 1 and values[0].partition(";")[0].strip() in protective
        rule = f"{name}-ok" if is_set else f"{name}-missing"
        yield Hit(rule, [header], severity="Info" if seen.kind == "api" else None)
