"""This module reads and writes the search index: spaces, their sources, and chunks with their terms and vectors."""

from __future__ import annotations

import itertools
import json
import re
import secrets
import sqlite3
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.text import mend
from kajitori.journal.rows import users_within
from kajitori.search.chunks import Chunk
from kajitori.search.dates import SAYS_WHEN, date_terms
from kajitori.search.dialects import dialect_of
from kajitori.search.records import Filter, Hit, Listed, Source, Space, as_json
from kajitori.search.words import normalise, terms

if TYPE_CHECKING:
    from kajitori.journal.database import Connection

MAX_METADATA_CHARS = 64_000
COLUMNS = {  # besides `id`
    "search_spaces": "user, collection, epoch",
    "search_sources": "space, name, stamp, label, metadata, time, sequence, speaker",
    "search_chunks": (
        "space, source, previous, length, asks, timed, seconds, day, title, headings, place, kinds, text"
    ),
}

# Ranking costs time for each place where a term occurs, and the commonest terms say the least.
_POSTINGS = 25_000
_ALWAYS_KEPT = 3
_WRITTEN_CHUNKS = 500
_QUESTION = re.compile(r"(?:[?？]|か。?$)[^.!。！]*$")
_QUESTION_REACH = 120

_SOURCE = "s.name, s.stamp, s.label, s.metadata, s.time, s.sequence, s.speaker"
_CHUNK = "c.text, c.title, c.headings, c.place, c.kinds"
# PostgreSQL indexes only the start of a name, and uses that index only if the query spells this out.
_NAMED = "substr(s.name, 1, 400) = substr(?, 1, 400) AND s.name = ?"
_IN_SEQUENCE = "substr(s.sequence, 1, 400) = substr({0}, 1, 400) AND s.sequence = {0}"


@dataclass(frozen=True, slots=True)
class Prepared:
    """`Prepared` holds a source as rows. Making them is the slow part of indexing, and needs no database."""

    source: tuple[Any, ...]
    chunks: list[tuple[tuple[Any, ...], str]]

    @classmethod
    def of(cls, source: Source, chunks: Iterable[Chunk], title: str = "", *, dates: bool = False) -> Prepared:
        """Makes a source's rows. The words of `title` count as part of each chunk's own."""
        try:
            metadata = as_json(dict(source.metadata))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"The metadata of {source.name!r} must be plain JSON data: {error}.") from None
        if len(metadata) > MAX_METADATA_CHARS:
            raise UsageError(f"The metadata of {source.name!r} is over {MAX_METADATA_CHARS:,} characters.")
        time = source.time
        when = (time.timestamp(), time.toordinal()) if time else (None, None)
        rows = []
        for chunk in chunks:
            headings = terms(" ".join(chunk.headings))
            words = [*dict.fromkeys(terms(f"{chunk.title} {title}")), *headings, *terms(chunk.text)]
            asks = bool(_QUESTION.search(chunk.text.rstrip()[-_QUESTION_REACH:]))
            whole = "\n".join((chunk.title, *chunk.headings, chunk.text))
            mentioned = date_terms(normalise(whole)) if dates else []
            timed = source.sequence is not None and bool(mentioned or SAYS_WHEN.search(chunk.text))
            fields = (chunk.title, as_json(chunk.headings), chunk.place, chunk.kinds, chunk.text)
            row = (len(words), asks, timed, *when, *map(mend, fields))
            rows.append((row, " ".join([*words, *headings, *mentioned])))  # headings count twice
        described = (mend(source.name), mend(source.stamp), as_json(source.label.to_data()), metadata)
        sequence = source.sequence and mend(source.sequence)
        return cls((*described, time and time.isoformat(), sequence, mend(source.speaker)), rows)


@dataclass(frozen=True, slots=True)
class Postings:
    """`Postings` holds how many chunks hold a term, and for each space their ids with commas between, one for each use.

    `places` is empty for a term too common to be worth reading.
    """

    holders: int
    places: dict[int, str]


def lock_key(space: Space) -> str:
    """Returns what a write to the space is `about`. They take turns, so a space's ids are committed in order."""
    return f"search {_names(space)!r}"


def passage(speaker: str, title: str, headings: Sequence[str], text: str) -> str:
    """Returns a chunk as a model reads it."""
    heading = " > ".join(filter(None, (title, *headings)))
    return "\n".join(filter(None, (heading, f"{speaker}: {text}" if speaker else text))) or "."


