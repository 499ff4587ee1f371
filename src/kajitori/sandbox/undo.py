"""This module accounts for what a command changed: puts back what was out of scope, and logs the rest for its run to be
undone.

All that this needs is on disk before the command starts.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sqlite3
import stat
import time
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kajitori.core.own_files import OwnFiles
from kajitori.sandbox import restoring, snapshot, tree
from kajitori.sandbox.copies import NOBODY, Copies, Step, folder_of
from kajitori.sandbox.layout import Layout
from kajitori.sandbox.paths import is_secret_path
from kajitori.sandbox.scope import WriteScope
from kajitori.sandbox.snapshot import State, States

ENDED = "ended"
"""A file in the record's folder, made at the moment when the command loses its kajitori."""
ALIVE = "alive"
"""Another, which is touched while the command runs. It tells when a machine or a container went down."""
SET_ASIDE = "undone"

_OWN_FILE = "before.sqlite"  # the earlier format, with the copies for one command
_DYING_SECONDS = 0.5
_KILL_SECONDS = 0.05
_LONG_COPY_SECONDS = 2.0
_GIT_OBJECTS = re.compile(r"(^|/)\.git/(.*/)?(objects|lfs)/")


class CopyLimits(NamedTuple):
    """`CopyLimits` says how many bytes of a folder are copied."""

    each: int
    total: int


@dataclass(frozen=True, slots=True)
class Settled:
    """`restored` and `failed` were out of scope. `steps` are the changes in scope, if they have an owner."""

    restored: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Watch:
    """A `_Watch` covers the paths that a command can write, less those in scope if nobody could have them undone."""

    scope: WriteScope
    layout: Layout
    in_scope: bool

    def covers(self, path: str) -> bool:
        return self.layout.access(path) == "write" and (self.in_scope or not self.scope.admits(path))

    def listing(self, closed: list[str] | None = None) -> tree.Listing:
        ways_in = self.layout.ways_in()
        found = tree.walk(
            self.scope.root, lambda path: path in ways_in or self.layout.access(path) == "write", closed
        )
        return {path: status for path, status in found.items() if self.covers(path)}

    def reopened(self) -> tuple[tree.Listing, list[str]]:
        """Lists the folder, unlocking any that a command has written in and then made unlistable."""
        while True:
            closed: list[str] = []
            now = self.listing(closed)
            ours = [path for path in closed if self.layout.access(path) == "write"]
            if not [path for path in ours if restoring.unlock(self.scope.root, path) is not None]:
                return now, closed


def prepare(scope: WriteScope, layout: Layout, owner: str, room: CopyLimits) -> list[str]:
    """Copies what the command can write. Returns the files that have no copy, and whose loss would matter."""
    watch = _Watch(scope, layout, owner != NOBODY)
    with Copies(scope.root) as copies:
        copies.begin()
        for _ in range(2):  # the user works on during a long first copy
            listing, known = watch.listing(), copies.latest()
            too_large, began = _too_large(scope, listing, room), time.monotonic()
            states = copies.refresh(
                known, listing, lambda path: _owner_of_copy(scope, path, owner), too_large
            )
            with copies.transaction():
                for path in filter(watch.covers, known.keys() - listing.keys()):
                    copies.set_latest(path, None)
            if time.monotonic() - began < _LONG_COPY_SECONDS:
                break
        bare = [path for path, state in states.items() if not state.digest and stat.S_ISREG(state.mode)]
        return _at_risk(copies, scope, owner, {path: listing[path] for path in bare})


def past_limits(scope: WriteScope, owner: str, room: CopyLimits) -> list[str]:
    """Returns the files that an unconfined command could lose for good. It copies nothing."""
    listing = _Watch(scope, Layout({"": "write"}), True).listing()
    if not (too_large := _too_large(scope, listing, room)):
        return []
    with Copies(scope.root) as copies:
        return _at_risk(copies, scope, owner, {path: listing[path] for path in too_large})


def arm(
    record: Path,
    scope: WriteScope,
    layout: Layout,
    owner: str,
    room: CopyLimits,
    timeout: float,
    reach: list[str] | None,
) -> None:
    """Takes what changes from now on to be the command's: in scope, only within a `reach` that is known."""
    (record / ALIVE).touch()
    notes = {
        "scope": [scope.allowed.entries, scope.scratch.entries, scope.protected.entries],
        "guarded": None if scope.instruction_files is None else sorted(scope.instruction_files),
        "mounts": layout.mounts,
        "owner": owner,
        "room": room,
        "reach": reach,
        "until": time.time() + timeout,
    }
    with Copies(scope.root) as copies:
        copies.note(notes)


