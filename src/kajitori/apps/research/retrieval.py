"""This module defines where research may look, and searches, fetches and chooses passages there.

Each of those is a step, so the journal holds all that the run has read.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast
from urllib.parse import SplitResult, urldefrag, urlsplit

from kajitori import Files, Label, Labelled, ToolError, UsageError, Web, parallel, step
from kajitori.text import estimate_tokens, prompt
from kajitori.web import (
    Crawler,
    Credentials,
    Excerpt,
    Page,
    SearXNG,
    Tavily,
    page_of,
    redact_url,
    seal_url,
    select,
    unseal_url,
)

T = TypeVar("T")
Where = Literal["everywhere", "web", "folder"]
_AT_ONCE = 6
MAX_URLS = 50


@dataclass(frozen=True)
class Sources:
    """Sources says where a piece of research may look. A run records it, so it holds no credential in the clear.

    Args:
        folder: Local documents.
        urls: Pages that every researcher may use. They may be on a private network.
        tavily: Search with Tavily, by `TAVILY_API_KEY`.
        searxng: The address of a SearXNG instance to search with.
        allow_private: Private hosts that search results and redirects may lead to.
        public: Anyone may know what the folder says, so its words may go into search queries.
    """

    NOT_IN_STEP_KEYS: ClassVar = ("public", "sealed")
    folder: str | None = None
    urls: tuple[str, ...] = ()
    tavily: bool = False
    searxng: str | None = None
    allow_private: tuple[str, ...] = ()
    public: bool = False
    sealed: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Each of those URLs that had a credential, whole and encrypted."""

    def __post_init__(self) -> None:
        if not (self.folder or self.urls or self.tavily or self.searxng):
            raise UsageError(
                "Research needs somewhere to look. Give --dir FOLDER, --url URL or --searxng URL "
                "(also SEARXNG_URL), or set TAVILY_API_KEY."
            )
        if isinstance(self.urls, str) or len(self.urls) > MAX_URLS:
            raise UsageError(f"Give a list of {MAX_URLS} URLs at most.")
        if any("@" in _parts(url).netloc for url in self.urls):
            raise UsageError("A URL with a password would be recorded. Save the page, and use --dir.")
        if self.searxng and "@" in _parts(self.searxng).netloc:
            raise UsageError("A URL with a password would be recorded. Put it in SEARXNG_URL.")
        Web(self.allow_private)  # which refuses a bad entry
        object.__setattr__(self, "allow_private", tuple(self.allow_private))
        object.__setattr__(self, "sealed", dict(self.sealed))
        object.__setattr__(self, "urls", tuple(map(self._seal, self.urls)))
        object.__setattr__(self, "searxng", self.searxng and self._seal(self.searxng))
        if self.folder:
            object.__setattr__(self, "folder", os.fspath(self.folder))

    def _seal(self, url: str) -> str:
        if (shown := redact_url(url)) != url:
            self.sealed[shown] = seal_url(url)
        return shown

    def whole(self, url: str) -> str:
        """Returns a URL as it was given, with its credentials."""
        return unseal_url(self.sealed[url]) if url in self.sealed else url

    def engines(self) -> list[Tavily | SearXNG]:
        """Returns the web search engines that are turned on."""
        engines: list[Tavily | SearXNG] = [Tavily()] if self.tavily else []
        if self.searxng:
            configured = os.environ.get("SEARXNG_URL", "").strip()
            named = self.whole(self.searxng)
            has_password = "@" in configured and SearXNG(configured).endpoint == named
            engines.append(SearXNG(configured if has_password else named))
        return engines


def _host_of(url: str) -> str:
    """Returns a URL's host as an entry of `allow_private`: that host, at that port alone."""
    parts = _parts(url)
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"


