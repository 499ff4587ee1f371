"""This module turns HTML into the text that a reader of the page came for: no navigation, scripts or comments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import quote, urljoin

import webencodings
from selectolax.lexbor import LexborHTMLParser, LexborNode

from kajitori.core.text import decode
from kajitori.search.documents import Block, Document, Kind, lines_of, unwrap

MAX_LINKS = 5_000
MAX_LINK_CHARS = 2_000

_ENDS_A_LINK = re.compile(r'[\s<>"]')
_DECLARATION = re.compile(
    rb"""(?:<meta\s[^<>]*?charset|<\?xml\s[^<>]*?encoding)\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE
)
_NOISE = (
    "script, style, template, noscript, svg, iframe, nav, button, [hidden]:not([hidden=until-found]), rt, rp,"
    "[role=navigation], [role=banner], [role=contentinfo], [role=search], a.headerlink, body > footer"
)
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BREAKING = re.compile(
    "p|div|br|hr|li|[uod]l|d[td]|h[1-6]|pre|table|caption|t[rdh]|blockquote|section|article|aside|header"
    "|footer|main|figure|figcaption|details|summary|address|form|fieldset|option"
)


def decode_page(content: bytes) -> str:
    """Decodes a page by the declared charset, as browsers understand its name: `shift_jis` means cp932."""
    encoding = declared_encoding(content)
    if not encoding or encoding.name == "utf-8":
        return decode(content)
    return str(webencodings.decode(content, encoding)[0])


def declared_encoding(content: bytes) -> webencodings.Encoding | None:
    """Returns what a `meta` element or an XML declaration names."""
    declared = _DECLARATION.search(content[:4096])
    encoding = webencodings.lookup(declared[1].decode("ascii")) if declared else None
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    return webencodings.UTF8 if encoding and encoding.name.startswith("utf-") else encoding


def page_document(source: str, *, url: str | None = None) -> Document:
    """Returns a document whose lines are those of the extracted text, not those of the source.

    Given the page's `url`, each link is followed by `<its absolute URL>`, and those outside the main text,
    such as a menu's, are listed at the end.
    """
    tree = LexborHTMLParser(source)
    title = tree.css_first("title")
    noise = {node.mem_id for node in tree.css(_NOISE)}
    mains = [node for node in tree.css("main, [role=main]") if node.mem_id not in noise]
    root = mains[0] if mains else tree.body
    lines: list[str] = []
    blocks: list[Block] = []
    links = _links(tree, url) if url else {}
    parts = list(_parts(root, noise, links)) if root else []
    for kind, text, level in (*parts, *_other_links(tree, links)):
        lines.append(f"{'#' * level} {text}" if kind == "heading" else text)
        blocks.append(Block(kind, text, len(lines), len(lines), level))
    return Document(lines, blocks, title=_tidy(title.text()) if title else "")


def _links(tree: LexborHTMLParser, url: str) -> dict[int, str]:
    """Returns where each link to another page leads, by node."""
    if base := tree.css_first("base[href]"):
        url = _absolute(url, base.attributes.get("href") or "") or url
    hrefs = ((node, (node.attributes.get("href") or "").strip()) for node in tree.css("a[href]")[:MAX_LINKS])
    targets = {node.mem_id: _absolute(url, href) for node, href in hrefs if href and href[0] != "#"}
    return {node: target for node, target in targets.items() if target}


def _absolute(base: str, href: str) -> str | None:
    try:
        target = urljoin(base, href)
    except ValueError:
        return None
    if len(target) > MAX_LINK_CHARS or not target.lower().startswith(("http://", "https://")):
        return None
    return _ENDS_A_LINK.sub(lambda match: quote(match[0]), target)


def _other_links(tree: LexborHTMLParser, links: dict[int, str]) -> Iterator[tuple[Kind, str, int]]:
    if not links:
        return
    left = {links[node.mem_id]: node for node in tree.css("a[href]") if node.mem_id in links}
    yield "heading", "Other links", 2
    for target, node in left.items():
        yield "text", _tidy(f"- {node.text()[:200]} <{target}>"), 0


def _parts(root: LexborNode, noise: set[int], links: dict[int, str]) -> Iterator[tuple[Kind, str, int]]:
    """Takes the links that it shows out of `links`."""
    pending: list[str] = []
    bullet = ""
    heading = 0
    row: LexborNode | None = None
    code = 0
    for node, entering in _tour(root, noise):
        tag = node.tag or ""
        if node.is_text_node:
            pending.append(node.text_content or "")
        elif tag == "img" and entering:
            pending.append(f" {node.attributes.get('alt') or ''} ")
        elif tag == "a" and not entering and not code and node.mem_id in links:
            pending.append(f" <{links.pop(node.mem_id)}> ")
        elif not _BREAKING.fullmatch(tag):
            continue
        elif code and tag != "pre":
            pending.append("\n" if tag == "br" and entering else "")
        elif row is not None and node.mem_id != row.mem_id:
            pending.append(
                " | " if entering and tag in ("td", "th") and node.mem_id != _first_cell(row) else " "
            )
        else:
            text, pending = "".join(pending), []
            if code:
                yield from (("code", line.rstrip(), 0) for line in lines_of(text))
            elif text := _tidy(text):
                if row is not None:
                    yield "row", text, int(row.css_first("td") is None)
                else:
                    yield ("heading", text, heading) if heading else ("text", bullet + text, 0)
                bullet = ""
            row = node if tag == "tr" and entering and _is_data(node) else None
            if tag == "pre":
                code += 1 if entering else -1
            elif tag == "li":
                bullet = "- " if entering else ""
            elif tag in _HEADINGS:
                heading = _HEADINGS[tag] if entering else 0
    if text := _tidy("".join(pending)):
        yield "text", text, 0


def _tour(root: LexborNode, noise: set[int]) -> Iterator[tuple[LexborNode, bool]]:
    """Yields each node on entering and each element on leaving, without recursion: unclosed tags nest deeply."""
    stack = [(root, True)]
    while stack:
        node, entering = stack.pop()
        yield node, entering
        if entering and node.is_element_node:
            stack.append((node, False))
            children = [child for child in node.iter(include_text=True) if child.mem_id not in noise]
            stack += [(child, True) for child in reversed(children)]


def _is_data(row: LexborNode) -> bool:
    """Returns whether a row holds data, and not a page's layout. Old pages lay everything out in a table."""
    return row.css_first("table, pre, h1, h2, h3") is None


def _first_cell(row: LexborNode) -> int | None:
    return next((cell.mem_id for cell in row.iter() if cell.tag in ("td", "th")), None)


def _tidy(text: str) -> str:
    return " ".join(unwrap(text.split("\n")).split())
