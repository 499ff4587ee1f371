"""This module cuts what the sources gave down to what the model can read: new, distinct, and fair to each source."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from kajitori.apps.digest.items import Item
from kajitori.apps.digest.records import Story

MEMORY = timedelta(days=7)
MAX_CANDIDATES = 120
_PER_SOURCE = 100
_HALF_LIFE = timedelta(days=1)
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


def _words_of(text: str) -> set[str]:
    """Returns a text's words. Kanji count in pairs, since nothing marks their ends, and hiragana is mostly grammar."""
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
    """These words leave out what may be the name of its site."""
    is_negated: bool

    @classmethod
    def of(cls, title: str) -> Headline:
        text = unicodedata.normalize("NFKC", title).casefold()
        whole, bare = _LABEL.sub("", text), _LABEL.sub("", _SITE.sub("", text))
        return cls(_words_of(whole), _words_of(bare), bool(_NEGATION.search(text)))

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


def ranked(sources: Sequence[Sequence[Item]], interests: Sequence[str], now: datetime) -> list[Item]:
    """Returns the items, best first. Each further one of a source counts half, so no source crowds out the rest."""
    wanted = _words_of(" ".join(interests))

    def merit(item: Item) -> float:
        matches = len(wanted & _words_of(item.title)) + len(wanted & _words_of(item.excerpt)) / 2
        age = max(now - item.date, timedelta()) if item.date else MEMORY
        freshness = 1 / (1 + age / _HALF_LIFE)
        return (1 + 2 * min(matches, 3)) * (0.25 + freshness)

    weighed = []
    for items in sources:
        best = sorted(((merit(item), item) for item in items), key=lambda pair: -pair[0])
        weighed += [(worth / 2 ** min(place, _PER_SOURCE), item) for place, (worth, item) in enumerate(best)]
    return [item for _, item in sorted(weighed, key=lambda pair: -pair[0])]


def shortlist(
    items: Sequence[Item], sent: Sequence[Item], *, room: int, at_least: int, cost: Callable[[Item], int]
) -> tuple[list[Story], int]:
    """Returns the first stories that fit in `room` and have not been `sent`, and how many more there are."""
    sent_ids, sent_headlines = {item.id for item in sent}, [(item, Headline.of(item.title)) for item in sent]
    stories: list[tuple[Story, Headline]] = []
    merged: dict[str, Story] = {}  # a third source may link to a merged article under other words
    left_out: set[str] = set()
    for item in items:
        if item.id in sent_ids or item.id in left_out:
            continue
        headline = Headline.of(item.title)
        if any(_is_same(item, headline, *earlier) for earlier in sent_headlines):
            continue
        alike = (told for told, its in stories if _is_same(item, headline, told, its))
        if story := merged.get(item.id) or next(alike, None):
            story.also.append(item)
            merged[item.id] = story
            continue
        fits = not left_out and len(stories) < MAX_CANDIDATES and cost(item) <= room
        if fits or len(stories) < at_least:
            stories.append((Story(**dict(item)), headline))
            room -= cost(item)
        else:
            left_out.add(item.id)
    return [story for story, _ in stories], len(left_out)


def _is_same(item: Item, headline: Headline, other: Item, its: Headline) -> bool:
    """Tells whether two items are one story. In one source, the same title on another page continues a series."""
    return item.id == other.id or (item.source != other.source and headline.matches(its))
