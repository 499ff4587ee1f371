"""Markdown and plain text to blocks.

A line scanner and not a CommonMark parser: it needs to find only headings, paragraphs, rows and code, it is
several times faster, and where it misjudges a line it still keeps the line's words.
"""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterator

from kajitori.search.documents import BULLET, Block, unwrap

_FENCE = re.compile(r"[\s>]*(?:[-*+] +|\d+\. +)?(`{3,}(?=[^`]*$)|~{3,}(?!~))")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t\u00a0\u3000]+(\S.*)")
_UNDERLINE = re.compile(r" {0,3}(={3,}|-{3,})\s*")
_RULE = re.compile(r"[-=_*~|:+\s]*")
_QUOTE = re.compile(r"^ {0,3}(?:> ?)+")
_DEFINITION = re.compile(r" {0,3}\[[^\]^][^\]]{0,200}\]:\s*\S+(\s+[\"'(].*)?\s*")
_CONTAINER = re.compile(r"\s*:{3,}\s*\w*")
_UNSHOWN = {"<!--": "-->", "<script": "</script>", "<style": "</style>"}

_CODE_SPAN = re.compile(r"(?<!`)(`{1,3})(?!`)(.{1,2000}?)(?<!`)\1(?!`)")
_LINK = re.compile(r"!?\[([^\[\]]{0,500})\](?:\((?:[^()]++|\([^()]*+\))*+\)|\[[^\[\]\d][^\[\]]{0,100}\])")
_ANCHOR = re.compile(r"\{#[^{}]{1,200}\}|<!--.{0,2000}?-->")
# Only names of HTML elements: `List<String>` and `<your token>` are text.
_TAG = re.compile(
    r"</?(?:a|b|i|u|p|br|hr|em|strong|div|span|img|su[bp]|kbd|code|pre|small|center|details|summary|font"
    r"|figure|figcaption|table|thead|tbody|t[rdh]|[uod]l|li|d[td]|h[1-6])(?:\s[^<>]*)?/?>"
    r"|<[A-Z]\w*(?:\s[^<>]*)?/>"
)
_EMPHASIS = re.compile(r"\*\*(?=\S)([^*]{1,500})\*\*|(?<![A-Za-z0-9*\\])\*(?=\S)([^*]{1,500})(?<=[^\s\\])\*")
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])")
_ENTITY = re.compile(r"&#?\w{1,30};")
_HELD = re.compile("\x00(\\d+)\x00")


def markdown_blocks(lines: list[str]) -> Iterator[Block]:
    paragraph = _Paragraph(_without_markup)
    at = _front_matter(lines)
    for number, line in enumerate(lines[1 : max(at - 1, 0)], 2):
        yield Block("text", line.strip(), number, number)
    in_table = False
    while at < len(lines):
        raw, at = lines[at], at + 1
        line = _QUOTE.sub("", raw)
        in_table = in_table and "|" in line
        if fence := _FENCE.match(raw):
            yield from paragraph.end()
            indent = fence.start(1)
            while at < len(lines):
                code, at = lines[at], at + 1
                if (mark := code.strip("> \t")).startswith(fence[1]) and not mark.strip(fence[1][0]):
                    break
                yield Block("code", (code[:indent].lstrip("> \t") + code[indent:]).rstrip(), at, at)
        elif end := _unshown_until(lines, at):
            yield from paragraph.end()
            at = end
        elif heading := _HEADING.match(line):
            yield from paragraph.end()
            text = _without_markup(re.sub(r"\s#+$", "", heading[2].rstrip()))
            yield Block("heading", text, at, at, len(heading[1]))
        elif _UNDERLINE.fullmatch(line):
            yield from paragraph.end(heading=1 if "=" in line else 2)
        elif _RULE.fullmatch(line) or _DEFINITION.fullmatch(line):
            yield from paragraph.end()
        elif "|" in line and (in_table or _is_table_rule(lines[at : at + 1])):
            yield from paragraph.end()
            yield Block("row", _without_markup(line.strip().strip("|")), at, at, level=int(not in_table))
            in_table = True
        elif container := _CONTAINER.match(line):
            yield from paragraph.end()
            yield from paragraph.add(line[container.end() :], at)
        else:
            yield from paragraph.add(line, at)
    yield from paragraph.end()


