"""This module finds quoted words in a passage. Spacing, line breaks, case and width may differ, and words may not."""

from __future__ import annotations

import functools
import re
import unicodedata

MAX_QUOTE_CHARS = 1_000
_LEAST_WEIGHT = 16  # in Latin letters, of which a kana or a kanji is worth two
_KEPT_SHARE = 0.7
_ALIKE = str.maketrans("‘’“”‐‑–—−", "''\"\"-----", "\u00ad\u200b\u200c\u200d\u2060\ufeff")
_BROKEN_WORD = re.compile(r"(?<=[A-Za-z])-[ \t]?\n(?=[a-z])")
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[A-Za-z]+(?:['’]t)?|[^\W_]|[<>=≤≥%]")
_FIGURE = re.compile(r"\d+(?:\.\d+)*[千万億兆]?")  # 150万 is not 150
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_DENIAL = re.compile(
    r"(?<![a-z])(?:no|not|never|cannot|without|unless|except|only)(?![a-z])|n['’]t|ない|ません|ず|[不非無未]",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[。！？])|(?<=[.!?])\s+|\n")
_IN_ENGLISH = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMERALS = {
    word: str(number)
    for names in (_IN_ENGLISH.split(), "〇一二三四五六七八九十")
    for number, word in enumerate(names)
}


def is_substantial(quote: str) -> bool:
    """Tells whether a quote is long enough. A word or two are in nearly any source, and prove nothing."""
    weight = sum(1 if letter.isascii() else 2 for letter in quote[:MAX_QUOTE_CHARS] if letter.isalnum())
    return weight >= _LEAST_WEIGHT and len(quote) <= MAX_QUOTE_CHARS


def find(quote: str, passage: str) -> str | None:
    """Returns the passage's own spelling of the quote. It may not start or end inside a word or a number."""
    wanted = _folded(quote)
    for text in dict.fromkeys([passage, _BROKEN_WORD.sub("", passage)]):
        squeezed = _folded(text)
        at = squeezed.find(wanted) if wanted else -1
        origins = [n for n, letter in enumerate(text) for _ in _folded_letter(letter)] if at >= 0 else []
        while at >= 0:
            start, end = origins[at], origins[at + len(wanted) - 1] + 1
            is_whole = not (_splits(text, start) or _splits(text, end))
            if is_whole and figures(text[start:end]) == figures(quote):  # 1 5 is not 15
                return text[start:end]
            at = squeezed.find(wanted, at + 1)
    return None


def nearest(quote: str, passage: str) -> str | None:
    """Returns the real words behind a quote that changed the punctuation or left a few words out, but no denial."""
    wanted = _words(quote)
    held = list(_WORD.finditer(passage))
    words = [_folded(word[0]) for word in held]
    longest = MAX_QUOTE_CHARS if "…" in quote or "..." in quote else int(len(wanted) / _KEPT_SHARE)
    for first in (at for at, word in enumerate(words) if wanted and word == wanted[0]):
        matched = 0
        for last in range(first, min(first + longest, len(words))):
            matched += words[last] == wanted[matched]
            if matched == len(wanted):
                # With the brackets of code such as `<KeepAlive>`.
                start = len(passage[: held[first].start()].rstrip("`<"))
                real = passage[start : len(passage) - len(passage[held[last].end() :].lstrip("`>"))]
                if len(_DENIAL.findall(real)) == len(_DENIAL.findall(quote)):
                    return real
                break
    return None


def sentence_around(quote: str, claim: str, passage: str) -> str | None:
    """Returns the sentence around a quote that is too short, if that has most of the claim's words."""
    claimed = set(_words(claim))
    for sentence in _SENTENCE_END.split(passage):
        if find(quote, sentence) and len(claimed & set(_words(sentence))) >= _KEPT_SHARE * len(claimed):
            return sentence.strip()
    return None


def sentence_with_figures(claim: str, passage: str) -> str | None:
    """Returns the sentence that has all of the claim's numbers, and the most of its words."""
    claimed = set(_words(claim))
    fit = [each.strip() for each in _SENTENCE_END.split(passage) if has_figures(claim, each)]
    return max(filter(is_substantial, fit), key=lambda each: len(claimed & set(_words(each))), default=None)


def figures(text: str) -> set[str]:
    return set(_FIGURE.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text))))


def has_figures(claim: str, evidence: str) -> bool:
    """Tells whether each number of the claim is in the evidence, in digits or as a small number's name."""
    missing = figures(claim) - figures(evidence)
    return not missing or missing <= {_NUMERALS.get(word) for word in _words(evidence)}


def _words(text: str) -> list[str]:
    return [_folded(word) for word in _WORD.findall(text)]


def _splits(text: str, at: int) -> bool:
    if not 0 < at < len(text):
        return False
    pair = unicodedata.normalize("NFKC", text[at - 1 : at + 1])
    inside_number = any(re.fullmatch(r"\d[.,]\d", text[max(n, 0) : n + 3]) for n in (at - 2, at - 1))
    return (pair.isascii() and pair.isalnum()) or inside_number


def _folded(text: str) -> str:
    return "".join(map(_folded_letter, text))


@functools.lru_cache(maxsize=20_000)
def _folded_letter(letter: str) -> str:
    return "".join(unicodedata.normalize("NFKD", letter).translate(_ALIKE).casefold().split())
