"""This module scores chunks for a query: BM25 and cosines fused, and then what is known about conversations.

The weights were chosen on four of LoCoMo's conversations: `benchmarks/memory.py` reports the others apart.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from kajitori.search.chunk_cache import ChunkCache, Floats, Ints, Mask
from kajitori.search.chunk_table import ChunkTable
from kajitori.search.index import Postings
from kajitori.search.query import Query
from kajitori.search.words import rarity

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
    """Keeps the best score of each source.
    A source's chunks are adjacent, and most sources that are messages have only one."""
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
