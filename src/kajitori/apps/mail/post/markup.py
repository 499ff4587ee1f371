"""This module reads an HTML body as the text that a reader would see and, apart, the text that they would not."""

from __future__ import annotations

import re
from collections import Counter, deque
from dataclasses import dataclass, replace
from html.parser import HTMLParser

MAX_DEPTH = 200
MAX_TAGS = 50_000
MAX_RULES = 20  # for one tag, class or id
MAX_CLASSES = 50  # of one element

_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "wbr"}
_NOT_TEXT = {"script", "style", "title"}
_NEVER_SHOWN = {"template", "iframe", "noembed", "noframes", "datalist"}
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6"}
_BLOCKS = _PARAGRAPHS | {"div", "blockquote", "pre", "ul", "ol", "li", "dt", "dd", "table", "tr", "hr"}
_BLOCKS |= {"section", "article", "header", "footer", "center", "address"}
_CELLS = {"td", "th"}
_FORMATTING = {"a", "b", "big", "code", "em", "font", "i", "s", "small", "strong", "tt", "u"}
_COLOUR_NAMES = {"white": "#ffffff", "black": "#000000"}
_PIXELS = {"em": 16.0, "rem": 16.0, "%": 0.16, "pt": 1.33}
_PROPERTIES = {"display", "visibility", "opacity", "overflow", "font-size", "color", "white-space"}
_PROPERTIES |= {"background", "background-color", "background-image", "height", "max-height", "width"}
_PROPERTIES |= {"max-width", "left", "top", "right", "text-indent", "margin-left", "margin-top"}

Style = dict[str, str]
Rules = dict[str, deque[tuple[frozenset[str], Style]]]
"""A rule is filed under its selector's last name, and holds where an element or its ancestors have all its names."""


class _TooComplex(Exception):
    pass


@dataclass(frozen=True)
class _Element:
    """An Element is an open element, with what it has inherited."""

    tag: str = ""
    gone: bool = False
    invisible: bool = False
    tiny: bool = False
    colour: str = "#000000"
    background: str = "#ffffff"
    quoted: int = 0
    verbatim: bool = False
    link: str = ""
    names: tuple[str, ...] = ()

    @property
    def hides(self) -> bool:
        return self.gone or self.invisible or self.tiny or self.colour in (self.background, "transparent")


def read_html(html: str) -> tuple[str, str, bool]:
    """Returns the visible text, the hidden text, and whether the page was too complex to be read to its end."""
    reader = _Reader(_rules(html))
    # The parser would fail on `<![x` and on a very long number, and end a comment at `-- >`, as no browser does.
    html = re.sub(r"&#[0-9]{20,}", "", re.sub(r"--\s++>", "- >", html.replace("<![", "<!")))
    try:
        # `close` is not called: it takes quadratic time over unfinished tags, which show nothing anyway.
        reader.feed(html + "<br>")
    except _TooComplex:
        return reader.text(), reader.hidden_text(), True
    return reader.text(), reader.hidden_text(), False


