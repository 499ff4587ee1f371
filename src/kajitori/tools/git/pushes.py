"""This module works out what a push would send, and pushes exactly that."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import unquote as unescape

from kajitori.core.errors import ToolError
from kajitori.core.text import shorten
from kajitori.sandbox.paths import printable
from kajitori.tools.git.branches import Branches
from kajitori.tools.git.repository import Repository, complaint, unquote, without_credentials

_SHOWN_COMMITS = 20
_SHOWN_FILES = 50
# What git and ssh say when they were turned away before any ref was offered.
_NOT_ADMITTED = re.compile(
    r"Could not resolve|Failed to connect|Couldn't connect|unable to connect|Connection refused"
    r"|Authentication failed|could not read (Username|Password)|Permission (to \S+ )?denied|access denied"
    r"|Could not read from remote repository|returned error: (4\d\d|503)|RPC failed; HTTP (4\d\d|503)"
)


@dataclass(frozen=True, slots=True)
class Outgoing:
    """`Outgoing` holds a commit, and the branch of the remote that it is for."""

    branch: str
    commit: str
    url: str = field(repr=False)

    @property
    def destination(self) -> str:
        return without_credentials(self.url)


async def outgoing(repository: Repository, branches: Branches) -> Outgoing:
    """Asks nothing of the remote, since it runs before the gate."""
    branch = await branches.working(repository)
    commit = await repository.commit_at(f"refs/heads/{branch}")
    if commit is None:
        raise ToolError(f"{branch} has no commit yet. Call git_commit first.")
    url = await _url(repository, branches.remote)
    path = unescape(url[7:]) if url.startswith("file://") else url
    if ":" not in path.partition("/")[0][2:] and repository.is_inside(path):
        raise ToolError(f"Refused: {branches.remote} lies in the working folder, and its hooks would run.")
    return Outgoing(branch, commit, url)


async def contents(repository: Repository, remote: str, what: Outgoing, *, whole_branch: bool = False) -> str:
    """Returns the commits that the remote is not known to have, or to have on another branch, and their files."""
    others = [f"--exclude={remote}/{what.branch}"] if whole_branch else []
    span = [what.commit, "--not", *others, f"--remotes={remote}", "--"]
    count = int(await repository.git("rev-list", "--count", *span))
    log = await repository.git("log", f"-{_SHOWN_COMMITS}", "--format=%H %<(200,trunc)%s", *span)
    commits = [
        f"{line[:12]} {shorten(printable(line.partition(' ')[2]), 80)}" for line in log.split("\n") if line
    ]
    # Of every commit: a file that one adds and the next deletes goes too.
    names = await repository.git(
        "log", "--format=", "--name-only", "--no-renames", "-c", "--no-textconv", "--root", *span
    )
    files = sorted({printable(unquote(name)) for name in names.split("\n") if name})
    return f"Commits: {_first_few(commits, count)}. Files: {_first_few(files[:_SHOWN_FILES], len(files))}."


async def on_remote(repository: Repository, branches: Branches, what: Outgoing) -> str | None:
    """Returns the commit that the remote has on the branch. Refuses the branch that the remote calls its default."""
    if await _url(repository, branches.remote) != what.url:
        raise ToolError(f"The URL of {branches.remote} has changed, so nothing was sent. Call again.")
    # By its name, the remote would be read at the URL that it is fetched from.
    same = await repository.git("remote", "get-url", branches.remote) == what.url
    ref = f"refs/heads/{what.branch}"
    listing = await repository.git(
        "ls-remote", "--symref", "--", branches.remote if same else what.url, "HEAD", ref
    )
    found = None
    for value, _, name in (line.partition("\t") for line in listing.split("\n")):
        if value.startswith("ref: ") and name == "HEAD":
            branches.check(what.branch, value.removeprefix("ref: refs/heads/"))
        elif value.startswith("ref: ") and name == ref:
            raise ToolError(f"Refused: on {branches.remote}, {what.branch} is an alias of another branch.")
        elif name == ref:
            found = value
    return found


async def push(repository: Repository, branches: Branches, what: Outgoing) -> str:
    place = f"{what.branch} on {branches.remote}"
    if await on_remote(repository, branches, what) == what.commit:
        return f"{place} is already at {what.commit[:12]}."
    repository.configure({f"remote.{branches.remote}.mirror": "false"})
    result = await repository.run(
        *("git", "push", "--porcelain", "--no-verify", "--no-follow-tags", "--no-signed"),
        *("--recurse-submodules=no", "--", branches.remote, f"{what.commit}:refs/heads/{what.branch}"),
        sends=True,
    )
    if not result.exit_code:
        return f"Pushed {what.commit[:12]} to {place}."
    if "[rejected]" in result.stdout:
        raise ToolError(f"{place} has other commits, and a push is never forced. The user must merge them.")
    verdict = next((line.rpartition("\t")[2] for line in result.stdout.split("\n") if line[:1] == "!"), "")
    said = f"{shorten(without_credentials(verdict), 200)} {complaint(result)}"
    if "[remote rejected]" in verdict or (not verdict and _NOT_ADMITTED.search(result.stderr)):
        raise ToolError(f"git push failed: {said}")
    raise ConnectionError(f"git push got no verdict, and may have gone through: {said}")


async def find_push(repository: Repository, branches: Branches, what: Outgoing) -> str | None:
    """Looks for the push on the remote.
    None is safe although the push may yet land, since a second push of one commit changes nothing."""
    if await on_remote(repository, branches, what) != what.commit:
        return None
    return f"{what.branch} on {branches.remote} is at {what.commit[:12]}."


async def _url(repository: Repository, remote: str) -> str:
    if f"remote.{remote}.url" not in repository.config:
        raise ToolError(f"There is no remote {remote}. The user must add it: git remote add {remote} URL")
    urls = (await repository.git("remote", "get-url", "--push", "--all", remote)).split("\n")
    if len(urls) > 1:
        raise ToolError(f"{remote} pushes to {len(urls)} URLs. The user must name a remote that has one.")
    return urls[0]


def _first_few(shown: list[str], count: int) -> str:
    more = [f"and {count - len(shown):,} more"] if count > len(shown) else []
    return "; ".join([*shown, *more]) or "none"
