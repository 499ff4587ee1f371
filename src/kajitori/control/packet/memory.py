"""This module tells which of a packet's memory entries are files, which are sentences, and which may never be shown."""

from __future__ import annotations

import functools
import posixpath
from fnmatch import fnmatchcase

from kajitori.control.packet.paths import named_paths
from kajitori.control.packet.spec import PacketSpec
from kajitori.core.text import decode, mend
from kajitori.sandbox.paths import Folder, Unreadable

MAX_FILE_BYTES = 1_000_000


def is_never(spec: PacketSpec, entry: str) -> bool:
    """Tells whether `memory.never` names an entry or a path: itself, by a glob, or by a folder above it."""
    name = _spelling(entry)
    return any(
        name == never or name.startswith(f"{never}/") or ("*" in never and fnmatchcase(name, never))
        for each in spec.memory.never
        for never in _spellings(each)
    )


def content(spec: PacketSpec, folder: Folder | None, entry: str) -> str | None:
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