class _Reader(HTMLParser):
    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules = rules
        self.open = [_Element()]
        self.counts = Counter(["html", "body"])  # the open tags, classes and ids
        self.tags = 0
        self.lines: list[str] = []
        self.line: list[str] = []
        self.hidden: list[str] = []

    def text(self) -> str:
        self._end_line()
        return re.sub(r"\n{3,}", "\n\n", "\n".join(self.lines))

    def hidden_text(self) -> str:
        return " ".join(re.sub("[\u200b-\u200d\u034f\xad]", "", " ".join(self.hidden)).split())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in reversed(attrs)}  # the first of a name counts
        self._count(1)
        last = self.open[-1].tag
        if (last == "p" and tag in _BLOCKS) or (last in _CELLS and tag in {"tr", *_CELLS}):
            self.handle_endtag(last)
        if tag == self.open[-1].tag and tag in ("li", "tr", "dt", "dd"):
            self.handle_endtag(tag)
        element = _styled(self.open[-1], tag, attributes, self._style(tag, attributes))
        if not element.gone:
            if tag in _BLOCKS or tag == "br":
                self._end_line(even_if_empty=tag == "br")
            if tag == "li":
                self.line.append("- ")
        if tag not in _VOID:
            if len(self.open) > MAX_DEPTH:
                self._forget_one()
            self.open.append(element)
            self.counts.update(element.names)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)  # in HTML, `<div/>` stays open

    def handle_endtag(self, tag: str) -> None:
        if not tag[:1].isalpha() or not self.counts[tag] or tag in ("body", "html"):
            return
        index = next(n for n in range(len(self.open) - 1, 0, -1) if self.open[n].tag == tag)
        element, *inside = self.open[index:]
        self._count(len(inside))
        if not element.hides:
            if element.link and element.link.rstrip("/") not in "".join(self.line[-5:]):
                self.line.append(f" <{element.link}>")
            if tag in _CELLS:
                self.line.append(" ")
        if tag in _BLOCKS and not element.gone:
            self._end_line()
            if tag in _PARAGRAPHS:
                self.lines.append(">" * element.quoted)
        # As in a browser, a stray end tag does not end the hiding that began inside its element.
        is_block = tag in _BLOCKS or tag in _CELLS
        kept = [each for each in inside if each.hides and (each.tag in _FORMATTING or not is_block)]
        kept = [] if element.hides or tag in {"table", "tr", *_CELLS} else kept
        self.counts.subtract(name for each in self.open[index:] for name in each.names)
        self.counts.update(name for each in kept for name in each.names)
        self.open[index:] = kept

    def handle_data(self, data: str) -> None:
        element = self.open[-1]
        if element.tag in _NOT_TEXT:
            return
        if element.hides:
            self.hidden.append(data)
        elif element.verbatim:
            first, *rest = data.split("\n")
            self.line.append(first.replace(" ", "\xa0"))
            for line in rest:
                self._end_line(even_if_empty=True)
                self.line.append(line.replace(" ", "\xa0"))
        else:
            self.line.append(data)

    def _count(self, tags: int) -> None:
        self.tags += tags
        if self.tags > MAX_TAGS:
            raise _TooComplex

    def _forget_one(self) -> None:
        """Forgets one open element.

        Old mail programs open a `<font>` on every line and never close it. Its child has inherited from it.
        """
        if self.open[-1].hides:
            raise _TooComplex
        self.counts.subtract(self.open.pop().names)

    def _end_line(self, even_if_empty: bool = False) -> None:
        text = re.sub(r"[ \t\r\n\f]+", " ", "".join(self.line)).strip(" ")
        self.line = []
        if text or even_if_empty:
            marks = ">" * self.open[-1].quoted
            self.lines.append((f"{marks} {text}" if marks else text).replace("\xa0", " ").rstrip())

    def _style(self, tag: str, attributes: dict[str, str]) -> Style:
        names = _names(tag, attributes)
        style = {"color": attributes.get("color", "")} if tag == "font" else {}
        style["background-color"] = attributes.get("bgcolor", "")
        if "background" in attributes:
            style["background-color"] = "a picture"
        for name in names:
            for needed, declared in self.rules.get(name, ()):
                if all(each in names or self.counts[each] for each in needed):
                    style |= declared
        return style | _declarations(attributes.get("style", ""))


def _names(tag: str, attributes: dict[str, str]) -> tuple[str, ...]:
    """Returns what a selector can call the element, from the weakest to the strongest."""
    classes = attributes.get("class", "").lower().split()[:MAX_CLASSES]
    return (tag, *(f".{name}" for name in classes), "#" + attributes.get("id", "").lower())


