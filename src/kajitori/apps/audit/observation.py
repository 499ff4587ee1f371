"""This module defines what was seen of a site. It goes into the journal, so secrets are taken out as it is made."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from kajitori.apps.audit.page import Page
from kajitori.apps.audit.urls import public, shown
from kajitori.text import mend
from kajitori.web import Credentials

HIDDEN = "…"
DELETED = "Max-Age=0"

_SECRET = re.compile("auth|token|secret|key|sess|cookie|csrf|xsrf|jwt|password|signature")
_OURS = ("source", "failure")
_ADDRESSES = ("location", "content-location", "refresh", "link", "referer")
# Browsers ignore a value after the first two, as in `Secure=true`.
_FLAG = re.compile(r"(secure|httponly)(?=\s*(=|$))|samesite\s*(=\s*[a-z]{0,12}|$)", re.IGNORECASE)


class Response(BaseModel):
    url: str
    status: int | None
    """None if pasted headers came without a status line."""
    headers: list[tuple[str, str]]

    @classmethod
    def of(cls, url: str, status: int | None, headers: Iterable[tuple[str, str]]) -> Response:
        pairs = [(mend(name), _without_secrets(name.lower(), mend(value).strip())) for name, value in headers]
        return cls(url=shown(url), status=status, headers=pairs)

    def all(self, name: str) -> list[str]:
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def first(self, name: str) -> str:
        return next(iter(self.all(name)), "")

    def items(self, name: str) -> list[str]:
        """Returns the members of a comma-separated header, over all its lines, in lower case."""
        return [item.strip().lower() for value in self.all(name) for item in value.split(",") if item.strip()]

    @property
    def is_https(self) -> bool:
        return self.url.startswith("https:")

    @property
    def is_success(self) -> bool:
        return self.status is None or 200 <= self.status < 300

    @property
    def is_html(self) -> bool:
        """Tells whether the response is HTML. With no type, a browser may take it for HTML."""
        kind = self.first("Content-Type").partition(";")[0].lower()
        return not kind or "html" in kind


class Observation(BaseModel):
    url: str
    source: Literal["fetched", "pasted"]
    redirects: list[Response] = []
    response: Response | None = None
    page: Page | None = None
    failure: Literal["", "unreachable", "refused-redirect"] = ""
    detail: str = ""
    origin: str = ""
    """The `Origin` of a stranger that was sent, and `cross_origin` the answer to it."""
    cross_origin: Response | None = None
    plain: Response | None = None
    """Where asking for the same page over plain HTTP ended."""
    requests: int = 0
    """Besides redirects."""

    def without_credentials(self, url: str) -> Observation:
        """Returns a copy without the credentials of the URL that was asked for, wherever the site has repeated them."""
        scrub = Credentials(url).scrub

        def scrubbed(value: object) -> object:
            if isinstance(value, dict):
                return {name: each if name in _OURS else scrubbed(each) for name, each in value.items()}
            if isinstance(value, list):
                return list(map(scrubbed, value))
            return scrub(value) if isinstance(value, str) else value

        return Observation.model_validate(scrubbed(self.model_dump(mode="json") | {"url": public(url)}))


def is_kept_whole(name: str) -> bool:
    """Tells whether the value of this header is there to be judged."""
    return name.lower() not in _ADDRESSES and not _SECRET.search(name.lower())


def _without_secrets(name: str, value: str) -> str:
    if name == "set-cookie":
        pair, *attributes = value.split(";")
        flags = [flag[0] for each in attributes if (flag := _FLAG.match(each.strip()))]
        flags += [DELETED] * _deletes(attributes)
        return "; ".join([f"{pair.partition('=')[0].strip() if '=' in pair else ''}={HIDDEN}", *flags])
    if name in _ADDRESSES:
        return shown(value)
    return HIDDEN if _SECRET.search(name) else value


def _deletes(attributes: list[str]) -> bool:
    """Tells whether the line removes a cookie. Max-Age overrides Expires, for which frameworks write 1970 or so."""
    values = {key.strip(): text.strip() for key, _, text in (a.lower().partition("=") for a in attributes)}
    if "max-age" in values:
        return bool(re.fullmatch(r"0+|-\d+", values["max-age"]))
    return bool(re.search(r"\b19[7-9]\d\b", values.get("expires", "")))
