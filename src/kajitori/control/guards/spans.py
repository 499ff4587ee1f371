"""This module defines places in a text, and the plain spelling of a text that the rules are written against."""

from __future__ import annotations

import bisect
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A span says that `text[start:end]` is something of this kind."""

    kind: str
    start: int
    end: int


_GONE = "\u200b"
_TAGS = 0xE0000
_DASHES = "‐‑‒–—―−﹣"
_IRREGULAR = re.compile(f"{_GONE}+|[ぁ-ヺ]{_GONE}*+[\u3099\u309a]")
# JSON inside a JSON string has more backslashes. A quote stays escaped, since it does not end its string.
_ESCAPE = re.compile(
    r"\\(?<!\\\\)\\*+(?:(?P<short>[nrt/])"
    r"|u(?P<units>[dD][89abAB][0-9a-fA-F]{2}\\++u[dD][c-fC-F][0-9a-fA-F]{2}|[0-9a-fA-F]{4}))"
)
_SHORT = {"n": "\n", "r": "\r", "t": "\t", "/": "/"}


def unescaped(text: str) -> str:
    """Returns the text with the character that each of JSON's escapes stands for."""
    return _ESCAPE.sub(_letter_of, text)


def _letter_of(escape: re.Match[str]) -> str:
    if escape["short"]:
        return _SHORT[escape["short"]]
    return bytes.fromhex(escape["units"].replace("\\", "").replace("u", "")).decode("utf-16-be", "replace")


class _Letters(dict[int, str]):
    """This table gives one character for each character, so that `str.translate` keeps every offset."""

    def __init__(self, reads_tags: bool) -> None:
        self.reads_tags = reads_tags

    def __missing__(self, code: int) -> str:
        letter = chr(code)
        if self.reads_tags and 0x20 <= code - _TAGS < 0x7F:
            plain = chr(code - _TAGS)
        elif unicodedata.category(letter) == "Cf" or 0xFE00 <= code <= 0xFE0F or code == 0x34F:
            plain = _GONE
        elif letter in _DASHES:
            plain = "-"
        elif len(plain := unicodedata.normalize("NFKC", "'" if letter == "’" else letter)) != 1:
            plain = letter
        if len(self) < 50_000:
            self[code] = plain
        return plain


_LETTERS = {reads_tags: _Letters(reads_tags) for reads_tags in (False, True)}


class Folded:
    """A folded `text` has no JSON escapes, full-width letters, half-width kana, odd dashes or invisible characters.

    Unicode's tag characters, which a model can read and a person cannot see, are dropped or spelled out.
    """

    def __init__(self, original: str, *, reads_tags: bool = False) -> None:
        self._places: list[int] = []
        self._lost = [0]
        self.text = _ESCAPE.sub(lambda match: _letter_of(match).ljust(len(match[0]), _GONE), original)
        if not self.text.isascii():
            self.text = _IRREGULAR.sub(self._shorten, self.text.translate(_LETTERS[reads_tags]))

    def _shorten(self, match: re.Match[str]) -> str:
        kept = "" if match[0][0] == _GONE else unicodedata.normalize("NFC", match[0].replace(_GONE, ""))
        self._places.append(match.start() - self._lost[-1] + len(kept))
        self._lost.append(self._lost[-1] + len(match[0]) - len(kept))
        return kept

    def unfold(self, span: Span) -> Span:
        """Returns the same place in the original, with the invisible characters that follow it."""
        start, end = (place + self._lost[bisect.bisect_right(self._places, place)] for place in span[1:])
        return Span(span.kind, start, end)


def merged(spans: Iterable[Span]) -> list[Span]:
    """Returns the spans in order. Those that overlap become one, of the first's kind, so that no part is left out."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if kept and span.start < kept[-1].end:
            kept[-1] = kept[-1]._replace(end=max(span.end, kept[-1].end))
        else:
            kept.append(span)
    return kept


def replaced(text: str, spans: Iterable[Span], by: Callable[[Span], str]) -> str:
    """Replaces the `spans`, which are in order and do not overlap."""
    pieces, place = [], 0
    for span in spans:
        pieces += [text[place : span.start], by(span)]
        place = span.end
    return "".join([*pieces, text[place:]])