def _styled(parent: _Element, tag: str, attributes: dict[str, str], style: Style) -> _Element:
    def at_most(pixels: float, *names: str) -> bool:
        return any((size := _length(style.get(name))) is not None and size <= pixels for name in names)

    gone = (
        tag in _NEVER_SHOWN
        or "hidden" in attributes
        or style.get("display") == "none"
        or at_most(0.05, "opacity")
        or at_most(-500, "left", "top", "right", "text-indent", "margin-left", "margin-top")
        or (style.get("overflow") == "hidden" and at_most(1, "height", "max-height", "width", "max-width"))
    )
    link = attributes.get("href", "").strip() if tag == "a" else ""
    visibility = style.get("visibility")
    # A layout often sets a size of 0 and restores it further in, so these are inherited and not final.
    return replace(
        parent,
        tag=tag,
        names=_names(tag, attributes),
        gone=parent.gone or gone,
        invisible=visibility in ("hidden", "collapse") or (parent.invisible and visibility != "visible"),
        tiny=at_most(2, "font-size") or (parent.tiny and not _is_absolute(style.get("font-size", ""))),
        colour=_colour(style.get("color")) or parent.colour,
        background=_background(style) or parent.background,
        quoted=min(parent.quoted + (tag == "blockquote"), 10),
        verbatim=parent.verbatim or tag == "pre" or style.get("white-space", "").startswith("pre"),
        link=link if re.fullmatch(r"https?://\S{1,200}", link) else "",
    )


def _is_absolute(size: str) -> bool:
    return size.endswith(("px", "pt", "rem", "small", "medium", "large"))


def _length(value: str | None) -> float | None:
    match = re.fullmatch(r"(-?\d{0,9}\.?\d{1,9})([a-z%]*)", value or "")
    return float(match[1]) * _PIXELS.get(match[2], 1.0) if match else None


def _background(style: Style) -> str:
    written = style.get("background") or style.get("background-image") or style.get("background-color")
    colour = _colour(written)
    return "" if colour in ("transparent", "none") else colour


def _colour(value: str | None) -> str:
    value = (value or "").lower().replace(" ", "")
    if re.fullmatch(r"rgba\(.*,0(\.0*)?\)", value):
        return "transparent"
    if match := re.fullmatch(r"rgba?\((\d{1,3}),(\d{1,3}),(\d{1,3})(?:,1)?\)", value):
        return "#" + "".join(f"{int(part):02x}" for part in match.groups())
    if re.fullmatch("#[0-9a-f]{3}", value):
        return "#" + "".join(digit * 2 for digit in value[1:])
    return "" if value in ("inherit", "initial", "unset") else _COLOUR_NAMES.get(value, value)


def _declarations(css: str) -> Style:
    pairs = (each.partition(":") for each in _without_comments(css).lower().split(";")[:200])
    return {name.strip(): value.partition("!")[0].strip()[:100] for name, _, value in pairs if value}


def _without_comments(css: str) -> str:
    return re.sub(r"/\*.*?(?:\*/|\Z)|<!--|-->", "", css, flags=re.DOTALL)


def _rules(html: str) -> Rules:
    """Reads the rules made of tags, classes and ids, but not those inside `@media`, which depend on the screen."""
    rules: Rules = {}
    for sheet in re.findall(r"<style\b[^<>]*+>(.*?)(?:</style|\Z)", html, re.IGNORECASE | re.DOTALL):
        depth, selectors = 0, ""
        for text, brace in re.findall(r"([^{}]*+)([{}]|\Z)", _without_comments(sheet)):
            if brace == "{" and depth == 0:
                selectors = text.rpartition(";")[2].lower()
            elif brace == "}" and depth == 1:
                style = {name: value for name, value in _declarations(text).items() if name in _PROPERTIES}
                for selector in selectors.split(","):
                    names = re.findall(r"[.#]?[\w-]+", selector)
                    if style and names and re.fullmatch(r"[\w\s.#>-]+", selector):
                        rules.setdefault(names[-1], deque(maxlen=MAX_RULES)).append((frozenset(names), style))
            depth = max(0, depth + (1 if brace == "{" else -1))
    return rules
