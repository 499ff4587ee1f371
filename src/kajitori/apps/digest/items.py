"""This module defines an article as any source gives it: plain text, a link that is safe to click, and an instant."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Literal
from urllib.parse import unquote, urljoin, urlsplit, urlunsplit

from pydantic import BaseModel

from kajitori import KajitoriError
from kajitori.text import mend

MAX_ITEMS = 1_000
MAX_URL_CHARS = 2_000
MAX_TITLE_CHARS = 300
MAX_EXCERPT_CHARS = 500
_MAX_MARKUP_CHARS = 6_000

_TRACKING = re.compile(
    r"(utm|mtm|pk|wt|at|ns|mc|hsa|__twitter)[_.](?!id$).+|utm_id|(fb|g|d|ms|y|tw)clid|[gw]braid|igshid|xtor"
    r"|_ga|_gl|_hs(enc|mi)|mkt_tok|n_cid|ncid|cmpid|ocid|smid|ref_src|mwrsm",
    re.IGNORECASE,
)
# These names may also choose the page, so they go only when they say where the reader came from.
_REFERRAL = re.compile(r"(ref|from|source|src|via|partner|cmp)=(rss|atom|feed)[\w.-]*|rss=1", re.IGNORECASE)
_PLACES_IN_A_PAGE = ("comments", "more", "top", "main", "content")
_BLANKS = re.compile("[\x00-\x20\x7f-\xa0\u2028\u2029]+")
_INVISIBLE = re.compile("[\u200b\u202a-\u202e\u2066-\u2069\ufeff]")
_BLOCK_TAG = re.compile(r"<(?=/?(?:p|br|div|li|h[1-6]|t[rd]|blockquote)\b)", re.IGNORECASE)


class SourceError(KajitoriError):
    """This error says that a source cannot be fetched or read."""


class Item(BaseModel, frozen=True):
    """An Item is one article. `id` is the same for every spelling of its address, and `date` is in UTC."""

    id: str
    title: str
    url: str
    date: datetime | None = None
    excerpt: str = ""
    source: str = ""


class Listing(BaseModel, frozen=True):
    """A Listing is what one document holds. A `page` may name its `feeds`, and the items of an `opml` are sources."""

    kind: Literal["feed", "page", "opml"] = "feed"
    title: str = ""
    items: list[Item] = []
    feeds: list[str] = []


def item_of(title: str, link: str, base: str, date: datetime | None = None, excerpt: str = "") -> Item | None:
    """Makes an item, or returns None if it has no http(s) link. A post with no title is known by its first words."""
    url = clean_url(link, base)
    if url is None:
        return None
    excerpt = one_line(excerpt, MAX_EXCERPT_CHARS)
    title = one_line(title, MAX_TITLE_CHARS) or one_line(excerpt, 100) or one_line(url, 100)
    return Item(id=id_of(url), title=title, url=url, date=date, excerpt=excerpt)


def distinct(items: Iterable[Item | None]) -> list[Item]:
    """Returns the first item of each article."""
    found: dict[str, Item] = {}
    for item in filter(None, items):
        found.setdefault(item.id, item)
        if len(found) == MAX_ITEMS:
            break
    return list(found.values())


def clean_url(link: str, base: str = "") -> str | None:
    """Returns the absolute address without its tracking parameters, or None if it is not that of a web page."""
    link = mend(link).strip()
    if not link or len(link) > MAX_URL_CHARS:
        return None
    try:
        parts = urlsplit(urljoin(base, link))
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            return None
    except ValueError:
        return None
    host = parts.netloc.rpartition("@")[2]
    url = urlunsplit((parts.scheme, host, parts.path, _untracked(parts.query), _untracked(parts.fragment)))
    return _BLANKS.sub("%20", _INVISIBLE.sub("", url))


def id_of(url: str) -> str:
    """Returns an article's id. A fragment counts, because diaries tell the posts of one day apart by nothing else."""
    parts = urlsplit(url)
    host = re.sub(r"^(www|m)\.|:(80|443)$", "", parts.netloc.lower())
    path = re.sub(r"/(index\.html?|amp/?)?$", "", unquote(parts.path))
    query = sorted(map(unquote, parts.query.split("&")))
    fragment = "" if parts.fragment in _PLACES_IN_A_PAGE else unquote(parts.fragment)
    return short_hash(f"{host}{path}?{'&'.join(query)}#{fragment}")


def short_hash(text: str) -> str:
    return hashlib.sha256(mend(text).encode()).hexdigest()[:12]


def one_line(text: str, limit: int) -> str:
    """Puts text on one line. An ideographic space is kept: a Japanese headline uses it as punctuation."""
    line = _BLANKS.sub(" ", _INVISIBLE.sub("", mend(text[: limit * 20]))).strip()
    return line if len(line) <= limit else line[: limit - 1] + "…"


def without_markup(html: str) -> str:
    from selectolax.lexbor import LexborHTMLParser

    tree = LexborHTMLParser(_BLOCK_TAG.sub(" <", mend(html[:_MAX_MARKUP_CHARS])))
    tree.strip_tags(["script", "style", "rt", "rp"])
    return tree.body.text() if tree.body else ""


def _untracked(query: str) -> str:
    """Removes tracking parameters. The other parameters stay byte for byte, since their escapes may not be UTF-8."""

    def tracks(pair: str) -> bool:
        return "=" in pair and bool(_TRACKING.fullmatch(pair.partition("=")[0]) or _REFERRAL.fullmatch(pair))

    return "&".join(pair for pair in query.split("&") if not tracks(pair))
