"""This module holds the checks. Each is a pure function from what was seen of a site to the rules that apply."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kajitori.apps.audit.observation import DELETED, Observation, Response
from kajitori.apps.audit.rules import RULES, Severity, rank

PageKind = Literal["active", "unseen", "static", "api"]
HSTS = "Strict-Transport-Security"
YEAR = 31_536_000
HALF_A_YEAR = 15_552_000
CSP = "Content-Security-Policy"
REPORT_ONLY = f"{CSP}-Report-Only"

_NONCE_OR_HASH = re.compile(r"'(nonce|sha256|sha384|sha512)-[a-z0-9+/_-]+={0,2}'")
_ANY_HOST = re.compile(r"(https?|ftp):|((https?|ftp)://)?\*(\.[a-z]+)?(:[0-9*]+)?(/.*)?")
_DIRECTIVE = re.compile(r"[a-z]+-src(-elem|-attr)?|frame-ancestors|base-uri|form-action")
_UNQUOTED = {"self", "none", "unsafe-inline", "unsafe-eval", "strict-dynamic"}
_WORST_ON: dict[str, Severity] = {"static": "Medium", "api": "Low"}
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


@dataclass(frozen=True)
class Seen:
    """A Seen is an observation that reached the site's own page."""

    observation: Observation
    response: Response

    @property
    def kind(self) -> PageKind:
        if not self.response.is_html:
            return "api"
        if self.observation.page is None:
            return "unseen"
        return "static" if self.observation.page.is_static else "active"

    @property
    def has_password(self) -> bool:
        return bool(self.observation.page and self.observation.page.password_fields)


@dataclass(frozen=True)
class Hit:
    """A Hit is a rule that applies. Its evidence is the response's `headers` of these names, and further `lines`."""

    rule: str
    headers: Sequence[str] = ()
    lines: Sequence[str] = ()
    severity: Severity | None = None
    subject: str = ""
    """What tells it from other hits of the rule, as a part of its id."""
    fix: dict[str, str] | None = None


class Unverified(Exception):
    """This error says that a check cannot be made. Its argument names the phrase that says why."""


def https(seen: Seen) -> Iterator[Hit]:
    plain, hops = seen.observation.plain, [*seen.observation.redirects, seen.response]
    if not seen.response.is_https:
        severity: Severity | None = "Critical" if seen.has_password else None
        yield Hit("https-missing", lines=_redirect_lines(hops), severity=severity)
    elif not hops[0].is_https:
        yield Hit("https-ok", lines=_redirect_lines(hops))
    elif plain and plain.is_success:
        yield Hit("https-no-redirect", lines=_redirect_lines([plain]))
    elif plain and (plain.status or 0) < 400 and plain.first("Location").lower().startswith("https://"):
        yield Hit("https-ok", lines=_redirect_lines([plain]))
    else:
        raise Unverified("no-plain")


def hsts(seen: Seen) -> Iterator[Hit]:
    directives, age = _hsts_directives(seen.response), max_age(seen.response)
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
    """Returns HSTS's max-age, or None if a browser would ignore the header, as for a repeated directive (RFC 6797)."""
    directives = _hsts_directives(response)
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
    if any("upgrade-insecure-requests" in policy.directives for policy in _policies_of(seen)):
        return
    if page.mixed_active:
        yield Hit("mixed-active", lines=page.mixed_active)
    if page.mixed_passive:
        yield Hit("mixed-passive", lines=page.mixed_passive)
    if not (page.is_whole or page.mixed_active or page.mixed_passive):
        raise Unverified("no-page")


def _hsts_directives(response: Response) -> list[tuple[str, str]]:
    """Returns the directives of the first HSTS header, since browsers read no other."""
    parts = (part.partition("=") for part in response.first(HSTS).lower().split(";") if part.strip())
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _redirect_lines(hops: list[Response]) -> list[str]:
    return [f"{hop.url} {hop.status or ''} {hop.first('Location')}".strip() for hop in hops]


@dataclass(frozen=True)
class ContentPolicy:
    directives: dict[str, list[str]]
    in_meta: bool
    has_repeats: bool

    def sources(self, *names: str) -> list[str] | None:
        """Returns the sources of the first of these directives, or None if nothing restricts such content."""
        return next((self.directives[n] for n in (*names, "default-src") if n in self.directives), None)