def text_blocks(lines: list[str]) -> Iterator[Block]:
    """Paragraphs, with headings where they are underlined, as in reStructuredText."""
    paragraph = _Paragraph(lambda text: " ".join(text.split()))
    for number, line in enumerate(lines, 1):
        if _RULE.fullmatch(line):
            yield from paragraph.end(heading=(1 if "=" in line else 2) if _UNDERLINE.fullmatch(line) else 0)
        else:
            yield from paragraph.add(line, number)
            # Wrapped lines are long. A short one is an entry of a list or a log, or a paragraph's last.
            if len(line.rstrip().encode()) < 45 and not _UNDERLINE.fullmatch(
                "".join(lines[number : number + 1])
            ):
                yield from paragraph.end()
    yield from paragraph.end()


class _Paragraph:
    """Gathers wrapped lines."""

    _MOST_LINES = 12  # so that a file with no blank lines still gets exact places

    def __init__(self, clean: Callable[[str], str]) -> None:
        self.clean = clean
        self.lines: list[str] = []
        self.first = 0

    def add(self, line: str, number: int) -> Iterator[Block]:
        if BULLET.match(line) or len(self.lines) == self._MOST_LINES:
            yield from self.end()
        if not self.lines:
            self.first = number
        self.lines.append(line)

    def end(self, heading: int = 0) -> Iterator[Block]:
        lines, self.lines = self.lines, []
        if not lines or not (text := self.clean(unwrap(lines))):
            return
        last = self.first + len(lines) - 1
        if BULLET.match(lines[0]):
            nested = "  " if lines[0].startswith(("  ", "\t")) else ""
            yield Block("text", nested + re.sub(r"^[*+] ", "- ", text), self.first, last)
        elif heading and len(lines) == 1:
            yield Block("heading", text, self.first, last, heading)
        else:
            yield Block("text", text, self.first, last)


def _front_matter(lines: list[str]) -> int:
    """How many lines the settings between two rules at the top take up."""
    if len(lines) > 2 and lines[0].strip() == "---" and re.match(r"[\w-]+:", lines[1]):
        return next((at + 1 for at, line in enumerate(lines[:100]) if at and line.strip() == "---"), 0)
    return 0


def _unshown_until(lines: list[str], number: int) -> int:
    """The last line of a comment, script or style that begins on this line and has its lines to itself."""
    for opening, closing in _UNSHOWN.items():
        if lines[number - 1].startswith(opening):
            for last, line in enumerate(lines[number - 1 : number + 200], number):
                if closing in line:
                    return 0 if line.partition(closing)[2].strip() else last
    return 0


def _is_table_rule(lines: list[str]) -> bool:
    return any("|" in line and "-" in line and _RULE.fullmatch(line.lstrip("> ")) for line in lines)


def _without_markup(text: str) -> str:
    held: list[str] = []

    def hold(span: re.Match[str]) -> str:
        held.append(span[0])
        return f"\x00{len(held) - 1}\x00"

    text = _ANCHOR.sub("", _CODE_SPAN.sub(hold, text))
    if "](" in text or "][" in text:
        text = _LINK.sub(r"\1", _LINK.sub(r"\1", text))  # twice: a badge is an image in a link
    text = _EMPHASIS.sub(r"\1\2", _EMPHASIS.sub(r"\1\2", _TAG.sub(" ", text)))
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _ESCAPE.sub(r"\1", text))
    return " ".join(_HELD.sub(lambda mark: held[int(mark[1])], text).split())
