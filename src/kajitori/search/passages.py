"""This module searches one large text once, where building an index would cost more than a scan."""

from __future__ import annotations

import heapq
import json
import re
from collections.abc import Iterator

from kajitori.core.text import estimate_tokens, fitting, mend
from kajitori.search.words import normalise, query_terms, rarity, terms

# Where to end a passage, best first: between paragraphs, lines, JSON records, sentences, fields and words.
_BREAKS = ("\n\n", "\n", "},", "],", "\\n", "。", ". ", ", ", ",", "、", " ")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt])+")
_PASSAGE_TOKENS = 160
_CAPTION_TOKENS = 8
_QUERY_CHARS = 2_000
_QUERY_TERMS = 48
_SHORTLIST = 300
_WEAK = 0.4


def best_passages(text: str, query: str, tokens: int) -> list[tuple[int, str]]:
    """Returns the passages that best match the query, best first, each with its character offset in the text.

    Together they fit in `tokens`, with room for a short caption on each. No match gives an empty list.
    """
    phrase = _folded(query[:_QUERY_CHARS]).strip()
    if not phrase or tokens <= _CAPTION_TOKENS:
        return []
    size = min(_PASSAGE_TOKENS, max(tokens // 3, 48), tokens) - _CAPTION_TOKENS
    spans = list(split(text, size))
    wanted = query_terms(query[:_QUERY_CHARS])[:_QUERY_TERMS]
    scores, weights = _scan([_folded(text[start:end]) for start, end in spans], wanted, phrase)

    # The scan also takes `cat` in `category`, so its best few are looked at again, word by word.
    ranked = []
    for at in heapq.nlargest(_SHORTLIST, scores, key=lambda at: (scores[at], -at)):
        start, end = spans[at]
        whole_words = weights.keys() & terms(_unescaped(text[start:end]))
        ranked.append((scores[at] + sum(weights[term] for term in sorted(whole_words)), start, end))
    ranked.sort(key=lambda entry: (-entry[0], entry[1]))

    found = []
    for score, start, end in ranked:
        tokens -= estimate_tokens(text[start:end]) + _CAPTION_TOKENS
        if tokens < 0 or score < ranked[0][0] * _WEAK:
            break
        found.append((start, text[start:end]))
    return found


def split(text: str, tokens: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of pieces of at most `tokens` that cover the text, each cut at a natural break."""
    start = 0
    while start < len(text):
        end = start + max(1, fitting(text[start : start + tokens * 4], tokens))
        if end < len(text):
            for mark in _BREAKS:
                if (at := text.rfind(mark, (start + end) // 2, end)) >= 0:
                    end = at + len(mark)
                    break
        yield start, end
        start = end


def _scan(passages: list[str], wanted: list[str], phrase: str) -> tuple[dict[int, float], dict[str, float]]:
    """Returns a score for each passage that has any of the terms as a substring, and the weight of each term."""
    scores: dict[int, float] = {}

    def credit(needle: str, alone: bool) -> float:
        holders = [at for at, passage in enumerate(passages) if needle in passage]
        if alone:  # 42 is not in 1042
            literal = re.escape(needle)
            pattern = re.compile(f"{literal}(?<![0-9]{literal})(?![0-9])")
            holders = [at for at in holders if pattern.search(passages[at])]
        weight = rarity(len(holders), len(passages))
        for at in holders:
            scores[at] = scores.get(at, 0) + weight
        return weight

    # A stem may end in a letter that the word lacks: `policy` gives `polici`, and `hoping` gives `hope`.
    weights = {
        term: credit(term[:-1] if len(term) > 3 and term[-1] in "ie" else term, term.isdigit())
        for term in wanted
    }
    credit(phrase, phrase[-1].isdigit())
    return scores, weights


def _folded(text: str) -> str:
    return normalise(_unescaped(text)).casefold()


def _unescaped(text: str) -> str:
    """Spells out escapes, as which JSON from other programs often writes Japanese."""
    if "\\" not in text:
        return text
    return mend(_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text))
