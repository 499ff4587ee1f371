"""This module defines a collection of documents, and the capability that lets an agent search it."""

from __future__ import annotations

import builtins
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ModelError, ToolError, UsageError
from kajitori.core.events import creation
from kajitori.core.labels import Label, as_held, file_label, joined
from kajitori.core.messages import ToolCall, ToolResult
from kajitori.core.model import Listener
from kajitori.core.prompts import prompt
from kajitori.core.secrets import mask_data
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.threads import in_thread
from kajitori.core.tools import Labelled, Tool, ToolContext
from kajitori.core.users import DEFAULT_USER, check_name, holder_of, is_within
from kajitori.durable.scope import current
from kajitori.journal.journal import current_journal
from kajitori.memory.knowledge.ingestion import (
    Ingestion,
    Location,
    as_named_today,
    canonical,
    is_under,
    is_url,
    spelt,
)
from kajitori.memory.knowledge.records import (
    NAME,
    ROOT,
    Added,
    Document,
    NotAdded,
    Passage,
    Passages,
    cited,
    own_metadata,
)
from kajitori.sandbox.fetch import Allowance
from kajitori.search.dialects import NoVectors
from kajitori.search.embedding import Embedder, Reranker
from kajitori.search.folder import FolderResult
from kajitori.search.library import Library
from kajitori.search.records import Filter, Found, Hit, Space
from kajitori.search.selection import CANDIDATES, WHOLE_CHUNKS_FROM
from kajitori.search.words import UNSPACED, key_terms, terms
from kajitori.tools.define import tool
from kajitori.tools.file_sources import with_source
from kajitori.tools.file_views import search_view
from kajitori.tools.leading import Leading

MAX_METADATA_CHARS = 16_000
_TIMEOUT = 120.0

OnProgress = Callable[[str, int, int, str], None]
"""What is being done, how much of it is done, of how much, and the unit: `items` or `bytes`."""
_LABEL = Label("knowledge", "untrusted")

_NOTE = "\n\n(About this search: "
_NOTE_CHARS = 240
# Excerpts are ordered by the weighted words that they hold, and then by score. No text holds this word.
_BY_SCORE = {"": 1.0}
_WIDE = re.compile(f"[{UNSPACED}]")
_MOST_FOREIGN = 3


