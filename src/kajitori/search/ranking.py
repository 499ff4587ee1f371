"""This module scores chunks for a query: BM25 and cosines fused, and then what is known about conversations.

The weights were chosen on four of LoCoMo's conversations: `benchmarks/memory.py` reports the others apart.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kajitori.search.chunk_cache import ChunkCache, Floats, Ints, Mask, rows_among
from kajitori.search.index import Index, Postings
from kajitori.search.query import Query
from kajitori.search.records import Found
from kajitori.search.words import rarity, terms

_K1, _B = 1.2, 0.75
_MEANING = 0.35  # the vectors' share of the fused score
_CONVINCING = 0.2  # words count in full only if the best chunk has this share of all that they could score

_FROM_QUESTION = 0.4  # of a question's likeness to the query, for the reply to it
_FROM_SITTING = 0.2
_ON_THE_DATE = 0.8
_DAYS_TOLD_LATE, _TOLD_LATE = 7, 0.7
_RECENT = 0.4
_BY_THE_NAMED = 1.4
_SAYS_WHEN = 1.3

# A chunk is about the query if it has this share of its topic, or this many of its rare words.
_COVERED, _RARE_WORDS = 0.4, 2.0
_HINT, _NEARLY = 0.25, 0.93  # or a hint of the topic, and nearly the cosine that would do alone
_UNSEEN = 200  # chunks imagined besides, or a word said twice in three messages would pass for common
_ALSO_KEPT = 0.4  # of the best relevant chunk's score

_SITTING_SECONDS = 6 * 3600  # after a longer silence, a conversation is taken to start afresh
_ROLES = {"user", "assistant", "agent", "system", "tool"}

# What a word counts for in a message that lacks it: said one or two turns before, or one or two after.
_BEFORE, _AFTER = 0.4, 0.2
_ASKED = 0.3  # and this much more if the turn before asked a question, which this one answers
_FULL_LENGTH, _BREVITY = 50, 0.25
_ASKING = 0.85

_tables_by_cache: WeakKeyDictionary[ChunkCache, ChunkTable] = WeakKeyDictionary()


class ChunkTable:
    """A `ChunkTable` joins the chunks searched, with who is whose neighbour in a conversation.

    Each array has a row for each chunk. Where a row is named, -1 means none.
    """

    def __init__(self, caches: Sequence[ChunkCache]) -> None:
        def column(name: str) -> NDArray[Any]:
            return np.concatenate([cache.columns[name] for cache in caches])

        starts = np.cumsum([0, *map(len, caches)])
        self._spaces = {s.space: (s.columns["id"], int(at)) for s, at in zip(caches, starts, strict=False)}
        # Where few ids between belong to other spaces, a table is quicker than a binary search.
        self._tables: dict[int, Ints] = {}
        for space, (ids, start) in self._spaces.items():
            if len(ids) and (span := ids[-1] - ids[0]) < 8 * len(ids):
                table = self._tables[space] = np.full(span + 3, -1)
                table[ids - (ids[0] - 1)] = np.arange(start, start + len(ids))
        self._speakers = [(s.speakers, s.columns["speaker"]) for s in caches]
        self.ids: Ints = column("id")
        self.sources: Ints = column("source")
        self.size = len(self.ids)
        self.length: Floats = column("length")
        self.spoken: Mask = column("spoken")
        self.asks: Mask = column("asks") & self.spoken
        self.timed: Mask = column("timed") & self.spoken
        self.day: Ints = column("day") * self.spoken  # a file's date says little about what it tells of
        previous = np.concatenate([self.rows_of(cache.space, cache.columns["previous"]) for cache in caches])
        seconds = column("seconds")
        self.before: Ints = np.where(np.abs(seconds - seconds[previous]) > _SITTING_SECONDS, -1, previous)
        linked = np.flatnonzero(self.before >= 0)
        self.after: Ints = np.full(self.size, -1)
        self.after[self.before[linked]] = linked
        self.has_context = bool(len(linked))

    @classmethod
    def of(cls, caches: Sequence[ChunkCache]) -> ChunkTable:
        if len(caches) > 1:
            return cls(caches)
        return _tables_by_cache.get(caches[0]) or _tables_by_cache.setdefault(caches[0], cls(caches))

    def rows_of(self, space: int, chunks: Ints) -> Ints:
        ids, start = self._spaces[space]
        if (table := self._tables.get(space)) is not None:
            return table.take(chunks - (int(ids[0]) - 1), mode="clip")
        rows = rows_among(ids, chunks)
        return np.where(rows >= 0, rows + start, -1)

    def in_context(self, rows: Ints, amounts: Floats) -> Floats:
        """Returns each chunk's own amount plus a share of its neighbours'. `rows` are distinct."""
        total = np.zeros(self.size + 1, np.float32)  # the last is for row -1
        total[rows] = amounts
        if self.has_context:
            for links, share, first in (
                (self.after, _BEFORE, _BEFORE + _ASKED * self.asks[rows]),
                (self.before, _AFTER, _AFTER),
            ):
                near = links[rows]
                total[near] += first * amounts
                total[np.where(near >= 0, links[near], -1)] += share * amounts
        return total[:-1]

    @cached_property
    def relative_length(self) -> Floats:
        """Returns each chunk's length with its context, against the average."""
        lengths = self.in_context(np.arange(self.size), self.length)
        return lengths / max(float(lengths.mean()), 1.0)

    @cached_property
    def substance(self) -> Floats:
        """Returns a weight of up to 1 for each chunk. Short messages and questions seldom tell anything."""
        by_length = ((np.minimum(self.length, _FULL_LENGTH) + 5) / (_FULL_LENGTH + 5)) ** _BREVITY
        return np.asarray(by_length * np.where(self.asks, _ASKING, 1), np.float32)

    @cached_property
    def sitting(self) -> Ints:
        """Returns the first row of each row's sitting."""
        first = np.where(self.before >= 0, self.before, np.arange(self.size))
        while not np.array_equal(further := first[first], first):
            first = further
        return first

    @cached_property
    def days(self) -> tuple[list[int], Ints]:
        """Returns the distinct days, and which of them each row has."""
        days, which = np.unique(self.day, return_inverse=True)
        return days.tolist(), which

    @cached_property
    def names(self) -> dict[str, frozenset[str]]:
        """Returns the terms of each speaker's name. A role is no name: `user` is a word of many questions."""
        named = {name for speakers, _ in self._speakers for name in speakers} - _ROLES
        return {name: found for name in named if (found := frozenset(terms(name)))}

    def said_by(self, name: str) -> Mask:
        return np.concatenate([codes == speakers.get(name, -1) for speakers, codes in self._speakers])


