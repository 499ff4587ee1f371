"""This module brings one space of the index up to date with files, folders and URLs.

Each document is written in one transaction, so whenever this is stopped, each is whole: old or new.
Each file and URL has one spelling, so that a document is known again however it is named.
"""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label, Sensitivity
from kajitori.core.model import Listener
from kajitori.core.text import shorten
from kajitori.core.threads import in_thread
from kajitori.core.url_credentials import REDACTED, Credentials, without_named_credentials
from kajitori.memory.knowledge.records import NAME, ROOT, Added, cited, own_metadata
from kajitori.sandbox.fetch import FetchError, fetch
from kajitori.sandbox.paths import Folder, Unreadable, is_secret_name, is_valid, printable
from kajitori.search.chunks import Chunk, chunks
from kajitori.search.discovery import discover
from kajitori.search.extract import MAX_FILE_BYTES, extract
from kajitori.search.index_files import VERSION
from kajitori.search.library import Library
from kajitori.search.records import Source, Space

FETCH_SECONDS = 120.0
_FOR_NOW = "cannot be read"  # locked by another program, say: what the index has of it is still wanted
Location = str | os.PathLike[str]

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Item:
    """This record is a document to look at. `root` is the file, folder or URL that was asked for."""

    source: str
    name: str
    root: str
    folder: Folder | None = None
    path: str = ""
    """In `folder`. Without one, the URL as it was given, credentials and all."""


