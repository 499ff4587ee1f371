"""This module takes back what runs changed in their workspaces, and leaves what anybody else has changed."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal

from kajitori.core.errors import RunBusy, UsageError
from kajitori.core.own_files import OwnFiles
from kajitori.journal.journal import Journal
from kajitori.sandbox import copies, locking, restoring, retention, snapshot, tree
from kajitori.sandbox.copies import Copies, Kind, Logged, Step
from kajitori.sandbox.diffs import common_start
from kajitori.sandbox.paths import printable
from kajitori.sandbox.snapshot import State, is_same

Action = Literal["restored", "merged", "removed", "skipped", "aside"]

_TOOLS = ("write_file", "edit_file", "shell")
_ASIDE = "a version of it was set aside after a command; if that was yours, name the file with --path"


@dataclass(frozen=True, slots=True)
class UndoneFile:
    """An `UndoneFile` says what an undo does to one path. A `merged` file keeps the edits of others; a `skipped` one
    has a `reason`.

    An `aside` file was taken away after a command, and comes back only if `paths` names it."""

    folder: str
    path: str
    action: Action
    reason: str = ""


@dataclass(slots=True)
class _Plan:
    """`_Plan` holds where a path is, where it is to go, and the logged changes that this reverts."""

    path: str
    now: State | None
    target: State | None
    owner: str
    reverts: list[int] = field(default_factory=list)
    merged: bytes | None = None
    reason: str = ""
    obstacle: Literal["no copy", "set aside"] | None = None

    @property
    def moves(self) -> bool:
        return not is_same(self.now, self.target)

    def give_up(self, reason: str) -> None:
        self.target, self.reverts, self.reason = self.now, [], reason


async def undo(
    journal: Journal, run_id: str, paths: Sequence[str], *, dry_run: bool, force: bool, redo: bool
) -> list[UndoneFile]:
    if isinstance(paths, str):
        raise UsageError(f"paths is a list, such as [{paths!r}].")
    family = [await journal.row(run_id), *await journal.descendants(run_id)]
    owners = [copies.owners_folder(row.id) for row in family]
    for row in family:
        if await journal.is_owned(row.id):
            raise RunBusy(
                f"Run {row.id} is at work. Wait for it, or cancel it: kajitori runs cancel {run_id}"
            )
    roots = sorted({root for owner in owners for root in copies.roots_of(owner)})
    for row in () if roots else family:
        results = await journal.events(row.id, only=["tool.finished"])
        own = (each.data for each in results if each.kind == "tool.finished" and each.run_id == row.id)
        if any(result["name"] in _TOOLS and not result.get("is_error") for result in own):
            raise UsageError(
                f"There are no copies of what run {run_id} changed. They are kept for {retention.KEPT_DAYS} days, "
                "in the KAJITORI_HOME of the machine on which it worked."
            )
    for root in roots:
        if not root.is_dir():
            raise UsageError(
                f"Run {run_id} worked in {root}, which is gone. Put that folder back, or make it anew."
            )
    done: dict[Path, UndoneFile] = {}

    async def undo_all(force: bool) -> bool:
        has_moved = False
        for root in roots:
            async with locking.locked(root):
                plans = await locking.finish_in_thread(_undo_in, root, owners, paths, dry_run, force, redo)
            has_moved |= any(plan.reverts for plan in plans)
            for plan in plans:
                if (plan.moves or plan.reason) and not tree.is_cache(plan.path):
                    folder, path = printable(str(root)), printable(_shown(plan))
                    done[root / plan.path] = UndoneFile(folder, path, _action(plan), plan.reason)
        return has_moved

    # Where one workspace is inside another, a file's changes may alternate between the two.
    while not dry_run and any(up in roots for root in roots for up in root.parents) and await undo_all(False):
        pass
    await undo_all(force)
    return sorted(done.values(), key=lambda file: file.folder)


def _undo_in(
    root: Path, owners: list[Path], paths: Sequence[str], dry_run: bool, force: bool, redo: bool
) -> list[_Plan]:
    wanted = {Path(os.path.normpath(root / path)) for path in paths}

    def is_wanted(path: str) -> bool:
        return not wanted or not wanted.isdisjoint([root / path, *(root / path).parents])

    with Copies(root) as kept:
        by_path: dict[str, list[Logged]] = defaultdict(list)
        names = [owner.name for owner in owners]
        others = kept.standing(names, kind="other") if force and wanted and not redo else []
        for each in sorted([*kept.standing(names, kind="undo" if redo else "change"), *others]):
            if is_wanted(each.step.path):
                by_path[each.step.path].append(each)
        # Only by its own name: it may as well be the command's, which must not gain by an undo.
        aside = {each.step.path: each for each in ([] if redo else kept.standing(names, kind="aside"))}
        by_path |= {path: [each] for path, each in aside.items() if root / path in wanted}
        own = OwnFiles()
        plans = [_plan(kept, changes, force, own) for _, changes in sorted(by_path.items())]
        _spare_what_is_needed(root, plans, [each.step for changes in by_path.values() for each in changes])
        if not dry_run:
            for owner in owners:  # what is replaced now is kept for the whole time too
                with contextlib.suppress(FileNotFoundError):
                    os.utime(copies.link_of(owner, root))
            _carry_out(kept, plans, kind="change" if redo else "undo")
    waiting = filter(is_wanted, sorted(aside.keys() - by_path.keys()))
    return [
        *plans,
        *(
            _Plan(path, None, None, aside[path].owner, reason=_ASIDE, obstacle="set aside")
            for path in waiting
        ),
    ]


def _plan(kept: Copies, changes: list[Logged], force: bool, own: OwnFiles) -> _Plan:
    """Plans from the last change back, for as long as the file is as each left it or can be merged."""
    path = changes[0].step.path
    plan = _Plan(path, None, None, changes[0].owner)
    try:
        plan.now = plan.target = restoring.look(kept.root, path, own)[0]
    except OSError as error:
        plan.give_up(error.strerror or str(error))
        return plan
    for number, _, (_, old, new) in reversed(changes):
        if is_same(plan.target, new):
            plan.target, plan.merged = old, None
        elif not is_same(plan.target, old) and not _merge(kept, plan, old, new):
            if not force:
                plan.reason = "somebody else has changed it too"
                break
            plan.target, plan.merged = old, None
        plan.reverts.append(number)
    if plan.moves and (target := plan.target) and not target.is_folder and plan.merged is None:
        is_there = target.digest and plan.now and plan.now.digest == target.digest
        if not (is_there or kept.holds(target.digest)):
            plan.give_up("no copy of it was kept")
            plan.obstacle = "no copy"
    return plan


def _merge(kept: Copies, plan: _Plan, old: State | None, new: State | None) -> bool:
    """Takes one change out of the plan's target, which somebody else has changed too. False if that cannot be."""
    if not (now := plan.target) or not new:
        return bool(now and old and now.is_folder and old.is_folder)  # it has been made anew
    if stat.S_IFMT(now.mode) != stat.S_IFMT(new.mode):
        return False
    if not old:
        if is_as_made := now.is_folder or (new.digest is not None and now.digest == new.digest):
            plan.target, plan.merged = None, None
        return is_as_made
    mode = old.mode if now.mode == new.mode or stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode) else now.mode
    if now.is_folder or (old.digest and old.digest == new.digest):
        plan.target = now._replace(mode=mode)
    elif new.digest and now.digest == new.digest:
        plan.target, plan.merged = old._replace(mode=mode), None
    elif all(stat.S_ISREG(state.mode) for state in (now, old, new)):
        text = snapshot.content_of(kept.root, plan.path) if plan.merged is None else plan.merged
        if text is None or hashlib.sha256(text).digest() != now.digest:
            text = kept.content(now.digest)
        before, after = kept.content(old.digest), kept.content(new.digest)
        if text is None or before is None or after is None:
            return False
        if (merged := without_change(text, before, after)) is None:
            return False
        plan.target, plan.merged = State(mode, "", hashlib.sha256(merged).digest()), merged
    else:
        return False
    return True