def _policies_of(seen: Seen) -> list[ContentPolicy]:
    """Returns the policies that are enforced. A comma starts another policy."""
    page = seen.observation.page
    policies = [_parse(text, in_meta=False) for text in seen.response.items(CSP)]
    policies += [_parse(text.lower(), in_meta=True) for text in (page.meta_policies if page else ())]
    return [policy for policy in policies if policy.directives]


def csp(seen: Seen) -> Iterator[Hit]:
    """Checks the CSP. Content must satisfy every policy, so a weakness counts only if all have it."""
    policies, page = _policies_of(seen), seen.observation.page
    metas = [f"<meta> {text}" for text in page.meta_policies] if page else []
    headers = [CSP, REPORT_ONLY] if seen.response.all(REPORT_ONLY) and not policies else [CSP]
    rules = _verdict(policies) or ["csp-report-only" if REPORT_ONLY in headers else "csp-missing"]
    for rule in rules:
        severity = max(RULES[rule].severity, _WORST_ON.get(seen.kind, "Critical"), key=rank)
        yield Hit(rule, headers, metas, severity)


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
        "csp-wildcard": any(_ANY_HOST.fullmatch(host) or host == "data:" for host in hosts),
        "csp-insecure-source": any(host == "*" or host.startswith(("http:", "ftp:")) for host in hosts),
        "csp-unsafe-eval": code is None or "'unsafe-eval'" in code,
        "csp-objects": objects is None or any(map(_ANY_HOST.fullmatch, objects)) or "data:" in objects,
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
    written = [each for sources in policy.directives.values() for each in sources]
    lacks_quotes = not _UNQUOTED.isdisjoint(written)
    lacks_semicolon = any(_DIRECTIVE.fullmatch(each) for each in written)
    trusts_nothing = "'strict-dynamic'" in scripts and not _has_nonce(scripts)
    return policy.has_repeats or lacks_quotes or lacks_semicolon or trusts_nothing


def _parse(text: str, *, in_meta: bool) -> ContentPolicy:
    written = [words for part in text.split(";") if (words := part.split())]
    directives = {name: sources for name, *sources in reversed(written)}  # the first of a name counts
    return ContentPolicy(directives, in_meta, has_repeats=len(directives) < len(written))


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
        for policy in _policies_of(seen)
        if "frame-ancestors" in policy.directives and not policy.in_meta
    ]
    if ancestors:  # browsers then ignore X-Frame-Options
        lines = [f"{CSP}: frame-ancestors {' '.join(sources)}" for sources in ancestors]
        if all(any(map(_ANY_HOST.fullmatch, sources)) for sources in ancestors):
            yield Hit("framing-wildcard", lines=lines, severity=severity)
        else:
            yield Hit("framing-ok", lines=lines)
    # By the HTML standard, a repeated value counts once, and values that conflict forbid framing.
    elif {"deny", "sameorigin"}.intersection(seen.response.items(OPTIONS)):
        yield Hit("framing-ok", [OPTIONS])
    else:
        rule = "framing-invalid" if seen.response.all(OPTIONS) else "framing-missing"
        yield Hit(rule, [OPTIONS], severity=severity)


def nosniff(seen: Seen) -> Iterator[Hit]:
    if seen.response.items(NOSNIFF)[:1] == ["nosniff"]:  # browsers read only the first value
        yield Hit("nosniff-ok", [NOSNIFF])
    else:
        yield Hit("nosniff-invalid" if seen.response.all(NOSNIFF) else "nosniff-missing", [NOSNIFF])


def referrer(seen: Seen) -> Iterator[Hit]:
    """Checks the last referrer policy that a browser knows, where a `<meta>` tag comes after the header."""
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
    """Checks for headers that should no longer be sent, but for `X-XSS-Protection: 0`, which turns the filter off."""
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


CHECKS: dict[str, Callable[[Seen], Iterable[Hit]]] = {
    "https": https,
    "hsts": hsts,
    "csp": csp,
    "framing": framing,
    "nosniff": nosniff,
    "referrer": referrer,
    "permissions": permissions,
    "isolation": isolation,
    "cookies": cookies,
    "cors": cors,
    "versions": versions,
    "deprecated": deprecated,
    "mixed_content": mixed_content,
}
