"""This module defines an audit's targets, and visits each: three ordinary GETs at most, and their redirects."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, Field, model_validator
from yarl import URL

from kajitori import home
from kajitori.apps.audit import urls
from kajitori.apps.audit.observation import Observation, Response, read_page
from kajitori.apps.audit.pasted import read_pasted
from kajitori.text import decode
from kajitori.web import Fetched, FetchError, FetchRefused, fetch, redact_url, seal_url, unseal_url

MAX_REDIRECTS = 10
MAX_PAGE_BYTES = 2_000_000
TIMEOUT = 15.0
PLAIN_TIMEOUT = 5.0  # a firewall often drops port 80 in silence
STRANGER = "https://kajitori-audit.invalid"

sealed_urls: dict[tuple[Path, str], str] = {}
"""This holds the targets' credentials by home and public URL, for questions that follow in this process."""


class Target(BaseModel, hide_input_in_errors=True):
    """A Target is a URL to audit, with its headers if they were pasted.

    It is journalled, so it holds no password, token or cookie's value in the clear. Make one with `Target.of`.
    """

    NOT_IN_STEP_KEYS: ClassVar = ("sealed",)
    url: str
    pasted: Observation | None = None
    sealed: str = Field(default="", repr=False)
    """The URL with its credentials, encrypted."""

    @classmethod
    def of(cls, url: str, headers: str | None = None) -> Target:
        """Makes a target, or raises `UsageError`. With `headers` from curl or a browser, no request is made."""
        if headers is None:
            return cls(url=url)
        whole = urls.parse(url)
        pasted = read_pasted(str(whole.with_user(None)), headers)
        return cls(url=url, pasted=pasted.without_credentials(str(whole)))

    @model_validator(mode="after")
    def _seal_credentials(self) -> Self:
        whole = str(urls.parse(self.url))
        self.url = urls.public(whole)
        if self.url != whole and self.pasted is None:
            self.sealed = seal_url(whole)
        if self.sealed:
            sealed_urls[home(), self.url] = self.sealed
        return self


async def scan_sealed(sealed: str, *, requests: int = 3) -> Observation:
    """Does what `scan` does, for a URL that has credentials."""
    url = await asyncio.to_thread(unseal_url, sealed)
    return (await scan(url, requests=requests)).without_credentials(url)


async def scan(url: str, *, typed: bool = True, requests: int = 3) -> Observation:
    """Fetches the page, the page as a stranger's script would ask for it, and the page over plain HTTP.

    Args:
        typed: The user chose the URL, so it may be a private one.
        requests: How many of those three to make.
    """
    start, seen = URL(url), Observation(url=url, source="fetched", requests=1)
    visit = _Visit(start, typed)
    try:
        last = await visit.follow(start, seen.redirects)
    except FetchError as error:
        is_refused = isinstance(error, FetchRefused) and bool(seen.redirects)
        seen.failure = "refused-redirect" if is_refused else "unreachable"
        seen.detail = seen.redirects[-1].first("Location") if is_refused else str(error)
        return seen
    seen.response = _response(last)
    if seen.response.is_html:
        seen.page = read_page(page_text(last.body), is_whole=not last.cut)
    if not seen.response.is_success:
        return seen
    if requests > 1:
        seen.requests, seen.origin = 2, STRANGER
        with contextlib.suppress(FetchError):  # that check is then unverified, as is the next
            seen.cross_origin = _response(await visit.get(URL(last.url), origin=STRANGER))
    if requests > 2 and (plain := plain_url(start)):
        seen.requests = 3
        with contextlib.suppress(FetchError):
            seen.plain = _response(await _Visit(plain, typed).follow(plain, [], until_https=True))
    return seen


def plain_url(url: URL) -> URL | None:
    """Returns the site's plain HTTP address, or None for a site on a port of its own, where there is no telling."""
    if (url.scheme, url.port) != ("https", 443):
        return None
    plain = url.with_user(None).with_port(None).with_scheme("http").with_query(None)
    # No token goes unencrypted.
    return plain if redact_url(str(plain)) == str(plain) else plain.with_path("/")


class _Visit:
    def __init__(self, start: URL, typed: bool) -> None:
        self._start, self._typed = start, typed

    async def follow(self, url: URL, redirects: list[Response], *, until_https: bool = False) -> Fetched:
        for _ in range(MAX_REDIRECTS + 1):
            got = await self.get(url, timeout=PLAIN_TIMEOUT if until_https else TIMEOUT)
            if not got.location or (until_https and got.location.lower().startswith("https://")):
                return got
            redirects.append(_response(got))
            try:
                url = url.join(URL(got.location))
                url = url.with_user(None) if url.absolute else url
            except (ValueError, IndexError):
                raise FetchError(f"It redirects to {urls.shown(got.location)}, which is no URL.") from None
        raise FetchError(f"It redirects more than {MAX_REDIRECTS} times. The page may need cookies.")

    async def get(self, url: URL, *, origin: str = "", timeout: float = TIMEOUT) -> Fetched:
        allowed = []
        if self._typed and self._is_own(url):
            allowed = [f"{url.host_subcomponent}:{url.port}"]
            if self._start.user or self._start.password:
                url = url.with_user(self._start.user).with_password(self._start.password)
        return await fetch(
            str(url),
            allow_private=allowed,
            max_bytes=MAX_PAGE_BYTES,
            timeout=timeout,
            headers={"Accept": "text/html,*/*;q=0.8", **({"Origin": origin} if origin else {})},
            follow_redirects=False,
        )

    def _is_own(self, url: URL) -> bool:
        """Tells whether a URL is the typed host and port, or its move to HTTPS. Other ports may be other services."""
        start = self._start
        is_upgrade = (start.scheme, url.scheme) == ("http", "https")
        is_same = (url.scheme, url.port) == (start.scheme, start.port)
        return url.raw_host == start.raw_host and (is_same or is_upgrade)


def _response(got: Fetched) -> Response:
    return Response.of(got.url, got.status, got.headers)


def page_text(body: bytes) -> str:
    try:
        return decode(body)
    except UnicodeError:  # tags are ASCII in any other encoding
        return body.decode("utf-8", "replace")
