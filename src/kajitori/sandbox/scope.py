"""This module defines `WriteScope`, which says which paths of one folder may be written."""

from __future__ import annotations

import copy
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath, PureWindowsPath

from kajitori.core.own_files import OwnFiles
from kajitori.core.text import shorten
from kajitori.sandbox import instruction_files, tree
from kajitori.sandbox.paths import Folder, is_valid, is_windows_alias, printable
from kajitori.sandbox.patterns import Patterns

# With the other spellings under which macOS and Windows open it.
_GIT = re.compile(r"(^|/)(\.git|git~1)[. ]*(/|$)", re.IGNORECASE)
_IGNORED_BY_HFS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


class WriteScope:
    """A `WriteScope` says which paths in a folder may be written.

    An entry that ends in `/`, or names a folder that exists, covers all below it. Others are globs from
    the root, in which `*` stays within a name and `**` crosses folders.

    Args:
        folder: Nothing outside it may be written, nor `.git`, kajitori's own files, or the journal's folder
            inside it.
        allowed: What may be written. None is the whole folder, and an empty list nothing.
        scratch: Also writable, but left out of diffs: build output.
        protected: Never writable, whatever the other two say.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        allowed: Sequence[str] | None = None,
        scratch: Sequence[str] = (),
        protected: Sequence[str] = (),
    ) -> None:
        self.root: Path = Folder(folder).root
        entries = Patterns(["./"] if allowed is None else allowed, "allowed").entries
        self.allowed = Patterns([e + "/" * os.path.isdir(self.root / e) for e in entries], "allowed")
        self.scratch = Patterns(scratch, "scratch", below=True)
        self.protected = Patterns.forbidding(protected, "protected", self.root)
        self.instruction_files: Collection[str] | None = None
        self._journals = self._find_journals()

    def refusal(self, path: str | Path) -> str | None:
        """Returns why a path, absolute or from the root, may not be written. It is judged by where it leads."""
        real, cause = self._resolve(os.fspath(path))
        if not cause and not self.admits(real):
            cause = self.forbids(real) or f"is outside the allowed paths ({self})"
        return f"{shorten(printable(os.fspath(path)), 200) or '.'} {cause}." if cause else None

    def is_scratch(self, path: str | Path) -> bool:
        real, cause = self._resolve(os.fspath(path))
        return not cause and self.scratch.matches(real) and not self.forbids(real)

    def relative(self, path: str | Path) -> str:
        """Returns where a path that is not refused leads, from the root."""
        return self._resolve(os.fspath(path))[0]

    def admits(self, relative: str) -> bool:
        """Returns whether this very name may be written. Like `forbids` and `may_hold`, it follows no link."""
        return (self.allowed.matches(relative) or self.scratch.matches(relative)) and not self.forbids(
            relative
        )

    def forbids(self, relative: str) -> str | None:
        """Returns why no list can allow this name."""
        if _GIT.search(_IGNORED_BY_HFS.sub("", relative)):
            return "belongs to git and is never written"
        own, inside = self._journals
        if own.is_stale():  # a workspace is often defined before the journal that it is run in
            own, inside = self._journals = self._find_journals()
        if f"{relative}/".casefold().startswith(inside) or own.names(os.path.join(self.root, relative)):
            return "belongs to kajitori's journal and is never written"
        if self.instruction_files is not None and self.is_instruction_file(relative, self.instruction_files):
            return "instructs later runs or CI"
        return "is protected and may not be changed" if self.protected.matches(relative) else None

    def may_hold(self, folder: str) -> bool:
        """Returns whether anything below the folder may be written."""
        return (self.allowed.may_hold(folder) or self.scratch.may_hold(folder)) and not self.forbids(folder)

    def is_instruction_file(self, relative: str, reached: Collection[str]) -> bool:
        """Returns whether it instructs later runs or CI, and no entry of `allowed` spells out its name."""
        part = instruction_files.named_part(relative)
        if not part and reached:
            folded = f"{relative}/".casefold()
            part = next((path for path in reached if folded.startswith(f"{path}/".casefold())), None)
        return bool(
            part
            and not (self.allowed.names(part) or self.scratch.names(part) or tree.dependency_folder(part))
        )

    def without_instruction_files(self, reached: Collection[str]) -> WriteScope:
        """Returns this scope less the instruction files, since nobody can be asked in the middle of a command."""
        narrower = copy.copy(self)
        narrower.instruction_files = reached
        return narrower

    def __str__(self) -> str:
        return shorten(", ".join((*self.allowed.entries, *self.scratch.entries)), 300) or "none"

    def _find_journals(self) -> tuple[OwnFiles, tuple[str, ...]]:
        return OwnFiles(), tuple(f"{home}/".casefold() for home in tree.journals_in(self.root))

    def _resolve(self, path: str) -> tuple[str, str | None]:
        if not path or not is_valid(path):
            return "", "is not a valid path"
        asked = PurePath(path.replace("\\", "/"))
        # Judged by spelling first: on Windows, merely resolving \\host\share would contact that host.
        drive = PureWindowsPath(path).drive
        if (drive and drive.casefold() != self.root.drive.casefold()) or asked.parts[:1] == ("~",):
            return "", "is outside the folder"
        if sys.platform == "win32" and any(map(is_windows_alias, asked.parts[bool(asked.anchor) :])):
            return "", "is not a valid path"
        real = Path(os.path.realpath(self.root / asked))
        if not real.is_relative_to(self.root):
            return "", "is outside the folder"
        # At a loop, `realpath` gives up and leaves links in what it returns.
        if any(map(os.path.islink, (real, *real.parents))):
            return "", "is a loop of links"
        if real == self.root:
            return "", "is the folder itself"
        spelled = Path(os.path.normpath(self.root / asked))
        cause = spelled.is_relative_to(self.root) and self.forbids(spelled.relative_to(self.root).as_posix())
        return real.relative_to(self.root).as_posix(), cause or None
