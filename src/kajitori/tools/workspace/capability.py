"""This module defines `Workspace`, which lets an agent write, edit and run commands in one folder, within a scope."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import KajitoriError, ToolError
from kajitori.core.labels import file_label
from kajitori.core.prompts import prompt
from kajitori.core.text import mend, shorten
from kajitori.core.tools import Reach, Tool
from kajitori.durable.scope import enclosing_scope
from kajitori.sandbox import instruction_files
from kajitori.sandbox.locking import finish_in_thread, locked
from kajitori.sandbox.paths import Folder, is_secret_path, is_valid, printable
from kajitori.sandbox.shell import CommandReport, CommandResult, Limits, Sandbox
from kajitori.tools import file_versions
from kajitori.tools.define import tool
from kajitori.tools.file_views import near_names
from kajitori.tools.workspace import commands
from kajitori.tools.workspace.changes import Changes, compare, record
from kajitori.tools.workspace.seen import Objection, Seen
from kajitori.tools.workspace.textfile import TextFile
from kajitori.tools.workspace.writes import MAX_FILE_BYTES, Target, edited

_PATHS_TOLD = 10
_WORD = re.compile(r"[\w./-]+")
_STOPPED = ("read-only file system", "resource busy")


class Workspace(Capability):
    """`Workspace` gives an agent `write_file`, `edit_file` and `shell`. Add `Files` for it to read and search.

    A write to a file that has changed since the model read it is refused, and `runs.undo` takes back a run's changes.

    Args:
        allowed: What may be written: `src/`, `docs/*.md`. None is the whole folder.
        scratch: Also writable, but left out of `changes`: build output.
        protected: Never writable.
        withheld: Neither writable nor readable.
        confined: This process is already confined, so nobody is asked where the sandbox cannot start.
            None leaves that to `KAJITORI_CONFINED=1`.
        limits: Of each command.
        public: Anyone may know what the files say, so a run that has seen them may still search the web unasked.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        allowed: Sequence[str] | None = None,
        scratch: Sequence[str] = (),
        protected: Sequence[str] = (),
        withheld: Sequence[str] = (),
        confined: bool | None = None,
        limits: Limits | None = None,
        public: bool = False,
    ) -> None:
        self._sandbox = Sandbox(
            folder,
            allowed=allowed,
            scratch=scratch,
            protected=protected,
            withheld=withheld,
            confined=confined,
            limits=limits,
        )
        self.scope = self._sandbox.scope
        self._folder = Folder(self.scope.root, withheld=withheld)
        self.public = public
        self._is_narrowed = allowed is not None

        def define(name: str, function: Callable[..., Any], **options: Any) -> Tool[..., Any]:
            # No timeout, which would make the outcome unknown: a command has its own, and the rest wait for it.
            made = tool(name=name, description=prompt(__file__, name), timeout=None, **options)(function)
            return dataclasses.replace(made, reach=self._reach_of_shell if name == "shell" else self._reach)

        self.acting_tools = (
            define("write_file", self._write, idempotent=True),
            # A failed edit quotes the file.
            define("edit_file", self._edit, label=file_label("tool:edit_file", public=public)),
            define("shell", self._shell, label=file_label("tool:shell", public=public)),
        )

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self.acting_tools

    def instructions(self, ctx: RunContext) -> str | None:
        return prompt(__file__, "instructions", scope=self.scope) if self._is_narrowed else None

    async def doubt(self) -> str:
        """Returns why a command would run unconfined or could do what cannot be undone, and the fix, or nothing."""
        doubts = [await self._sandbox.doubt()]
        if at_risk := await self._sandbox.files_at_risk(_run_id() or ""):
            doubts.append(prompt(__file__, "at risk", paths=_listed(at_risk)))
        return "\n".join(filter(None, doubts))

    async def run(self, command: str, *, timeout: float | None = None) -> CommandResult:
        """Runs a command as `shell` does once the gate has let it: unconfined, if there is a `doubt`."""
        return (await self._run(command, timeout)).result

    async def remember(self, key: str) -> None:
        """Records the folder as it is now, unless the key has a record already."""
        async with locked(self.scope.root):
            await finish_in_thread(record, self.scope, key)

    async def changes(self, key: str) -> Changes:
        """Returns what differs from the record, which another process may have made."""
        async with locked(self.scope.root):
            return await finish_in_thread(compare, self.scope, key)

    async def _reach(self, arguments: dict[str, Any]) -> Reach:
        root, path = self.scope.root, arguments["path"]
        if real := self.scope.relative(path):
            steers = self.scope.admits(real) and self.scope.is_instruction_file(
                real, await finish_in_thread(instruction_files.reached_from, root)
            )
            doubt = prompt(__file__, "steers", path=_listed([real])) if steers else ""
            return Reach(files=(root / real,), folder=root, doubt=doubt)
        if not is_valid(path) or not path or sys.platform == "win32":
            raise ToolError(self.scope.refusal(path))
        # Not refused here, so that the gate denies it and the audit log has the attempt.
        return Reach(files=(Path(os.path.realpath(root / path)),), folder=root)

    async def _reach_of_shell(self, arguments: dict[str, Any]) -> Reach:
        return Reach(folder=self.scope.root, doubt=await self.doubt())

    async def _write(self, path: str, content: str) -> str:
        (text,) = _checked(content)
        async with self._opened(path) as target:
            new = await finish_in_thread(_written, target.content, text)
            if new != target.content:
                await self._check(target, whole=True)
                await finish_in_thread(target.replace, new, _run_id())
        if _is_models_call():
            file_versions.record([target.as_access(new)])
        return prompt(__file__, "written", path=target.path)

    async def _edit(self, path: str, old: str, new: str) -> str:
        old, new = _checked(old, new)
        async with self._opened(path) as target:
            if target.content is None:
                advice = prompt(__file__, "create it")
                if old and (names := await finish_in_thread(near_names, self._folder, target.path)):
                    advice = prompt(__file__, "did you mean", names=" or ".join(names))
                raise ToolError(prompt(__file__, "missing", path=target.path, advice=advice))
            if knows_a_part := await self._objection(target, whole=True):
                await self._check(target, whole=False)
            content, line = await finish_in_thread(edited, target.path, target.content, old, new)
            await finish_in_thread(target.replace, content, _run_id())
        if _is_models_call():
            edit = target.as_access(content)
            if knows_a_part:
                edit["was"], edit["known"] = file_versions.version_of(target.content), True
            file_versions.record([edit])
        return prompt(__file__, "edited", path=target.path, line=line)

    @contextlib.asynccontextmanager
    async def _opened(self, path: str) -> AsyncIterator[Target]:
        async with locked(self.scope.root):
            real = self._target(path)
            try:
                yield await finish_in_thread(Target.read, self.scope.root, real)
            except OSError as error:  # its own message would say where the folder is
                raise ToolError(prompt(__file__, "failed", path=real, cause=error.strerror)) from None

    async def _check(self, target: Target, *, whole: bool) -> None:
        """Refuses a model's change that would be made to something other than what it has seen."""
        if objection := await self._objection(target, whole=whole):
            if objection == "deleted":  # which is all that there is to read
                file_versions.record([target.as_access(None)])
            raise ToolError(prompt(__file__, objection, path=target.path))

    async def _objection(self, target: Target, *, whole: bool) -> Objection | None:
        if not (_is_models_call() and (seen := await _seen())):
            return None
        return await seen.objection(target.root / target.path, target.content, target.changed_at, whole=whole)

    def _target(self, path: str) -> str:
        real = self.scope.relative(path)
        if refusal := self.scope.refusal(path):
            raise ToolError(refusal)
        if not real or not self.scope.admits(real):  # between the two looks
            raise ToolError(prompt(__file__, "failed", path=real, cause="a link has changed"))
        if path.endswith(("/", "\\")):
            raise ToolError(prompt(__file__, "folder", path=real))
        if is_secret_path(real):
            raise ToolError(prompt(__file__, "secret", path=real))
        return real

    async def _run(self, command: str, timeout: float | None = None) -> CommandReport:
        seen = await _seen()
        predict = functools.partial(
            commands.predict, self.scope, command, seen if _is_models_call() else None
        )
        account = await self._sandbox.run_and_report(command, timeout, True, _run_id(), predict)
        if seen and account.steps:
            plain = command if _is_models_call() else ""
            file_versions.record(
                await finish_in_thread(commands.changes_by, self.scope, plain, account.steps, seen)
            )
        for section, paths in (("set aside", account.set_aside), ("overwritten", account.overwritten)):
            if paths:
                first = shlex.quote(printable(paths[0]))
                file_versions.warn(
                    prompt(__file__, f"notice {section}", paths=_listed(paths), run=_run_id(), first=first)
                )
        return account

    async def _shell(self, command: str) -> str:
        try:
            account = await self._run(command)
        except KajitoriError as error:
            raise ToolError(str(error)) from None
        result, barred = account.result, account.barred
        # Before the output, which may be cut and which the command controls.
        if result.timed_out:
            lines = [prompt(__file__, "timed out", seconds=self._sandbox.limits.seconds)]
        else:
            lines = [prompt(__file__, "exit", code=result.exit_code)]
        was_stopped = any(sign in result.output.lower() for sign in _STOPPED)
        lost = [step.path for step in account.steps if commands.is_lost(step)]
        for section, paths in (
            ("undone", result.undone),
            ("set aside", account.set_aside if _run_id() else []),
            ("overwritten", account.overwritten),
            ("not undone", result.not_undone),
            ("lost", lost),
            ("held", barred.held),
            ("uncopied", barred.uncopied if was_stopped else []),
            ("git hidden", barred.in_git if "not a git repository" in result.output.lower() else []),
        ):
            if paths:
                lines.append(prompt(__file__, section, paths=_listed(paths), scope=self.scope))
        touched = [*result.undone, *(_WORD.findall(command) if was_stopped else ())]
        if any(map(instruction_files.named_part, touched)):
            lines.append(prompt(__file__, "guarded"))
        elif was_stopped and ".git/" in result.output:
            lines.append(prompt(__file__, "git read-only"))
        elif was_stopped and not barred.held:
            lines.append(prompt(__file__, "read-only", scope=self.scope))
        told = "\n".join([*lines, result.output]).rstrip()
        if _is_models_call():
            file_versions.record(await finish_in_thread(commands.reads_by, self.scope, command, told))
        return told


