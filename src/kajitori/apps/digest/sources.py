"""This module fetches sources: many at once, each only if it has changed, and going on past those that fail."""

from __future__ import annotations

import asyncio
import json
import os
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ValidationError

from kajitori import UsageError
from kajitori.apps.digest.addresses import Address, is_url, may_be_stored
from kajitori.apps.digest.archive import WritableArchive
from kajitori.apps.digest.config import DEFAULT_ZONE, HACKER_NEWS, MAX_SOURCES, Config, Source
from kajitori.apps.digest.feeds import Parser
from kajitori.apps.digest.items import Item, Listing, SourceError, distinct, item_of, one_line, without_markup
from kajitori.apps.digest.records import SourceReport
from kajitori.text import read_bytes
from kajitori.web import FetchError, fetch

MAX_BYTES = 10_000_000
AT_ONCE = 16
_ACCEPT = "application/atom+xml, application/rss+xml, application/feed+json, text/html;q=0.8, */*;q=0.5"
_FAILURES = (SourceError, FetchError, UsageError)
_FRONT_PAGE_STORIES = 30
_HACKER_NEWS_API = "https://hacker-news.firebaseio.com/v0"


class _Copy(BaseModel):
    """A Copy is what a URL gave last time, and the headers that ask whether it has changed."""

    conditions: dict[str, str]
    listing: Listing


@dataclass(frozen=True, slots=True)
class SourceResult:
    report: SourceReport
    items: list[Item]


async def read_source(location: str | os.PathLike[str], *, timezone: str = DEFAULT_ZONE) -> list[Item]:
    """Returns what a URL, a file or `hackernews` gives. For OPML that is its feeds, which are not fetched.

    Raises `SourceError`, or `UsageError` for a file that cannot be opened.
    """
    try:
        source = Source(url=os.fspath(location), timezone=timezone)
    except ValidationError as error:
        raise UsageError(error.errors()[0]["msg"].removeprefix("Value error, ") + ".") from None
    address = Address.literal(source.url)
    try:
        async with aclosing(Parser()) as parser:
            listing = await _read(source, address, _host_of(source.url), parser, None)
    except (SourceError, FetchError) as error:
        shown = address.shown if is_url(source.url) else source.url
        raise SourceError(f"Cannot read {shown}: {address.scrub(str(error))}") from None
    return _succeeded(source, address, listing).items


async def read_all(config: Config, ledger: WritableArchive) -> list[SourceResult]:
    """Reads the sources in order, with an OPML file's feeds in its place. Raises `SourceError` if all fail."""
    room, parser = asyncio.Semaphore(AT_ONCE), Parser()

    async def visit(
        source: Source, address: Address, allowed: list[str], is_listed: bool = False
    ) -> list[SourceResult]:
        try:
            async with room:
                listing = await _read(source, address, allowed, parser, ledger)
            if listing.kind != "opml":
                return [_succeeded(source, address, listing)]
            if is_listed or not 0 < len(listing.items) <= MAX_SOURCES:
                raise SourceError(f"An OPML file lists 1 to {MAX_SOURCES} feeds, and no other OPML file.")
        except _FAILURES as error:
            return [_failed(source.name, address, str(error))]
        found = await asyncio.gather(*(follow(source, address, entry) for entry in listing.items))
        return [result for each in found for result in each]

    async def follow(opml: Source, at: Address, entry: Item) -> list[SourceResult]:
        """Reads an OPML file's feed. A list from the web, unlike the user's, may name no file or other private host."""
        is_own, location = not is_url(at.location), entry.url
        if is_own and "://" not in location:
            location = str(Path(at.location).parent / location)
        address = Address.literal(location)
        name = at.scrub(address.scrub(entry.title))[:80]  # many readers export the URL as the title
        try:
            source = Source(url=location, name=name, timezone=opml.timezone)
        except ValidationError:
            source = None
        if source is None or not (is_own or is_url(location)):
            return [_failed(name, at, "Its address is not a plain web URL.")]
        address = Address(source.url, at.scrub(address.shown), at.values, (at.location,))
        return await visit(source, address, _host_of(source.url if is_own else at.location), is_listed=True)

    addresses = await asyncio.to_thread(lambda: [Address.configured(each.url) for each in config.sources])
    zoned = [
        each.model_copy(update={"timezone": each.timezone or config.timezone}) for each in config.sources
    ]
    async with aclosing(parser):
        found = await asyncio.gather(
            *(visit(source, at, _host_of(at.location)) for source, at in zip(zoned, addresses, strict=True))
        )
    results = [result for each in found for result in each]
    if all(result.report.error for result in results):
        lines = [f"\n  {each.report.name}: {each.report.error}" for each in results[:20]]
        raise SourceError(f"No source can be read, so there is no digest.{''.join(lines)}")
    return results


