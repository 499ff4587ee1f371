"""This module joins the chunks searched into one table, with who is whose neighbour in a conversation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kajitori.search.chunk_cache import ChunkCache, Floats, Ints, Mask, rows_among
from kajitori.search.words import terms

SITTING_SECONDS = 6 * 3600
"""After a longer silence, a conversation is taken to start afresh."""

# What a word counts for in a message that lacks it: said one or two turns before, or one or two after.
_BEFORE, _AFTER = 0.4, 0.2
_ASKED = 0.3  # and this much more if the turn before asked a question, which this one answers
_FULL_LENGTH, _BREVITY = 50, 0.25
_ASKING = 0.85

_tables_by_cache: WeakKeyDictionary[ChunkCache, ChunkTable] = WeakKeyDictionary()


class ChunkTable:
    """Each array has a row for each chunk. Where a row is named, -1 means none."""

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
        self.before: Ints = np.where(np.abs(seconds - seconds[previous]) > SITTING_SECONDS, -1, previous)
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


_ROLES = {"user", "assistant", "agent", "system", "tool"}