class Ingestion:
    def __init__(
        self,
        library: Library,
        space: Space,
        listener: Listener,
        metadata: Mapping[str, Any] | None,
        allow_private: Sequence[str],
    ) -> None:
        self._library, self._space, self._listener = library, space, listener
        self._metadata, self._allow_private = metadata, allow_private
        self._known: dict[str, Source] = {}
        self._names: set[str] = set()
        self._gone: dict[str, None] = {}
        self._report = Added()

    async def take(self, locations: Sequence[str]) -> Added:
        self._known = {each.source.name: each.source for each in await self._library.sources(self._space)}
        self._names = set(map(cited, self._known.values()))
        # All are looked over first, so that a mistyped name changes nothing.
        items: dict[str, _Item] = {}
        for location in locations:
            items |= {item.source: item for item in await in_thread(self._items, location)}
        await self._drop([source for source in self._gone if source not in items])
        self._gone = {}
        for done, item in enumerate(items.values()):
            self._listener.progress("Reading", done, len(items), "items")
            try:
                await (self._file(item, item.folder) if item.folder else self._page(item))
            except Unreadable as error:
                self._skip(item, error.cause)
        present = {*self._report.added, *self._report.updated, *self._report.unchanged}
        renamed = [
            source for source in self._known if source not in present and as_named_today(source) in present
        ]
        await self._drop([*self._gone, *renamed])
        if items:
            self._listener.progress("Reading", len(items), len(items), "items")
        return self._report

    def _items(self, location: str) -> list[_Item]:
        root = canonical(location)
        if is_url(root):
            return [_Item(root, root, root, path=location.strip())]
        real = Path(root)
        if os.path.isdir(real):
            return self._survey(Folder(real), root)
        if not os.path.exists(real):
            was_added = any(is_under(source, root) for source in self._known)
            advice = (
                "To drop it from the index, remove it."
                if was_added
                else "Check the name and where you run from."
            )
            raise UsageError(f"There is no file or folder {shorten(location, 200)}. {advice}")
        if is_secret_name(Path(location).name):  # a link may have that name where its target has not
            self._report.failed[root] = "is hidden or may hold secrets"
            return []
        return [_Item(root, real.name, root, Folder(real.parent), real.name)]

    def _survey(self, folder: Folder, root: str) -> list[_Item]:
        try:
            found = discover(folder)
        except ToolError as error:
            raise UsageError(f"{root}: {error}") from None
        top = PurePosixPath(root)
        skipped = {str(top / path.strip("/")): cause for path, cause in found.skipped.items()}
        self._report.skipped |= skipped
        unseen = [source for source, cause in skipped.items() if cause.startswith(_FOR_NOW)]
        items = [
            _Item(str(top / path), str(PurePosixPath(top.name, path)), root, folder, path)
            for path in sorted(found.files)
        ]
        present = {item.source for item in items}
        for source, known in self._known.items():
            if source in present or not is_under(source, root) or any(is_under(source, p) for p in unseen):
                continue
            # What the folder leaves out may have been added by its own name.
            if known.metadata.get(ROOT) == root or not os.path.isfile(source):
                self._gone[source] = None
        return items

    async def _file(self, item: _Item, folder: Folder) -> None:
        content = await in_thread(folder.read, item.path, MAX_FILE_BYTES)

        def read() -> Awaitable[list[Chunk]]:
            return in_thread(lambda: list(chunks(extract(item.path, content))))

        await self._store(item, content, read, "internal")

    async def _page(self, item: _Item) -> None:
        from kajitori.memory.knowledge.pages import page_chunks

        scrub = Credentials(item.path).scrub
        try:
            page = await fetch(
                item.path, allow_private=self._allow_private, max_bytes=MAX_FILE_BYTES, timeout=FETCH_SECONDS
            )
        except FetchError as error:
            raise Unreadable(item.source, f"was not fetched. {scrub(str(error)).rstrip('.')}") from None
        if page.status >= 300:
            raise Unreadable(item.source, f"answered {page.status}")
        if page.cut:
            raise Unreadable(item.source, f"is over the limit of {MAX_FILE_BYTES // 10**6} MB")

        async def read() -> list[Chunk]:
            found = await page_chunks(page.url, page.header("Content-Type") or "", page.body)
            return [replace(chunk, text=scrub(chunk.text), title=scrub(chunk.title)) for chunk in found]

        # With private addresses allowed, or a password given, a page may be the intranet's.
        is_public = not (self._allow_private or urlsplit(item.path).username or REDACTED in item.source)
        await self._store(item, page.body, read, "public" if is_public else "internal")

    async def _store(
        self,
        item: _Item,
        content: bytes,
        read: Callable[[], Awaitable[list[Chunk]]],
        sensitivity: Sensitivity,
    ) -> None:
        # By content and not by time: a checkout or a copy touches every file, and vectors are slow to make.
        stamp = f"{VERSION} {(await in_thread(hashlib.sha256, content)).hexdigest()}"
        known = self._known.get(item.source)
        before = own_metadata(known) if known else {}
        metadata = before if self._metadata is None else dict(self._metadata)
        if known and (known.stamp, before) == (stamp, metadata):
            self._report.unchanged.append(item.source)
            return
        if not (passages := await read()):
            raise Unreadable(item.source, "has no text" + ("" if item.folder else "; it may need JavaScript"))
        sensitivity = sensitivity if self._space.user is None else "private"
        name = cited(known) if known else self._unused_name(item)
        label = Label(f"file:{name}" if item.folder else name, "untrusted", sensitivity, datetime.now(UTC))
        source = Source(item.source, label, stamp, metadata | {NAME: name, ROOT: item.root})
        path = PurePosixPath(item.path if item.folder else unquote(urlsplit(item.source).path))
        try:
            await self._library.put(self._space, source, passages, title=str(path).removesuffix(path.suffix))
        except UsageError as error:
            raise Unreadable(item.source, f"was not indexed. {str(error).rstrip('.')}") from None
        (self._report.updated if known else self._report.added).append(item.source)

    def _unused_name(self, item: _Item) -> str:
        """Names a second README.md with as many of its folders as tell it from the first."""
        name = item.name
        above = item.source.removesuffix(name).split("/")[:-1]
        while name in self._names and above:
            name = f"{above.pop()}/{name}"
        self._names.add(name)
        return name

    def _skip(self, item: _Item, cause: str) -> None:
        (self._report.failed if item.source == item.root else self._report.skipped)[item.source] = cause
        # A site that is down says nothing of its page, but a file no longer holds what the index has.
        if item.folder and item.source in self._known and not cause.startswith(_FOR_NOW):
            self._gone[item.source] = None

    async def _drop(self, sources: list[str]) -> None:
        if sources:
            await self._library.remove(self._space, sources)
            self._report.removed += sources
            self._names -= {cited(self._known[source]) for source in sources}


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def spelt(location: Location) -> str:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)).strip():
        raise UsageError(
            f'Name a file, a folder or a URL, or "." for the current folder; got {location!r:.80}.'
        )
    return text


def canonical(location: Location) -> str:
    """Returns a real path with forward slashes, or a URL without its fragment and credentials."""
    text = spelt(location)
    if is_url(text):
        return _url(text)
    if not is_valid(text):
        raise UsageError(f"{shorten(printable(text), 200)} is not a valid path.")
    return Path(os.path.realpath(os.path.expanduser(text))).as_posix()


def as_named_today(source: str) -> str:
    """Drops the credential that a URL was stored with, so that it is known again."""
    return without_named_credentials(source) if is_url(source) else source


def is_under(source: str, top: str) -> bool:
    """Compares by whole names: `docs` does not hold `docs-old`. A name made on macOS may spell が as two characters."""
    source, top = unicodedata.normalize("NFC", source), unicodedata.normalize("NFC", top)
    return source == top or source.startswith(top.rstrip("/") + "/")


def _url(text: str) -> str:
    from yarl import URL

    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            bare = url.with_user(None).with_path(url.raw_path, encoded=True, keep_query=True)
            return without_named_credentials(str(bare))
    except ValueError:
        pass
    raise UsageError("A URL starts with http:// or https://, and looks like https://example.com/page.")
