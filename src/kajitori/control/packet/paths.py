"""This module reads the paths that a packet forbids, as people write them, and the files that it may still show."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from fnmatch import fnmatchcase
from pathlib import Path

from kajitori.control.packet.spec import PacketSpec
from kajitori.core.errors import UsageError
from kajitori.core.text import decode, mend
from kajitori.sandbox.paths import Folder, Unreadable
from kajitori.sandbox.patterns import MAX_PATTERN_CHARS, Patterns

_PATH = re.compile(
    r"[^\s、。]{1,300}(\.[A-Za-z][A-Za-z0-9]{0,7}|/)|[\w.*-]{1,100}(/[\w.*-]{1,100}){1,20}", re.A
)
_SPACED_PATH = re.compile(r"[^\s、。]{1,100}/[^\n、。]{1,200}\.[A-Za-z]{1,8}")
_MARKED = re.compile(r"[!-~]*[/*][!-~]*|\.\w[\w.-]*|/\S+|\S+/\*+")
_REMARK = re.compile(r"(?<![^ ])\([^()]*\)|(?<=/)\([^()]*\)$|（[^（）]*）|(: |：| [-–—]+ | ?※).*")
_BETWEEN = re.compile(r"[,;、，]| (?:and|or|&) |(?<=[!-~]) ?(?:と|や|・|および|及び) ?(?=[!-~])")
_AROUND = re.compile(
    r"(?:(?:any|all|the|anything|everything|files?|changes?|edits?|changing|editing|to|in|under|below|inside) )*"
    r"[`'\"「]?(?P<name>.*?)[`'\"」]?(?: folders?| director(?:y|ies)| files?| is frozen)? ?"
    r"(?:フォルダー?|ディレクトリ)?(?:の?(?:配下|以下|下|中|内))?(?:の?(?:全?ファイル|すべて|全て|全体))?(?:の(?:変更|編集|修正))?",
    re.IGNORECASE,
)
MAX_FILE_BYTES = 1_000_000


def is_path(entry: str) -> bool:
    return bool(_PATH.fullmatch(entry) or _SPACED_PATH.fullmatch(entry))


def named_paths(entry: str, root: Path | None) -> tuple[list[str], bool]:
    """Returns the patterns that an entry lists, and whether it lists nothing else.

    A plain word is a path only if `root` has it. A sentence that merely mentions a path names none:
    "Renaming functions in a.py" leaves the file open to other changes.
    """
    if len(entry) > MAX_PATTERN_CHARS:
        return [], False
    if _exists(root, entry) and (pattern := _pattern(entry, root)):
        return [pattern], True
    found: list[str | None] = []
    for item in filter(None, map(str.strip, _BETWEEN.split(_REMARK.sub(" ", entry)))):
        name = around["name"] if not _exists(root, item) and (around := _AROUND.fullmatch(item)) else item
        words = name.split()
        is_several = not _exists(root, name) and all(map(is_path, words))
        found += [_pattern(each, root) for each in (words if is_several else [name])]
    return list(filter(None, found)), bool(found) and all(found)


def _pattern(name: str, root: Path | None) -> str | None:
    name = name.replace("\\", "/")
    is_there = _exists(root, name)
    if not (is_there or is_path(name) or _MARKED.fullmatch(name)):
        return None
    if root and os.path.isabs(name) and (real := Path(os.path.realpath(name))).is_relative_to(root):
        name = f"/{real.relative_to(root).as_posix()}"
    # A lone name that is not at the top, such as `*.sql`, is meant wherever it is.
    anywhere = "**/" * (not is_there and "/" not in name.rstrip("/"))
    try:
        return Patterns([anywhere + name.lstrip("/")], "").entries[0] if name[0] != "!" else None
    except UsageError:
        return None


def _exists(root: Path | None, name: str) -> bool:
    return bool(root and name and os.path.lexists(root / name.replace("\\", "/").lstrip("/")))


def is_never(spec: PacketSpec, entry: str) -> bool:
    """Tells whether `memory.never` names an entry or a path: itself, by a glob, or by a folder above it."""
    name = _spelling(entry)
    return any(
        name == never or name.startswith(f"{never}/") or ("*" in never and fnmatchcase(name, never))
        for each in spec.memory.never
        for never in _spellings(each)
    )


def file_text(spec: PacketSpec, folder: Folder | None, entry: str) -> str | None:
    """Returns the text of the file that an entry names. None if it names no text file that the run may read."""
    if folder is None:
        return None
    try:
        if is_never(spec, folder.locate(entry).path):
            return None
        text = mend(decode(folder.read(entry, MAX_FILE_BYTES)))
    except (Unreadable, UnicodeError):
        return None
    return None if "\x00" in text else text


@functools.lru_cache(maxsize=2_048)
def _spellings(never: str) -> set[str]:
    patterns = named_paths(never, None)[0]
    return {*map(_spelling, [never, *patterns, *(each.removeprefix("**/") for each in patterns)])}


@functools.lru_cache(maxsize=2_048)
def _spelling(entry: str) -> str:
    return posixpath.normpath(entry.replace("\\", "/")).casefold().lstrip("/")
