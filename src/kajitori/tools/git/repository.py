"""This module runs `git` and `gh` so that nothing a model could have written runs too, and picks the branch."""

from __future__ import annotations

import codecs
import fnmatch
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.text import shorten
from kajitori.sandbox.process import MAX_OUTPUT_BYTES, ProcessResult, ProcessTimeout, run_process
from kajitori.sandbox.scope import WriteScope

TIMEOUT = 120.0

_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.quotePath": "true",  # names come as ASCII, whatever their encoding
    "safe.bareRepository": "explicit",
    "submodule.recurse": "false",
    "protocol.ext.allow": "never",
    "log.showSignature": "false",
    "i18n.commitEncoding": "UTF-8",
    "i18n.logOutputEncoding": "UTF-8",
    "color.ui": "false",
}
_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",  # so that the commits shown are the commits sent
    "GH_PROMPT_DISABLED": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GH_PAGER": "",
    "NO_COLOR": "1",
    "LC_ALL": "C",
}
# They name another repository, as inside a hook, outrank our settings, or change what is printed.
_DROPPED = re.compile(
    r"GIT_(DIR|WORK_TREE|COMMON_DIR|INDEX_FILE|PREFIX|NAMESPACE|CONFIG|CONFIG_PARAMETERS|TRACE.*|CURL_VERBOSE)"
    r"|GH_(DEBUG|FORCE_TTY)|DEBUG|CLICOLOR_FORCE|PAGER"
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]{0,2000})\?[^\s']*")
# The rules of git-check-ref-format, and no name that could pass for an option, a force or another ref.
_NOT_A_NAME = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-+/]|[/.]$|^(@|HEAD|)$|^(refs|heads)/"
)
_MAX_NAME_CHARS = 250


def is_repository(folder: str | os.PathLike[str]) -> bool:
    """Returns whether the folder is a git working tree, or lies inside one."""
    return top_of(Path(os.path.realpath(os.path.expanduser(folder)))) is not None


def top_of(folder: Path) -> Path | None:
    """Returns the working tree's top. Git would also accept a bare repository, which a model can build from files."""
    if not os.path.isdir(folder):
        return None
    places = (folder, *folder.parents)
    return next((p for p in places if os.path.isfile(p / ".git") or os.path.isfile(p / ".git/HEAD")), None)


def without_credentials(text: str) -> str:
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def complaint(result: ProcessResult) -> str:
    """Returns what a program said of its failure, on one line."""
    lines = without_credentials(result.stderr[-4_000:]).splitlines()
    said = " ".join(line for line in lines if not line.startswith("hint:"))
    return shorten(said, 400) or f"exit code {result.exit_code}"


