"""`ProjectRules` makes instructions of a repository's AGENTS.md and CLAUDE.md files, and what they import."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from kajitori.context.guidance.markup import document
from kajitori.context.guidance.text_files import as_text, report
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt
from kajitori.core.threads import in_thread
from kajitori.sandbox.instruction_files import MENTIONED_PATH
from kajitori.sandbox.paths import Folder, Unreadable
from kajitori.search.markdown import without_fences

NAMES = ("agents.md", "claude.md")
MAX_DEPTH = 5
MAX_FILE_BYTES = 100_000
MAX_TOTAL_BYTES = 200_000
_MARKDOWN = (".md", ".markdown")
_BARE_IMPORT = re.compile(r"^@(\S+)[ \t]*$", re.M)
# A code span ends at a run of as many backticks, within its paragraph.
_NOT_PROSE = re.compile(r"(?<![`\\])(`+)(?!`)(?:(?!\n\s*\n).){1,2000}?(?<!`)\1(?!`)|<!--.*?(?:-->|\Z)", re.S)
# Not after what a mail address or a URL has there. Japanese has no space before it.
_MENTION = re.compile(rf"(?<![A-Za-z0-9_.+%/\\@-])@({MENTIONED_PATH})")
# Where the sentence may take over from the path: at punctuation, a full stop, or `a.md|を参照`.
_END = re.compile(r"[^\w./\\~@ -]|\.+(?![\w./\\-])|(?<=[A-Za-z0-9])\.?[^\x00-\x7f]")
_PATH = re.compile(r"(~|\.{0,2})/.+|.+/|.+\.(md|markdown|txt)|.+/[^/]*\.[A-Za-z]\w*", re.I)


class ProjectRules(Capability):
    """Adds AGENTS.md and CLAUDE.md, from the repository's root down to `folder`, to the instructions.

    Args:
        public: Anyone may know what the imported files say, so the run may search the web unasked.
    """

    def __init__(self, folder: str | os.PathLike[str] = ".", *, public: bool = False) -> None:
        self._folder, self._public = Folder(folder).root, public
        # One reading for each execution, and gone with it: an edit must not change a run's cached prefix.
        self._texts: WeakKeyDictionary[RunContext, str] = WeakKeyDictionary()

    async def before_run(self, ctx: RunContext) -> None:
        self._texts[ctx], imported, problems = await in_thread(read_rules, self._folder)
        report(ctx, "project rules", problems)
        if imported and not self._public:
            ctx.note("imported rules", imported, label=Label(f"file:{imported[0]}", "trusted", "local"))

    def instructions(self, ctx: RunContext) -> str | None:
        return self._texts.get(ctx)


def read_rules(folder: Path) -> tuple[str, list[str], list[str]]:
    """Returns the instructions, the imports that are not rules files, and a sentence on each file that was left out."""
    above = [folder, *folder.parents]
    # In a worktree or a submodule, .git is a file.
    root = next((each for each in above if os.path.lexists(each / ".git")), folder)
    reader = _Reader(root)
    for each in reversed(above[: above.index(root) + 1]):
        try:
            names = [name for name in os.listdir(each) if name.lower() in NAMES]
        except OSError as error:
            raise UsageError(f"Cannot look for project rules in {each}: {error.strerror}.") from None
        for name in sorted(names, key=lambda name: (name.lower(), name)):
            reader.add_rules((each / name).relative_to(root).as_posix())
    sections = [document("rules", text, path=path) for text, path in reader.paths.items()]
    text = "\n\n".join([prompt(__file__, "rules"), *sections]) if sections else ""
    return text, reader.imported, reader.problems


class _TooLarge(Unreadable):
    """A file is over a size limit."""


class _Reader:
    def __init__(self, root: Path) -> None:
        self.paths: dict[str, str] = {}  # by text, so that a copy is sent once
        self.imported: list[str] = []
        self.problems: list[str] = []
        self._everything, self._visible = Folder(root, hidden=True), Folder(root)
        self._seen: set[str] = set()
        self._bytes = 0

    def add_rules(self, path: str) -> None:
        try:
            self._add(path, 0)
        except _TooLarge as error:
            # To work on without the project's rules, or with half of them, would be worse than to stop.
            raise UsageError(
                f"The project rules are too large: {error} Shorten them, or move what only some tasks need "
                "into skills."
            ) from None
        except Unreadable as error:
            self.problems.append(f"Skipped the project rules in {path}: it {_cause(error)}.")

    def _add(self, asked: str, depth: int) -> None:
        entry = self._everything.locate(asked)
        if (path := entry.path) in self._seen:
            return
        if depth > MAX_DEPTH:
            raise Unreadable(asked, f"is more than {MAX_DEPTH} imports deep")
        size = entry.status.st_size if entry.status and not entry.is_folder else 0
        if size > MAX_FILE_BYTES:
            raise _TooLarge(asked, f"has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,} for one file")
        if self._bytes + size > MAX_TOTAL_BYTES:
            raise _TooLarge(asked, f"would take the rules over their limit of {MAX_TOTAL_BYTES:,} bytes")
        # Judged by where links lead, or `notes.md -> .env` would pass for Markdown.
        is_markdown = path.lower().endswith(_MARKDOWN)
        content = (self._everything if is_markdown else self._visible).read(path, MAX_FILE_BYTES)
        text = as_text(asked, content).strip()
        self._seen.add(path)
        # In code or data, an @ is a decorator or a package's scope.
        imports = self._imports(path, text) if is_markdown or not depth else {}
        says_more = _BARE_IMPORT.sub(lambda line: "" if line[1] in imports else line[0], text).strip()
        if says_more and text not in self.paths:
            self.paths[text] = path
            self._bytes += size
            if depth and posixpath.basename(path).lower() not in NAMES:
                self.imported.append(path)
        for word, target in imports.items():
            try:
                self._add(target, depth + 1)
            except Unreadable as error:
                self._skip(path, word, _cause(error))

    def _imports(self, path: str, text: str) -> dict[str, str]:
        """Maps each mention that names a file, as written, to that file."""
        found = {}
        for words in mentions(text):
            causes = {}
            for word in words:
                try:
                    found[word] = self._target(path, word)
                    break
                except Unreadable as error:
                    causes[word] = _cause(error)
            else:
                if meant := [word for word in words if looks_like_path(word)]:
                    self._skip(path, meant[-1], causes[meant[-1]])
                elif linked := [word for word in words if causes[word].startswith("leads outside")]:
                    self._skip(path, linked[-1], causes[linked[-1]])
        return found

    def _target(self, importer: str, word: str) -> str:
        if word.startswith("~/"):
            raise Unreadable(word, "is outside the folder")
        try:
            entry = self._everything.locate(posixpath.join(posixpath.dirname(importer), word))
        except UnicodeEncodeError:
            raise Unreadable(word, "has a name that this system's locale cannot spell; use UTF-8") from None
        if entry.is_folder:
            raise Unreadable(word, "is a folder")
        return entry.path

    def _skip(self, importer: str, word: str, cause: str) -> None:
        self.problems.append(f"Skipped the import @{word} in {importer}: it {cause}.")


def _cause(error: Unreadable) -> str:
    return error.cause.replace("outside the folder", "outside the repository")


def mentions(text: str) -> Iterator[list[str]]:
    """Yields, for each `@file` outside code and comments, the paths that it may mean, longest first."""
    for match in _MENTION.finditer(_NOT_PROSE.sub(" ", "\n".join(without_fences(text.split("\n"))))):
        word = match[1].replace("\\ ", " ")
        ends = {len(word), *(end.start() for end in _END.finditer(word))} - {0}
        yield [word[:end].replace("\\", "/") for end in sorted(ends, reverse=True)]


def looks_like_path(word: str) -> bool:
    """Tells whether a missing file was meant as an import, as `@docs/setup.md` was and `@types/node` was not."""
    return bool(_PATH.fullmatch(word))
