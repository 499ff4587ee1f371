"""This module reads the front page of Hacker News, by its API."""

from __future__ import annotations

import asyncio
import json
import os
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from kajitori.apps.digest.items import Item, Listing, SourceError, distinct, item_of, without_markup
from kajitori.web import FetchError, fetch

STORIES = 30
_API = "https://hacker-news.firebaseio.com/v0"
_SITE = "https://news.ycombinator.com"


class _Story(BaseModel):
    id: int
    type: str = "story"
    title: str
    time: datetime | None = None
    url: str = ""
    text: str = ""
    dead: bool = False


def is_hacker_news(location: str) -> bool:
    return location.lower().rstrip("/") in ("hackernews", "hacker news", "hn", _SITE, f"{_SITE}/news")


async def read_hacker_news() -> Listing:
    """Reads the front page. A story that cannot be read is left out, unless none can."""
    api = os.environ.get("HACKER_NEWS_API_URL", "").rstrip("/") or _API
    numbers = await _get(api, "topstories")
    if not isinstance(numbers, list):
        raise SourceError("The Hacker News API gave no list of stories.")
    room = asyncio.Semaphore(10)

    async def story(number: int) -> Item | None:
        try:
            async with room:
                found = _Story.model_validate(await _get(api, f"item/{number}"))
        except (FetchError, SourceError, ValidationError):
            return None
        if found.dead or found.type == "job":
            return None
        date = found.time and found.time.astimezone(UTC)
        link = found.url or f"{_SITE}/item?id={found.id}"
        return item_of(found.title, link, "", date, without_markup(found.text))

    items = distinct(await asyncio.gather(*(story(n) for n in numbers[:STORIES] if isinstance(n, int))))
    if numbers and not items:
        raise SourceError("None of the stories of Hacker News can be read.")
    return Listing(title="Hacker News", items=items)


async def _get(api: str, path: str) -> Any:
    allowed = [urlsplit(api).hostname or ""]
    got = await fetch(f"{api}/{path}.json", allow_private=allowed, max_bytes=1_000_000, timeout=15)
    if got.status != 200:
        raise SourceError(f"The Hacker News API answered {got.status}.")
    try:
        return json.loads(got.body)
    except (ValueError, RecursionError):
        raise SourceError("The Hacker News API gave something other than JSON.") from None
