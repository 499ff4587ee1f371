"""This module finds what a run changed in its folder, against a record made when it began."""

from __future__ import annotations

import stat
from dataclasses import dataclass, field
from typing import Literal

from kajitori.core.errors import UsageError
from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import retention, snapshot, tree
from kajitori.sandbox.copies import Copies, link_of, owners_folder
from kajitori.sandbox.diffs import Version, patch
from kajitori.sandbox.paths import holds_private_key, is_secret_path, printable
from kajitori.sandbox.scope import WriteScope

MAX_RECORD_BYTES = 500_000_000
MAX_DIFF_CHARACTERS = 50_000_000


@dataclass(frozen=True, slots=True)
class Change:
    """`Change` is a file that was added, modified or deleted."""

    path: str
    kind: Literal["added", "modified", "deleted"]


@dataclass(frozen=True, slots=True)
class Changes:
    """`Changes` holds what has changed in a folder since it was remembered.

    `files` are in scope and not scratch. `diff` has them all but `left_out`: secrets, installed packages
    and very large files. `outside` changed too, by anyone's hand, and is not in scope."""

    files: list[Change]
    outside: list[str]
    diff: str
    left_out: list[str] = field(default_factory=list)


def record(scope: WriteScope, key: str) -> None:
    root, owner = scope.root, retention.enrol(key, scope.root)
    with Copies(root) as kept:
        if _recorded(kept, key) is not None:
            return
        listing, own = _listing(scope), OwnFiles()
        copied: tree.Listing = {}
        states, room = {}, {True: MAX_RECORD_BYTES, False: MAX_RECORD_BYTES}
        snapshot.outwait_tick(listing.values())
        for path, status in sorted(listing.items(), key=lambda item: item[1].st_size):
            is_shown = scope.admits(path) and not is_secret_path(path)
            if tree.dependency_folder(path) or status.st_size > min(room[is_shown], snapshot.MAX_FILE_BYTES):
                states[path] = snapshot.unread(status)
                continue
            room[is_shown] -= status.st_size
            if is_shown:
                copied[path] = status
            else:
                states[path] = snapshot.hashed(root, path, status, own)
        kept.begin()
        states |= kept.refresh(kept.latest(), copied, lambda path: owner)
        with kept.transaction():
            kept.set_record(owner, states, copied)
            kept.end()


def compare(scope: WriteScope, key: str) -> Changes:
    files, outside, patches, left_out = [], [], [], []
    room = MAX_DIFF_CHARACTERS
    with Copies(scope.root) as kept:
        if (before := _recorded(kept, key)) is None:
            raise UsageError(
                f"There is no record of {scope.root} under {key!r}. Call remember() before the work."
            )
        now = _listing(scope)
        for path in snapshot.changed(scope.root, before, now):
            if not scope.admits(path):
                outside.append(printable(path))
            elif not scope.scratch.matches(path):
                kind: Literal["added", "modified", "deleted"]
                kind = "added" if path not in before else "modified" if path in now else "deleted"
                files.append(Change(printable(path), kind))
                if room <= 0 or (text := _patch(kept, path, before, now)) is None:
                    left_out.append(printable(path))
                else:
                    patches.append(text)
                    room -= len(text)
    return Changes(files, outside, "".join(patches), left_out)


def _recorded(kept: Copies, key: str) -> snapshot.States | None:
    """Returns the key's record. One in the earlier format, a file of its own, is moved in with the other copies."""
    owner = owners_folder(key)
    if (file := link_of(owner, kept.root).with_suffix(".sqlite")).exists():
        if not kept.has_record(retention.enrol(key, kept.root)):
            with kept.transaction():
                kept.set_record(owner.name, *kept.adopt(file)[:2])
        file.unlink()
    return kept.record(owner.name)


def _patch(kept: Copies, path: str, before: snapshot.States, now: tree.Listing) -> str | None:
    if tree.dependency_folder(path) or is_secret_path(path):
        return None
    old = new = None
    if path in before:
        if (content := kept.content(before[path].digest)) is None or holds_private_key(content):
            return None
        old = Version(before[path].mode, content)
    if path in now:
        if (content := snapshot.content_of(kept.root, path)) is None or holds_private_key(content):
            return None
        new = Version(now[path].st_mode, content)
    return patch(path, old, new)


def _listing(scope: WriteScope) -> tree.Listing:
    def counts(path: str) -> bool:
        is_git = path.rpartition("/")[2] == ".git"
        return not (
            is_git or tree.is_cache(path) or (scope.scratch.matches(path) and not scope.forbids(path))
        )

    found = tree.walk(scope.root, counts)
    return {path: status for path, status in found.items() if not stat.S_ISDIR(status.st_mode)}
