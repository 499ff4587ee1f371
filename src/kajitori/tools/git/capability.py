"""This module defines `Git`, with its three tools and what each shows to the gate."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.labels import Label, file_label
from kajitori.core.prompts import prompt
from kajitori.core.text import mend
from kajitori.core.tools import Effect, Labelled, Reach, Tool, ToolContext
from kajitori.sandbox.scope import WriteScope
from kajitori.tools.define import tool
from kajitori.tools.git import commits, sending
from kajitori.tools.git.repository import Branches, Repository, top_of
from kajitori.tools.git.sending import Outgoing

MAX_TITLE_CHARS = 256  # GitHub's limits
MAX_TEXT_CHARS = 65_536

_TIMEOUT = 600.0
# What the gate was last shown. A call is judged and run in one task, so calls of other runs cannot mix.
_judged: ContextVar[Outgoing | None] = ContextVar("judged", default=None)


class Git(Capability):
    """`Git` gives an agent `git_commit`, `git_push` and `open_pull_request`. They run with the user's credentials.

    Args:
        scope: What may be committed: a `WriteScope`, or a whole folder. It may lie deep in a repository.
        branch: The branch to work on, which the first commit switches to or creates. By default, HEAD's.
        base: What a pull request goes into, if not the default branch.
        protected: Names or globs of branches that get no commit and no push. Nor do the base and the default.
        remote: The name of the remote.
        public: Anyone may know what the files say, so a run that has seen them may still search the web unasked.
    """

    def __init__(
        self,
        scope: WriteScope | str | os.PathLike[str],
        *,
        branch: str | None = None,
        base: str | None = None,
        protected: Sequence[str] = ("main", "master"),
        remote: str = "origin",
        public: bool = False,
    ) -> None:
        self._scope = scope if isinstance(scope, WriteScope) else WriteScope(scope)
        top = top_of(self._scope.root)
        if top is None:
            raise UsageError(f"{self._scope.root} is not in a git repository. Run `git init` there first.")
        self._top = top
        patterns = (protected,) if isinstance(protected, str) else tuple(protected)
        self._branches = Branches(branch, base, patterns, remote)
        # A commit's result can name files, and a remote's words can quote them.
        local = Label("tool:git_commit", sensitivity="internal" if public else "local")
        remotes = file_label("git:remote", public=public)
        self.git_tools: tuple[Tool[..., Any], ...] = (
            _define("git_commit", self._commit, self._commit_reach, "write", local),
            _define("git_push", self._push, self._push_reach, "send", remotes, self._find_push),
            _define(
                "open_pull_request",
                self._pull_request,
                self._pull_request_reach,
                "send",
                remotes,
                self._find_pull_request,
            ),
        )

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self.git_tools

    async def _commit(self, message: str) -> str:
        message = _checked("message", message, MAX_TEXT_CHARS)
        return await commits.commit(await self._open(), message)

    async def _push(self) -> Labelled:
        done = await sending.push(*await self._to_send())
        return Labelled(done, Label("tool:git_push"))  # no word of it is the remote's

    async def _pull_request(self, title: str, body: str) -> str:
        title, body = _proposal(title, body)
        return await sending.open_pull_request(*await self._to_send(), title, body)

    async def _find_push(self) -> Labelled | None:
        found = await sending.find_push(*await self._to_send())
        return Labelled(found, Label("tool:git_push")) if found else None

    async def _find_pull_request(self, title: str, body: str) -> str | None:
        return await sending.find_pull_request(*await self._to_send())

    async def _commit_reach(self, arguments: dict[str, Any]) -> Reach:
        return Reach(folder=self._scope.root)

    async def _push_reach(self, arguments: dict[str, Any]) -> Reach:
        repository = await self._open()
        what = await sending.outgoing(repository)
        contents = await sending.contents(repository, what)
        _judged.set(what)
        return Reach(what.destination, subject=f"Push {what.branch} at {what.commit}. {contents}")

    async def _pull_request_reach(self, arguments: dict[str, Any]) -> Reach:
        _proposal(arguments["title"], arguments["body"])  # nobody is asked about a call that must fail
        repository = await self._open()
        what = await sending.outgoing(repository)
        contents = await sending.contents(repository, what, whole_branch=True)
        into = f"{self._branches.base or 'the default branch'} of {sending.project_of(what)}"
        _judged.set(what)
        return Reach(
            what.destination, subject=f"Propose {what.branch} at {what.commit} for {into}. {contents}"
        )

    async def _open(self) -> Repository:
        return await Repository.open(self._scope, self._top, self._branches)

    async def _to_send(self) -> tuple[Repository, Outgoing]:
        """Returns what was approved, wherever the branch is by now. Called as a plain function, the branch as it is."""
        repository = await self._open()
        return repository, _judged.get() or await sending.outgoing(repository)


def _define(
    name: str,
    function: Callable[..., Any],
    reach: Callable[[dict[str, Any]], Awaitable[Reach]],
    effect: Effect,
    label: Label,
    reconcile: Callable[..., Any] | None = None,
) -> Tool[..., Any]:
    sends = effect == "send"
    plain = tool(
        name=name,
        description=prompt(__file__, name),
        effect=effect,
        idempotent=not sends,  # a send is safe to repeat too, but only of what the gate was shown
        reconcile=reconcile,
        timeout=_TIMEOUT,
        label=label,
    )(function)

    async def invoke(arguments: dict[str, Any], context: Callable[[], ToolContext[Any]]) -> Any:
        if sends and _judged.get() is None:
            raise ToolError("Nothing was sent: the gate has not been shown what would go.")
        try:
            return await plain.invoke(arguments, context)
        finally:
            _judged.set(None)

    return dataclasses.replace(plain, reach=reach, invoke=invoke)


def _proposal(title: str, body: str) -> tuple[str, str]:
    title = " ".join(_checked("title", title, MAX_TITLE_CHARS).split())
    return title, _checked("body", body, MAX_TEXT_CHARS) if body.strip() else ""


def _checked(what: str, text: str, limit: int) -> str:
    if len(text) > limit:
        raise ToolError(f"The {what} is over the limit of {limit:,} characters. Shorten it.")
    if not (text := mend(text).replace("\0", "").replace("\r\n", "\n").strip()):
        raise ToolError(f"The {what} is empty. Say what changed.")
    return text
