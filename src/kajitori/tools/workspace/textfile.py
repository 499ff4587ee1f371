"""This module shows a text file as a model sees it, with plain newlines, and the way back to its own bytes."""

from __future__ import annotations

import codecs
import re
from collections import defaultdict, deque

from kajitori.core.errors import ToolError
from kajitori.core.prompts import prompt
from kajitori.core.text import first_difference

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_UNKNOWN = "ascii"  # with the other bytes carried through as they are


class TextFile:
    """A `TextFile` decodes a file, and raises `UnicodeError` for a binary one."""

    def __init__(self, content: bytes) -> None:
        self._bom, known = next(((b, name) for b, name in _BOMS if content.startswith(b)), (b"", ""))
        self._body = content[len(self._bom) :]
        self._encoding = known or _guess(self._body)
        self._errors = "surrogatepass" if known.startswith(("utf-16", "utf-32")) else "surrogateescape"
        self._raw = self._body.decode(self._encoding, self._errors)
        if "\0" in self._raw:
            raise UnicodeError("the file is binary")
        pairs, feeds = self._raw.count("\r\n"), self._raw.count("\n")
        self._newline = "\r" if not feeds and "\r" in self._raw else "\r\n" if pairs * 2 > feeds else "\n"
        self.text = self.plain(self._raw)

    def plain(self, text: str) -> str:
        text = text.replace("\r\n", "\n")
        return text.replace("\r", "\n") if self._newline == "\r" else text

    def as_read(self, text: str) -> str:
        """Returns what the text would read as from this file: Shift_JIS has one code for 〜 and ～."""
        text = self.plain(text.removeprefix("\ufeff"))
        try:
            return text.encode("cp932").decode("cp932") if self._encoding == "cp932" else text
        except UnicodeError:
            return text

    def spliced(self, start: int, end: int, new: str) -> bytes:
        """Returns the file with `text[start:end]` replaced. What the two have in common keeps its bytes."""
        old, new = self.text[start:end], self.as_read(new)
        head = first_difference(old, new)
        tail = first_difference(old[head:][::-1], new[head:][::-1])
        first, last = self._raw_offset(start + head), self._raw_offset(end - tail)
        begin = self._size(self._raw[:first])
        spelled, stop = self._spellings(self._raw[first:last], begin)
        # With mixed endings, new lines end like the line that they join.
        feed = self._raw.find("\n", first)
        newline = self._newline if feed < 0 else "\r\n" if self._raw[feed - 1 : feed] == "\r" else "\n"
        letters = self._letters(self._raw[first:last], begin)
        middle = [
            spelled[line].popleft()
            if spelled.get(line)
            else self._encode(line.replace("\n", newline), letters)
            for line in _LINE.findall(new[head : len(new) - tail])
        ]
        return b"".join((self._bom, self._body[:begin], *middle, self._body[stop:]))

    def _raw_offset(self, offset: int) -> int:
        for pair in re.finditer("\r\n", self._raw):
            if pair.start() >= offset:
                break
            offset += 1
        return offset

    def _spellings(self, raw: str, at: int) -> tuple[dict[str, deque[bytes]], int]:
        """Returns the bytes of each line of a stretch, and where the stretch ends."""
        spelled: dict[str, deque[bytes]] = defaultdict(deque)
        for line in _LINE.findall(raw):
            size = self._size(line)
            spelled[self.plain(line)].append(self._body[at : at + size])
            at += size
        return spelled, at

    def _letters(self, raw: str, at: int) -> dict[str, bytes]:
        """Returns the file's own bytes for its letters. Shift_JIS has two codes for letters such as 髙 and ≒, and
        Python may not choose the file's."""
        letters = {}
        if self._encoding == "cp932" and not self._body.startswith(raw.encode("cp932"), at):
            for letter in raw:
                size = self._size(letter)
                letters[letter] = self._body[at : at + size]
                at += size
        return letters

    def _size(self, raw: str) -> int:
        return len(raw.encode(self._encoding, self._errors))

    def _encode(self, text: str, letters: dict[str, bytes]) -> bytes:
        try:
            if letters:
                return b"".join(letters.get(letter) or letter.encode(self._encoding) for letter in text)
            return text.encode(self._encoding)
        except UnicodeEncodeError as error:
            encoding = "Shift_JIS" if self._encoding == "cp932" else "an unknown encoding"
            letter = error.object[error.start]
            raise ToolError(prompt(__file__, "cannot encode", letter=letter, encoding=encoding)) from None


def _guess(body: bytes) -> str:
    for encoding in ("utf-8", "cp932"):
        try:
            body.decode(encoding)
        except UnicodeError:
            continue
        return encoding
    return _UNKNOWN
