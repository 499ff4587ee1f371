"""This module reads URLs as people type them, and writes them as a report may show them."""

from __future__ import annotations

import contextlib
import re
import unicodedata

from yarl import URL

from kajitori import UsageError
from kajitori.text import expand, mend, shorten
from kajitori.web import redact_url

MAX_URLS = 500
MAX_URL_CHARS = 8_000

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*+://")
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:.]+")
_LOGIN = re.compile(r"(?<=//)[^/]*@")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])([:/]|$)", re.IGNORECASE)


def parse(typed: str) -> URL:
    """Parses a typed URL. A bare host means HTTPS, or HTTP on this machine. The error never repeats a password."""
    text = typed.strip()
    if not _SCHEME.match(text):
        text = unicodedata.normalize("NFKC", text)
    if not _SCHEME.match(text):
        text = f"{'http' if _LOOPBACK.match(text) else 'https'}://{text}"
    if len(text) > MAX_URL_CHARS:
        raise UsageError(f"A URL may have {MAX_URL_CHARS:,} characters at most.")
    with contextlib.suppress(ValueError, IndexError):
        url = URL(str(URL(text)))
        is_web = url.scheme in ("http", "https") and url.port and _HOST.fullmatch(url.raw_host or "")
        if is_web and text.isprintable() and " " not in text and not re.search(r"://https?:?/", text):
            return url.with_fragment(None) if url.raw_path != "/" or url.query else url.with_path("/")
    quoted = shorten(redact_url(typed[:MAX_URL_CHARS].rpartition("@")[2]), 80)
    raise UsageError(f"{quoted!r} is not a URL like https://example.com/page.")


def public(typed: str) -> str:
    """Returns the URL as the journal and a report have it: without a login or a token."""
    return redact_url(str(parse(typed)))


def listed(text: str, name: str) -> list[str]:
    """Returns the URLs of a file that has one a line, with blank lines, `#` comments and `${VARIABLES}`."""
    urls = []
    for number, line in enumerate(text.splitlines(), 1):
        entry = re.split(r"(?:^|\s)[#＃]", line, maxsplit=1)[0].strip().rstrip(",;").strip("\"'")
        if entry and entry.lower() not in ("url", "urls"):  # a spreadsheet's heading
            try:
                parse(entry := expand(entry, "This line"))
            except UsageError as error:
                raise UsageError(f"{name}:{number}: {error} Write one URL a line.") from None
            urls.append(entry)
    return urls


def shown(url: str) -> str:
    """Returns an address that a site chose, without the parts in which a password or a token travels."""
    return shorten(mend(re.split("[?#;]", _LOGIN.sub("", url[:MAX_URL_CHARS]), maxsplit=1)[0]), 300)