def _spare_what_is_needed(root: Path, plans: list[_Plan], steps: list[Step]) -> None:
    """Spares a folder that holds something else, and a file with no copy that was only renamed."""
    stuck = {plan.path for plan in plans if plan.obstacle == "no copy"}
    lost = {step.old.stamp.rpartition(" ")[0] for step in steps if step.old and step.path in stuck}
    going: set[str] = set()
    for plan in reversed(plans):
        if not (plan.now and plan.moves):
            continue
        if not plan.now.is_folder:
            if plan.now.stamp.rpartition(" ")[0] in lost:
                plan.give_up("it is a renamed file of which no copy was kept")
        elif plan.target is None or not plan.target.is_folder:
            with contextlib.suppress(OSError):
                if any(f"{plan.path}/{name}" not in going for name in os.listdir(root / plan.path)):
                    plan.give_up("it is now a folder with other files in it" if plan.target else "")
        if plan.target is None:
            going.add(plan.path)


def _carry_out(kept: Copies, plans: list[_Plan], *, kind: Kind) -> None:
    """Carries out the plans. All that they replace is copied and logged first, so that this can be reverted too."""
    steps = []
    with kept.transaction():
        for plan in plans:
            if not plan.reverts:
                continue
            if plan.moves and plan.now and plan.now.digest and not kept.holds(plan.now.digest):
                status = tree.status_of(kept.root, plan.path)
                if not (
                    status and snapshot.is_current(plan.now, status) and kept.keep(plan.path, status).digest
                ):
                    plan.give_up("another program has just changed it")
                    continue
            if plan.moves and plan.merged is not None:
                kept.keep_content(plan.merged)
            step = Step(plan.path, plan.now, plan.target)
            if plan.moves:
                steps.append(step)
                kept.log(plan.owner, step, planned=True, kind=kind, reverts=plan.reverts)
            else:
                kept.pass_over(plan.reverts)
    failed = restoring.put(kept, steps, checked=True)
    restoring.confirm(kept, failed)
    for plan in plans:
        if plan.path in failed:
            plan.give_up(failed[plan.path])


