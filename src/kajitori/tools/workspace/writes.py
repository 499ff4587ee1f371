"""This module finds the place that an edit means, or says how to name it, and makes a write that a run can undo."""

from __future__ import annotations

import difflib
import functools
import heapq
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from kajitori.core.errors import ToolError
from kajitori.core.prompts import prompt
from kajitori.core.text import mend
from kajitori.sandbox import restoring, retention, snapshot, tree
from kajitori.sandbox.copies import Copies, Step
from kajitori.sandbox.paths import holds_private_key
from kajitori.sandbox.snapshot import State
from kajitori.tools import file_versions
from kajitori.tools.workspace.textfile import TextFile

MAX_FILE_BYTES = 10_000_000
_NUMBERED = re.compile(r"^ {0,8}L?[0-9]{1,7}(?:\t|→| ?[:|] ?|\.? )", re.MULTILINE)
_CAPTION = re.compile(r"\A\[[^\n]{1,4200}, lines? [0-9][^\n]{0,40}\]\n")
_SHOWN_LINES = 8
_COMPARED_CHARACTERS = 200
_COMPARED_LINES = 100_000
_PLACES = 5
_SPACES = " \t\u3000"


@dataclass(frozen=True, slots=True)
class Target:
    """A target is a file that a tool is about to replace, as it was read."""

    root: Path
    path: str
    status: os.stat_result | None = None
    content: bytes | None = None

    @classmethod
    def read(cls, root: Path, path: str) -> Target:
        if (status := tree.status_of(root, path)) is None:
            return cls(root, path)
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(prompt(__file__, "folder", path=path))
        if holds_private_key(content := tree.read(root, path, MAX_FILE_BYTES)):
            raise ToolError(prompt(__file__, "secret", path=path))
        return cls(root, path, status, content)

    @property
    def changed_at(self) -> float:
        return tree.changed_at(self.status) if self.status else 0.0

    def as_access(self, content: bytes | None) -> file_versions.FileAccess:
        version = None if content is None else file_versions.version_of(content)
        return file_versions.FileAccess(file=file_versions.name_of(self.root / self.path), version=version)

    def replace(self, content: bytes, run_id: str | None) -> None:
        """Replaces the file. Raises `OSError`, also if somebody has saved the file since it was read."""
        root, path = self.root, self.path
        old = self.status and snapshot.unread(self.status)
        check = functools.partial(restoring.require, root, path, old)
        if run_id is None:
            return tree.replace(root, path, content, check=check)
        owner = retention.enrol(run_id, root)
        missing = [] if old else [up for up in tree.ancestors(path) if not os.path.lexists(root / up)]
        with Copies(root) as kept:
            # What is new is logged with no permissions, which an undo does not compare for it.
            with kept.transaction():
                for folder in missing:
                    kept.log(owner, Step(folder, None, State(stat.S_IFDIR, "", None)), planned=True)
                old = old and old._replace(digest=kept.keep_content(self.content or b""))
                new = State(old.mode if old else stat.S_IFREG, "", kept.keep_content(content))
                kept.log(owner, Step(path, old, new), planned=True)
            try:
                tree.replace(root, path, content, check=check)
            except OSError:
                restoring.confirm(kept, dict.fromkeys([*missing, path], ""))
                raise
            return restoring.confirm(kept, {})


def edited(path: str, before: bytes, old: str, new: str) -> tuple[bytes, int]:
    """Returns the new content, and the line at which `old` was."""
    try:
        file = TextFile(before)
    except UnicodeError:
        raise ToolError(prompt(__file__, "binary", path=path)) from None
    if not (before or old):
        return new.encode(), 1
    text, old = file.text, file.as_read(old)
    if not old:
        raise ToolError(prompt(__file__, "old is empty"))
    if old not in text:
        old, new = _with_trailing_spaces(text, old, file.as_read(new))
    if (start := text.find(old)) < 0:
        raise ToolError(_why_no_match(text, old, file.as_read(new)))
    starts = [start]
    while len(starts) < _PLACES and (following := text.find(old, starts[-1] + 1)) >= 0:
        starts.append(following)
    lines = [text.count("\n", 0, at) + 1 for at in starts]
    if len(starts) > 1:
        raise ToolError(prompt(__file__, "ambiguous", lines=", ".join(map(str, dict.fromkeys(lines)))))
    if old == file.as_read(new):
        raise ToolError(prompt(__file__, "no change"))
    return file.spliced(start, start + len(old), new), lines[0]


def _with_trailing_spaces(text: str, old: str, new: str) -> tuple[str, str]:
    """Matches `old` despite spaces at line ends, which a model does not see. Unchanged lines keep theirs."""
    lines = text.split("\n")
    bare = "\n".join(line.rstrip(_SPACES) for line in lines)
    *whole, last = old.split("\n")
    wanted = "\n".join([*(line.rstrip(_SPACES) for line in whole), last])
    if not whole or (start := bare.find(wanted)) < 0 or bare.find(wanted, start + 1) >= 0:
        return old, new
    first = bare.count("\n", 0, start)
    real = lines[first : first + len(whole)]
    real[0] = real[0][start - bare.rfind("\n", 0, start) - 1 :]
    spelled = {line: found for line, found in zip(whole, real, strict=True) if line}
    *changed, end = new.split("\n")
    return "\n".join([*real, last]), "\n".join([*(spelled.get(line, line) for line in changed), end])


def _why_no_match(text: str, old: str, new: str) -> str:
    for section, mended in (
        ("caption", _CAPTION.sub("", old)),
        ("line numbers", _NUMBERED.sub("", old)),
        ("escaped", old.replace("\\n", "\n").replace("\\t", "\t")),
    ):
        if mended.strip() and mended in text:
            return prompt(__file__, section)
    if not (near := _nearest(text, old)):
        return prompt(__file__, "not found")
    section = "perhaps done" if new.strip() and new.strip() in near and new.strip() not in old else "nearest"
    return prompt(__file__, section, lines=mend(near))


def _nearest(text: str, old: str) -> str:
    """Returns the stretch of lines most like `old`, found through its longest line."""
    lines = text.split("\n", _COMPARED_LINES)[:_COMPARED_LINES]
    wanted = old.strip("\n").split("\n", _SHOWN_LINES)[:_SHOWN_LINES]
    anchor = max(range(len(wanted)), key=lambda at: len(wanted[at].strip()))
    pairs = _letter_pairs(wanted[anchor])

    def overlap(at: int) -> float:
        other = _letter_pairs(lines[at])
        return len(pairs & other) / (len(pairs | other) or 1)

    def likeness(stretch: list[str]) -> float:
        one, other = ("\n".join(line.strip()[:_COMPARED_CHARACTERS] for line in s) for s in (wanted, stretch))
        return difflib.SequenceMatcher(None, one, other).ratio()

    starts = [max(at - anchor, 0) for at in heapq.nlargest(10, range(len(lines)), key=overlap)]
    best = max((lines[at : at + len(wanted)] for at in starts), key=likeness)
    return "\n".join(line[:_COMPARED_CHARACTERS] for line in best) if likeness(best) >= 0.4 else ""


def _letter_pairs(line: str) -> set[str]:
    line = line.strip()[:_COMPARED_CHARACTERS]
    return {line[at : at + 2] for at in range(len(line))}
