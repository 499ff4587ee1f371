"""This module decides which branch the tools may work on."""

from __future__ import annotations

import fnmatch
import re
from dataclasses import dataclass

from kajitori.core.errors import ToolError, UsageError
from kajitori.tools.git.repository import Repository

# The rules of git-check-ref-format, and no name that could pass for an option, a force or another ref.
_NOT_A_NAME = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-+/]|[/.]$|^(@|HEAD|)$|^(refs|heads)/"
)
_MAX_NAME_CHARS = 250


@dataclass(frozen=True, slots=True)
class Branches:
    branch: str | None
    base: str | None
    protected: tuple[str, ...]
    remote: str

    def __post_init__(self) -> None:
        for what, name in (("branch", self.branch), ("base", self.base), ("remote", self.remote)):
            if name is not None and (len(name) > _MAX_NAME_CHARS or _NOT_A_NAME.search(name)):
                raise UsageError(f"{name!r} is not a valid {what} name. Use letters, digits, - and /.")
        if self.branch and (why := self._barred(self.branch, None)):
            raise UsageError(f"The branch {self.branch} is {why}. Name another one to work on.")

    def check(self, name: str, default: str | None) -> None:
        if why := self._barred(name, default):
            raise ToolError(
                f"Refused: {name} is {why}. The user must switch to another branch, or name one as `branch`."
            )

    async def working(self, repository: Repository) -> str:
        """Returns the branch to commit to and to push, as far as can be told without asking the remote."""
        name = self.branch or await repository.branch()
        if name is None:
            raise ToolError("HEAD is on no branch. The user must switch to one, or name one as `branch`.")
        if await repository.target_of(f"refs/heads/{name}"):
            raise ToolError(f"Refused: {name} is an alias of another branch. The user must name a real one.")
        tracking = f"refs/remotes/{self.remote}/"
        default = await repository.target_of(f"{tracking}HEAD")
        self.check(name, default and default.removeprefix(tracking))
        return name

    def _barred(self, name: str, default: str | None) -> str | None:
        # On macOS and Windows, `Main` is the same file as `main`.
        folded = name.casefold()
        if any(fnmatch.fnmatchcase(folded, pattern.casefold()) for pattern in self.protected):
            return "protected"
        if folded == (self.base or "").casefold():
            return "the base of the pull request"
        return f"the default branch of {self.remote}" if folded == (default or "").casefold() else None
