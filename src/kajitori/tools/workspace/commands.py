"""This module tells which files a command makes the model read again, which it changed and which it printed."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kajitori.sandbox import tree
from kajitori.sandbox.copies import Copies, Step
from kajitori.sandbox.paths import is_secret_path
from kajitori.sandbox.scope import WriteScope
from kajitori.sandbox.shell import Prediction
from kajitori.sandbox.snapshot import State
from kajitori.tools import file_versions
from kajitori.tools.file_versions import FileAccess
from kajitori.tools.workspace.operands import operands_of, reach_of
from kajitori.tools.workspace.seen import Seen, shown_in
from kajitori.tools.workspace.writes import MAX_FILE_BYTES

_READ_BYTES = 2 * MAX_FILE_BYTES
_READ_FILES = 200


def predict(scope: WriteScope, command: str, seen: Seen | None) -> Prediction:
    """Predicts what a command writes, once the folder has been copied.
    A file that was read again in part is held only from being replaced."""
    reach = reach_of(command, scope)
    if reach == [] or not (seen and seen.views):
        return Prediction(reach=reach)
    with Copies(scope.root) as kept:
        states = kept.latest()
    stale: set[str] = set()
    behind: set[str] = set()
    prefix = os.path.join(scope.root, "")
    for path, state in states.items():
        view = seen.view(prefix + path.replace("/", os.sep))
        if not (view and state.digest and stat.S_ISREG(state.mode)):
            continue
        if (is_stale := view.version != _version(state)) or view.is_behind:
            for file, content in _contents(scope.root, [path]):
                if not seen.was_quoted(file, content, tree.changed_at(file.stat())):
                    (stale if is_stale else behind).add(path)
    replaced = behind and behind & operands_of(command, scope).replaced
    return Prediction(stale | replaced, reach, stale | behind)


def changes_by(scope: WriteScope, command: str, steps: list[Step], seen: Seen) -> list[FileAccess]:
    """Returns the changes to journal. A change that the command does not spell out may be a formatter's or the
    user's, so its result is not known."""
    operands, found = operands_of(command, scope), []
    known = {view.version for view in seen.views.values() if view.is_whole}
    for path, old, new in steps:
        if new and not (new.digest and stat.S_ISREG(new.mode)):
            continue
        change = FileAccess(file=file_versions.name_of(scope.root / path), version=_version(new))
        if new and (path in operands.replaced or (not old and change["version"] in known)):
            found.append(change)
        elif path in operands.amended or seen.knows(change["file"]):
            change["was"], change["known"] = (
                _version(old),
                path in operands.amended or _version(old) == _version(new),
            )
            found.append(change)
    return found


def reads_by(scope: WriteScope, command: str, output: str) -> list[FileAccess]:
    paths = sorted(path for path in operands_of(command, scope).named if not is_secret_path(path))
    return list(shown_in(output, _contents(scope.root, paths[:_READ_FILES])))


def is_lost(step: Step) -> bool:
    return step.old is not None and stat.S_ISREG(step.old.mode) and not step.old.digest


def _contents(root: Path, paths: Iterable[str]) -> Iterator[tuple[Path, bytes]]:
    room = _READ_BYTES
    for path in paths:
        with contextlib.suppress(OSError):
            content = tree.read(root, path, min(room, MAX_FILE_BYTES))
            room -= len(content)
            yield root / path, content


def _version(state: State | None) -> str | None:
    return state and (state.digest or b"").hex()