@dataclass(frozen=True, slots=True)
class Ranked:
    """`Ranked` holds the score of each chunk by its id, best first, and the weight of each term that some chunk has."""

    scores: dict[int, float]
    weights: dict[str, float]


@dataclass(frozen=True, slots=True)
class _Words:
    """`topic` is how much of the query's topic each chunk has, of `whole`. A rarest word counts for 1."""

    scores: Floats
    possible: float
    topic: Floats
    whole: float


def rank(
    caches: Sequence[ChunkCache],
    query: Query,
    postings: Mapping[str, Postings],
    limit: int,
    *,
    allowed: Sequence[Mask] | None = None,
    likeness: Sequence[Floats] | None = None,
    threshold: float = 1.0,
    relevant_only: bool = False,
    one_per_source: bool = False,
) -> Ranked:
    """Ranks the chunks for a query. A chunk that is not `allowed` is no hit, and lends nothing to its neighbours.

    `likeness` has each cache's cosines with the query.
    """
    if not any(caches):
        return Ranked({}, {})
    table = ChunkTable.of(caches)
    mask = np.concatenate(allowed) if allowed else np.ones(table.size, np.bool_)
    named = [name for name, words in table.names.items() if words <= query.forms.keys()]
    names = {term for name in named for term in table.names[name]}
    # A name says who spoke, and is in the other's greetings. Alone, it is all there is to look for.
    words = _match(table, query, postings, mask, names if query.topic.keys() - names else set())
    scores = words.scores
    cosines = np.full(table.size, np.nan, np.float32)
    if likeness is not None:
        cosines = np.where(mask, np.concatenate(likeness), np.nan)
    on_the_day = np.zeros(table.size, np.bool_)
    if likeness is not None or table.spoken.any():
        scores = _fused(table, words, cosines, query)
    if table.spoken.any() and query.forms:
        dated, on_the_day = _dated(table, query, postings, mask)
        scores = _as_conversation(table, query, scores * mask, dated, named)
    scores = scores * mask
    if relevant_only:
        relevant = mask & (_is_relevant(words, cosines, threshold) | on_the_day)
        scores *= relevant.any() and (relevant | (scores >= _ALSO_KEPT * scores[relevant].max()))
    if one_per_source:
        scores = _best_of_each(scores, table.sources)
    weights = {term: _rarity(found.holders, table.size) for term, found in postings.items()}
    return Ranked({int(table.ids[row]): float(scores[row]) for row in _best(scores, limit)}, weights)


