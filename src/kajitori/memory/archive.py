"""This module keeps each user's past messages in the search index, and finds them with their neighbours."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.secrets import mask
from kajitori.core.text import mend
from kajitori.search.embedding import Embedder, Reranker
from kajitori.search.index import Index
from kajitori.search.library import MAX_HITS, Chunk, Filter, Hit, Library, Source, Space
from kajitori.search.passages import split
from kajitori.search.records import MAX_QUERY_CHARS, Mode

MAX_NEIGHBOURS = 50
_PART_TOKENS = 300
_GIVEN = "said."  # keeps the names in a message's metadata apart from the archive's own


@dataclass(frozen=True, slots=True)
class Said:
    """This is a message. `ref` is unique among a user's. With no `thread`, its neighbours are those of its run."""

    ref: str
    thread: str
    speaker: str
    text: str
    time: datetime
    label: Label
    run: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """JSON of your own, which is kept with it and is not searched."""


@dataclass(frozen=True, slots=True)
class Recollection:
    """A recollection is one hit of a search, with its neighbours.

    Of a long message, `said` has the part that matched, and a neighbour the part nearest to it. `…` stands where
    text is left out.
    """

    said: Said
    before: list[Said]
    after: list[Said]
    score: float


@dataclass(frozen=True, slots=True)
class Recalled:
    """This holds the hits, best first. `note` tells the user if the search ran on words alone, and why."""

    hits: list[Recollection]
    note: str = ""


class Archive:
    def __init__(
        self, embeddings: str | Embedder | None = None, rerank: str | Reranker | None = None
    ) -> None:
        self.library = Library(embeddings, rerank)

    @staticmethod
    def space(user: str) -> Space:
        """Returns where the library keeps this user's messages."""
        if not isinstance(user, str):  # None would name the space that everyone shares
            raise UsageError(f"A user is a string, such as 'slack:U123'; got {user!r}.")
        return Space(user, "messages")

    async def add(self, user: str, messages: Iterable[Said]) -> int:
        """Appends to their threads the messages whose `ref` is new, and says how many they were."""
        return await self.library.add(self.space(user), map(_entry, messages))

    async def search(
        self,
        user: str,
        query: str,
        *,
        limit: int = 10,
        thread: str | None = None,
        among: Collection[str] | None = None,
        exclude: Collection[str] = (),
        neighbours: int = 1,
        relevant_only: bool = True,
        mode: Mode = "hybrid",
    ) -> Recalled:
        """Finds messages whose refs are in `among`. Those whose refs are in `exclude` are not even neighbours."""
        if not (0 <= limit <= MAX_HITS and 0 <= neighbours <= MAX_NEIGHBOURS):
            raise UsageError(
                f"Recall takes a limit from 0 to {MAX_HITS:,} and from 0 to {MAX_NEIGHBOURS} neighbours; "
                f"got {limit} and {neighbours}."
            )
        if len(query) > MAX_QUERY_CHARS:  # the question comes before what was pasted, or after it
            half = MAX_QUERY_CHARS // 2 - 1
            query = f"{query[:half]}\n{query[-half:]}"
        found = await self.library.search(
            self.space(user),
            query,
            limit=limit,
            where=replace(_filter(thread, exclude=exclude), sources=among),
            relevant_only=relevant_only,
            one_per_source=True,
            mode=mode,
        )
        hits = found.hits
        read = partial(_recollections, hits, neighbours, {mend(ref) for ref in exclude})
        return Recalled(await self.library.run(read) if hits else [], found.note)

    async def messages(self, user: str, refs: Collection[str] | None = None) -> list[Said]:
        """Returns whole messages, in the order they were added. A ref that is not there is passed over."""
        stored = await self.library.read(self.space(user), Filter(refs))
        return [_said(source, "".join(chunk.text for chunk in chunks)) for source, chunks in stored]

    async def listed(self, user: str, metadata: Mapping[str, Any]) -> list[Said]:
        """Returns the messages with this metadata, without their text, in the order they were added."""
        where = Filter(metadata={_GIVEN + name: value for name, value in metadata.items()})
        return [_said(each.source, "") for each in await self.library.sources(self.space(user), where)]

    async def forget(
        self, user: str, *, runs: Collection[str] | None = None, thread: str | None = None
    ) -> int:
        """Removes all of a user's messages, or those of these runs, or of this thread, and says how many.

        Given both, it removes the messages that are of both.
        """
        return await self.library.remove(self.space(user), _filter(thread, runs))


def _filter(thread: str | None, runs: Collection[str] | None = None, exclude: Collection[str] = ()) -> Filter:
    metadata: dict[str, Any] = {"thread": ""} if thread == "" else {}
    if runs is not None:
        metadata["run"] = runs if isinstance(runs, str) else list(runs)
    return Filter(exclude=exclude, metadata=metadata, sequence=f"thread {thread}" if thread else None)


def _entry(said: Said) -> tuple[Source, list[Chunk]]:
    text = mask(mend(said.text))
    spans = list(split(text, _PART_TOKENS)) or [(0, 0)]
    # `place` has the marks for what is left out before and after a part.
    chunks = [
        Chunk(text[start:end], place=f"{'…' * (start > 0)}|{'…' * (end < len(text))}") for start, end in spans
    ]
    sequence = f"thread {said.thread}" if said.thread else f"run {said.run or ''}"
    given = {_GIVEN + name: value for name, value in said.metadata.items()}
    metadata = {"thread": said.thread, "run": said.run, **given}
    return Source(said.ref, said.label, "", metadata, said.time, sequence, said.speaker), chunks


def _recollections(hits: list[Hit], neighbours: int, exclude: set[str], index: Index) -> list[Recollection]:
    def nearest(sources: list[int], *, last: bool) -> list[Said]:
        return [_part(*end) for end in index.ends(sources, last=last) if end[0].name not in exclude]

    found = []
    for hit in hits:
        before, after = index.around(hit.id, neighbours)
        said = _part(hit.origin, hit.chunk)
        found.append(Recollection(said, nearest(before, last=True), nearest(after, last=False), hit.score))
    return found


def _part(source: Source, chunk: Chunk) -> Said:
    opening, _, closing = chunk.place.partition("|")
    return _said(source, f"{opening}{chunk.text}{closing}")


def _said(source: Source, text: str) -> Said:
    assert source.time is not None
    thread, run = source.metadata["thread"], source.metadata["run"]
    given = {name.removeprefix(_GIVEN): v for name, v in source.metadata.items() if name.startswith(_GIVEN)}
    return Said(source.name, thread, source.speaker, text, source.time, source.label, run, given)
