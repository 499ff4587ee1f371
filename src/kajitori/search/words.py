"""This module turns text into search terms: stems for languages that space their words, bigrams for those that do not.

The terms are made here and not by the database, so that any store can index them and passages can be scored
outside one.
"""

from __future__ import annotations

import functools
import math
import re
import threading
import unicodedata
from typing import Any

_KANJI = "々〇\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_HIRAGANA = "\u3041-\u3096"
_KATAKANA = "\u30a1-\u30faー"
UNSPACED = f"{_KANJI}{_HIRAGANA}{_KATAKANA}\uac00-\ud7a3\u0e01-\u0e4e"
"""A character class of the scripts that are cut into bigrams: Chinese, Japanese, Korean and Thai."""

_RUNS = re.compile(f"([{UNSPACED}]+)|([^\\W_{UNSPACED}]+)")
_ONE_KANJI = re.compile(f"[{_KANJI}]")
_ALL_HIRAGANA = re.compile(f"[{_HIRAGANA}]+")
_LONG_HIRAGANA = re.compile(f"[{_HIRAGANA}]{{2,}}")
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_SUBSTANCE = re.compile(f"[{_KANJI}]+|[{_KATAKANA}]{{2,}}|[\uac00-\ud7a3\u0e01-\u0e4e]+")
_KANA = re.compile(f"[{_HIRAGANA}{_KATAKANA}]")
_HUMPS = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufe00-\ufe0f\ufeff\U000e0100-\U000e01ef]")
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_LONGEST_WORD = 80

_STOP_WORDS = """
    a about after again all also am an and any are aren as at be because been before being both but by can
    could d did didn do does doesn doing don each for from had has have having he hello her here hers hey hi
    him his how i if in into is isn it its just ll m many may me might much must my no nor not of off on once
    only or other our ours out over own please re s shall she should shouldn so some such t tell than thank
    thanks that the their them then there these they this those through to too until up us ve very was we were
    what when where which while who whom whose why will with won would you your
"""
_STOP = frozenset(_STOP_WORDS.split())
# How a question asks, as opposed to what it asks about.
_ASKING = re.compile(
    r"教えて|下さい|知りたい|でしょうか|ですか|ますか|について|何|(?i:\bhow (?:long|often|big|large|old|soon)\b)"
)
_stemming = threading.Lock()


def normalise(text: str) -> str:
    """Returns one spelling for full-width and half-width forms, and for 1,000 and 1000. Letter case is kept."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return _THOUSANDS.sub("", text)


def terms(text: str) -> list[str]:
    """Returns everything under which a text can be found, in order."""
    found: list[str] = []
    for run, word in _RUNS.findall(normalise(text)):
        found += _word_terms(word[:_LONGEST_WORD]) if word else _run_terms(run)
    return found


def key_terms(query: str) -> list[str]:
    """Returns the terms that say what a query is about, in order: no stop words and no Japanese grammar."""
    found: list[str] = []
    for run, word in _RUNS.findall(_ASKING.sub(" ", normalise(query))):
        if run:
            found += [term for term in _run_terms(run) if not _ALL_HIRAGANA.fullmatch(term)]
        elif word.lower() not in _STOP or (len(word) > 1 and word.isupper()):  # IT and WHO are names
            found += _word_terms(word[:_LONGEST_WORD])
    return found


def query_terms(query: str) -> list[str]:
    """Returns the distinct terms to look for. A query of stop words or hiragana alone is taken at its word."""
    return list(dict.fromkeys(key_terms(query) or terms(query)))


def topic_terms(query: str) -> dict[str, float]:
    """Returns the terms of the words that a query is about, each with its share of a word.

    In Japanese such a word is a run of kanji or of katakana, or of hiragana if there is nothing else.
    """
    text = _ASKING.sub(" ", normalise(query))
    shares = dict.fromkeys(key_terms(_UNSPACED_RUN.sub(" ", text)), 1.0)
    for run in _SUBSTANCE.findall(text) or ([] if shares else _LONG_HIRAGANA.findall(text)):
        pairs = [run[at : at + 2] for at in range(len(run) - 1)] or _ONE_KANJI.findall(run)
        # Kanji compounds are made of words of two.
        share = max(1 / max(len(run) - 1, 1), 0.6 * bool(_ONE_KANJI.match(run)))
        shares |= dict.fromkeys(pairs, share if len(run) > 1 else 0.6)
    return shares


def rarity(holders: int, total: int) -> float:
    """Returns the weight of a term that `holders` of `total` passages have. Unlike FTS5's, it never falls to zero."""
    return math.log(1 + (total - holders + 0.5) / (holders + 0.5))


def is_japanese(text: str) -> bool:
    return bool(_KANA.search(text) or _ONE_KANJI.search(text))


def _run_terms(run: str) -> list[str]:
    if len(run) == 1:
        return [run]
    return [run[at : at + 2] for at in range(len(run) - 1)] + _ONE_KANJI.findall(run)


@functools.lru_cache(maxsize=65_536)
def _word_terms(word: str) -> tuple[str, ...]:
    """Returns the stem, and for a name such as `maxRetries` the stems of its parts too."""
    if word.isdigit():
        return (word,)
    if not word.isascii():
        word = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word)))
    parts = _HUMPS.findall(word) if word.isascii() else []
    # Many parts mean a hash or base64, whose pieces would match anything.
    kept = [part for part in parts if len(part) > 1 or part.isdigit()] if 1 < len(parts) <= 6 else []
    with _stemming:  # a stemmer has state
        return tuple(_stemmer().stemWords([part.casefold() for part in (word, *kept)]))


@functools.cache
def _stemmer() -> Any:
    from Stemmer import Stemmer

    return Stemmer("english", 0)
