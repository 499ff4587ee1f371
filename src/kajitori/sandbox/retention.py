"""This module deletes copies: those of one run on request, and those that are past their time."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from kajitori.core import paths
from kajitori.core.errors import KajitoriError
from kajitori.core.saving import save
from kajitori.sandbox import copies, locking
from kajitori.sandbox.undo import SET_ASIDE

KEPT_DAYS = 30
_DAY = 24 * 3600


def drop_record(key: str) -> None:
    """Deletes what `remember` has recorded, and leaves what the run of that id needs to be undone."""
    owner = copies.owners_folder(key)
    for root in copies.roots_of(owner):
        _drop(owner, root, changes=False)
    for file in owner.glob("*.sqlite"):  # a record in the earlier format
        file.unlink(missing_ok=True)


def enrol(key: str, root: Path) -> str:
    """Returns the owner for a key. From now on its copies of this folder can be found, to be undone or forgotten."""
    if (link := copies.link_of(copies.owners_folder(key, create=True), root)).exists():
        link.touch()
    else:
        save(link, os.fsencode(root))
    _expire()
    return link.parent.name


def forget(key: str) -> None:
    """Deletes every copy of a workspace's files that was kept for a run's id or a key of `remember`, if any.

    The run can then no longer be undone. Calling it again finishes one that was interrupted.
    """
    owner = copies.owners_folder(key)
    for root in copies.roots_of(owner):
        _drop(owner, root)
    with locking.explained(owner), contextlib.suppress(FileNotFoundError):
        shutil.rmtree(owner)


def _expire() -> None:
    """Deletes old copies, once a day at most. What `remember` has recorded stays until it is forgotten."""
    base = paths.home() / "workspaces"
    if _age(mark := base / "folders" / "expired") < _DAY:
        return
    mark.touch()
    for aside in base.glob(f"*/*/{SET_ASIDE}/*"):
        if _age(aside) > KEPT_DAYS * _DAY:
            shutil.rmtree(aside, ignore_errors=True)
    for owner in filter(Path.is_dir, (base / "runs").iterdir()):
        with contextlib.suppress(KajitoriError, OSError):  # it is tried again, and must not stop other work
            roots = copies.roots_of(owner)
            if roots and all(_age(copies.link_of(owner, root)) > KEPT_DAYS * _DAY for root in roots):
                for root in roots:
                    if not _drop(owner, root, record=False):
                        copies.link_of(owner, root).unlink()
                shutil.rmtree(owner / SET_ASIDE, ignore_errors=True)
                owner.rmdir()


def _drop(owner: Path, root: Path, *, changes: bool = True, record: bool = True) -> bool:
    """Returns whether it still has a record. It never waits for the lock, which the caller's own loop may have."""
    if not (file := copies.folder_of(root, create=False) / copies.FILE).exists():
        return False
    with locking.explained(root), locking.if_free(root) as is_ours:
        if is_ours:
            locking.recover(root)
        with copies.Copies(root) as kept:
            kept.drop(owner.name, changes=changes, record=record)
            is_empty, has_record = kept.is_empty(), kept.has_record(owner.name)
        if is_ours and is_empty:
            file.unlink()
    return has_record


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return float("inf")