class Index:
    """`Index` works on `schema.INDEX_TABLES`, in either store. Transactions and threads are the caller's."""

    def __init__(self, connection: Connection | sqlite3.Connection) -> None:
        self.db = connection
        self.dialect = dialect_of(connection)

    def locate(self, space: Space) -> tuple[int, int]:
        """Returns the space's number and epoch, or zeros if it holds nothing."""
        user, collection = _names(space)
        whose, values = ("IS NULL", [collection]) if user is None else ("= ?", [user, collection])
        query = f"SELECT id, epoch FROM search_spaces WHERE user {whose} AND collection = ?"
        return self.db.execute(query, values).fetchone() or (0, 0)

    def spaces(self) -> list[Space]:
        found = [Space(*row) for row in self.db.execute("SELECT user, collection FROM search_spaces")]
        return sorted(found, key=lambda space: (space.user is not None, space.user or "", space.collection))

    def put(self, space: Space, prepared: Prepared, *, replace: bool = True) -> bool:
        """Stores a source, or returns False if there is one of that name and it is not to be replaced."""
        name, sequence = prepared.source[0], prepared.source[5]
        if not (number := self.locate(space)[0]):
            number = self._insert("search_spaces", *_names(space), secrets.randbits(62))
        query = f"SELECT id FROM search_sources s WHERE space = ? AND {_NAMED}"
        if known := self._column(query, number, name, name):
            if not replace:
                return False
            while self._delete_some(number, known):
                pass
        previous = 0 if sequence is None else self._last_chunk(number, sequence)
        source = self._insert("search_sources", number, *prepared.source)
        for at in range(0, len(prepared.chunks), _WRITTEN_CHUNKS):
            written = []
            for row, words in prepared.chunks[at : at + _WRITTEN_CHUNKS]:
                chunk = self._insert("search_chunks", number, source, previous, *row)
                previous = 0 if sequence is None else chunk
                written.append((chunk, words))
            self.dialect.add_words(number, written)
        return True

    def remove(self, space: Space, name: str) -> None:
        sources = self.matching(self.locate(space)[0], Filter([name]))
        while sources and self.discard_some(space, sources):
            pass

    def discard_some(self, space: Space, sources: Sequence[int]) -> bool:
        """Removes a few chunks of these sources. True if there are more. A space goes with its last source."""
        number = self.locate(space)[0]
        if self._delete_some(number, sources):
            # Should the rest never go, this keeps the source from passing for whole.
            among, ids = self.dialect.among(sources)
            self.db.execute(f"UPDATE search_sources SET stamp = '' WHERE id {among} AND stamp != ''", (ids,))
            return True
        self.db.execute(
            "DELETE FROM search_spaces WHERE id = ?1 "
            "AND NOT EXISTS (SELECT 1 FROM search_sources WHERE space = ?1)",
            (number,),
        )
        return False

    def spaces_within(self, holder: str) -> list[Space]:
        """Returns the spaces of a user and of their end users."""
        theirs, names = users_within(self.db, mend(holder))
        return [
            Space(*row)
            for row in self.db.execute(f"SELECT user, collection FROM search_spaces WHERE {theirs}", names)
        ]

    def some_sources(self, space: Space, run: str | None = None) -> list[int]:
        """Returns as many sources as can be removed at once: any, or those whose metadata names this run."""
        which, values = ("", []) if run is None else (f"AND {self.dialect.run} = ?", [run])
        query = f"SELECT id FROM search_sources WHERE space = ? {which} LIMIT {self.dialect.at_once}"
        return self._column(query, self.locate(space)[0], *values)

    def listed(self, sources: Sequence[int]) -> list[Listed]:
        among, ids = self.dialect.among(sources)
        count = "(SELECT count(*) FROM search_chunks WHERE source = s.id)"
        query = f"SELECT {_SOURCE}, {count} FROM search_sources s WHERE s.id {among} ORDER BY s.id"
        return [Listed(_source(row[:7]), row[7]) for row in self.db.execute(query, (ids,))]

    def matching(self, space: int, which: Filter) -> list[int]:
        where, values = self._where(space, which)
        return sorted(self._column(f"SELECT id FROM search_sources s WHERE {where}", *values))

    def read(self, sources: Sequence[int]) -> list[tuple[Source, list[Chunk]]]:
        among, ids = self.dialect.among(sources)
        rows = self.db.execute(
            f"SELECT {_SOURCE}, {_CHUNK} FROM search_sources s LEFT JOIN search_chunks c ON c.source = s.id "
            f"WHERE s.id {among} ORDER BY s.id, c.id",
            (ids,),
        )
        return [
            (_source(source), [_chunk(row[7:]) for row in group if row[7] is not None])
            for source, group in itertools.groupby(rows, lambda row: row[:7])
        ]

    def ends(self, sources: Sequence[int], *, last: bool) -> list[tuple[Source, Chunk]]:
        """Returns each source with only its first chunk, or its last."""
        among, ids = self.dialect.among(sources)
        rows = self.db.execute(
            f"SELECT {_SOURCE}, {_CHUNK} FROM search_sources s JOIN search_chunks c ON c.id = "
            f"(SELECT {'max' if last else 'min'}(id) FROM search_chunks WHERE source = s.id) "
            f"WHERE s.id {among} ORDER BY s.id",
            (ids,),
        )
        return [(_source(row[:7]), _chunk(row[7:])) for row in rows]

    def around(self, chunk: int, count: int) -> tuple[list[int], list[int]]:
        """Returns the sources just before and just after a chunk's own in its sequence."""
        query = (
            "SELECT s.id FROM search_chunks c JOIN search_sources own ON own.id = c.source "
            f"JOIN search_sources s ON s.space = own.space AND {_IN_SEQUENCE.format('own.sequence')} "
            "WHERE c.id = ? AND s.id {} own.id ORDER BY s.id {} LIMIT ?"
        )
        return (
            self._column(query.format("<", "DESC"), chunk, count),
            self._column(query.format(">", "ASC"), chunk, count),
        )

    def hits(self, scores: Mapping[int, float]) -> list[Hit]:
        """Returns the hits in the order given, without any chunk that has been removed."""
        among, ids = self.dialect.among(list(scores))
        rows = self.db.execute(
            f"SELECT c.id, user, collection, {_SOURCE}, {_CHUNK} FROM search_chunks c "
            "JOIN search_sources s ON s.id = c.source JOIN search_spaces p ON p.id = c.space "
            f"WHERE c.id {among}",
            (ids,),
        )
        found = {
            row[0]: Hit(row[0], Space(*row[1:3]), _source(row[3:10]), _chunk(row[10:]), scores[row[0]])
            for row in rows
        }
        return [found[chunk] for chunk in scores if chunk in found]

    def postings(self, spaces: Sequence[int], wanted: Iterable[str]) -> dict[str, Postings]:
        """Returns the postings for each of the terms that some chunk of these spaces has."""
        terms = list(wanted)
        counts = self.dialect.counts(spaces, terms)
        rarest_first = sorted((term for term in terms if term in counts), key=counts.__getitem__)
        totals = itertools.accumulate(counts[term][1] for term in rarest_first)
        kept = rarest_first[: max(sum(total <= _POSTINGS for total in totals), _ALWAYS_KEPT)]
        places = self.dialect.places(spaces, kept)
        found = {term: Postings(counts[term][0], {}) for term in rarest_first}
        for term, space in itertools.product(kept, spaces):
            found[term].places[space] = places.get((term, space), "")
        return found

    def count_pending(self, space: int, model: str) -> int:
        query = (
            "SELECT (SELECT count(*) FROM search_chunks WHERE space = ?1)"
            " - (SELECT count(*) FROM search_vectors WHERE space = ?1 AND model = ?2)"
        )
        return int(self._column(query, space, model)[0])

    def lacking_vectors(self, space: Space, model: str, below: int, count: int) -> list[tuple[int, str]]:
        """Returns the id and the passage of the newest chunks below an id that have no vector of this model."""
        rows = self.db.execute(
            "SELECT c.id, speaker, title, headings, text FROM search_chunks c "
            "JOIN search_sources s ON s.id = c.source WHERE c.space = ? "
            "AND NOT EXISTS (SELECT 1 FROM search_vectors WHERE chunk = c.id AND model = ?) "
            "AND c.id < ? ORDER BY c.id DESC LIMIT ?",
            (self.locate(space)[0], model, below, count),
        )
        return [(n, passage(who, title, json.loads(above), text)) for n, who, title, above, text in rows]

    def keep_only(self, space: int, model: str) -> None:
        """Drops the vectors of other models. Two ranges of the index, where `!=` would go through all of it."""
        self._drop_vectors(space, "model < ?2", model)
        self._drop_vectors(space, "model > ?2", model)

    def drop_misfits(self, space: int, model: str, size: int) -> None:
        """Drops the vectors of another length. An endpoint may begin to serve another model under the old name."""
        self._drop_vectors(space, f"model = ?2 AND {self.dialect.dimensions} != {size:d}", model)

    def _drop_vectors(self, space: int, condition: str, model: str) -> None:
        query = f"DELETE FROM search_vectors WHERE space = ?1 AND {condition}"
        if self.db.execute(query, (space, model)).rowcount:
            self._renew(space)

    def _last_chunk(self, space: int, sequence: str) -> int:
        latest = f"SELECT max(id) FROM search_sources s WHERE space = ?1 AND {_IN_SEQUENCE.format('?2')}"
        query = f"SELECT coalesce(max(id), 0) FROM search_chunks WHERE source = ({latest})"
        return int(self._column(query, space, sequence)[0])

    def _delete_some(self, space: int, sources: Sequence[int]) -> bool:
        """Deletes a few chunks. A source goes after its last chunk. True if there are more."""
        among, ids = self.dialect.among(sources)
        query = f"SELECT id FROM search_chunks WHERE source {among} LIMIT {self.dialect.at_once + 1}"
        chunks = self._column(query, ids)
        self.dialect.drop_words(chunks)
        self.db.execute(f"DELETE FROM search_vectors WHERE chunk {among}", self.dialect.among(chunks)[1:])
        self.db.execute(f"DELETE FROM search_chunks WHERE id {among}", self.dialect.among(chunks)[1:])
        if not (has_more := len(chunks) > self.dialect.at_once):
            self.db.execute(f"DELETE FROM search_sources WHERE id {among}", (ids,))
        self._renew(space)
        return has_more

    def _renew(self, space: int) -> None:
        """Tells every process that its copy of the space holds something that is gone."""
        self.db.execute("UPDATE search_spaces SET epoch = ? WHERE id = ?", (secrets.randbits(62), space))

    def _insert(self, table: str, *values: Any) -> int:
        marks = ", ".join("?" * len(values))
        return self.dialect.insert(f"INSERT INTO {table} ({COLUMNS[table]}) VALUES ({marks})", values)

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [value for (value,) in self.db.execute(query, values)]

    def _where(self, space: int, which: Filter) -> tuple[str, list[Any]]:
        conditions: list[tuple[Any, ...]] = [("s.space = ?", space)]
        if which.sources is not None:
            conditions.append(self.dialect.named(_several(which.sources)))
        if which.exclude:
            named, *names = self.dialect.named(_several(which.exclude))
            conditions.append((f"NOT {named}", *names))
        if which.sequence is not None:
            conditions.append((_IN_SEQUENCE.format("?"), *[mend(which.sequence)] * 2))
        for key, wanted in which.metadata.items():
            conditions.append(self.dialect.has_field(mend(key), _choices(key, wanted)))
        for sign, moment in ((">=", which.since), ("<", which.until)):
            if moment:
                seconds = "(SELECT seconds FROM search_chunks WHERE source = s.id LIMIT 1)"
                conditions.append((f"{seconds} {sign} ?", moment.timestamp()))
        return " AND ".join(test for test, *_ in conditions), [v for _, *values in conditions for v in values]


def _choices(key: str, wanted: Any) -> list[str | float | None]:
    choices = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    if not all(choice is None or isinstance(choice, str | int | float) for choice in choices):
        raise UsageError(f"Filter {key!r} by a string, a number, a boolean or None, or a list of such.")
    return choices


def _several(names: Collection[str]) -> list[str]:
    return [mend(name) for name in ([names] if isinstance(names, str) else names)]


def _names(space: Space) -> tuple[str | None, str]:
    user, collection = space
    return user and mend(user), mend(collection)


def _source(row: Sequence[Any]) -> Source:
    name, stamp, label, metadata, time, sequence, speaker = row
    moment = datetime.fromisoformat(time) if time else None
    return Source(
        name, Label.from_data(json.loads(label)), stamp, json.loads(metadata), moment, sequence, speaker
    )


def _chunk(row: Sequence[Any]) -> Chunk:
    text, title, headings, place, kinds = row
    return Chunk(text, title, tuple(json.loads(headings)), place, kinds)
