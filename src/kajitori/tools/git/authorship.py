"""This module tells an agent's work from what the user has left uncommitted, before the run or during it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kajitori.core import threads
from kajitori.core.events import Event, EventKind
from kajitori.core.own_files import OwnFiles
from kajitori.durable.keys import is_inside
from kajitori.durable.scope import enclosing_scope
from kajitori.journal.journal import current_journal
from kajitori.sandbox import copies, restoring, snapshot, tree
from kajitori.sandbox.locking import explained

_WRITER = "edit_file"
_ACCOUNTED_FOR = (_WRITER, "write_file", "shell", "git_commit", "git_push", "open_pull_request")
_KINDS: tuple[EventKind, ...] = (
    *("tool.started", "step.started", "child.started"),
    *("tool.finished", "step.finished", "step.failed", "child.finished", "run.paused"),
)


async def not_the_agents(folder: Path, files: Iterable[Path]) -> dict[Path, str]:
    """Returns the files that no workspace and no other tool of the run has written, each with why. The newest come
    first.

    A run with no workspace has none: all that it can be meant to commit is somebody else's work.
    """
    if (scope := enclosing_scope()) is None:
        return {}
    journal, log = current_journal(), scope.execution.log
    top = await journal.row(log.run_id)
    while top.parent:
        top = await journal.row(top.parent)
    family = [top, *await journal.descendants(top.id)]
    owners = [copies.owners_folder(row.id) for row in family]
    roots = {root for owner in owners for root in copies.roots_of(owner)}
    tools = [tool["name"] for event in log.events if event.kind == "epoch" for tool in event.data["tools"]]
    if not roots and _WRITER not in tools:
        return {}
    spans: list[tuple[float, float]] = []
    for row in family:
        spans += _at_work(log.events if row.id == log.run_id else await journal.events(row.id, only=_KINDS))
    times = await threads.in_thread(_unclaimed, {folder, *roots}, owners, files, spans)
    return {
        file: "the user's own change" if times[file] < top.created else "not changed by this run's tools"
        for file in sorted(times, key=lambda file: -times[file])
    }


def _at_work(events: Sequence[Event]) -> Iterator[tuple[float, float]]:
    """Yields when a tool or a step that keeps no record of its writes was running, and not waiting for others."""
    began: dict[str, float | None] = {}
    for event in events:
        if event.kind in ("tool.started", "step.started"):
            if event.data.get("effect", "read") != "read" and event.data.get("name") not in _ACCOUNTED_FOR:
                began[event.step] = began.get(event.step) or event.time
        elif event.kind == "run.paused":
            yield from ((start, event.time) for start in began.values() if start)
            began.clear()
        elif event.kind in ("child.started", "child.finished"):
            for key in [key for key in began if is_inside(event.step, key)]:
                if event.kind == "child.started" and (start := began[key]):
                    yield start, event.time
                began[key] = None if event.kind == "child.started" else event.time
        elif event.kind in _KINDS and (start := began.pop(event.step, None)):
            yield start, event.time
    yield from ((start, math.inf) for start in began.values() if start)


def _unclaimed(
    roots: set[Path], owners: list[Path], files: Iterable[Path], spans: list[tuple[float, float]]
) -> dict[Path, float]:
    """Returns the files that nothing of the run has claimed, with the time of each one's last change."""
    times = {
        file: time
        for file, time in ((file, _changed_at(file)) for file in files)
        if not any(start - snapshot.CLOCK_TICK <= time <= end for start, end in spans)
    }
    own = OwnFiles()
    for root in roots:
        if times and (copies.folder_of(root, create=False) / copies.FILE).exists():
            with explained(root), copies.Copies(root) as kept:
                for each in kept.standing(owner.name for owner in owners):
                    times.pop(root / each.step.path, None)
                for path, left in kept.as_runs_left().items():
                    if root / path in times:
                        now = restoring.look(root, path, own)[0]
                        if (now and now.digest) == (left and left.digest):
                            del times[root / path]
    return times


def _changed_at(file: Path) -> float:
    try:
        return tree.changed_at(file.lstat())
    except OSError:
        return 0.0
