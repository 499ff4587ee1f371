"""This module opens a pull request through `gh api`, which takes the model's text as JSON and runs no git of its
own."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from kajitori.core.errors import ToolError
from kajitori.core.text import dump, shorten
from kajitori.tools.git.branches import Branches
from kajitori.tools.git.pushes import Outgoing, on_remote
from kajitori.tools.git.repository import Repository, complaint

_NAMES = r"(\w[\w.-]{0,99})/([\w.-]{1,100}?)(?:\.git)?/?"
_REMOTE = re.compile(rf"(?:\w+://)?(?:[^@/]+@)?(\w[\w.-]+)(?::\d+/|:/?|/){_NAMES}", re.ASCII)
_GH_REPO = re.compile(rf"(?:(?:https?://)?(\w[\w.-]+)/)?{_NAMES}", re.ASCII)
_NOT_LOGGED_IN = 4
_NOT_DONE = re.compile(r"HTTP (4\d\d|503)\b|error connecting to|\bdial (tcp|unix)|TLS handshake|x509:")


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


async def open_pull_request(
    repository: Repository, branches: Branches, what: Outgoing, title: str, body: str
) -> str:
    project = project_of(what)
    if await on_remote(repository, branches, what) != what.commit:
        raise ToolError(
            f"{what.branch} on {branches.remote} is not at {what.commit[:12]}. Call git_push first."
        )
    head = f"{project.head_owner}:{what.branch}"
    if known := await _api(repository, project, f"/pulls?{urlencode({'head': head, 'state': 'open'})}"):
        return f"A pull request for {what.branch} is already open: {_field(known, 0, 'html_url')}"
    base = branches.base or _field(await _api(repository, project, ""), "default_branch")
    made = await _api(
        repository, project, "/pulls", {"title": title, "body": body, "head": head, "base": base}
    )
    if not isinstance(made, dict) or "html_url" not in made:
        raise ConnectionError(f"The answer from {project} names no pull request. One may have been opened.")
    return f"Opened {_field(made, 'html_url')}"


async def find_pull_request(repository: Repository, what: Outgoing) -> str | None:
    """Returns the branch's pull request, if any. None is safe although the request may yet land, since GitHub
    refuses a second one for a branch."""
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
