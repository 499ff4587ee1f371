"""This module works out what a push would send, pushes exactly that, and opens a pull request for it.

It uses `gh api`, which takes the model's text as JSON and runs no git of its own.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote as unescape
from urllib.parse import urlencode

from kajitori.core.errors import ToolError
from kajitori.core.text import dump, shorten
from kajitori.sandbox.paths import printable
from kajitori.tools.git.repository import Repository, complaint, unquote, without_credentials

_SHOWN_COMMITS = 20
_SHOWN_FILES = 50
# What git and ssh say when they were turned away before any ref was offered.
_NOT_ADMITTED = re.compile(
    r"Could not resolve|Failed to connect|Couldn't connect|unable to connect|Connection refused"
    r"|Authentication failed|could not read (Username|Password)|Permission (to \S+ )?denied|access denied"
    r"|Could not read from remote repository|returned error: (4\d\d|503)|RPC failed; HTTP (4\d\d|503)"
)
_NAMES = r"(\w[\w.-]{0,99})/([\w.-]{1,100}?)(?:\.git)?/?"
_REMOTE = re.compile(rf"(?:\w+://)?(?:[^@/]+@)?(\w[\w.-]+)(?::\d+/|:/?|/){_NAMES}", re.ASCII)
_GH_REPO = re.compile(rf"(?:(?:https?://)?(\w[\w.-]+)/)?{_NAMES}", re.ASCII)
_NOT_LOGGED_IN = 4
_NOT_DONE = re.compile(r"HTTP (4\d\d|503)\b|error connecting to|\bdial (tcp|unix)|TLS handshake|x509:")


@dataclass(frozen=True, slots=True)
class Outgoing:
    """`Outgoing` holds a commit, and the branch of the remote that it is for."""

    branch: str
    commit: str
    url: str = field(repr=False)

    @property
    def destination(self) -> str:
        return without_credentials(self.url)


async def outgoing(repository: Repository) -> Outgoing:
    """Asks nothing of the remote, since it runs before the gate."""
    branch = await repository.working_branch()
    commit = await repository.commit_at(f"refs/heads/{branch}")
    if commit is None:
        raise ToolError(f"{branch} has no commit yet. Call git_commit first.")
    url = await _url(repository)
    path = unescape(url[7:]) if url.startswith("file://") else url
    if ":" not in path.partition("/")[0][2:] and repository.is_inside(path):
        raise ToolError(f"Refused: {repository.remote} lies in the working folder, and its hooks would run.")
    return Outgoing(branch, commit, url)


async def contents(repository: Repository, what: Outgoing, *, whole_branch: bool = False) -> str:
    """Returns the commits that the remote is not known to have, or to have on another branch, and their files."""
    others = [f"--exclude={repository.remote}/{what.branch}"] if whole_branch else []
    span = [what.commit, "--not", *others, f"--remotes={repository.remote}", "--"]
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


async def _on_remote(repository: Repository, what: Outgoing) -> str | None:
    """Returns the commit that the remote has on the branch. Refuses the branch that the remote calls its default."""
    if await _url(repository) != what.url:
        raise ToolError(f"The URL of {repository.remote} has changed, so nothing was sent. Call again.")
    # By its name, the remote would be read at the URL that it is fetched from.
    same = await repository.git("remote", "get-url", repository.remote) == what.url
    ref = f"refs/heads/{what.branch}"
    listing = await repository.git(
        "ls-remote", "--symref", "--", repository.remote if same else what.url, "HEAD", ref
    )
    found = None
    for value, _, name in (line.partition("\t") for line in listing.split("\n")):
        if value.startswith("ref: ") and name == "HEAD":
            repository.branches.check(what.branch, value.removeprefix("ref: refs/heads/"))
        elif value.startswith("ref: ") and name == ref:
            raise ToolError(f"Refused: on {repository.remote}, {what.branch} is an alias of another branch.")
        elif name == ref:
            found = value
    return found


async def push(repository: Repository, what: Outgoing) -> str:
    place = f"{what.branch} on {repository.remote}"
    if await _on_remote(repository, what) == what.commit:
        return f"{place} is already at {what.commit[:12]}."
    repository.configure({f"remote.{repository.remote}.mirror": "false"})
    result = await repository.run(
        *("git", "push", "--porcelain", "--no-verify", "--no-follow-tags", "--no-signed"),
        *("--recurse-submodules=no", "--", repository.remote, f"{what.commit}:refs/heads/{what.branch}"),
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


async def find_push(repository: Repository, what: Outgoing) -> str | None:
    """Looks for the push on the remote. None is safe though it may yet land: a second push changes nothing."""
    if await _on_remote(repository, what) != what.commit:
        return None
    return f"{what.branch} on {repository.remote} is at {what.commit[:12]}."


async def _url(repository: Repository) -> str:
    remote = repository.remote
    if f"remote.{remote}.url" not in repository.config:
        raise ToolError(f"There is no remote {remote}. The user must add it: git remote add {remote} URL")
    urls = (await repository.git("remote", "get-url", "--push", "--all", remote)).split("\n")
    if len(urls) > 1:
        raise ToolError(f"{remote} pushes to {len(urls)} URLs. The user must name a remote that has one.")
    return urls[0]


def _first_few(shown: list[str], count: int) -> str:
    more = [f"and {count - len(shown):,} more"] if count > len(shown) else []
    return "; ".join([*shown, *more]) or "none"


@dataclass(frozen=True, slots=True)
class Project:
    """`Project` holds a repository on GitHub, and the owner of the branch, who differs for a fork."""

    host: str
    owner: str
    name: str
    head_owner: str

    def __str__(self) -> str:
        return f"{self.host}/{self.owner}/{self.name}"


def project_of(what: Outgoing) -> Project:
    """Returns the project that `GH_REPO` names, as for gh itself, or else the remote's."""
    remote = _REMOTE.fullmatch(what.destination) if ":" in what.destination else None
    named = os.environ.get("GH_REPO")
    match = _GH_REPO.fullmatch(named) if named else remote
    if not match:
        raise ToolError(
            f"{'GH_REPO' if named else what.destination} names no GitHub repository. "
            "The user must set GH_REPO=HOST/OWNER/NAME."
        )
    host = (match[1] or os.environ.get("GH_HOST") or "github.com").lower()
    host = "github.com" if host.endswith(".github.com") else host  # www. and ssh.
    return Project(host, match[2], match[3], (remote or match)[2])