async def _read(
    source: Source, address: Address, allowed: list[str], parser: Parser, ledger: WritableArchive | None
) -> Listing:
    zone = ZoneInfo(source.timezone or DEFAULT_ZONE)
    if source.url == "hackernews":
        return await _read_hacker_news()
    if is_url(address.location):
        listing = await _download(address.location, address, allowed, zone, parser, ledger)
        for url in listing.feeds[:2]:
            try:
                feed = await _download(url, address, allowed, zone, parser, ledger)
            except _FAILURES:
                continue  # the page's own headlines will do
            if feed.kind == "feed" and feed.items:
                return feed
    else:
        body = await asyncio.to_thread(read_bytes, address.location, MAX_BYTES)
        listing = await parser.read(body, zone)
    if listing.kind == "page" and not listing.items:
        raise SourceError("The page has no feed and no headline links. It may need JavaScript or a login.")
    return listing


async def _download(
    url: str,
    address: Address,
    allowed: list[str],
    zone: ZoneInfo,
    parser: Parser,
    ledger: WritableArchive | None,
) -> Listing:
    name = f"{url} {zone}"
    copy = await asyncio.to_thread(ledger.cached, name, _Copy) if ledger else None
    headers = {"Accept": _ACCEPT, **(copy.conditions if copy else {})}
    got = await fetch(url, allow_private=allowed, max_bytes=MAX_BYTES, headers=headers)
    visited = (url, *got.redirects, got.url)
    if got.status == 304 and copy:
        listing, conditions = copy.listing, copy.conditions
    elif got.status != 200:
        raise SourceError(f"The server answered {got.status}.")
    elif got.cut:
        raise SourceError(f"It is over the limit of {MAX_BYTES // 10**6} MB.")
    else:
        listing = await parser.read(got.body, zone, got.url, got.header("Content-Type") or "")
        answers = {"If-None-Match": got.header("ETag"), "If-Modified-Since": got.header("Last-Modified")}
        conditions = {header: value for header, value in answers.items() if value and value.isprintable()}
    listing = await asyncio.to_thread(address.scrubbed, listing, *visited)
    if ledger and (conditions or copy):
        named = " ".join([*conditions.values(), *listing.feeds])
        is_harmless = may_be_stored(listing) and address.scrub(named, *visited) == named
        if (new := _Copy(conditions=conditions, listing=listing) if is_harmless else None) != copy:
            await asyncio.to_thread(ledger.cache, name, new)
    return listing


def _host_of(location: str) -> list[str]:
    """Returns the host and port that the user named, which may be private, unlike any host that it leads to."""
    try:
        parts = urlsplit(location)
        port = parts.port
    except ValueError:
        return []
    if not (is_url(location) and parts.hostname):
        return []
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return [f"{host}:{each}" for each in ([port] if port else [80, 443])]


def _succeeded(source: Source, address: Address, listing: Listing) -> SourceResult:
    name = source.name or listing.title or address.shown
    items = [item.model_copy(update={"source": name}) for item in listing.items]
    return SourceResult(SourceReport(name=name, location=address.shown, items=len(items)), items)


def _failed(name: str, address: Address, error: str) -> SourceResult:
    cause = one_line(address.scrub(error), 300)
    return SourceResult(SourceReport(name=name or address.shown, location=address.shown, error=cause), [])


class _Story(BaseModel):
    id: int
    type: str = "story"
    title: str
    time: datetime | None = None
    url: str = ""
    text: str = ""
    dead: bool = False


async def _read_hacker_news() -> Listing:
    """Reads the front page of Hacker News, by its API. A story that cannot be read is left out, unless none can."""
    api = os.environ.get("HACKER_NEWS_API_URL", "").rstrip("/") or _HACKER_NEWS_API
    numbers = await _ask_hacker_news(api, "topstories")
    if not isinstance(numbers, list):
        raise SourceError("The Hacker News API gave no list of stories.")
    room = asyncio.Semaphore(10)

    async def story(number: int) -> Item | None:
        try:
            async with room:
                found = _Story.model_validate(await _ask_hacker_news(api, f"item/{number}"))
        except (FetchError, SourceError, ValidationError):
            return None
        if found.dead or found.type == "job":
            return None
        date = found.time and found.time.astimezone(UTC)
        link = found.url or f"{HACKER_NEWS}/item?id={found.id}"
        return item_of(found.title, link, "", date, without_markup(found.text))

    items = distinct(
        await asyncio.gather(*(story(n) for n in numbers[:_FRONT_PAGE_STORIES] if isinstance(n, int)))
    )
    if numbers and not items:
        raise SourceError("None of the stories of Hacker News can be read.")
    return Listing(title="Hacker News", items=items)


async def _ask_hacker_news(api: str, path: str) -> Any:
    allowed = [urlsplit(api).hostname or ""]
    got = await fetch(f"{api}/{path}.json", allow_private=allowed, max_bytes=1_000_000, timeout=15)
    if got.status != 200:
        raise SourceError(f"The Hacker News API answered {got.status}.")
    try:
        return json.loads(got.body)
    except (ValueError, RecursionError):
        raise SourceError("The Hacker News API gave something other than JSON.") from None