def settle(record: Path, root: Path, *, late: bool = False) -> Settled:
    """Accounts for what the command changed, and then deletes the record. `late` is after a crash: what changed
    once the command was dead is the user's."""
    with Copies(root) as copies:
        if (record / _OWN_FILE).exists():
            _adopt(copies, record / _OWN_FILE)
        notes = copies.notes()
        settled = Settled()
        if notes and not late:
            root.mkdir(exist_ok=True)  # an unconfined command can remove even that
        if notes and root.is_dir():
            settled = _settle(copies, notes, record if late else None)
        elif notes is not None:
            with copies.transaction():
                copies.end()
    shutil.rmtree(record, ignore_errors=True)
    return settled


def _adopt(copies: Copies, file: Path) -> None:
    with copies.transaction():
        copies.end()
        states, _, notes = copies.adopt(file)
        for path, state in states.items():
            copies.set_latest(path, state)
        copies.begin()
        copies.note({**notes, "owner": NOBODY, "until": file.stat().st_mtime + notes["timeout"]})
    file.unlink()


def _settle(copies: Copies, notes: dict[str, Any], crashed: Path | None) -> Settled:
    root, owner = copies.root, notes["owner"]
    scope = WriteScope(root, *notes["scope"])
    if (guarded := notes.get("guarded")) is not None:
        scope = scope.without_instruction_files(guarded)
    watch = _Watch(scope, Layout(notes["mounts"]), owner != NOBODY)
    surely_until, until = _lifetime(crashed, notes["until"]) if crashed else (float("inf"), float("inf"))
    before = {path: state for path, state in copies.latest().items() if watch.covers(path)}
    now, closed = watch.reopened()
    inside, outside = [], []
    for path in before.keys() | now.keys():
        old, status = before.get(path), now.get(path)
        if (status and snapshot.is_current(old, status)) or any(path.startswith(f"{up}/") for up in closed):
            continue
        is_later = status is not None and status.st_ctime > until
        if scope.admits(path) or _is_way_to_scope(scope, path, old, status):
            if old or not is_later:
                inside.append(path)
        elif not is_later and (old or not _GIT_OBJECTS.search(f"{path}/")):  # else perhaps the user's commit
            outside.append(path)
    if notes.get("reach") == []:  # it writes nothing here
        outside = []
    restored, failed, aside = _put_back(copies, owner, before, now, outside)
    failed |= {folder for folder in closed if folder not in before}
    steps = []
    snapshot.outwait_tick(now[path] for path in inside if path in now)
    with copies.transaction():
        if _is_remembered(copies, owner):
            steps = _log(copies, scope, notes, before, now, inside, surely_until)
        copies.end()
    return Settled(restored, sorted(path for path in failed if not tree.is_cache(path)), steps, aside)


def _is_remembered(copies: Copies, owner: str) -> bool:
    """Returns whether the owner is still known. A run can be forgotten while its command is at work."""
    return owner != NOBODY and (copies.notes() or {}).get("owner") == owner


def _lifetime(record: Path, deadline: float) -> tuple[float, float]:
    """Returns until when a command that lost its kajitori surely ran, and until when it may have."""
    if (record / ENDED).exists():
        ended = (record / ENDED).stat().st_mtime
        return ended + _KILL_SECONDS, ended + _DYING_SECONDS
    alive = (record / ALIVE).stat().st_mtime if (record / ALIVE).exists() else deadline
    return alive + 2 * _DYING_SECONDS, deadline + _DYING_SECONDS


def _log(
    copies: Copies,
    scope: WriteScope,
    notes: dict[str, Any],
    before: States,
    now: tree.Listing,
    inside: list[str],
    surely_until: float,
) -> list[Step]:
    owner, steps = notes["owner"], []
    too_large = _too_large(scope, now, CopyLimits(*notes["room"])) if inside else set()
    reach = None if notes["reach"] is None else set(map(_folded, notes["reach"]))
    states = {}
    for path in sorted(inside):
        old, status = before.get(path), now.get(path)
        states[path] = new = status and (
            snapshot.unread(status) if path in too_large else copies.keep(path, status)
        )
        if snapshot.is_same(old, new) or (old and tree.is_cache(path)):
            continue
        if not _may_be_the_commands(path, status, reach):
            copies.log(owner, Step(path, old, new), kind="other")
            continue
        if new and status and status.st_ctime > surely_until and not new.is_folder:
            new = State(new.mode, "", None)  # the user may have had a hand in it, so it matches nothing
        steps.append(Step(path, old, new))
        copies.log(owner, steps[-1])
    for path, state in states.items():  # after the log, which holds on to the old contents
        copies.set_latest(path, state, _owner_of_copy(scope, path, owner))
    return steps


