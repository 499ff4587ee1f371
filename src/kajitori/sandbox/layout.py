"""This module turns a scope into mounts: which paths of the folder a command may write, only read, or not see."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kajitori.core.errors import UsageError
from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import tree
from kajitori.sandbox.paths import holds_private_key, is_secret_name
from kajitori.sandbox.patterns import Patterns, split_at_glob
from kajitori.sandbox.scope import WriteScope
from kajitori.sandbox.snapshot import content_of

MAX_MOUNTS = 2_000
# Each mount slows the start. Past these, a path that is out of scope is copied, checked and put back instead.
_SPARE_MOUNTS = 100
_TOO_LARGE_TO_COPY = 1_000_000
_KEY_BYTES = range(100, 16_000)

Access = Literal["write", "read", "none"]


@dataclass(frozen=True, slots=True)
class Layout:
    """`mounts` maps paths from the root, which is "", to what holds for them and for all below."""

    mounts: dict[str, Access]

    def access(self, path: str) -> Access:
        while path not in self.mounts:
            path = tree.parent_of(path)
        return self.mounts[path]

    def read_only(self) -> Layout:
        return Layout({path: "read" if to == "write" else to for path, to in self.mounts.items()})

    def ways_in(self) -> set[str]:
        """Returns the folders that lead to something writable."""
        return {
            up for path, access in self.mounts.items() if access == "write" for up in tree.ancestors(path)
        }


def survey(scope: WriteScope, withheld: Patterns) -> tree.Listing:
    """Returns what `plan` must know of. Folders of packages are large, so they are entered only for a reason."""

    def enters(path: str) -> bool:
        if path.rpartition("/")[2] == ".git" or withheld.matches(path):
            return False
        packages = tree.dependency_folder(path)
        return not packages or withheld.may_hold(path) or not _is_frozen(scope, packages)

    closed: list[str] = []
    listing = tree.walk(scope.root, enters, closed, with_own=True)
    for path in filter(None, closed):  # what cannot be listed cannot be searched for secrets either
        listing[path] = os.stat_result((stat.S_IFDIR, *listing[path][1:]))
    return listing


def plan(scope: WriteScope, withheld: Patterns, listing: tree.Listing) -> Layout:
    bases = _bases(scope, listing)
    hidden = _hidden(scope.root, withheld, listing)
    layout = Layout({"": "write" if "" in bases else "read"})
    links = Counter(s.st_ino for path, s in listing.items() if _is_shared(s) and scope.admits(path))
    spare = _SPARE_MOUNTS
    for path, status in sorted(listing.items(), key=lambda item: not stat.S_ISDIR(item[1].st_mode)):
        around = layout.access(tree.parent_of(path))
        is_folder = stat.S_ISDIR(status.st_mode)
        if around == "none" or stat.S_ISLNK(status.st_mode):
            continue
        if path in hidden:
            layout.mounts[path] = "none"
        elif around == "read":
            if path in bases:
                layout.mounts[path] = "write"
        elif scope.forbids(path) or (is_folder and _is_frozen(scope, path)):
            layout.mounts[path] = "read"
        elif scope.admits(path) or (is_folder and scope.may_hold(path)):
            if (
                _is_shared(status)
                and links[status.st_ino] < status.st_nlink
                and not tree.dependency_folder(path)
            ):
                layout.mounts[path] = "read"  # a write would also change its twin, which is out of scope
        elif spare > 0 or status.st_size > _TOO_LARGE_TO_COPY:
            layout.mounts[path] = "read"
            spare -= 1
    return _pinned(layout, scope.root)


def with_read_only(layout: Layout, root: Path, files: Collection[str]) -> tuple[Layout, list[str]]:
    """Returns the layout with the files read-only, and the paths that have become so.
    Where the files are many, their folders stand for them."""
    paths = {path for path in files if layout.access(path) == "write"}
    if sum("/" not in path for path in paths) > MAX_MOUNTS // 2:
        return layout.read_only(), ["."]
    while (crowds := Counter(filter(None, map(tree.parent_of, paths)))).total() > _SPARE_MOUNTS:
        most = max(crowds.values())
        folders = {folder for folder, count in crowds.items() if count * 2 > most}
        paths = {next((up for up in tree.ancestors(path) if up in folders), path) for path in paths}
    mounts: dict[str, Access] = {
        path: "read" if access == "write" and not paths.isdisjoint(tree.ancestors(path)) else access
        for path, access in layout.mounts.items()
    }
    return _pinned(Layout(mounts | dict.fromkeys(paths, "read")), root), sorted(paths)


def _pinned(layout: Layout, root: Path) -> Layout:
    """Mounts the folders above the mounts, since a plain folder could be renamed and would take its mounts along."""
    for path in list(layout.mounts):
        for folder in tree.ancestors(path):
            if layout.access(folder) == "write":
                layout.mounts[folder] = "write"
    if len(layout.mounts) > MAX_MOUNTS:
        raise UsageError(
            f"The sandbox would have to guard over {MAX_MOUNTS:,} separate paths in {root}. "
            "Name whole folders as withheld or protected, or allow fewer paths."
        )
    return layout


def drop_stale_bytecode(scope: WriteScope, listing: tree.Listing) -> None:
    """Removes bytecode that may be out of date. Python trusts a `.pyc` whose source has the same size and the same
    second as when it was compiled."""
    for path, status in list(listing.items()):
        source = _source_of(path)
        if source in listing and 0 <= listing[source].st_mtime - status.st_mtime < 1 and scope.admits(source):
            with contextlib.suppress(OSError):
                tree.remove(scope.root, path)
                del listing[path]


def _source_of(path: str) -> str:
    folder, found, name = path.rpartition("__pycache__/")
    return f"{folder}{name.partition('.')[0]}.py" if found and name.endswith(".pyc") else ""


def _bases(scope: WriteScope, listing: tree.Listing) -> set[str]:
    """Returns the deepest existing folder of each entry. Editors replace a file, and builds their output folder."""
    bases = set()
    for patterns in (scope.allowed, scope.scratch):
        for entry in patterns.entries:
            fixed, rest = split_at_glob(entry)
            stays = rest or (entry.endswith("/") and patterns is scope.allowed)
            base = "/".join(fixed if stays else fixed[:-1])
            while base and not (base in listing and stat.S_ISDIR(listing[base].st_mode)):
                base = tree.parent_of(base)
            if not scope.forbids(base) and not scope.forbids("/".join(fixed)):
                bases.add(base)
    return bases


def _is_frozen(scope: WriteScope, folder: str) -> bool:
    """Returns whether a folder of packages is kept read-only. Installed packages are often hard links into a cache
    that other projects share, and checks trust them."""
    return tree.dependency_folder(folder) == folder and not (
        scope.allowed.names(folder) or scope.scratch.names(folder) or scope.scratch.matches(folder)
    )


def _hidden(root: Path, withheld: Patterns, listing: tree.Listing) -> set[str]:
    hidden = tree.journals_in(root)
    own = OwnFiles()
    for path, status in listing.items():
        is_folder = stat.S_ISDIR(status.st_mode)
        if (
            withheld.matches(path)
            or status.st_mode == stat.S_IFDIR
            or own.holds(os.path.join(root, path), status)
        ):
            hidden.add(path)
        elif not (is_folder or stat.S_ISREG(status.st_mode)):
            hidden.add(path)  # a socket or a pipe leads to a program outside
        elif tree.dependency_folder(path):
            continue  # packages are full of certificates and sample keys
        elif is_secret_name(path.rpartition("/")[2]):
            if not (path == ".env" and ".env/pyvenv.cfg" in listing):
                hidden.add(path)
        elif not is_folder and status.st_size in _KEY_BYTES and _is_key(root, path, status.st_ctime_ns):
            hidden.add(path)
    twins = {listing[path].st_ino for path in hidden if path in listing and _is_shared(listing[path])}
    return hidden | {
        path
        for path, status in listing.items()
        if status.st_ino in twins or (path.endswith(".pyc") and _source_of(path) in hidden)
    }


@functools.lru_cache(maxsize=200_000)
def _is_key(root: Path, path: str, changed: int) -> bool:
    return holds_private_key(content_of(root, path) or b"")


def _is_shared(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 1