class Knowledge(Capability):
    """This capability keeps documents in the journal's database. In `use=`, it gives an agent `search_knowledge`.

    Args:
        collection: Documents of other collections are never found.
        user: Whose documents the methods act on. With None they act on the shared ones, or inside a named user's
            run on that user's. The tool ignores it, and searches the shared documents and those of the run's user.
        embeddings: `local`, `none`, `openai/<model>`, `ollama/<model>` or an `Embedder`.
        rerank: `local`, which reads English only, or a `Reranker`.
        tool_name: Another name for the tool, where an agent has several collections.
        public: Anyone may know what the shared files say, so a run that has read them may search the web unasked.
    """

    def __init__(
        self,
        collection: str = "default",
        *,
        user: str | None = None,
        embeddings: str | Embedder | None = None,
        rerank: str | Reranker | None = None,
        tool_name: str = "search_knowledge",
        public: bool = False,
    ) -> None:
        check_name("A collection", collection)
        if user is not None:
            check_name("A user", user)
        self.collection, self.user = collection, user
        self._space = Space(user, f"knowledge:{collection}")  # so that no name is that of a user's messages
        self._public = public
        self._library = Library(embeddings, rerank)
        self._leading = Leading(search=tool_name)
        self._tool = tool(
            name=tool_name,
            description=prompt(__file__, "tool"),
            effect="read",
            timeout=_TIMEOUT,
            label=_LABEL,
        )(self._search_tool)

    async def add(
        self,
        *locations: Location,
        metadata: Mapping[str, Any] | None = None,
        shared: bool = False,
        allow_private: Sequence[str] = (),
        on_progress: OnProgress | None = None,
        on_notice: Callable[[str], None] | None = None,
    ) -> Added:
        """Indexes files, folders and URLs, or what has changed in them. The first call downloads the model.

        Raises `NotAdded`, once the rest is done, if a file or URL that is named here cannot be read.

        Args:
            metadata: JSON values for `search(where=...)`. With None, each document keeps what it has.
            shared: Add them for everyone, even from inside a user's run.
            allow_private: Hosts, `host:port` pairs and CIDR networks that may be reached though not public.
        """
        Allowance(allow_private)
        listener, space = _Callbacks(on_progress, on_notice), self._acted_on(shared)
        ingestion = Ingestion(self._library, space, listener, _plain(metadata), allow_private)
        report = await ingestion.take([spelt(location) for location in locations])
        if await self._library.sources(space):
            await self._embed(space, report, listener)
        if report.failed:
            raise NotAdded(report)
        return report

    async def prepare(
        self, *, on_progress: OnProgress | None = None, on_notice: Callable[[str], None] | None = None
    ) -> None:
        """Downloads the embedding model and the reranker, if they are missing. A search never does."""
        for model in (self._library.embedder, self._library.reranker):
            if model is not None and not model.is_ready():
                await model.prepare(_Callbacks(on_progress, on_notice))

    async def search(
        self,
        query: str,
        *,
        limit: int = 5,
        under: Location | None = None,
        where: Mapping[str, Any] | None = None,
        relevant_only: bool = True,
    ) -> Passages:
        """Returns the best passages of the shared documents and this user's.

        Args:
            under: Only this file or URL, or what is below it.
            where: Only documents whose metadata has each of these values, or one of a list of them.
            relevant_only: With False, the nearest passages even if none is about the query.
        """
        spaces = self._spaces(self._acted_on().user)
        sources = None if under is None else [name for s in spaces for name in await self._under(s, under)]
        which = Filter(sources, metadata=where or {})
        found = await _search(
            self._library, spaces, query, limit=limit, where=which, relevant_only=relevant_only
        )
        return Passages(map(Passage.of, found.hits), found.note)

    async def shared_versions(self) -> builtins.list[tuple[str, str]]:
        """Returns the name of each shared document, with a stamp that changes when the document does."""
        listed = await self._library.sources(self._acted_on(shared=True))
        return [(each.source.name, each.source.stamp) for each in listed]

    async def list(self, *, shared: bool = False) -> builtins.list[Document]:
        """Returns this user's documents, or else the shared ones, by source."""
        listed = sorted(
            await self._library.sources(self._acted_on(shared)), key=lambda each: each.source.name
        )
        return [Document(e.source.name, cited(e.source), e.chunks, own_metadata(e.source)) for e in listed]

    async def remove(self, *locations: Location, shared: bool = False) -> builtins.list[str]:
        """Erases these files and URLs, and all below them, from the index. Returns the sources removed.

        If one of them matches nothing, nothing is removed.
        """
        space = self._acted_on(shared)
        sources: set[str] = set()
        for location in locations:
            if not (matched := await self._under(space, location)):
                await current_journal().scrub()  # it may have gone in a removal that was cut short
                whose = "shared documents" if space.user is None else f"documents of {space.user}"
                raise UsageError(
                    f"{canonical(location)} is not among the {whose} in the collection {self.collection!r}. "
                    "Nothing was removed. List them to see their names, and leave out any that has gone already."
                )
            sources.update(matched)
        await self._library.remove(space, sources)
        return sorted(sources)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return (self._tool,)

    def instructions(self, ctx: RunContext) -> str:
        return self._leading.prompt(ctx, __file__, "instructions", tool=self._tool.name)

    async def before_run(self, ctx: RunContext) -> None:
        if self.user is not None and not is_within(ctx.user, self.user):
            ctx.notice(
                "Knowledge(user=...) names another user than this run's, whose documents it cannot see."
            )
        await self._leading.before_run(ctx)

    async def before_model(self, ctx: RunContext) -> None:
        await self._leading.before_model(ctx)

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> None:
        """Tells the user too, once, what a search lacked."""
        note = _note_in(result.text) if call.name == self._tool.name else ""
        if note and not any(message.role == "tool" and note in message.text for message in ctx.messages):
            ctx.notice(note)

    async def before_finish(self, ctx: RunContext, output: Any) -> str | None:
        return with_source(ctx, output, search=self._tool.name)

    async def _search_tool(self, ctx: ToolContext[Any], query: str) -> Labelled:
        if not query.strip():
            raise ToolError(prompt(__file__, "empty query"))
        spaces = self._spaces(ctx.user)
        try:
            found = await _search(
                self._library, spaces, query, limit=CANDIDATES, where=Filter(), relevant_only=True
            )
        except UsageError as error:
            raise ToolError(str(error)) from None
        # Whoever turned embeddings off need not hear of it at every search.
        note = found.note if self._library.embedder else ""
        if not found.hits and not set(spaces) & set(await self._library.spaces()):
            note = f"The collection {self.collection!r} is empty. Fill it with `kajitori knowledge add`."
        return await in_thread(_shown, found, query, ctx.profile.result_tokens, note, self._public)

    async def _embed(self, space: Space, report: Added, listener: _Callbacks) -> None:
        """Embeds what is new. The words are in the index by now, so nothing that fails here loses a document."""
        library = self._library
        try:
            if library.embedder is not None:
                await library.embedder.prepare(listener)
                await library.embed_pending(
                    space,
                    on_progress=lambda done, of: listener.progress("Embedding", done, of, "items"),
                )
            if library.reranker is not None and not library.reranker.is_ready():
                await library.reranker.prepare(listener)
        except (ModelError, NoVectors) as error:
            report.note = str(error)
        report.pending = await library.embed_pending(space, seconds=0)
        if report.pending and report.note:
            count = f"{report.pending:,} passage{'s' * (report.pending != 1)}"
            report.note = f"{count} can be found by words alone, until a later add succeeds. {report.note}"
        elif library.embedder is None:
            report.note = "Indexed by words alone: embeddings are turned off."

    def _acted_on(self, shared: bool = False) -> Space:
        """Returns the space that the methods act on: what one user's run adds must not be found by another's."""
        user = self.user
        if user is None and (scope := current.get()):
            user = creation(scope.execution.log.events)["user"]
            user = None if user == DEFAULT_USER else user
        return self._space._replace(user=None if shared else user)

    def _spaces(self, user: str | None) -> builtins.list[Space]:
        return [
            self._space._replace(user=whose)
            for whose in dict.fromkeys((None, user and holder_of(user), user))
        ]

    async def _under(self, space: Space, location: Location) -> builtins.list[str]:
        """Returns the sources at or below a path or URL, or failing that, below a name as they are cited."""
        top, name = canonical(location), spelt(location).replace("\\", "/")
        if not is_url(top) and await self._library.sources(space, Filter([top])) and not os.path.isdir(top):
            return [top]  # a file, for which the collection need not be read
        known = [each.source for each in await self._library.sources(space)]
        if exact := [source.name for source in known if is_under(as_named_today(source.name), top)]:
            return exact
        named = [source for source in known if is_under(cited(source), name)]
        if len(roots := {source.name.removesuffix(cited(source)) for source in named}) > 1:
            raise UsageError(f"{name} is in {' and '.join(sorted(roots)[:3])}. Give the whole path.")
        return [source.name for source in named]


