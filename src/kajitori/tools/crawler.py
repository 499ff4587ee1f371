"""This module fetches as a well-behaved robot does: by robots.txt (RFC 9309), and at a pace for each host."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kajitori.core.errors import UsageError
from kajitori.core.threads import in_thread
from kajitori.models.failures import retry_after
from kajitori.sandbox import fetch as fetching
from kajitori.sandbox.fetch import MAX_BYTES, MAX_REDIRECTS, TIMEOUT, Fetched, FetchError, FetchRefused

if TYPE_CHECKING:
    from protego import Protego
    from yarl import URL


AGENT = "kajitori"
INTERVAL = 0.5
AT_ONCE = 2
MAX_WAIT = 60.0
MAX_ROBOTS_BYTES = 512_000  # the least that RFC 9309 allows
_TRIES = 3
_KEEP_RULES, _KEEP_FAILURE = 86_400.0, 60.0


@dataclass(slots=True)
class _Site:
    """`_Site` is one scheme, host and port, which is what a robots.txt covers. It has `rules` or a `failure`."""

    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    rules: Protego | None = None
    failure: str = ""
    stale_at: float = 0.0


@dataclass(slots=True)
class _Host:
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    sites: dict[str, _Site] = field(default_factory=dict)
    interval: float = 0.0
    last_start: float = float("-inf")
    closed_until: float = 0.0


class Crawler:
    """`Crawler` fetches politely, by robots.txt. Keep one for all of your fetches: it holds each host's rules and pace.

    Args:
        interval: Seconds between the starts of two requests to one host, unless its Crawl-delay is longer.
    """

    def __init__(self, interval: float | None = None) -> None:
        self._interval = INTERVAL if interval is None else interval
        if not 0 <= self._interval <= MAX_WAIT:
            raise UsageError(f"interval is from 0 to {MAX_WAIT:g} seconds; got {interval!r}.")
        self._hosts: dict[asyncio.AbstractEventLoop, dict[str, _Host]] = {}

    async def fetch(
        self,
        url: str,
        *,
        allow_private: Sequence[str] = (),
        max_bytes: int = MAX_BYTES,
        timeout: float = TIMEOUT,
    ) -> Fetched:
        """Acts like `fetch`, but `timeout` is for each request. What robots.txt forbids raises `FetchRefused`."""
        fetching.check_limits(max_bytes, timeout)
        target, redirects = fetching.parse_url(url), list[str]()
        while len(redirects) <= MAX_REDIRECTS:
            await self._check_robots(target, allow_private, timeout)
            got = await self._get(target, allow_private, max_bytes, timeout)
            if not got.location:
                return dataclasses.replace(got, redirects=tuple(redirects))
            redirects.append(str(target.with_user(None)))
            target = fetching.parse_url(got.location, target)
        raise FetchError(f"{target.host} redirects more than {MAX_REDIRECTS} times.")

    async def _get(self, url: URL, allow_private: Sequence[str], max_bytes: int, timeout: float) -> Fetched:
        """Fetches one hop. A host that asks for a wait gets it from every fetch."""
        host = self._host(url)
        for attempt in range(_TRIES):
            async with self._turn(url):
                got = await fetching.fetch(
                    str(url),
                    allow_private=allow_private,
                    max_bytes=max_bytes,
                    timeout=timeout,
                    follow_redirects=False,
                )
            if got.status not in (429, 503):
                break
            asked = retry_after({name.lower(): value for name, value in got.headers})
            if asked is None and got.status == 503:
                break
            wait = 2.0**attempt if asked is None else asked
            host.closed_until = max(host.closed_until, time.monotonic() + wait)
        return got

    async def _check_robots(self, url: URL, allow_private: Sequence[str], timeout: float) -> None:
        host, origin = self._host(url), url.with_user(None).origin()
        site = host.sites.setdefault(str(origin), _Site())
        async with site.reading:
            if time.monotonic() >= site.stale_at:
                try:
                    site.rules, site.failure = await self._rules(origin, allow_private, timeout), ""
                    host.interval = max(host.interval, site.rules.crawl_delay(AGENT) or 0.0)
                except FetchRefused:
                    raise  # the next caller may be allowed there
                except FetchError as error:
                    site.rules, site.failure = None, str(error)
                site.stale_at = time.monotonic() + (_KEEP_FAILURE if site.failure else _KEEP_RULES)
        if site.rules is None:
            raise FetchError(f"{site.failure} With no robots.txt to go by, the page was not asked for.")
        if not await in_thread(site.rules.can_fetch, str(url.with_user(None)), AGENT):
            raise FetchRefused(f"The robots.txt of {url.host} does not allow this page.")

    async def _rules(self, origin: URL, allow_private: Sequence[str], timeout: float) -> Protego:
        """Fetches a site's robots.txt. A redirect may lead to another host, and the rules there hold for this one."""
        from protego import Protego

        async with self._turn(origin):
            got = await fetching.fetch(
                str(origin.with_path("/robots.txt")),
                allow_private=allow_private,
                max_bytes=MAX_ROBOTS_BYTES,
                timeout=timeout,
            )
        if got.status >= 500 or got.status == 429:
            raise FetchError(f"{origin.host} answered {got.status} for /robots.txt.")
        text = got.body.decode("utf-8-sig", "replace") if got.status < 300 else ""
        # Half a rule would say something else than the whole.
        return await in_thread(Protego.parse, text.rpartition("\n")[0] if got.cut else text)

    @asynccontextmanager
    async def _turn(self, url: URL) -> AsyncIterator[None]:
        host, deadline = self._host(url), time.monotonic() + MAX_WAIT
        async with host.slots:
            while True:
                due = max(host.last_start + max(self._interval, host.interval), host.closed_until)
                if (wait := due - time.monotonic()) <= 0:
                    break
                if due > deadline:
                    raise FetchError(f"{url.host} asks for a wait of over {MAX_WAIT:g} s. Try later.")
                await asyncio.sleep(wait)
            host.last_start = time.monotonic()
            yield

    def _host(self, url: URL) -> _Host:
        """Returns the host's state on this event loop: locks belong to one, and an agent may be run on many."""
        for loop in list(self._hosts):
            if loop.is_closed():
                self._hosts.pop(loop, None)
        hosts = self._hosts.setdefault(asyncio.get_running_loop(), {})
        return hosts.setdefault((url.raw_host or "").rstrip("."), _Host())
