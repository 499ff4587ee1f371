"""This module cuts Markdown and plain text into blocks.

markdown-it-py finds the code, headings, tables and inline markup, and every other line is kept as text. The rules that
take more than linear time or memory on odd input are each given a bounded stretch to read.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kajitori.search.documents import BULLET, Block, unwrap

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.token import Token

_WINDOW_LINES = 2_000
_UNDERLINE = re.compile(r" {0,3}(={3,}|-{3,})\s*")
_RULE = re.compile(r"[-=_*~|:+\s]*")
_QUOTE = re.compile(r"^ {0,3}(?:> ?)+")
_DEFINITION = re.compile(r" {0,3}\[[^\]^][^\]]{0,200}\]:\s*\S+(\s+[\"'(].*)?\s*")
_CONTAINER = re.compile(r"\s*:{3,}\s*\w*")
_WIDE_SPACE = re.compile("(?<=#)[\u00a0\u3000]")  # which a Japanese keyboard puts after a heading's marks
_UNSHOWN = {"<!--": "-->", "<script": "</script>", "<style": "</style>"}

# Text with no markup but simple code spans reads as it is written, and needs no parser.
_PLAIN = re.compile(r"(?:[^\]<&*`\\]++|\](?![(\[])|`[^`\s{][^`{]*+`(?!`))*+")
_STRETCH = re.compile(r".{1,10000}\S{0,2000}", re.DOTALL)
_EMBEDDED_FILE = re.compile(r"""(?<=[("'])data:[^\s()"']{2000,}+""")  # which would not fit in a stretch
_ANCHOR = re.compile(r"\{#[^{}]{1,200}\}")
# CommonMark does not see the bold in `**「至急」**です`.
_UNPAIRED_BOLD = re.compile(r"(?<=[^\x00-\x7f])\*\*|\*\*(?=[^\x00-\x7f])")
_LABEL = re.compile(r"\]\[([^\[\]\d][^\[\]]{0,100})\]")
# Only names of HTML elements: `List<String>` and `<your token>` are text.
_TAG = re.compile(
    r"</?(?:a|b|i|u|p|br|hr|em|strong|div|span|img|su[bp]|kbd|code|pre|small|center|details|summary|font"
    r"|figure|figcaption|table|thead|tbody|t[rdh]|[uod]l|li|d[td]|h[1-6])(?:\s[^<>]*)?/?>"
    r"|<[A-Z]\w*(?:\s[^<>]*)?/>"
)


def markdown_blocks(lines: list[str]) -> Iterator[Block]:
    at = _front_matter(lines)
    for number, line in enumerate(lines[1 : max(at - 1, 0)], 2):
        yield Block("text", line.strip(), number, number)
    for first, end, token in _leaves(lines, at):
        yield from _prose(lines, at, first)
        at = end
        if token.type == "fence":
            for number, code in enumerate(token.content.split("\n")[:-1], first + 2):
                yield Block("code", code.rstrip(), number, number)
        elif token.type == "heading_open":
            yield Block("heading", _without_markup(token.content), end, end, int(token.tag[1]))
        elif token.type == "table":
            for number in (first, *range(first + 2, end)):
                if not _RULE.fullmatch(row := _QUOTE.sub("", lines[number])):
                    text = _without_markup(row.strip().strip("|"))
                    yield Block("row", text, number + 1, number + 1, level=int(number == first))
    yield from _prose(lines, at, len(lines))


def without_fences(lines: list[str]) -> list[str]:
    """Returns the lines with those of fenced code left empty."""
    kept = list(lines)
    if any("```" in line or "~~~" in line for line in lines):
        for first, end, token in _leaves(lines, 0):
            if token.type == "fence":
                kept[first:end] = [""] * (end - first)
    return kept


def text_blocks(lines: list[str]) -> Iterator[Block]:
    """Yields paragraphs, with headings where they are underlined, as in reStructuredText."""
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
    """Returns how many lines the settings between two rules at the top take up."""
    if len(lines) > 2 and lines[0].strip() == "---" and re.match(r"[\w-]+:", lines[1]):
        return next((at + 1 for at, line in enumerate(lines[:100]) if at and line.strip() == "---"), 0)
    return 0


def _prose(lines: list[str], first: int, end: int) -> Iterator[Block]:
    paragraph = _Paragraph(_without_markup)
    for number, raw in enumerate(lines[first:end], first + 1):
        if _UNDERLINE.fullmatch(line := _QUOTE.sub("", raw)):
            yield from paragraph.end(heading=1 if "=" in line else 2)
        elif _RULE.fullmatch(line) or _DEFINITION.fullmatch(line):
            yield from paragraph.end()
        elif container := _CONTAINER.match(line):
            yield from paragraph.end()
            yield from paragraph.add(line[container.end() :], number)
        else:
            yield from paragraph.add(line, number)
    yield from paragraph.end()


def _leaves(lines: list[str], start: int) -> Iterator[tuple[int, int, Token]]:
    """Yields each fence, heading, table and comment with its lines, holding the tokens of one window at a time."""
    size = _WINDOW_LINES
    while start < len(lines):
        window = lines[start : start + size]
        tokens = _block_parser().parse(_WIDE_SPACE.sub(" ", "\n".join(window)) + "\n")
        # What begins in the second half may go on beyond the window, and is read with the next.
        done = len(window) if start + size >= len(lines) else size // 2
        resume, size = done, _WINDOW_LINES
        for at, token in enumerate(tokens):
            if token.map is None or token.type not in ("fence", "heading_open", "table", "unshown"):
                continue
            first, end = token.map
            if first >= done:
                break
            if end == len(window) > done:
                resume, size = first, 2 * len(window)
                break
            if token.type == "heading_open":
                if not _QUOTE.sub("", window[first]).startswith(("#", " #", "  #", "   #")):
                    continue  # a comment in indented code, or a list's item
                token.content = tokens[at + 1].content
            resume = max(resume, end)
            yield start + first, start + end, token
        start += resume


@functools.cache
def _block_parser() -> MarkdownIt:
    """Returns a parser with no indented code, since MDX and admonitions indent their prose and their fences."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("zero", {"maxNesting": 40}).enable(
        ["blockquote", "fence", "heading", "list", "table"]
    )
    interrupts: Any = {"alt": ["paragraph", "blockquote", "list"]}
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.block.ruler.at("blockquote", _quote, interrupts)
    parser.block.ruler.before("heading", "unshown", _unshown, interrupts)
    parser.core.ruler.disable(["inline", "text_join"])
    parser.parse("")  # which builds the tables of rules, before another thread can see them half made
    return parser


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _push(state: StateBlock, kind: str, first: int, end: int) -> None:
    state.push(kind, "", 0).map = [first, end]
    state.line = end


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Reads a table as its lines. The library's own rule makes tokens even for the cells that a row lacks."""
    from markdown_it.rules_block import table

    if (found := table(state, first, end, True)) and not silent:
        _push(
            state, "table", first, next((n for n in range(first + 2, end) if "|" not in _line(state, n)), end)
        )
    return found


def _quote(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Reads a quote without lazy lines, which the library's own rule would look through again and again."""
    from markdown_it.rules_block import blockquote

    if not silent:
        end = next((n for n in range(first, end) if not _line(state, n).startswith(">")), end)
    return blockquote(state, first, end, silent)


def _unshown(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Reads a comment, script or style that has its lines to itself. One that is left open stays text."""
    for opening, closing in _UNSHOWN.items():
        if state.src.startswith(opening, state.bMarks[first]):
            at = state.src.find(closing, state.bMarks[first], state.eMarks[min(first + 200, end - 1)])
            last = first + state.src.count("\n", state.bMarks[first], max(at, 0))
            if at < 0 or state.src[at + len(closing) : state.eMarks[last]].strip():
                return False
            if not silent:
                _push(state, "unshown", first, last + 1)
            return True
    return False


@functools.cache
def _inline_parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"maxNesting": 5}).disable(
        "autolink"
    )  # each level reads brackets again
    # Targets are thrown away, so any will do.
    parser.validateLink, parser.normalizeLink = (lambda url: True), (lambda url: url)  # type: ignore[method-assign]
    parser.parseInline("*")
    return parser


def _without_markup(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return " ".join(_ANCHOR.sub("", text).split())
    from markdown_it.common.utils import normalizeReference

    shown = []
    for stretch in _STRETCH.findall(_EMBEDDED_FILE.sub("data:", text)):
        # A label counts wherever it is defined, or if it is not, as in the cross-references of MkDocs.
        labels = {normalizeReference(label): {"href": "", "title": ""} for label in _LABEL.findall(stretch)}
        shown += _shown(_inline_parser().parseInline(stretch, {"references": labels})[0].children or [])
    return " ".join("".join(shown).split())


def _shown(tokens: list[Token]) -> list[str]:
    """Returns what a reader sees. Code keeps its backticks, and `__init__` and `2*3*4` keep their signs."""
    shown, closers = [""], []
    for token in tokens:
        if token.type == "image":
            shown += _shown(token.children or [])
        elif token.type == "code_inline":
            gap = " " * ("`" in token.content)
            shown.append(gap.join([token.markup, token.content, token.markup]))
        elif token.type == "html_inline" and not token.content.startswith("<!--"):
            shown.append(" " if _TAG.fullmatch(token.content) else token.content)
        elif token.type in ("em_open", "strong_open"):
            follows_word = token.markup == "*" and re.match("[A-Za-z0-9]", shown[-1][-1:])
            closers.append(token.markup if "_" in token.markup or follows_word else "")
            shown.append(closers[-1])
        elif token.type in ("em_close", "strong_close"):
            shown.append(closers.pop())
        elif token.type in ("text", "text_special"):
            shown.append(_ANCHOR.sub("", _UNPAIRED_BOLD.sub("", token.content)))
    return shown