class _Callbacks(Listener):
    def __init__(self, on_progress: OnProgress | None, on_notice: Callable[[str], None] | None) -> None:
        self._on_progress, self._on_notice = on_progress, on_notice

    def notice(self, text: str) -> None:
        if self._on_notice:
            self._on_notice(text)
        else:  # the size of a download is never kept from the user
            logging.getLogger("kajitori").warning(text)

    def progress(self, what: str, done: int, total: int, unit: str) -> None:
        if self._on_progress:
            self._on_progress(what, done, total, unit)


def _plain(metadata: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns metadata as it will come back from the index, so that the two can be compared."""
    if metadata is None:
        return None
    try:
        text = json.dumps(dict(metadata), ensure_ascii=False, allow_nan=False).encode().decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Metadata must be a mapping of plain JSON data: {error}.") from None
    if len(text) > MAX_METADATA_CHARS or NAME in metadata or ROOT in metadata:
        raise UsageError(
            f"Metadata has {MAX_METADATA_CHARS:,} characters at most, and no key {NAME} or {ROOT}."
        )
    return dict(mask_data(json.loads(text)))


def _shown(found: Found, query: str, tokens: int, note: str, public: bool) -> Labelled:
    """Writes what `search_knowledge` shows a model."""
    ending = f"{_NOTE}{shorten(note, _NOTE_CHARS)})" if note else ""
    tokens -= estimate_tokens(ending)
    if not found.hits:
        return Labelled(prompt(__file__, "no match") + ending, _LABEL)
    hits = [replace(hit, origin=replace(hit.origin, name=cited(hit.origin))) for hit in found.hits]
    # Words are needed to choose among a passage's sentences. Where passages fit whole, they would only push
    # out those that were found by meaning.
    weights = _BY_SCORE if tokens >= WHOLE_CHUNKS_FROM or not found.weights else found.weights
    text, names = search_view(
        FolderResult(replace(found, hits=hits, weights=weights), 0, {}, 0), query, tokens
    )
    labels = [_label(hit.label, public) for hit in hits if hit.source in names] or [_LABEL]
    label = Label(
        ", ".join(dict.fromkeys(label.source for label in labels)),
        "untrusted",
        joined(labels).sensitivity,
        min((label.observed_at for label in labels if label.observed_at), default=None),
    )
    # A document must not be able to end a result with a note of its own.
    return Labelled(text.replace(_NOTE[1:], f"\n {_NOTE[2:]}") + ending, label)


def _label(stored: Label, public: bool) -> Label:
    """Labels a hit. A user's own documents are private, whatever is said of the shared ones."""
    label = as_held(stored)
    if public and label.sensitivity == "local":
        return replace(file_label(label.source, public=True), observed_at=label.observed_at)
    return label


def _note_in(result: str) -> str:
    _, found, note = result.rpartition(_NOTE)
    return note.removesuffix(")") if found else ""


async def _search(
    library: Library, spaces: Sequence[Space], query: str, *, limit: int, where: Filter, relevant_only: bool
) -> Found:
    """Searches so that a question can find its answer in another language.

    Such a passage shares no word with the question, so in the fused ranking it loses to any that shares one by chance.
    Models favour the query's own language, so a passage in another script that is still the nearest leads.
    """
    found = await library.search(spaces, query, limit=limit, where=where, relevant_only=relevant_only)
    if found.mode != "hybrid" or not found.hits or library.embedder is None:
        return found
    best = found.hits[0]
    if set(key_terms(query)) <= set(
        terms(" ".join((best.chunk.title, *best.chunk.headings, best.chunk.text)))
    ):
        return found  # no match by chance

    def is_foreign(hit: Hit) -> bool:
        return bool(_WIDE.search(hit.chunk.text)) != bool(_WIDE.search(query))

    leading = {}
    if not is_foreign(best):
        near = await library.search(
            spaces, query, limit=_MOST_FOREIGN, where=where, relevant_only=relevant_only, mode="vectors"
        )
        leading = {
            hit.id: replace(hit, score=best.score) for hit in itertools.takewhile(is_foreign, near.hits)
        }
        if near.mode != "vectors" or not leading:
            return found
    hits = [*leading.values(), *(hit for hit in found.hits if hit.id not in leading)]
    # Without weights, no excerpt is chosen for the words that it shares by chance.
    return replace(found, hits=hits[:limit], weights={})
