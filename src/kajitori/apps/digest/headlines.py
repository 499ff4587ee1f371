"""This module finds the words of a headline, in English and Japanese, and tells whether two are all but the same."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

_WORD = re.compile(r"\d+(?:\.\d+)*|[ァ-ヺー]{2,}|[一-鿿々]+|[^\W\d_ぁ-ヿ一-鿿々]+")
_KANJI = re.compile("[一-鿿々]")
_COMMON = re.compile(
    "a|an|and|are|as|at|be|by|for|from|has|have|how|i|in|is|it|its|my|of|on|or|s|that|the|this|to|was"
    "|what|why|will|with|about|new|news"
)
_NEGATION = re.compile(r"\b(?:not|no|never|without)\b|n['’]t\b|ない|なかっ|ません|せず|れず")
# What an aggregator adds: `【速報】…`, `Show HN: …`, `… (2024)`, `…（共同通信）`, `… - Site`, `… | Site`.
_LABEL = re.compile(r"^(?:【[^】]{1,12}】|(?:show hn|breaking|link):)|\((?:[^()\d]{1,20}|\d{4})\) ?$")
_SITE = re.compile(r"(?: [-–—] | ?\| ?)(?:(?! - )[^|]){1,30}$")


def words_of(text: str) -> set[str]:
    """Returns the words of a text.

    Kanji count in pairs, since nothing marks where their words end. Hiragana is mostly grammar.
    """
    words = set()
    for word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        if _KANJI.match(word):
            words |= {word[start : start + 2] for start in range(max(1, len(word) - 1))}
        elif not _COMMON.fullmatch(word):
            words.add(word.removesuffix("s").removesuffix("ー") if len(word) > 3 else word)
    return words


@dataclass(frozen=True, slots=True)
class Headline:
    whole: set[str]
    bare: set[str]
    """Without what may be the name of its site."""
    is_negated: bool

    @classmethod
    def of(cls, title: str) -> Headline:
        text = unicodedata.normalize("NFKC", title).casefold()
        whole, bare = _LABEL.sub("", text), _LABEL.sub("", _SITE.sub("", text))
        return cls(words_of(whole), words_of(bare), bool(_NEGATION.search(text)))

    def matches(self, other: Headline) -> bool:
        """Tells whether two headlines are all but the same.

        One may add a few words to the other. To change a word, a number or a `not` makes another story.
        """
        pairs = ((self.whole, other.whole), (self.bare, other.whole), (self.whole, other.bare))
        is_alike = any(_extends(*pair) for pair in pairs) or (len(self.bare) >= 5 and self.bare == other.bare)
        return is_alike and self.is_negated == other.is_negated


def _extends(one: set[str], other: set[str]) -> bool:
    short, long = (one, other) if len(one) <= len(other) else (other, one)
    if len(short) < 3 or len(short) < 0.75 * len(long) or not short <= long:
        return False
    return not any(word[0].isdigit() for word in long - short)
