"""This module turns a model's Markdown into paragraphs of Slack's rich text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from kajitori.channels.slack.messages import Paragraph, Span, code, plain

_DEEPEST = 20
_PARSER = MarkdownIt("js-default", {"maxNesting": _DEEPEST})  # with tables and strikethrough; HTML stays text
_STYLES = {"strong": "bold", "em": "italic", "s": "strike"}
_ADDRESS = re.compile(r"https?://[A-Za-z0-9._~:/?#@!$&*+,;=%()-]+")
# No name before the host, as in https://bank.example@evil.example.
_HONEST = re.compile(r"https?://[A-Za-z0-9.:-]+(?:[/?#][!-~]*)?")
_LONGEST_ADDRESS = 2_000
_WIDEST_COLUMN = 40


def paragraphs_of(markdown: str) -> list[Paragraph]:
    """What is nested too deeply to be read, or would show as nothing, is given as it was written."""
    tokens = _PARSER.parse(markdown)
    levels = (each.level for token in tokens for each in (token, *(token.children or ())))
    paragraphs = list(_blocks(Node(tokens).children)) if max(levels, default=0) < _DEEPEST - 1 else []
    return paragraphs if any(each.text.strip() for each in paragraphs) else [plain(markdown.strip())]


def _blocks(nodes: Sequence[Node], depth: int = 0) -> Iterator[Paragraph]:
    for node in nodes:
        match node.type:
            case "fence" | "code_block":
                yield code(node.content.removesuffix("\n"))
            case "heading":
                yield Paragraph(tuple(_spans(node, ("bold",))))
            case "blockquote":
                for inner in _blocks(node.children, depth):
                    yield replace(inner, kind="quote") if inner.kind == "section" else inner
            case "bullet_list" | "ordered_list":
                yield from _list(node, depth)
            case "table":
                yield code(_table(node))
            case "hr":
                yield plain("―" * 10)
            case _:
                yield Paragraph(tuple(_spans(node)))


def _list(node: Node, depth: int) -> Iterator[Paragraph]:
    """Yields lines with their own markers, so that the numbers go on across a code block or a second message."""
    lines: list[Span] = []
    for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
        marker = f"{number}. " if node.type == "ordered_list" else "• "
        lines.append(Span(("\n" if lines else "") + "    " * depth + marker))
        for index, inner in enumerate(_blocks(item.children, depth + 1)):
            if inner.kind == "section":
                lines += [Span("\n"), *inner.spans] if index and lines else inner.spans
            else:
                yield from (Paragraph(tuple(lines)), inner)
                lines = []
    yield Paragraph(tuple(lines))


def _spans(parent: Node, styles: tuple[str, ...] = ()) -> Iterator[Span]:
    for node in parent.children:
        match node.type:
            case "text" | "text_special":
                yield from _linked(node.content, styles)
            case "code_inline":
                yield Span(node.content, (*styles, "code"))
            case "softbreak" | "hardbreak":
                yield Span("\n")
            case "link" | "image":
                yield from _link(node, styles)
            case _:
                yield from _spans(node, (*styles, _STYLES[node.type]) if node.type in _STYLES else styles)


def _link(node: Node, styles: tuple[str, ...]) -> Iterator[Span]:
    """Yields the label as mere text, and then where it leads. A picture is never loaded."""
    address = str(node.attrs.get("href") or node.attrs.get("src") or "")
    label = [replace(span, is_link=False) for span in _spans(node, styles)]
    if not address or address == "mailto:" + "".join(span.text for span in label):
        yield from label
    elif node.markup == "autolink" or "".join(span.text for span in label) in ("", address):
        yield _address(address, styles)
    else:
        yield from (*label, Span(" ("), _address(address, ()), Span(")"))


def _linked(text: str, styles: tuple[str, ...]) -> Iterator[Span]:
    start = 0
    for match in _ADDRESS.finditer(text):
        address = match[0].rstrip(".,;:!?" if "(" in match[0] else ".,;:!?)")
        yield from (Span(text[start : match.start()], styles), _address(address, styles))
        start = match.start() + len(address)
    yield Span(text[start:], styles)


def _address(address: str, styles: tuple[str, ...]) -> Span:
    if len(address) > _LONGEST_ADDRESS:
        return Span(address[:100] + "…", ("code",))
    return Span(address, styles, is_link=True) if _HONEST.fullmatch(address) else Span(address, ("code",))


def _table(node: Node) -> str:
    rows = [
        ["".join(span.text for span in _spans(cell)) for cell in row.children]
        for part in node.children
        for row in part.children
    ]
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=False)]
    rows.insert(1, ["-" * width for width in widths])
    padded = ([cell + " " * (n - _width(cell)) for cell, n in zip(row, widths, strict=False)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
