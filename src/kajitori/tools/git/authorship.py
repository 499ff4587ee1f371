"""Tells an agent's work from what the user had left uncommitted before the run began."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from kajitori.core import threads
from kajitori.core.own_files import OwnFiles
from kajitori.journal.scope import enclosing_scope
from kajitori.journal.store import Store
from kajitori.sandbox import copies, restoring
from kajitori.sandbox.turns import explained

_WRITER = "edit_file"


async def users_own(folder: Path, files: Iterable[Path]) -> set[Path]:
    """Those that are older than the run, and that no workspace has left as they are.

    A run with no workspace has none: all that it can be meant to commit is somebody else's work.
    """
    if (scope := enclosing_scope()) is None:
        return set()
    store, log = Store(), scope.execution.log
    top = await store.row(log.run_id)
    while top.parent:
        top = await store.row(top.parent)
    family = [top, *await store.descendants(top.id)]
    roots = {root for row in family for root in copies.roots_of(copies.owners_folder(row.id))}
    tools = [tool["name"] for event in log.events if event.kind == "epoch" for tool in event.data["tools"]]
    if not roots and _WRITER not in tools:
        return set()
    return await threads.in_thread(_unclaimed, {folder, *roots}, files, top.created)


def _unclaimed(roots: set[Path], files: Iterable[Path], began: float) -> set[Path]:
    older = {file for file in files if not _is_written_since(file, began)}
    own = OwnFiles()
    for root in roots:
        if older and (copies.folder_of(root, create=False) / copies.FILE).exists():
            with explained(root), copies.Copies(root) as kept:
                for path, left in kept.as_runs_left().items():
                    if root / path in older:
                        now = restoring.look(root, path, own)[0]
                        if (now and now.digest) == (left and left.digest):
                            older.remove(root / path)
    return older


def _is_written_since(file: Path, moment: float) -> bool:
    try:
        return file.lstat().st_mtime >= moment
    except OSError:
        return False
