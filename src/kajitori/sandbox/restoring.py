"""This module restores paths of a folder from their copies, and logs such steps so that a crash loses none."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import snapshot, tree
from kajitori.sandbox.copies import Copies, Step
from kajitori.sandbox.snapshot import State


def put(copies: Copies, steps: Sequence[Step], *, checked: bool = False) -> dict[str, str]:
    """Returns why, for each path that stays as it is. If `checked`, so does one that has left its `old` state."""
    root, failed = copies.root, {}
    modes: dict[str, int] = {}  # of the folders, which are open to us until the end
    ordered = sorted(steps, key=lambda step: step.path)

    @contextlib.contextmanager
    def trying(path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failed[path] = error.strerror or str(error)

    for folder in sorted({folder for step in ordered for folder in tree.ancestors(step.path)}):
        if (mode := unlock(root, folder)) is not None:
            modes[folder] = mode
    for path, old, new in reversed(ordered):
        if old and (new is None or old.is_folder != new.is_folder):
            with trying(path):
                if checked:
                    require(root, path, old)
                tree.remove(root, path)
                modes.pop(path, None)
    for path, old, new in ordered:
        if new is None or path in failed:
            continue
        with trying(path):
            if new.is_folder:
                _make_folder(root, path)
                _set_folder_mode(root, path, new.mode | stat.S_IRWXU)
                modes[path] = new.mode
            else:
                expected = None if old is None or old.is_folder else old
                check = functools.partial(require, root, path, expected) if checked else None
                tree.replace(root, path, copies.pieces(new.digest), new.mode, check)
    for path in sorted(modes, reverse=True):
        with trying(path):
            _set_folder_mode(root, path, modes[path])
    return failed


def require(root: Path, path: str, state: State | None) -> None:
    """Raises `OSError` if the path is no longer as it was when that state was taken."""
    status = tree.status_of(root, path)
    if state and state.is_folder and status and stat.S_ISDIR(status.st_mode):
        return
    if snapshot.is_current(state, status) if status else state is None:
        return
    # Replacing a hard link's twin moves the change time, and nothing else.
    if not (status and snapshot.is_same(state, snapshot.hashed(root, path, status, OwnFiles()))):
        raise OSError(errno.EBUSY, "another program has just changed it")


def look(root: Path, path: str, own: OwnFiles) -> tuple[State, os.stat_result] | tuple[None, None]:
    """Returns a path as it is. One below a file or a link does not exist."""
    try:
        status = tree.status_of(root, path)
    except OSError as error:
        if error.errno not in (errno.ENOTDIR, errno.ELOOP):
            raise
        status = None
    return (snapshot.hashed(root, path, status, own), status) if status else (None, None)


def confirm(copies: Copies, failed: dict[str, str] | None = None) -> None:
    """Notes which of the planned steps were taken. Without `failed`, as after a crash, the folder tells."""
    if not (planned := copies.planned()):
        return
    own = OwnFiles()
    with copies.transaction():
        for number, _, (path, old, new) in planned:
            taken: bool | None = True
            if failed is None or path in failed:
                try:
                    now = look(copies.root, path, own)[0]
                    taken = (
                        True if snapshot.is_same(now, new) else False if snapshot.is_same(now, old) else None
                    )
                except OSError:
                    taken = None
                if failed is not None:
                    taken = bool(taken)
            copies.confirm(number, taken)
    if failed is None:
        for folder in {tree.parent_of(each.step.path) for each in planned}:
            tree.remove_unfinished(copies.root, folder)


def unlock(root: Path, folder: str) -> int | None:
    """Gives the owner every right to a folder. Returns the mode that it had, if that has changed."""
    with contextlib.suppress(OSError):
        status = tree.status_of(root, folder) if folder else os.stat(root)
        if status and stat.S_ISDIR(mode := status.st_mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            _set_folder_mode(root, folder, mode | stat.S_IRWXU)
            return mode if os.lstat(root / folder).st_mode != mode else None
    return None


def _make_folder(root: Path, path: str) -> None:
    with tree.beside(root, path, create=True) as (name, folder), contextlib.suppress(FileExistsError):
        os.mkdir(name, stat.S_IRWXU, dir_fd=folder)


def _set_folder_mode(root: Path, path: str, mode: int) -> None:
    with tree.beside(root, path or ".") as (name, folder):
        if not stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "it is not a folder")
        os.chmod(name, stat.S_IMODE(mode), dir_fd=folder)
