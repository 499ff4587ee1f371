"""Tells Japanese prose from English."""

from __future__ import annotations

import re
from typing import Literal

Language = Literal["en", "ja"]

_KANA = re.compile("[ぁ-ゖァ-ヺｦ-ﾝ]")
_KANJI = re.compile("[一-鿿]")
_LATIN_WORD = re.compile("[A-Za-z][!-~]*")  # a URL, an address or a key is one word, however long


def language_of(text: str) -> Language:
    """The language of the prose: Japanese is full of English terms, and English may quote a Japanese name."""
    letters = 3 * len(_KANA.findall(text)) + len(_KANJI.findall(text))
    return "ja" if letters and letters >= 2 * len(_LATIN_WORD.findall(text)) else "en"