def _parts(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    shown = url.rpartition("@")[2][:100]
    raise UsageError(f"{shown!r} is not a URL such as https://example.com/page. For files, use --dir.")


@dataclass(frozen=True)
class Task:
    """A Task is a sub-question, and what to search for."""

    question: str
    queries: list[str]
    where: Where = "everywhere"


@dataclass(frozen=True)
class Assignment:
    question: str
    excerpts: list[Excerpt]


@dataclass(frozen=True)
class SourceText:
    """A SourceText is a source as far as it was read: a whole page, or the passages of a file that searches found."""

    location: str
    title: str
    fetched_at: datetime
    passages: dict[str, str]
    """The place of each, by its text."""


@dataclass(frozen=True)
class WebSearched:
    query: str
    urls: list[str]


@dataclass(frozen=True)
class PageRead:
    page: Page
    at: datetime


@dataclass(frozen=True)
class FolderSearched:
    query: str
    excerpts: list[Excerpt]
    skipped: dict[str, str]
    at: datetime


class SourceTexts(dict[str, SourceText]):
    """This mapping holds what was read, by location. A run fills one as it goes, `check_citations` from the journal."""

    def add(self, result: PageRead | FolderSearched) -> None:
        if isinstance(result, PageRead):
            page = result.page
            # The lines of a web page's extracted text are nothing that a reader could look up.
            places = {
                each.text: each.place if each.place.startswith("page") else "" for each in page.passages
            }
            self._add(page.url, page.title, result.at, places)
        else:
            for each in result.excerpts:
                self._add(each.source, each.title, result.at, {each.passage: each.place})

    def _add(self, location: str, title: str, at: datetime, places: dict[str, str]) -> None:
        self.setdefault(location, SourceText(location, title, at, {})).passages.update(places)


class Reader:  # this name is in the keys of its steps
    """A Reader fetches only what the user named or a search engine returned, never what a page or a model asks for."""

    def __init__(self, sources: Sources) -> None:
        self.readings = SourceTexts()
        self.problems: list[str] = []
        self._sources = sources
        self._engines = {engine.name: engine for engine in sources.engines()}
        self._files = Files(sources.folder) if sources.folder else None
        self._crawler = Crawler()
        self._whole = {url: sources.whole(url) for url in sources.sealed}
        self._scrub = Credentials(*self._whole.values()).scrub
        self._pages: dict[str, Page | None] = {}

    @property
    def can_search(self) -> bool:
        """Tells whether another round could bring anything."""
        return bool(self._engines or self._files or self.readings)

    @property
    def searches_the_web(self) -> bool:
        return bool(self._engines)

    @property
    def places(self) -> tuple[Where, ...]:
        """Returns the places that are researched apart.

        Each has researchers and reviews of its own, so whoever writes a query for the web has read no file.
        """
        is_apart = self._engines and self._files and not self._sources.public
        return ("web", "folder") if is_apart else ("everywhere",)

    def describe(self) -> str:
        folder = self._sources.folder
        places = [prompt(__file__, "the web")] if self._engines else []
        places += [prompt(__file__, "a folder", name=Path(folder).name)] if folder else []
        return ", ".join([*places, *self._sources.urls])

    async def gather(self, tasks: list[Task], tokens: int) -> list[Assignment]:
        """Returns the passages for each task, within `tokens`. A page that several of them find is read once."""
        for_the_web = [task for task in tasks if task.where != "folder"]
        queries = list(dict.fromkeys(query for task in for_the_web for query in task.queries))
        found = dict(zip(queries, await parallel(self._search, queries, limit=_AT_ONCE), strict=True))
        urls = dict.fromkeys(itertools.chain(self._sources.urls, *found.values()))
        new = [url for url in urls if url not in self._pages]
        for url, read in zip(new, await parallel(self._read, new, limit=_AT_ONCE), strict=True):
            self._pages[url] = read.page if read else None
            if read:
                self.readings.add(read)
        assignments = []
        for task in tasks:
            hits = (url for query in task.queries for url in found[query])
            own = [] if task.where == "folder" else [*self._sources.urls, *hits]
            assignments.append(Assignment(task.question, await self._choose(task, own, tokens)))
        return assignments

    async def _choose(self, task: Task, urls: list[str], tokens: int) -> list[Excerpt]:
        """Returns the best of each query in turn, so that no one wording or source takes all the room."""
        rankings: list[list[Excerpt]] = []
        for query in dict.fromkeys([*task.queries, task.question]):
            if any(self._pages[url] for url in urls):
                rankings.append(await step(self.choose_passages, urls, query, tokens, effect="read"))
            is_for_folder = self._files and task.where != "web"
            if is_for_folder and (
                found := await self._try(FolderSearched, self.search_folder, query, tokens)
            ):
                self.readings.add(found)
                self.problems += [f"{path} {cause}." for path, cause in found.skipped.items()]
                rankings.append(found.excerpts)
        chosen: dict[str, Excerpt] = {}
        for excerpt in _interleaved(rankings) or (self._openings() if urls else []):
            if excerpt.passage not in chosen and (cost := estimate_tokens(excerpt.text)) <= tokens:
                chosen[excerpt.passage], tokens = excerpt, tokens - cost
        return list(chosen.values())

    def _openings(self) -> list[Excerpt]:
        """Returns the user's own pages from the top, for a question that shares no word with them: "summarise this"."""
        pages = [page for url in self._sources.urls if (page := self._pages[url])]
        return _interleaved(
            [
                Excerpt(page.url, page.title, each.headings, each.place, each.text, each.text)
                for each in page.passages
            ]
            for page in pages
        )

    async def _search(self, query: str) -> list[str]:
        results = [await self._try(WebSearched, self.search_web, name, query) for name in self._engines]
        urls = [url for result in results if result for url in result.urls]
        if not self.readings:
            return urls
        # This query was written after pages were read, so a host that it names may be a page's choice.
        return [url for url in urls if url in self._pages or _bare_host(url) not in query.lower()]

    async def _read(self, url: str) -> PageRead | None:
        return await self._try(PageRead, self.read_page, url)

    async def _try(self, returns: type[T], function: Callable[..., Any], *arguments: object) -> T | None:
        try:
            return cast(T, await step(function, *arguments, effect="read", returns=returns))
        except ToolError as error:
            self.problems.append(str(error))
            return None

    async def search_web(self, engine: str, query: str) -> Labelled:
        try:
            urls = [urldefrag(hit.url).url for hit in await self._engines[engine].find(query)]
        except ToolError as error:
            raise ToolError(self._scrub(str(error))) from None
        return Labelled(WebSearched(query, urls), Label(engine, "untrusted", "public"))

    async def read_page(self, url: str) -> Labelled:
        allowed = [*self._sources.allow_private, *([_host_of(url)] if url in self._sources.urls else [])]
        try:
            page = await page_of(await self._crawler.fetch(self._whole.get(url, url), allow_private=allowed))
        except (ToolError, UsageError) as error:
            cause = self._scrub(str(error)).replace("allow_private", "--allow-private")
            raise ToolError(cause if url in cause else f"{url}: {cause}") from None
        if url in self._whole:
            page = self._scrubbed(page)
        label = Label(page.url, "untrusted", "internal" if allowed else "public")
        return Labelled(PageRead(page, datetime.now(UTC)), label)

    def _scrubbed(self, page: Page) -> Page:
        scrub = self._scrub
        passages = (
            replace(
                each,
                text=scrub(each.text),
                title=scrub(each.title),
                headings=tuple(map(scrub, each.headings)),
            )
            for each in page.passages
        )
        return Page(scrub(redact_url(page.url)), scrub(page.title), tuple(passages))

    async def choose_passages(self, urls: list[str], query: str, tokens: int) -> list[Excerpt]:
        pages = [page for url in urls if (page := self._pages[url])]
        return await asyncio.to_thread(select, pages, query, tokens)

    def search_folder(self, query: str, tokens: int) -> Labelled:
        assert self._files
        found = self._files.select(query, tokens)
        result = FolderSearched(query, found.excerpts, found.skipped, datetime.now(UTC))
        if self._sources.public:
            return Labelled(result, Label(f"public file:{self._sources.folder}", "untrusted", "public"))
        return Labelled(result, Label(f"file:{self._sources.folder}", "untrusted", "local"))


def _interleaved(rankings: Iterable[list[Excerpt]]) -> list[Excerpt]:
    return [each for rank in itertools.zip_longest(*rankings) for each in rank if each]


def _bare_host(url: str) -> str:
    return (urlsplit(url).hostname or "").removeprefix("www.")
