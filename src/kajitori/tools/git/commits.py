"""This module commits the agent's changes in scope, beside the user's index, so that nothing else joins them."""

from __future__ import annotations

import math
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kajitori.core import own_files, threads
from kajitori.core.errors import ToolError
from kajitori.core.events import Event, EventKind
from kajitori.core.own_files import OwnFiles
from kajitori.core.text import shorten
from kajitori.durable.keys import is_inside
from kajitori.durable.scope import enclosing_scope
from kajitori.journal.journal import current_journal
from kajitori.sandbox import copies, restoring, snapshot, tree
from kajitori.sandbox.locking import explained
from kajitori.sandbox.paths import holds_private_key, is_secret_name, printable
from kajitori.tools.git.repository import Repository, unquote

MAX_FILE_BYTES = 100_000_000  # GitHub takes no more

_PATHS_TOLD = 50
_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}
_NOBODY = {"name": "kajitori", "email": "kajitori@localhost"}
_WRITER = "edit_file"
_ACCOUNTED_FOR = (_WRITER, "write_file", "shell", "git_commit", "git_push", "open_pull_request")
_KINDS: tuple[EventKind, ...] = (
    *("tool.started", "step.started", "child.started"),
    *("tool.finished", "step.finished", "step.failed", "child.finished", "run.paused"),
)


async def commit(repository: Repository, message: str) -> str:
    branch = await repository.working_branch()
    git_folder = Path(await repository.git("rev-parse", "--absolute-git-dir"))
    for name, operation in _UNFINISHED.items():
        if (git_folder / name).exists():
            raise ToolError(f"A {operation} is in progress. The user must finish or abort it first.")
    paths, left_out = await _changes(repository)
    note = _note_on_left_out(left_out)
    if paths and await repository.branch() != branch:
        await _switch(repository, branch)
    ref = f"refs/heads/{branch}"
    parent = await repository.commit_at(ref)
    tree = await _tree(repository, parent, paths) if paths else None
    # The index before the branch: after a crash between the two, the next call commits the same files.
    await _stage(repository, paths)
    if not tree or (parent and tree == await repository.git("rev-parse", f"{parent}^{{tree}}")):
        where = f"; {branch} is at {parent[:12]}" if parent else ""
        return f"Nothing to commit in the allowed paths{where}.{note}"
    repository.configure(_identity(repository))
    parents = ("-p", parent) if parent else ()
    made = await repository.git("commit-tree", "--no-gpg-sign", *parents, tree, input=f"{message}\n")
    # With the old value, so that a commit made meanwhile is not overwritten.
    await repository.git("update-ref", "-m", "commit: kajitori", ref, made, parent or "")
    return f"Committed {made[:12]} on {branch}: {len(paths)} file{'s' * (len(paths) != 1)}.{note}"


async def _changes(repository: Repository) -> tuple[dict[str, bool], dict[str, str]]:
    """Returns the paths to commit, with whether each still exists, and those left out, with why."""
    listing = await repository.git(
        *("--literal-pathspecs", "status", "--porcelain", "--untracked-files=all", "--no-renames"),
        *("--ignore-submodules=all", "--", repository.scope.root.relative_to(repository.top).as_posix()),
    )
    # A path that is listed twice, as removed from the index and as untracked, exists.
    codes = {unquote(line[3:]): line[:2] for line in listing.split("\n") if line}
    paths, left_out = await threads.in_thread(_sort_out, repository, codes)
    files = {repository.top / path: path for path in paths}
    for file, why in (await _not_the_agents(repository.scope.root, files)).items():
        del paths[files[file]]
        left_out[files[file]] = why
    for path in await _filtered(repository, paths):
        del paths[path]
        left_out[path] = "needs a git filter"
    return paths, left_out


def _sort_out(repository: Repository, codes: Mapping[str, str]) -> tuple[dict[str, bool], dict[str, str]]:
    scope = repository.scope
    paths, left_out = {}, {}
    for path, code in codes.items():
        file = repository.top / path
        # By its name and by where it leads, as a link may be in scope by only one of them.
        if not scope.admits(file.relative_to(scope.root).as_posix()) or scope.is_scratch(file):
            continue
        if "U" in code or code in ("AA", "DD"):
            raise ToolError(f"{printable(path)} has a conflict. The user must resolve it first.")
        exists = "D" not in code
        if scope.refusal(file):
            left_out[path] = "leads out of scope or has an invalid name"
        elif exists and (why := _why_left_out(repository.top, path)):
            left_out[path] = why
        else:
            paths[path] = exists
    return paths, left_out