async def open_pull_request(repository: Repository, what: Outgoing, title: str, body: str) -> str:
    project = project_of(what)
    if await _on_remote(repository, what) != what.commit:
        raise ToolError(
            f"{what.branch} on {repository.remote} is not at {what.commit[:12]}. Call git_push first."
        )
    head = f"{project.head_owner}:{what.branch}"
    if known := await _api(repository, project, f"/pulls?{urlencode({'head': head, 'state': 'open'})}"):
        return f"A pull request for {what.branch} is already open: {_field(known, 0, 'html_url')}"
    base = repository.branches.base or _field(await _api(repository, project, ""), "default_branch")
    made = await _api(
        repository, project, "/pulls", {"title": title, "body": body, "head": head, "base": base}
    )
    if not isinstance(made, dict) or "html_url" not in made:
        raise ConnectionError(f"The answer from {project} names no pull request. One may have been opened.")
    return f"Opened {_field(made, 'html_url')}"


async def find_pull_request(repository: Repository, what: Outgoing) -> str | None:
    """Returns the branch's pull request. None is safe though one may yet land: GitHub refuses a second."""
    project = project_of(what)
    query = urlencode({"head": f"{project.head_owner}:{what.branch}", "state": "all", "per_page": 100})
    pulls = await _api(repository, project, f"/pulls?{query}")
    if still_open := [pull for pull in pulls if _field(pull, "state") == "open"]:
        return f"A pull request for {what.branch} is open: {_field(still_open, 0, 'html_url')}"
    for pull in pulls:
        if _field(pull, "head", "sha") == what.commit:
            raise LookupError(f"{_field(pull, 'html_url')} is closed, and may be the one that was opened.")
    return None


async def _api(
    repository: Repository, project: Project, path: str, post: dict[str, str] | None = None
) -> Any:
    result = await repository.run(
        *("gh", "api", f"--hostname={project.host}", f"repos/{project.owner}/{project.name}{path}"),
        *(("--method=POST", "--input=-") if post else ()),
        input=dump(post) if post else None,
        sends=bool(post),
    )
    if result.exit_code == _NOT_LOGGED_IN:
        raise ToolError("gh is not logged in. The user must run `gh auth login`, or set GH_TOKEN.")
    try:
        answer = json.loads(result.stdout)
    except (ValueError, RecursionError):
        answer = None
    if result.exit_code or answer is None:
        # gh's own line says only "Validation Failed"; the reason is in the body.
        details = answer.get("errors", "") if isinstance(answer, dict) else ""
        said = f"gh failed for {project}: {complaint(result)} {shorten(str(details), 300)}".strip()
        raise (ConnectionError if post and not _NOT_DONE.search(result.stderr) else ToolError)(said)
    return answer


def _field(answer: Any, *keys: str | int) -> str:
    try:
        for key in keys:
            answer = answer[key]
    except (LookupError, TypeError):
        raise ToolError(f"GitHub's answer has no {keys[-1]}. Call again to see what happened.") from None
    return shorten(str(answer), 300)
