"""This module gives a command a shadow of each folder in which kajitori's own files are beside the user's.

A mount can hide only a name that exists, and a write-ahead log or a key may be made at any moment, by us or by the
command. The shadow has hard links to the user's files and mounts of their folders. Afterwards, the names that the
command added, replaced or removed there are carried over to the real folder, unless they are ours.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
from pathlib import Path

from kajitori.core.own_files import SHARED_FOLDERS, OwnFiles
from kajitori.core.saving import save
from kajitori.sandbox.layout import Layout

_MANIFEST = "stand-ins.json"
# A new link changes a file's stamp, and a snapshot knows a large file by its stamp alone.
_TOO_LARGE_TO_LINK = 1_000_000
_MOUNTED = 0  # in place of an inode


def prepare(record: Path, root: Path, layout: Layout) -> tuple[Layout, dict[str, Path]]:
    """Returns the layout with the mounts that the shadows need, and each shadow by its folder's path from the root."""
    own, mounts = OwnFiles(), dict(layout.mounts)
    shadows: dict[str, Path] = {}
    inodes: dict[str, dict[str, int]] = {}
    for real in _shared(own):
        if not (real.is_relative_to(root) and real.is_dir() and Path(os.path.realpath(real)) == real):
            continue
        folder = "/".join(real.relative_to(root).parts)
        if layout.access(folder) == "none":
            continue
        mounts[folder] = layout.access(folder)
        shadow = shadows[folder] = record / f"stand-in-{len(shadows)}"
        shadow.mkdir()
        inodes[folder] = {}
        for name in os.listdir(real):
            path = f"{folder}/{name}".lstrip("/")
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(real / name)
                access = "none" if own.holds(real / name, status) else layout.access(path)
                is_link = stat.S_ISLNK(status.st_mode)
                is_plain = access == "write" and path not in mounts and status.st_size <= _TOO_LARGE_TO_LINK
                if (is_link or is_plain) and access != "none" and _linked(real / name, shadow / name):
                    inodes[folder][name] = status.st_ino
                elif not is_link:
                    (shadow / name).mkdir() if stat.S_ISDIR(status.st_mode) else (shadow / name).touch()
                    mounts[path], inodes[folder][name] = access, _MOUNTED
        for path in layout.mounts:  # what has gone since the layout was made has nothing to be mounted on
            above, _, name = path.rpartition("/")
            if name and above == folder and name not in inodes[folder]:
                del mounts[path]
    if inodes:
        save(record / _MANIFEST, json.dumps(inodes).encode())
    return Layout(mounts), shadows


def carry_over(record: Path, root: Path, *, late: bool) -> list[str]:
    """Returns the paths whose changes were dropped. `late` is after a crash, when the user may have worked on."""
    if not (manifest := record / _MANIFEST).exists():
        return []
    own, dropped = OwnFiles(), []
    for number, (folder, inodes) in enumerate(json.loads(manifest.read_bytes()).items()):
        shadow = record / f"stand-in-{number}"
        shadow.chmod(stat.S_IRWXU)
        for name in sorted({*inodes, *os.listdir(shadow)}):
            made, real, before = shadow / name, root / folder / name, inodes.get(name)
            if before == _MOUNTED or (now := _inode(made)) == before:
                continue
            try:
                is_kept = _inode(real) == before and not _plants_ours(own, made, real)
                if is_kept and late and before:
                    is_kept = now is not None and os.lstat(real).st_mtime <= os.lstat(made).st_ctime
                if is_kept and before and (now is None or stat.S_ISDIR(os.lstat(made).st_mode)):
                    real.unlink()
                if is_kept and now:
                    made.replace(real)
            except OSError:
                is_kept = False
            if not is_kept:
                dropped.append(f"{folder}/{name}".lstrip("/"))
    manifest.unlink()
    return dropped


def _shared(own: OwnFiles) -> list[Path]:
    return [home / name for home in own.homes for name in SHARED_FOLDERS]


def _plants_ours(own: OwnFiles, made: Path, real: Path) -> bool:
    """Returns whether moving it there would put something under a name of ours, or send our files elsewhere."""
    if own.names(real):
        return True
    if str(real).casefold() not in (str(folder).casefold() for folder in _shared(own)):
        return False
    if made.is_symlink() or not made.is_dir():
        return True
    return any(_plants_ours(own, made / name, real / name) for name in os.listdir(made))


def _linked(file: Path, link: Path) -> bool:
    """Makes a hard link, or returns False for a folder, another user's file, or a file system with no hard links."""
    try:
        os.link(file, link, follow_symlinks=False)
    except OSError:
        return False
    return True


def _inode(path: Path) -> int | None:
    try:
        return os.lstat(path).st_ino
    except FileNotFoundError:
        return None
