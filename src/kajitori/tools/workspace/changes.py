"""What a run changed in its folder, against a record made when it began."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kajitori.core.errors import UsageError
from kajitori.sandbox import snapshot, tree
from kajitori.sandbox.diffs import Version, patch
from kajitori.sandbox.paths import holds_private_key, is_secret_name, printable
from kajitori.sandbox.scope import WriteScope
from kajitori.sandbox.shell import state_folder

MAX_DIFF_CHARACTERS = 50_000_000


@dataclass(frozen=True, slots=True)
class Change:
    """A file that was added, modified or deleted."""

    path: str
    kind: Literal["added", "modified", "deleted"]


@dataclass(frozen=True, slots=True)
class Changes:
    """What has changed in a folder since it was remembered.

    `files` are in scope and not scratch. `diff` has them all but `left_out`: secrets, installed packages
    and very large files. `outside` changed too, by anyone's hand, and is not in scope."""

    files: list[Change]
    outside: list[str]
    diff: str
    left_out: list[str] = field(default_factory=list)


def forget(key: str) -> None:
    """Delete what `Workspace.remember` recorded under the key, if anything."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(_folder(key, create=False))


def record(scope: WriteScope, key: str) -> None:
    def depth(path: str) -> snapshot.Depth:
        if tree.dependency_folder(path):
            return "stamp"
        return "content" if scope.admits(path) and not _is_secret(path) else "digest"

    if not (file := _file(scope, key, create=True)).exists():
        snapshot.take(file, scope.root, _listing(scope), depth)


def compare(scope: WriteScope, key: str) -> Changes:
    if not (file := _file(scope, key, create=False)).exists():
        raise UsageError(
            f"There is no record of {scope.root} under {key!r}. Call remember() before the work."
        )
    files, outside, patches, left_out = [], [], [], []
    room = MAX_DIFF_CHARACTERS
    now = _listing(scope)
    with contextlib.closing(snapshot.Snapshot(file, scope.root)) as before:
        for path in before.changed(now):
            if not scope.admits(path):
                outside.append(printable(path))
            elif not scope.scratch.matches(path):
                kind: Literal["added", "modified", "deleted"]
                kind = "added" if path not in before.states else "modified" if path in now else "deleted"
                files.append(Change(printable(path), kind))
                if room <= 0 or (text := _patch(scope.root, path, before, now)) is None:
                    left_out.append(printable(path))
                else:
                    patches.append(text)
                    room -= len(text)
    return Changes(files, outside, "".join(patches), left_out)


def _patch(root: Path, path: str, before: snapshot.Snapshot, now: tree.Listing) -> str | None:
    if tree.dependency_folder(path) or _is_secret(path):
        return None
    old = new = None
    if path in before.states:
        if (content := before.content(path)) is None or holds_private_key(content):
            return None
        old = Version(before.states[path].mode, content)
    if path in now:
        if (content := snapshot.content_of(root, path)) is None or holds_private_key(content):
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


def _is_secret(path: str) -> bool:
    return any(map(is_secret_name, path.split("/")))


def _folder(key: str, *, create: bool) -> Path:
    return state_folder("runs", key.encode("utf-8", "surrogatepass"), create=create)


def _file(scope: WriteScope, key: str, *, create: bool) -> Path:
    return _folder(key, create=create) / f"{hashlib.sha256(os.fsencode(scope.root)).hexdigest()[:16]}.sqlite"
