"""This module writes messages as Slack's rich text, cut to its sizes.

Rich text is data and not markup: a mention or a link exists only where this code makes an element for it, so
no text can ping anyone. Unlike mrkdwn, it also shows bold between Japanese letters.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kajitori.channels.slack.api import Json
from kajitori.core.text import mend

MESSAGE_SIZE = 3_000
MAX_MESSAGES = 20
MAX_CHARACTERS = MESSAGE_SIZE * MAX_MESSAGES
_SPAN_COST = 20  # Slack also limits a message's blocks as a whole, markup included
_FALLBACK_SIZE = 4_000
_BROADCAST = re.compile(r"@(?=(?:here|channel|everyone|group)\b)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, slots=True)
class Span:
    """A link's text is its address, so it cannot pass for another."""

    text: str
    styles: tuple[str, ...] = ()
    is_link: bool = False

    def element(self) -> Json:
        text = mend(self.text)
        element: Json = {"type": "link", "url": text} if self.is_link else {"type": "text", "text": text}
        return {**element, "style": dict.fromkeys(self.styles, True)} if self.styles else element


@dataclass(frozen=True, slots=True)
class Paragraph:
    spans: tuple[Span, ...]
    kind: Literal["section", "quote", "preformatted"] = "section"

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def size(self) -> int:
        return sum(len(span.text) + _SPAN_COST for span in self.spans)


@dataclass(frozen=True, slots=True)
class Message:
    text: str
    """What a notification and a screen reader are given, already escaped."""
    blocks: tuple[Json, ...]


def plain(text: str, *styles: str) -> Paragraph:
    return Paragraph((Span(text, styles),))


def code(text: str) -> Paragraph:
    return Paragraph((Span(text or " "),), "preformatted")


def own_words(mrkdwn: str) -> Message:
    """Wraps our own phrases, which may name a member or a channel. Whatever else goes in must be `escaped`."""
    return Message(
        mrkdwn, ({"type": "section", "text": {"type": "mrkdwn", "text": mrkdwn, "verbatim": True}},)
    )


def escaped(text: str) -> str:
    return _BROADCAST.sub("＠", html.escape(mend(text), quote=False))


def pack(paragraphs: Iterable[Paragraph]) -> list[Message]:
    """Packs paragraphs into as few messages as hold them. A code block that is cut is a code block on both sides.

    It stops at one more than `MAX_MESSAGES`, which tells the caller that they do not all fit.
    """
    groups: list[list[Paragraph]] = []
    room = 0
    for paragraph in paragraphs:
        for piece in _pieces(paragraph):
            if piece.size > room:
                if len(groups) > MAX_MESSAGES:
                    return [_message(group) for group in groups]
                groups.append([])
                room = MESSAGE_SIZE
            groups[-1].append(piece)
            room -= piece.size
    return [_message(group) for group in groups]


def cut(text: str, size: int) -> Iterator[str]:
    """Yields parts that join to the text again, each ending at a line, a sentence or a word where it can."""
    start = 0
    while len(text) - start > size:
        ends = (text.rfind(mark, start + size // 2, start + size) + 1 for mark in ("\n", "。", " "))
        end = next(filter(None, ends), start + size)
        yield text[start:end]
        start = end
    if text:
        yield text[start:]


def _pieces(paragraph: Paragraph) -> Iterator[Paragraph]:
    spans: list[Span] = []
    room = MESSAGE_SIZE
    for span in paragraph.spans:
        for text in cut(span.text, MESSAGE_SIZE - _SPAN_COST):
            if len(text) + _SPAN_COST > room:
                yield replace(paragraph, spans=tuple(spans))
                spans, room = [], MESSAGE_SIZE
            spans.append(replace(span, text=text, is_link=span.is_link and text == span.text))
            room -= len(text) + _SPAN_COST
    if spans:
        yield replace(paragraph, spans=tuple(spans))


def _message(paragraphs: list[Paragraph]) -> Message:
    elements: list[Json] = []
    for paragraph in paragraphs:
        kind, inner = f"rich_text_{paragraph.kind}", [span.element() for span in paragraph.spans]
        if elements and elements[-1]["type"] == kind and paragraph.kind != "preformatted":
            elements[-1]["elements"] += [Span("\n\n").element(), *inner]
        else:
            elements.append({"type": kind, "elements": inner})
    fallback = escaped("\n".join(paragraph.text for paragraph in paragraphs))[:_FALLBACK_SIZE]
    return Message(fallback, ({"type": "rich_text", "elements": elements},))