def _may_be_the_commands(path: str, status: os.stat_result | None, reach: set[str] | None) -> bool:
    if reach is None or (status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
        return True
    path = _folded(path)
    is_within = not reach.isdisjoint([*tree.ancestors(path), path])
    return is_within or any(each.startswith(f"{path}/") for each in reach)  # as by `mkdir -p`


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path.casefold())


def _put_back(
    copies: Copies, owner: str, before: States, now: tree.Listing, suspects: list[str]
) -> tuple[list[str], set[str], list[str]]:
    """Returns what was restored, what could not be, and the files that were set aside for it."""
    root = copies.root
    old = {path: before[path] for path in suspects if path in before}
    changed = snapshot.changed(root, old, {path: now[path] for path in suspects if path in now})
    aside = [p for p in changed if p in now and snapshot.has_content(now[p].st_mode) and not tree.is_cache(p)]
    _set_aside(root, owner, [path for path in aside if stat.S_ISREG(now[path].st_mode)])
    with contextlib.suppress(sqlite3.Error), copies.transaction():  # a full disk must not stop the undoing
        for path in aside if _is_remembered(copies, owner) else ():
            copies.log(owner, Step(path, copies.keep(path, now[path]), old.get(path)), kind="aside")
    steps = [
        Step(path, snapshot.unread(now[path]) if path in now else None, old.get(path)) for path in changed
    ]
    failed = set(restoring.put(copies, steps))
    parents = set(map(tree.parent_of, changed))
    restored = [p for p in changed if p not in parents and p not in failed and not tree.is_cache(p)]
    return restored, failed, [path for path in aside if path not in failed]


def _is_way_to_scope(scope: WriteScope, path: str, old: State | None, new: os.stat_result | None) -> bool:
    """Returns whether the path is a folder that leads to the scope. `docs/*.md` does not match `docs`, yet lets a
    command make that folder or remove it."""
    modes = ([old.mode] if old else []) + ([new.st_mode] if new else [])
    return len(modes) == 1 and stat.S_ISDIR(modes[0]) and scope.may_hold(path)


def _owner_of_copy(scope: WriteScope, path: str, owner: str) -> str:
    """Returns the owner. A secret or protected file has none: its copy lasts for one unconfined command."""
    if _GIT_OBJECTS.search(path):
        return owner
    return NOBODY if is_secret_path(path) or scope.forbids(path) else owner


def _is_disposable(scope: WriteScope, path: str) -> bool:
    is_scratch = scope.scratch.matches(path) and not scope.forbids(path)
    return is_scratch or tree.is_cache(path) or bool(tree.dependency_folder(path))


def _too_large(scope: WriteScope, listing: tree.Listing, room: CopyLimits) -> set[str]:
    """Returns the files that are not copied. Small files come first, and what can be built or installed again last.
    Git's objects never change."""
    sizes = {path: status.st_size for path, status in listing.items() if stat.S_ISREG(status.st_mode)}
    found = {path for path, size in sizes.items() if size > room.each and not _GIT_OBJECTS.search(path)}
    if (excess := sum(sizes.values()) - sum(sizes[path] for path in found) - room.total) > 0:
        for path in sorted(sizes.keys() - found, key=lambda p: (_is_disposable(scope, p), sizes[p], p))[::-1]:
            found.add(path)
            if (excess := excess - sizes[path]) <= 0:
                break
    return found


def _at_risk(copies: Copies, scope: WriteScope, owner: str, bare: tree.Listing) -> list[str]:
    """Returns the files whose loss would matter. One that the run made, untouched since, is undone without a copy."""
    if not (paths := sorted(path for path in bare if not _is_disposable(scope, path))):
        return []
    made = {each.step.path: each.step.new for each in copies.standing([owner])}
    return [path for path in paths if not snapshot.is_current(made.get(path), bare[path])]


def _set_aside(root: Path, owner: str, paths: list[str]) -> None:
    """Keeps files that are about to be put back.
    The user may have saved one of these while the command ran, and nothing can tell who wrote it."""
    home = folder_of(root) if owner == NOBODY else folder_of(root).parent.with_name("runs") / owner
    folder, own = home / SET_ASIDE / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}", OwnFiles()
    for path in paths:
        with contextlib.suppress(OSError):  # a full disk must not stop the undoing
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / path, "wb") as file:
                file.writelines(tree.pieces(root, path, own))