def _run_id() -> str | None:
    scope = enclosing_scope()
    return scope.execution.log.run_id if scope else None


def _is_models_call() -> bool:
    """Tells whether a model made this call. A step of the user's own code has no view that could be out of date."""
    scope = enclosing_scope()
    step = scope.execution.recorded.steps.get(scope.key) if scope else None
    return step is not None and step.first.kind == "tool.started"


async def _seen() -> Seen | None:
    scope = enclosing_scope()
    return await Seen.of(scope.execution.log) if scope else None


def _checked(*texts: str) -> list[str]:
    if any(len(text.encode()) > MAX_FILE_BYTES for text in map(mend, texts)):
        raise ToolError(prompt(__file__, "too large", megabytes=MAX_FILE_BYTES // 10**6))
    return list(map(mend, texts))


def _written(before: bytes | None, text: str) -> bytes:
    if before and before != text.encode():
        with contextlib.suppress(UnicodeError):  # a binary file has no encoding to keep
            file = TextFile(before)
            return file.spliced(0, len(file.text), text)
    return text.encode()


def _listed(paths: Sequence[str]) -> str:
    more = [f"+{len(paths) - _PATHS_TOLD}"] * (len(paths) > _PATHS_TOLD)
    return ", ".join([*(shorten(printable(path), 100) for path in paths[:_PATHS_TOLD]), *more])
