"""This module holds the checks, by name. Each is a pure function from what was seen to what it means."""

from collections.abc import Callable, Iterable

from kajitori.apps.audit.checks import csp, headers, transport
from kajitori.apps.audit.checks.hits import Hit, Seen

CHECKS: dict[str, Callable[[Seen], Iterable[Hit]]] = {
    "https": transport.https,
    "hsts": transport.hsts,
    "csp": csp.csp,
    "framing": headers.framing,
    "nosniff": headers.nosniff,
    "referrer": headers.referrer,
    "permissions": headers.permissions,
    "isolation": headers.isolation,
    "cookies": headers.cookies,
    "cors": headers.cors,
    "versions": headers.versions,
    "deprecated": headers.deprecated,
    "mixed_content": transport.mixed_content,
}