def find_words(index: Index, cache: ChunkCache, query: str, limit: int) -> Found:
    """Searches one space by the query's terms and no more. Of hits that score alike, names decide the order."""
    asked = Query.plain(query)
    ranked = rank([cache], asked, index.postings([cache.space], asked.terms), limit)
    hits = sorted(index.hits(ranked.scores), key=lambda hit: (-hit.score, hit.source, hit.id))
    return Found(hits, ranked.weights)


def _match(
    table: ChunkTable, query: Query, postings: Mapping[str, Postings], mask: Mask, skipped: set[str]
) -> _Words:
    """Scores by BM25, in which a message's neighbours are further fields of it."""
    scores, topic = np.zeros((2, table.size), np.float32)
    possible = whole = 0.0
    for term, forms in query.forms.items():
        if term in skipped:
            continue
        found = [postings[form] for form in forms if form in postings]
        holders = sum(entry.holders for entry in found)
        weight = _rarity(holders, table.size)
        imagined = table.size + _UNSEEN
        share = query.topic.get(term, 0) * _rarity(holders, imagined) / _rarity(1, imagined)
        if found and not any(entry.places for entry in found):  # too common to have been read
            continue
        possible += weight * (_K1 + 1) * (term not in query.of_dates)
        whole += share
        if found:
            amounts = table.in_context(*_uses(table, found, mask))
            rows = np.flatnonzero(amounts > 0)
            if term in query.of_dates:  # in a message the date counts as one thing, however it is written
                rows = rows[~table.spoken[rows]]
            uses = amounts[rows]
            scores[rows] += (
                weight * (_K1 + 1) * uses / (uses + _K1 * (1 - _B + _B * table.relative_length[rows]))
            )
            topic[rows] += share * np.minimum(uses, 1)
    return _Words(scores, possible, topic, whole)


def _rarity(holders: int, total: int) -> float:
    # A word that no chunk has is taken to be as rare as any, not rarer: a small index lacks most words.
    return rarity(min(max(holders, 1), total), total)


def _uses(table: ChunkTable, found: list[Postings], mask: Mask) -> tuple[Ints, Floats]:
    """Returns the rows that have a term, and how often."""
    lists = [
        table.rows_of(space, np.fromstring(ids, np.int64, sep=","))
        for entry in found
        for space, ids in entry.places.items()
    ]
    rows = np.concatenate([np.empty(0, np.int64), *lists])
    rows, counts = np.unique(rows[(rows >= 0) & mask[rows]], return_counts=True)
    return rows, counts.astype(np.float32)