def unquote(name: str) -> str:
    """Returns a path as git prints it, as the file system spells it."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(codecs.decode(name[1:-1], "unicode_escape").encode("latin-1"))


class Repository:
    """A `Repository` lasts for one call. Get it from `open`."""

    def __init__(self, scope: WriteScope, top: Path, branches: Branches) -> None:
        self.scope, self.top, self.branches = scope, top, branches
        self.remote = branches.remote
        self.config: dict[str, str] = {}
        self.filters: set[str] = set()
        self._env = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)}
        # A `.venv/bin` on the path would let a file that the model wrote stand in for git or ssh.
        folders = [f for f in os.get_exec_path() if os.path.isabs(f) and not self.is_inside(f)]
        self._env.update(_VARIABLES, PATH=os.pathsep.join(folders))
        self.configure(_SETTINGS)

    @classmethod
    async def open(cls, scope: WriteScope, top: Path, branches: Branches) -> Repository:
        self = cls(scope, top, branches)
        fields = (await self.git("config", "--list", "--show-origin", "-z")).split("\0")
        for origin, entry in zip(fields[::2], fields[1::2], strict=False):
            key, _, self.config[key] = entry.partition("\n")
            if origin.startswith("file:") and not scope.refusal(top / origin[5:]):
                raise ToolError(
                    f"Git reads settings from {origin[5:]}, which this run may write, so git was not run. "
                    "The user must protect that file."
                )
            if key.startswith("filter.") and key.endswith((".clean", ".smudge", ".process")):
                self.filters.add(key[7:].rpartition(".")[0])
        if self.config.get("core.hookspath") != os.devnull:  # an older git ignores `configure`
            raise ToolError(
                "This git cannot be kept from running hooks. The user must install 2.31 or later."
            )
        for name in self.filters:
            self.configure({f"filter.{name}.{key}": "" for key in ("clean", "smudge", "process", "required")})
        return self

    def configure(self, settings: Mapping[str, str]) -> None:
        """Adds settings for every later command, after the settings that the user's environment already holds."""
        for key, value in settings.items():
            at = int(self._env.get("GIT_CONFIG_COUNT") or 0)
            self._env[f"GIT_CONFIG_KEY_{at}"], self._env[f"GIT_CONFIG_VALUE_{at}"] = key, value
            self._env["GIT_CONFIG_COUNT"] = str(at + 1)

    def is_inside(self, path: str | Path) -> bool:
        return Path(os.path.realpath(self.top / path)).is_relative_to(self.scope.root)

    async def run(
        self,
        program: str,
        *arguments: str,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        sends: bool = False,
    ) -> ProcessResult:
        """Runs a program. Only a command that `sends` raises `TimeoutError`, which marks an outcome as unknown."""
        argv = [self._find(program), *arguments]
        try:
            return await run_process(
                argv, cwd=self.top, timeout=TIMEOUT, input=input, env={**self._env, **(env or {})}
            )
        except ProcessTimeout:
            if sends:
                raise
            raise ToolError(f"{program} {arguments[0]} did not finish in {TIMEOUT:g} s.") from None

    async def git(
        self, *arguments: str, input: str | bytes | None = None, env: Mapping[str, str] | None = None
    ) -> str:
        """Returns what the command printed, without the last line break."""
        result = await self.run("git", *arguments, input=input, env=env)
        if result.exit_code:
            raise ToolError(f"git {arguments[0]} failed: {complaint(result)}")
        if len(result.stdout.encode()) >= MAX_OUTPUT_BYTES:
            raise ToolError(
                f"git {arguments[0]} lists over {MAX_OUTPUT_BYTES // 10**6} MB of names. "
                "Put generated files in .gitignore."
            )
        return result.stdout.removesuffix("\n")

    async def commit_at(self, ref: str) -> str | None:
        result = await self.run("git", "rev-parse", "--quiet", "--verify", f"{ref}^{{commit}}")
        return None if result.exit_code else result.stdout.strip()

    async def target_of(self, ref: str) -> str | None:
        """Returns the ref that a symbolic one finally stands for."""
        result = await self.run("git", "symbolic-ref", "--quiet", ref)
        return None if result.exit_code else result.stdout.removesuffix("\n")

    async def branch(self) -> str | None:
        """Returns the current branch, or None when HEAD is detached."""
        ref = await self.target_of("HEAD") or ""
        return ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None

    async def working_branch(self) -> str:
        """Returns the branch to commit to and to push, as far as can be told without asking the remote."""
        name = self.branches.branch or await self.branch()
        if name is None:
            raise ToolError("HEAD is on no branch. The user must switch to one, or name one as `branch`.")
        if await self.target_of(f"refs/heads/{name}"):
            raise ToolError(f"Refused: {name} is an alias of another branch. The user must name a real one.")
        tracking = f"refs/remotes/{self.remote}/"
        default = await self.target_of(f"{tracking}HEAD")
        self.branches.check(name, default and default.removeprefix(tracking))
        return name

    def _find(self, program: str) -> str:
        name = f"{program}.exe" if sys.platform == "win32" else program
        # Folder by folder, because on Windows `which` would try the current one first.
        for folder in filter(None, self._env["PATH"].split(os.pathsep)):
            if found := shutil.which(os.path.join(folder, name)):
                return found
        raise ToolError(f"{program} is not installed outside the working folder. The user must install it.")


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

    def _barred(self, name: str, default: str | None) -> str | None:
        # On macOS and Windows, `Main` is the same file as `main`.
        folded = name.casefold()
        if any(fnmatch.fnmatchcase(folded, pattern.casefold()) for pattern in self.protected):
            return "protected"
        if folded == (self.base or "").casefold():
            return "the base of the pull request"
        return f"the default branch of {self.remote}" if folded == (default or "").casefold() else None