def _action(plan: _Plan) -> Action:
    if plan.reason:
        return "aside" if plan.obstacle == "set aside" else "skipped"
    return "removed" if plan.target is None else "restored" if plan.merged is None else "merged"


def _shown(plan: _Plan) -> str:
    state = plan.target or plan.now
    return plan.path + "/" * bool(state and state.is_folder)


_MAX_COMPARED_LINES = 20_000  # difflib can take quadratic time
_Hunk = tuple[int, int, list[bytes]]


def without_change(now: bytes, old: bytes, new: bytes) -> bytes | None:
    """Returns `now` with the change from `old` to `new` taken back, or None if it differs in or beside those lines."""
    if any(b"\0" in content for content in (now, old, new)):
        return None
    base = new.splitlines(keepends=True)
    back, later = (_hunks(base, content.splitlines(keepends=True)) for content in (old, now))
    done = {(start, end): lines for start, end, lines in later}
    hunks = sorted([*later, *(hunk for hunk in back if done.get(hunk[:2]) != hunk[2])])
    if any(following[0] <= hunk[1] for hunk, following in pairwise(hunks)):
        return None
    merged, at = [], 0
    for start, end, lines in hunks:
        merged += [*base[at:start], *lines]
        at = end
    return b"".join([*merged, *base[at:]])


def _hunks(base: list[bytes], other: list[bytes]) -> list[_Hunk]:
    """Returns each stretch of `base` that `other` lacks, and what stands in its place."""
    head = common_start(base, other)
    tail = common_start(base[head:][::-1], other[head:][::-1])
    one, two = base[head : len(base) - tail], other[head : len(other) - tail]
    if max(len(one), len(two)) > _MAX_COMPARED_LINES:
        return [(head, head + len(one), two)]
    codes = difflib.SequenceMatcher(None, one, two).get_opcodes()
    return [(head + a, head + b, two[c:d]) for tag, a, b, c, d in codes if tag != "equal"]