def _fused(table: ChunkTable, words: _Words, cosines: Floats, query: Query) -> Floats:
    """Fuses scores, not ranks, with each side scaled to 1. A chunk with no vector yet has its words count for both."""
    by_words = words.scores / max(float(words.scores.max()), _CONVINCING * words.possible, 1e-9)
    known = ~np.isnan(cosines)
    if not known.any():
        return by_words
    present = cosines[known]
    mean, best = float(present.mean()), float(present.max())
    # The little that is added keeps the order of those below the mean.
    meaning = np.maximum(cosines - mean, 0) / max(best - mean, 1e-3) + (cosines + 1) / 1000
    meaning = np.where(known, meaning, by_words)
    if query.forms:
        answered = np.flatnonzero(table.asks & (table.after >= 0))
        meaning[table.after[answered]] += _FROM_QUESTION * meaning[answered]
    return np.asarray((1 - _MEANING) * by_words + _MEANING * meaning, np.float32)


def _dated(
    table: ChunkTable, query: Query, postings: Mapping[str, Postings], mask: Mask
) -> tuple[Floats, Mask]:
    """Returns how well each message fits the query's dates, by when it was said or by a date that it mentions.

    Also which are of the very day that is asked about.
    """
    fit = np.zeros(table.size, np.float32)
    exact = np.zeros(table.size, np.bool_)
    for when in query.dates:
        days, which = table.days
        meant = {
            day
            for day in {day - late for day in days for late in range(_DAYS_TOLD_LATE + 1)}
            if day > 0 and when.holds(date.fromordinal(day))
        }
        near = {day + late for day in meant for late in range(_DAYS_TOLD_LATE + 1)}
        this = np.array([1 if day in meant else _TOLD_LATE * (day in near) for day in days], np.float32)[
            which
        ]
        if when.term in postings:
            mentions = table.in_context(*_uses(table, [postings[when.term]], mask))
            this = np.maximum(this, np.minimum(mentions, 1))
        fit = np.maximum(fit, this)
        exact |= (this == 1) & bool(when.day or not query.topic)
    if query.recent:
        first, last = (day.toordinal() for day in query.recent)
        within = (first <= table.day) & (table.day <= last)
        fit = np.maximum(fit, within * np.float32(_RECENT))
        exact |= within & (not query.topic)
    return fit * table.spoken, exact


def _as_conversation(
    table: ChunkTable, query: Query, scores: Floats, dated: Floats, named: list[str]
) -> Floats:
    best = np.zeros(table.size, np.float32)
    np.maximum.at(best, table.sitting, scores)
    lifted = scores + _FROM_SITTING * best[table.sitting] * (scores > 0) + _ON_THE_DATE * dated
    lifted *= table.substance
    if len(named) == 1:
        lifted[table.said_by(named[0])] *= _BY_THE_NAMED
    if query.asks_when:
        lifted[table.timed] *= _SAYS_WHEN
    return np.where(table.spoken, lifted, scores)


def _is_relevant(words: _Words, cosines: Floats, threshold: float) -> Mask:
    """Judges relevance by raw scores, since scaled ones always have a winner."""
    covered = words.topic / max(words.whole, 1e-9)
    by_words = (covered >= _COVERED - 1e-6) | (words.topic >= _RARE_WORDS - 1e-6)
    return by_words | (cosines >= threshold) | ((covered >= _HINT) & (cosines >= threshold * _NEARLY))


def _best_of_each(scores: Floats, sources: Ints) -> Floats:
    """Keeps the best score of each source. A source's chunks are adjacent, and most messages have only one."""
    same = sources[1:] == sources[:-1]
    rows = np.flatnonzero((np.r_[False, same] | np.r_[same, False]) & (scores > 0))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    kept = scores.copy()
    kept[np.delete(rows, np.unique(sources[rows], return_index=True)[1])] = 0
    return kept


def _best(scores: Floats, limit: int) -> Ints:
    """Returns the best rows, and of equals the earlier."""
    rows = np.flatnonzero(scores > 0)
    if len(rows) > limit:
        rows = rows[scores[rows] >= np.partition(scores[rows], -limit)[-limit]]
    return rows[np.argsort(-scores[rows], kind="stable")[:limit]]
