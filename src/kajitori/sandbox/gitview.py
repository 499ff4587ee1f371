"""This module shows a command enough of git for `status` and `diff`, with no credential, secret or withheld file."""

from __future__ import annotations

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from kajitori.core import own_files
from kajitori.sandbox import toolchain, tree
from kajitori.sandbox.layout import Layout
from kajitori.sandbox.paths import is_secret_name
from kajitori.sandbox.patterns import Patterns
from kajitori.sandbox.process import ProcessTimeout, run_process

_SETTING = re.compile(
    r"\s*(repositoryformatversion|filemode|bare|ignorecase|symlinks|autocrlf|eol|precomposeunicode|worktree"
    r"|sparsecheckout|objectformat|refstorage)\s*=.*|\s*\[[\w.-]+\]\s*",
    re.IGNORECASE,
)
_GIT_SECONDS = 20.0


@dataclass(frozen=True, slots=True)
class GitView:
    """`shown` maps a place to what appears there, read-only. `hidden` places appear empty.

    `hidden_for` are the tracked files for the sake of which a whole repository is hidden."""

    shown: dict[Path, Path] = field(default_factory=dict)
    hidden: list[Path] = field(default_factory=list)
    hidden_for: list[str] = field(default_factory=list)


async def git_view(
    root: Path, listing: tree.Listing, layout: Layout, withheld: Patterns, copies: Path
) -> GitView:
    view = GitView()
    for path, status in listing.items():
        if path.rpartition("/")[2] != ".git" or stat.S_ISLNK(status.st_mode) or layout.access(path) == "none":
            continue
        own, common = _folders(root / path)
        if own is None or common is None or not (path == ".git" or common.is_relative_to(root)):
            continue
        prefix = path.removesuffix(".git")
        masked = [p for p, access in layout.mounts.items() if access == "none" and p.startswith(prefix)]
        tracked = await _tracked(
            root, root / prefix, own, [name.removeprefix(prefix) for name in masked], whole=bool(withheld)
        )
        unseen = [
            path
            for path in (prefix + name for name in tracked or ())
            if withheld.matches(path) or layout.access(path) == "none" or _was_a_secret(path, listing)
        ]
        if unseen or (tracked is None and (withheld or masked)):
            view.hidden_for.extend(unseen)
            # `git show` would print it, and one object cannot be taken out of a pack.
            view.hidden.extend([common] if common.is_relative_to(root) else [])
            continue
        if not common.is_relative_to(root):
            view.shown[common] = common
        for folder in (common, *(head.parent for head in common.glob("modules/**/HEAD")), own):
            _without_credentials(folder, view, copies)
    return view


def _was_a_secret(path: str, listing: tree.Listing) -> bool:
    return (
        path not in listing and is_secret_name(path.rpartition("/")[2]) and not tree.dependency_folder(path)
    )


def _folders(dot_git: Path) -> tuple[Path | None, Path | None]:
    """Returns a worktree's own git folder, and the one that it shares."""
    try:
        own = dot_git
        if dot_git.is_file():
            own = (dot_git.parent / _first_line(dot_git).removeprefix("gitdir:").strip()).resolve()
        common = (own / _first_line(own / "commondir")).resolve() if (own / "commondir").exists() else own
        return (own, common) if own == dot_git or (common / "objects").is_dir() else (None, None)
    except (OSError, ValueError):
        return None, None


def _first_line(file: Path) -> str:
    with open(file, "rb", opener=own_files.opener) as opened:
        return os.fsdecode(opened.readline(4096)).strip()


def _without_credentials(folder: Path, view: GitView, copies: Path) -> None:
    """Tokens sit in remote URLs and extra headers, and the logs quote URLs."""
    for config in (folder / "config", folder / "config.worktree"):
        if config.is_file() and config not in view.shown:
            content = b"" if own_files.OwnFiles().leads_to(config) else config.read_bytes()
            lines = content.decode(errors="replace").splitlines()
            copy = view.shown[config] = copies / f"git-{len(view.shown)}"
            copy.write_text("\n".join([*filter(_SETTING.fullmatch, lines), ""]), encoding="utf-8")
    for name in ("logs", "FETCH_HEAD", "credentials"):
        if (folder / name).exists() and folder / name not in view.hidden:
            view.hidden.append(folder / name)


async def _tracked(
    root: Path, worktree: Path, own: Path, masked: list[str], *, whole: bool
) -> list[str] | None:
    """Returns the tracked files, or only the masked ones if there are too many and the `whole` list is not needed."""
    if not (git := toolchain.program("git", root)):
        return None
    inert = ("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}", "--literal-pathspecs")
    for only in [[], masked] if masked and not whole else [[]]:
        try:
            done = await run_process(
                [git, *inert, "ls-files", "-z", "--", *only],
                cwd=worktree,
                env={"GIT_INDEX_FILE": str(own / "index")},
                timeout=_GIT_SECONDS,
            )
        except (OSError, ProcessTimeout):
            return None
        if not done.exit_code and " bytes left out]\n" not in done.stdout:
            return done.stdout.split("\0")[:-1]
    return None
