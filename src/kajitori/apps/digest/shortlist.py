"""This module cuts all that the sources gave down to what the model can read: new, distinct, and
fair to each source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from kajitori.apps.digest.headlines import Headline, words_of
from kajitori.apps.digest.items import Item
from kajitori.apps.digest.records import Story

MEMORY = timedelta(days=7)
MAX_CANDIDATES = 120
_PER_SOURCE = 100
_HALF_LIFE = timedelta(days=1)


def ranked(sources: Sequence[Sequence[Item]], interests: Sequence[str], now: datetime) -> list[Item]:
    """Returns the items, best first.

    Each further article of a source counts half as much, so no source can crowd out the rest.
    """
    wanted = words_of(" ".join(interests))

    def merit(item: Item) -> float:
        matches = len(wanted & words_of(item.title)) + len(wanted & words_of(item.excerpt)) / 2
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
    """Tells whether two items are the same story.

    Within one source, the same title on another page is the next part of a series.
    """
    return item.id == other.id or (item.source != other.source and headline.matches(its))
