"""This module records the state of a path at one moment, and what differs between two moments."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import tree

MAX_FILE_BYTES = 20_000_000
CLOCK_TICK = 0.02
_COARSE_TICK = 2.0  # FAT's. HFS+ and some network file systems count whole seconds too


class State(NamedTuple):
    """`digest` is None for a folder, and for a file that was not read. An empty `stamp` equals no other."""

    mode: int
    stamp: str
    digest: bytes | None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


States = dict[str, State]


def stamp_of(status: os.stat_result) -> str:
    """Returns a stamp that any write changes: a program can set back a modification time, but not a change time."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def unread(status: os.stat_result) -> State:
    return State(status.st_mode, "" if stat.S_ISDIR(status.st_mode) else stamp_of(status), None)


def has_content(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def is_current(state: State | None, status: os.stat_result) -> bool:
    """Returns whether the path is as it was, by a look that opens nothing."""
    return (
        state is not None
        and state.mode == status.st_mode
        and (state.stamp == stamp_of(status) or state.is_folder)
    )


def is_same(one: State | None, other: State | None) -> bool:
    """Returns whether two states are alike. A file that was written again with the same bytes is the same."""
    if one is None or other is None:
        return one is other
    if one.mode != other.mode or one.is_folder:
        return one.mode == other.mode
    if one.digest and other.digest:
        return one.digest == other.digest
    return one.stamp == other.stamp != ""


def outwait_tick(statuses: Iterable[os.stat_result]) -> None:
    """Waits until the tick of the last write has passed. File times move in ticks: a file that is read in the tick
    of its last write could change and keep its stamp."""
    now, wait = time.time(), 0.0
    for status in statuses:
        tick = CLOCK_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
        if abs(age := now - status.st_ctime) < tick:
            wait = max(wait, tick - max(age, 0))
    time.sleep(wait)


def hashed(root: Path, path: str, status: os.stat_result, own: OwnFiles) -> State:
    """Returns a path's state, with a digest if it can be read."""
    digest = hashlib.sha256()
    try:
        for piece in tree.pieces(root, path, own):
            digest.update(piece)
    except OSError:
        return unread(status)
    return State(status.st_mode, stamp_of(status), digest.digest())


def changed(root: Path, before: States, now: tree.Listing) -> list[str]:
    """Returns what was added, removed or changed, in order."""
    own = OwnFiles()

    def differs(path: str, status: os.stat_result) -> bool:
        if is_current(old := before.get(path), status):
            return False
        return not (old and old.digest and is_same(old, hashed(root, path, status, own)))

    return sorted([*(before.keys() - now.keys()), *(path for path in now if differs(path, now[path]))])


def content_of(root: Path, path: str) -> bytes | None:
    try:
        return tree.read(root, path, MAX_FILE_BYTES)
    except OSError:
        return None
