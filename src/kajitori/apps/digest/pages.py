"""This module reads what is not a feed: the headlines of a web page, and the subscriptions of an OPML file."""

from __future__ import annotations

import re
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING

from kajitori.apps.digest.dates import parse_date
from kajitori.apps.digest.items import (
    Item,
    Listing,
    SourceError,
    clean_url,
    distinct,
    id_of,
    item_of,
    one_line,
    short_hash,
)
from kajitori.text import mend

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser, LexborNode

MAX_PAGE_TAGS = 20_000  # the time to parse nested tags grows with the square of their number
_SHORTEST_HEADLINE_BYTES = 24  # about four English words, or eight Japanese letters
_FEED_TYPES = ("application/rss+xml", "application/atom+xml", "application/rdf+xml", "application/feed+json")
_NOISE = (
    "script, style, template, svg, rt, nav, aside, footer, body > header, [hidden],"
    "[role=navigation], [role=banner], [role=contentinfo]"
)
_HEADINGS = "h1, h2, h3, h4"
_WRITTEN_DATE = re.compile(r"\d{4}[年/.-]\d\d?[月/.-]\d\d?日?(?: \d\d?:\d\d)?")


def read_page(text: str, base: str, zone: tzinfo) -> Listing:
    """Returns the links that look like headlines, and the feeds that the page announces."""
    tree = _parse("<".join(text.split("<", MAX_PAGE_TAGS + 1)[: MAX_PAGE_TAGS + 1]))
    own = base or clean_url(_attribute(tree.css_first("link[rel=canonical]"), "href")) or ""
    base = clean_url(_attribute(tree.css_first("base[href]"), "href"), own) or own
    feeds = [
        clean_url(_attribute(link, "href"), base)
        for link in tree.css("link[rel~=alternate i]")
        if _attribute(link, "type").lower() in _FEED_TYPES
    ]
    title = node.text() if (node := tree.css_first("title")) else ""
    for noise in reversed(tree.css(_NOISE)):  # the inner ones first
        noise.decompose()
    root = tree.css_first("main, [role=main]") or tree
    in_headings = {link.mem_id for link in root.css(f":is({_HEADINGS}) a")}
    items = distinct(_headline(link, link.mem_id in in_headings, base, zone) for link in root.css("a[href]"))
    items = [item for item in items if item.id != id_of(own)]
    return Listing(kind="page", title=one_line(title, 60), items=items, feeds=list(filter(None, feeds)))


def read_opml(text: str) -> Listing:
    """Reads OPML as HTML, which forgives the bare `&` that many readers export."""
    if text.count("<") > MAX_PAGE_TAGS:
        raise SourceError(f"It is over the limit of {MAX_PAGE_TAGS:,} tags.")
    items = []
    for outline in _parse(text).css("outline"):
        if location := _attribute(outline, "xmlurl"):
            location = re.sub("^feed://", "http://", location)
            title = one_line(_attribute(outline, "title") or _attribute(outline, "text"), 60)
            items.append(Item(id=short_hash(location), title=title, url=location))
    return Listing(kind="opml", items=items)


def _parse(text: str) -> LexborHTMLParser:
    from selectolax.lexbor import LexborHTMLParser

    return LexborHTMLParser(mend(text))


def _attribute(node: LexborNode | None, name: str) -> str:
    return (node.attributes.get(name) or "").strip() if node else ""


def _headline(link: LexborNode, in_heading: bool, base: str, zone: tzinfo) -> Item | None:
    heading = link.css_first(_HEADINGS)
    title = one_line((heading or link).text(), 400)
    if not title or _attribute(link, "href").startswith("#"):
        return None
    if not (in_heading or heading or len(title.encode()) >= _SHORTEST_HEADLINE_BYTES):
        return None
    card = _card(link)
    paragraph = card.css_first("p")
    excerpt = one_line(paragraph.text(), 500) if paragraph else ""
    date = _date_in(card, title, zone)
    return item_of(title, _attribute(link, "href"), base, date, "" if excerpt == title else excerpt)


def _card(link: LexborNode) -> LexborNode:
    """Returns the list entry or article that the link belongs to, which may hold its date and its lead."""
    node = link
    for _ in range(3):
        if node.parent is None:
            break
        node = node.parent
        if node.tag in ("article", "li", "tr"):
            return node if len(node.css("a")) <= 10 else link
    return link


def _date_in(card: LexborNode, title: str, zone: tzinfo) -> datetime | None:
    if stamp := card.css_first("time"):
        return parse_date(_attribute(stamp, "datetime") or stamp.text(), zone)
    written = _WRITTEN_DATE.search(one_line(card.text(separator=" "), 600).replace(title, " "))
    return parse_date(written[0], zone) if written else None