def _why_left_out(top: Path, path: str) -> str | None:
    file = top / path
    # Of folders, only such as `.ssh`: one named `credentials` is as likely to hold code.
    hidden = [name for name in path.split("/") if name.startswith(".")]
    if any(map(is_secret_name, [file.name, *hidden])):
        return "may hold secrets"
    try:
        status = file.lstat()
        if stat.S_ISLNK(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            return "a nested repository or special file"
        if status.st_size > MAX_FILE_BYTES:
            return f"over {MAX_FILE_BYTES // 10**6} MB"
        return "may hold secrets" if holds_private_key(own_files.read_bytes(file)) else None
    except OSError:
        return "cannot be read"


async def _filtered(repository: Repository, paths: Iterable[str]) -> list[str]:
    """Filters are off, as one may run a script in scope. Without its filter a file would be stored wrong."""
    if not repository.filters:
        return []
    listing = await repository.git("check-attr", "--stdin", "-z", "filter", input=_nul_separated(paths))
    drivers = listing.split("\0")[2::3]
    return [path for path, driver in zip(paths, drivers, strict=True) if driver in repository.filters]


async def _switch(repository: Repository, branch: str) -> None:
    there = await repository.commit_at(f"refs/heads/{branch}")
    if there is None:
        await repository.git("switch", "--quiet", "--no-track", "--create", branch)
        return
    if repository.filters:
        names = await repository.git("diff-tree", "-r", "--name-only", "HEAD", there)
        differing = [unquote(name) for name in names.split("\n") if name]
        if any(name.endswith(".gitattributes") for name in differing) or await _filtered(
            repository, differing
        ):
            raise ToolError(f"Checking out {branch} may need a git filter. The user must switch to it.")
    try:
        await repository.git("switch", "--quiet", "--no-guess", "--no-overwrite-ignore", branch)
    except ToolError as error:
        raise ToolError(f"Nothing was committed or lost. The user must switch to {branch}: {error}") from None


async def _tree(repository: Repository, parent: str | None, paths: Mapping[str, bool]) -> str:
    with tempfile.TemporaryDirectory(prefix="kajitori-index-") as folder:
        env = {"GIT_INDEX_FILE": os.path.join(folder, "index")}
        await repository.git("read-tree", parent or "--empty", env=env)
        await _stage(repository, paths, env)
        return await repository.git("write-tree", env=env)


async def _stage(
    repository: Repository, paths: Mapping[str, bool], env: Mapping[str, str] | None = None
) -> None:
    """Removals first, so that a file may take the place of a folder. Names go by stdin, and are no patterns."""
    for option, exists in (("--force-remove", False), ("--add", True)):
        if names := _nul_separated(path for path in paths if paths[path] == exists):
            await repository.git("update-index", option, "-z", "--stdin", input=names, env=env)


def _nul_separated(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _identity(repository: Repository) -> dict[str, str]:
    """Returns what stands in where git has no name or address. GIT_AUTHOR_NAME and its kin outrank it."""
    nobody = {**_NOBODY, "email": os.environ.get("EMAIL") or _NOBODY["email"]}
    return {f"user.{key}": value for key, value in nobody.items() if not repository.config.get(f"user.{key}")}


def _note_on_left_out(left_out: Mapping[str, str]) -> str:
    named = [f"{shorten(printable(path), 200)} ({why})" for path, why in left_out.items()]
    if len(named) > _PATHS_TOLD:
        named[_PATHS_TOLD:] = [f"and {len(named) - _PATHS_TOLD:,} more, which git status lists"]
    return f" Left out: {', '.join(named)}." if named else ""


async def _not_the_agents(folder: Path, files: Iterable[Path]) -> dict[Path, str]:
    """Returns the files that no workspace and no other tool of the run has written, newest first, each with why.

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
