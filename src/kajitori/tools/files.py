"""This module lets an agent list, search and read one folder, and makes its answers name their source."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import unicodedata
from collections.abc import Sequence
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label, file_label
from kajitori.core.messages import Image, ToolCall, ToolResult, image_type
from kajitori.core.prompts import prompt
from kajitori.core.tools import Labelled, Reach, Tool, ToolContext
from kajitori.sandbox.paths import Folder, Missing
from kajitori.search.extract import MAX_FILE_BYTES, PICTURE, extract
from kajitori.search.folder import FolderIndex, FolderResult
from kajitori.search.selection import CANDIDATES, Selection, selected
from kajitori.tools import file_versions
from kajitori.tools.define import tool
from kajitori.tools.file_sources import with_source
from kajitori.tools.file_views import NOT_SEARCHED, list_view, near_names, read_view, search_view
from kajitori.tools.leading import Leading

# A search may wait for its turn to index, then index for a minute, then finish one large file.
_TIMEOUT = 600.0


class Files(Capability):
    """This capability gives an agent `list_files`, `search_files` and `read_file`, confined to one folder.

    Args:
        folder: Nothing outside it can be reached, by a path or by a link.
        hidden: Also show hidden files and those that look like secrets, such as `.env` and private keys.
        withheld: Files, folders or globs that cannot be read, listed or searched.
        public: Anyone may know what the files say, so a run that has read them may still search the web unasked.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        hidden: bool = False,
        withheld: Sequence[str] = (),
        public: bool = False,
    ) -> None:
        self._folder = Folder(folder, hidden=hidden, withheld=withheld)
        self._public = public
        self._leading = Leading(search="search_files")
        self._index = FolderIndex(self._folder)
        # A failure may quote a file's name, so it is as untrusted as a result.
        define: Any = functools.partial(tool, effect="read", timeout=_TIMEOUT, label=self._label("."))
        made = (
            define(name="search_files", description=prompt(__file__, "search_files"))(self._search),
            define(name="read_file", description=prompt(__file__, "read_file"))(self._read),
            define(name="list_files", description=prompt(__file__, "list_files"))(self._list),
        )
        self.reading_tools = tuple(dataclasses.replace(each, reach=self._reach) for each in made)

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self.reading_tools

    def instructions(self, ctx: RunContext) -> str:
        # A small model is not asked for the source: it is slow to write a path, and code gets it right.
        return self._leading.prompt(ctx, __file__, "files")

    async def before_run(self, ctx: RunContext) -> None:
        await self._leading.before_run(ctx)

    async def before_model(self, ctx: RunContext) -> None:
        await self._leading.before_model(ctx)

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> None:
        """Tells the user too, once, which files a search could not read."""
        gaps = result.text.rpartition("\n")[2]
        if call.name != "search_files" or not gaps.startswith(NOT_SEARCHED):
            return
        if not any(message.role == "tool" and gaps in message.text for message in ctx.messages):
            ctx.notice(gaps[1:-1])

    async def before_finish(self, ctx: RunContext, output: Any) -> str | None:
        return with_source(ctx, output, search="search_files", read="read_file")

    def select(self, query: str, tokens: int) -> Selection:
        """Returns the passages that best match, within `tokens`, for your own code. It blocks while it indexes."""
        result = self._find(query, None)
        while result.waiting:
            waiting, result = result.waiting, self._find(query, None)
            if result.waiting >= waiting:  # files change faster than they are indexed
                break
        unread = {path: cause for path, cause in result.skipped.items() if cause != PICTURE}
        return Selection(selected(result.found, query, tokens), unread)

    async def _reach(self, arguments: dict[str, Any]) -> Reach:
        return Reach(folder=self._folder.root)

    def _search(self, ctx: ToolContext[Any], query: str) -> Labelled:
        if not query.strip():
            raise ToolError("The query is empty. Give a few key words.")
        try:
            result = self._find(query, ctx.cancelled)
        except UsageError as error:
            raise ToolError(str(error)) from None
        text, sources = search_view(result, query, ctx.profile.result_tokens)
        return Labelled(text, self._label(", ".join(sources)))

    def _find(self, query: str, cancelled: threading.Event | None) -> FolderResult:
        result = self._index.search(query, CANDIDATES, cancelled)
        # A run that withholds less shares the index, and may have just added to it.
        withheld = self._folder.withheld.matches
        hits = [hit for hit in result.found.hits if not withheld(hit.source)]
        skipped = {path: cause for path, cause in result.skipped.items() if not withheld(path)}
        return dataclasses.replace(
            result, found=dataclasses.replace(result.found, hits=hits), skipped=skipped
        )

    def _read(self, ctx: ToolContext[Any], path: str, start: str = "1") -> Labelled:
        path = self._existing(path)
        content = self._folder.read(path, MAX_FILE_BYTES)
        shown: str | Image
        if image_type(content):
            try:
                shown, span, length = Image.from_bytes(content), (0, 0), 0
            except UsageError as error:
                raise ToolError(str(error)) from None
        else:
            shown, span, length = read_view(path, extract(path, content), start, ctx.profile.result_tokens)
        file_versions.record([file_versions.read(self._folder.root / path, content, [span], length)])
        return Labelled(shown, self._label(path))

    def _list(self, ctx: ToolContext[Any], path: str = "", start: int = 1) -> Labelled:
        path = self._folder.locate("" if path == "/" else path).path
        return Labelled(list_view(self._folder, path, start, ctx.profile.result_tokens), self._label(path))

    def _existing(self, path: str) -> str:
        try:
            entry = self._folder.locate(path)
        except Missing as missing:
            near = near_names(self._folder, path)
            # A name made on macOS spells が as two characters, which no model reproduces.
            if near and unicodedata.normalize("NFC", near[0]) == unicodedata.normalize("NFC", path):
                return near[0]
            advice = f"Did you mean {' or '.join(near)}?" if near else "Try search_files or list_files."
            raise ToolError(f"{missing} {advice}") from None
        if entry.is_folder:
            raise ToolError(f"{entry.path or '.'} is a folder. Use list_files.")
        return entry.path

    def _label(self, path: str) -> Label:
        return file_label(f"file:{path or '.'}", public=self._public)
