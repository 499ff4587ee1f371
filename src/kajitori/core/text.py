"""This module decodes, shortens and measures text, for English and Japanese alike."""

from __future__ import annotations

import codecs
import itertools
import json
import re
import string
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_json

from kajitori.core.secrets import of_environment

_PROSE = (string.ascii_lowercase + string.whitespace).encode()
_CAPITALS = string.ascii_uppercase.encode()
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(content: bytes) -> str:
    """Decodes text as editors save it: Unicode with a byte-order mark, UTF-8, or cp932. Raises `UnicodeError`."""
    for bom, encoding in _BOMS:
        if content.startswith(bom):
            return content.decode(encoding)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp932")


def mend(text: str) -> str:
    """Returns the text with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dump(data: Any) -> bytes:
    """Returns plain data as compact UTF-8 JSON, with no `\\u` escapes for letters."""
    try:
        return to_json(data)
    except (PydanticSerializationError, UnicodeEncodeError):
        return mend(json.dumps(data, ensure_ascii=False, separators=(",", ":"))).encode()


def estimate_tokens(text: str) -> int:
    """Returns a guess that errs high: a token per 3.5 ASCII characters at least, and 1.2 for each kana or kanji.

    Capitals, digits and signs count for more: code, hashes and base64 take up to three times what prose does.
    """
    narrow = text.encode("ascii", "ignore")
    dense = narrow.translate(None, _PROSE)
    capitals = len(dense) - len(dense.translate(None, _CAPITALS))
    tokens = max((len(narrow) * 2 + 6) // 7, (len(narrow) * 22 + len(dense) * 40 + capitals * 50 + 99) // 100)
    if len(narrow) == len(text):
        return tokens
    return tokens + ((len(text.encode("utf-8", "replace")) - len(narrow)) * 2 + 4) // 5


def fitting(text: str, tokens: int) -> int:
    """Returns how many characters from the start of `text` fit in `tokens`."""
    if len(text) * 2 <= tokens:  # no character counts for two
        return len(text)
    size = min(len(text), tokens * 7 // 2)
    while (estimate := estimate_tokens(text[:size])) > tokens:
        size = size * tokens // estimate
    return size


def shorten(text: str, limit: int) -> str:
    """Returns one line of at most `limit` characters."""
    if len(text) > limit:  # the half of a secret that a cut leaves would not be known later
        secrets = of_environment()
        text = secrets.mask(text[: limit * 4 + secrets.longest + 1])
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"


def first_difference(one: str, other: str) -> int:
    """Returns how many characters the two have in common at their start."""
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, one, other)))


Language = Literal["en", "ja"]

_KANA = re.compile("[ぁ-ゖァ-ヺｦ-ﾝ]")
_KANJI = re.compile("[一-鿿]")
_LATIN_WORD = re.compile("[A-Za-z][!-~]*")  # a URL, an address or a key is one word, however long


def language_of(text: str) -> Language:
    """Returns the language of the prose: Japanese is full of English terms, and English may quote a Japanese name."""
    letters = 3 * len(_KANA.findall(text)) + len(_KANJI.findall(text))
    return "ja" if letters and letters >= 2 * len(_LATIN_WORD.findall(text)) else "en"
