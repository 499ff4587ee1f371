"""This module reads a document of any kind that a source may be: RSS, Atom, JSON Feed, OPML or a web page."""

from __future__ import annotations

import asyncio
import html
import io
import json
import re
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from kajitori.apps.digest.charsets import decode_document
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
    without_markup,
)
from kajitori.sandbox import ParserProcess
from kajitori.text import mend

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser, LexborNode

MAX_TAGS = 200_000
_MAX_PROLOG_CHARS = 20_000
_MAX_ENTITY_CHARS = 100

_COMMENT_OR_ELEMENT = re.compile(r"<!--.*?(?:-->|\Z)|<(?:[\w.-]+:)?([A-Za-z][\w.-]*)", re.DOTALL)
_ENTITY = re.compile(r"""<!ENTITY\s+([\w.-]+)\s+(["'])((?:&#\w{1,8};|[^&<"'])*)\2\s*>""")
_NUMBERED = re.compile(r"(?:&#(?:[0-9]{1,12}|[xX][0-9a-fA-F]{1,12});)+")
_CDATA_OR_BARE_AMPERSAND = re.compile(r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!#?\w{1,32};)", re.DOTALL)
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
MAX_PAGE_TAGS = 20_000  # the time to parse nested tags grows with the square of their number
_SHORTEST_HEADLINE_BYTES = 24  # about four English words, or eight Japanese letters
_FEED_TYPES = ("application/rss+xml", "application/atom+xml", "application/rdf+xml", "application/feed+json")
_NOISE = (
    "script, style, template, svg, rt, nav, aside, footer, body > header, [hidden],"
    "[role=navigation], [role=banner], [role=contentinfo]"
)
_HEADINGS = "h1, h2, h3, h4"
_WRITTEN_DATE = re.compile(r"\d{4}[年/.-]\d\d?[月/.-]\d\d?日?(?: \d\d?:\d\d)?")
SECONDS = 60.0
MAX_MEMORY_BYTES = 800_000_000
_HARMLESS_BYTES = 4_000


class Parser:
    """A Parser reads documents in a process of its own, so that a source with odd markup fails alone. Close it."""

    def __init__(self) -> None:
        self._process = ParserProcess(_listing_json, refusal=SourceError, memory_bytes=MAX_MEMORY_BYTES)
        self._turn = asyncio.Lock()

    async def read(self, body: bytes, zone: ZoneInfo, base: str = "", content_type: str = "") -> Listing:
        """Parses a document within the limits. Raises `SourceError`."""
        if len(body) <= _HARMLESS_BYTES:
            return read_document(body, base=base, content_type=content_type, zone=zone)
        async with self._turn:
            try:
                answer = await self._process.parse(body, zone.key, base, content_type, timeout=SECONDS)
            except (TimeoutError, ChildProcessError):
                limits = f"{SECONDS:g} s and {MAX_MEMORY_BYTES // 10**6} MB"
                raise SourceError(f"It is too complex to read within {limits}.") from None
        return Listing.model_validate_json(answer)

    async def aclose(self) -> None:
        self._process.close()


def _listing_json(body: bytes, zone: str, base: str, content_type: str) -> bytes:
    listing = read_document(body, base=base, content_type=content_type, zone=ZoneInfo(zone))
    return listing.model_dump_json().encode()


def read_document(body: bytes, *, base: str, content_type: str = "", zone: tzinfo) -> Listing:
    """Parses a document. `base` is where it came from, if that is a URL. Raises `SourceError`."""
    text = _CONTROLS.sub("", decode_document(body, content_type)).strip()
    feed_base = base.partition("?")[0]  # or a link such as `#post` would inherit a subscriber's token
    if text.startswith(("{", "[")):
        return _read_json(text, feed_base, zone)
    matches = _COMMENT_OR_ELEMENT.finditer(text, 0, _MAX_PROLOG_CHARS)
    root = next((match for match in matches if match[1]), None)
    if root is None:
        raise SourceError("It is not a feed, an OPML file or a web page." if text else "It is empty.")
    prolog, text = text[: root.start()], text[root.start() :]
    entities = _entities(prolog)
    if root[1].lower() == "opml":
        return _read_opml(text)
    if root[1].lower() not in ("rss", "feed", "rdf"):
        return _read_page(text, base, zone)
    if entities:
        text = re.sub(r"&([\w.-]{1,32});", lambda used: entities.get(used[1], used[0]), text)
    return _read_xml(text, feed_base, zone)


def _entities(prolog: str) -> dict[str, str]:
    """Returns the letters that an old feed declares, such as `&nbsp;`. Any more is a bomb, or reads a local file."""
    plain = [found for found in _ENTITY.finditer(prolog) if len(found[3]) <= _MAX_ENTITY_CHARS]
    if len(plain) != prolog.count("<!ENTITY"):
        raise SourceError("It declares XML entities that are nested, long or external, which are refused.")
    return {found[1]: found[3] for found in plain}


def _read_xml(text: str, base: str, zone: tzinfo) -> Listing:
    import feedparser

    if text.count("<") > MAX_TAGS:
        raise SourceError(f"It is over the limit of {MAX_TAGS:,} tags.")
    text = _CDATA_OR_BARE_AMPERSAND.sub(lambda found: found[1] or "&amp;", text)  # or AT&T gains a `;`
    # As a stream, because feedparser takes anything else for a URL or a file name.
    stream = io.BytesIO(_NUMBERED.sub(_whole_letters, text).encode())
    try:
        parsed = feedparser.parse(stream, sanitize_html=False, resolve_relative_uris=False)
    except (ValueError, LookupError, ArithmeticError, AssertionError, AttributeError, TypeError):
        raise SourceError("Its XML is too broken to read.") from None
    if parsed.bozo and not parsed.entries:
        raise SourceError("Its XML is broken or cut short, and no item can be read.")
    own_links = [link.get("href", "") for link in parsed.feed.get("links", [])]
    base = base or next(filter(None, map(clean_url, own_links)), "")
    items = distinct(_entry(entry, base, zone) for entry in parsed.entries)
    return Listing(title=one_line(_text_of(parsed.feed.get("title_detail")), 60), items=items)


def _whole_letters(references: re.Match[str]) -> str:
    """Repairs references to an emoji's two UTF-16 halves or to a number that is no letter, which break feedparser."""
    numbers = [
        int(number[1:], 16) if number[0] in "xX" else int(number)
        for number in re.findall(r"#(\w+)", references[0])
    ]
    if all(number < 0xD800 or 0xE000 <= number <= 0x10FFFF for number in numbers):
        return references[0]
    halves = "".join(chr(number) if number <= 0x10FFFF else "\ufffd" for number in numbers)
    return html.escape(halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _entry(entry: Any, base: str, zone: tzinfo) -> Item | None:
    fields = dict(entry)  # without feedparser's stand-ins for missing fields
    link = fields.get("link", "")
    # feedparser takes an id for a link even if it is no URL, and an empty link for the feed's own address.
    own = fields.get("title_detail", {}).get("base")
    if link in ("", fields.get("id"), own):
        others = [each.get("href", "") for each in fields.get("links", [])]
        link = next((url for url in [fields.get("id", ""), *others] if url != own and clean_url(url)), "")
    dates = (parse_date(fields.get(name) or "", zone) for name in ("published", "updated", "created"))
    body = fields.get("summary_detail") or next(iter(fields.get("content", [])), None)
    excerpt = _text_of(body) or without_markup(fields.get("summary", ""))
    return item_of(_text_of(fields.get("title_detail")), link, base, next(filter(None, dates), None), excerpt)


def _text_of(detail: Any) -> str:
    if not detail:
        return ""
    return without_markup(detail["value"]) if "html" in detail["type"] else str(detail["value"])


def _read_json(text: str, base: str, zone: tzinfo) -> Listing:
    try:
        feed = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise SourceError("Its JSON is broken, cut short or nested too deeply.") from None
    if not (isinstance(feed, dict) and isinstance(feed.get("items"), list)):
        raise SourceError("It is JSON, but not a JSON Feed: it has no list of `items`.")
    base = base or _field(feed, "feed_url", "home_page_url")
    items = distinct(
        item_of(
            _field(entry, "title"),
            _field(entry, "url", "external_url") or clean_url(_field(entry, "id")) or "",
            base,
            parse_date(_field(entry, "date_published", "date_modified"), zone),
            _field(entry, "summary", "content_text") or without_markup(_field(entry, "content_html")),
        )
        for entry in feed["items"]
        if isinstance(entry, dict)
    )
    return Listing(title=one_line(_field(feed, "title"), 60), items=items)


def _field(entry: dict[str, Any], *names: str) -> str:
    """Returns the first of these that holds text."""
    return next((entry[name] for name in names if entry.get(name) and isinstance(entry[name], str)), "")


def _read_page(text: str, base: str, zone: tzinfo) -> Listing:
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


def _read_opml(text: str) -> Listing:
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
