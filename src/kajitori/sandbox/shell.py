"""This module runs shell commands in one folder, with no network, no secrets, and writes only in scope."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from kajitori.core import threads
from kajitori.core.errors import UsageError
from kajitori.core.text import mend
from kajitori.sandbox import (
    copies,
    instruction_files,
    layout,
    locking,
    retention,
    shadow_folders,
    toolchain,
    undo,
)
from kajitori.sandbox.gitview import git_view
from kajitori.sandbox.jails import Bubblewrap, Jail, JailSpec, SandboxUnavailable, find_jail
from kajitori.sandbox.locking import finish_in_thread
from kajitori.sandbox.paths import printable
from kajitori.sandbox.patterns import Patterns
from kajitori.sandbox.process import ProcessTimeout, kill_tree, run_supervised
from kajitori.sandbox.scope import WriteScope

MAX_COMMAND_BYTES = 100_000
TIMED_OUT = 124
_WATCH_SECONDS = 0.5
# Our end of the input closes when we die, even by kill -9. The watcher then
# notes the time and ends what is left. Descriptor 4 is where bubblewrap names its first process.
_LAUNCHER = f"""
exec 3<&0 </dev/null 2>&1
(read line <&3; true >"$1/{undo.ENDED}"; kill -9 0) >/dev/null 2>&1 &
exec 3<&- 4>"$1/info"
ulimit -c 0; ulimit -d "$2" 2>/dev/null; ulimit -f "$3" 2>/dev/null
shift 3
exec "$@"
"""


@dataclass(frozen=True, slots=True)
class Limits:
    """`Limits` says how much one command may take.

    Memory is for all its processes; `file_bytes` is for each file, and for all of /tmp.
    `copy_file_bytes` and `copy_bytes` bound what is copied so that a run can be undone: of one file, and of the folder.
    """

    NOT_IN_STEP_KEYS: ClassVar = ("copy_file_bytes", "copy_bytes")
    seconds: float = 300.0
    memory_bytes: int = 4_000_000_000
    file_bytes: int = 1_000_000_000
    output_characters: int = 30_000
    processes: int = 512
    copy_file_bytes: int = 200_000_000
    copy_bytes: int = 2_000_000_000

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            _check_positive(f"The limit {name}", value)


@dataclass(frozen=True, slots=True)
class CommandResult:
    """`CommandResult` holds what a shell command gave.

    `output` is both streams, in order. `undone` paths were changed outside the scope and have been put back;
    `not_undone` ones could not be. After a timeout, `exit_code` is 124."""

    exit_code: int
    output: str
    timed_out: bool = False
    undone: list[str] = field(default_factory=list)
    not_undone: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Prediction:
    """A `Prediction` names more files to make read-only for one command, and where it can write, if that is known."""

    held: Collection[str] = ()
    reach: list[str] | None = None
    unseen: Collection[str] = ()
    """The files with changes that the model has not seen, whether held or not."""


@dataclass(slots=True)
class Restrictions:
    """`Restrictions` holds what the jail withheld beyond the scope. `in_git` are the files for which git is hidden."""

    uncopied: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    in_git: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CommandReport:
    """`CommandReport` holds a command's result, what it changed in scope, and the files that were set aside."""

    result: CommandResult
    steps: list[copies.Step]
    barred: Restrictions
    set_aside: list[str]
    overwritten: list[str]
    """Those of the prediction's `unseen` files that changed all the same."""


class Sandbox:
    """`Sandbox` runs shell commands confined to a folder and a scope, with no network.

    Commands in one folder take turns, across processes too.

    Args:
        allowed, scratch, protected: What may be written, as for `WriteScope`.
        withheld: What may be neither read nor written.
        confined: This process is already confined, so where the sandbox cannot start, do without it.
            None leaves that to `KAJITORI_CONFINED=1`.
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
    ) -> None:
        unwritable = (*Patterns(protected, "protected").entries, *Patterns(withheld, "withheld").entries)
        self.scope = WriteScope(folder, allowed, scratch, unwritable)
        self.withheld = Patterns.forbidding(withheld, "withheld", self.scope.root)
        self.limits = limits or Limits()
        self._room = undo.CopyLimits(int(self.limits.copy_file_bytes), int(self.limits.copy_bytes))
        self._confined = confined
        self._jail: Jail | None = None

    async def doubt(self) -> str:
        """Returns why a command would run unconfined, and the fix. Empty if it would be confined."""
        try:
            await self._find_jail(unconfined=False)
        except SandboxUnavailable as error:
            return str(error)
        return ""

    async def run(
        self, command: str, *, timeout: float | None = None, unconfined: bool = False
    ) -> CommandResult:
        """Runs a command. Where the sandbox cannot start, raises `SandboxUnavailable` unless `unconfined` allows doing
        without.

        The environment is clean, the limits hold and changes are checked even then.
        """
        return (await self.run_and_report(command, timeout, unconfined)).result

    async def run_and_report(
        self,
        command: str,
        timeout: float | None,
        unconfined: bool,
        run_id: str | None = None,
        predict: Callable[[], Prediction] = Prediction,
    ) -> CommandReport:
        """Runs a command and reports what it changed. With a `run_id`, the changes can be undone. `predict` is
        called once the folder is ours."""
        if not isinstance(command, str) or not command.strip() or "\0" in command:
            raise UsageError("A command is text with no NUL in it, such as: ls")
        if len((command := mend(command)).encode()) > MAX_COMMAND_BYTES:
            raise UsageError(
                f"The command is over {MAX_COMMAND_BYTES:,} bytes. Put it in a file and run that."
            )
        seconds = self.limits.seconds if timeout is None else timeout
        _check_positive("A timeout", seconds)
        jail = await self._find_jail(unconfined)
        root = self.scope.root
        async with locking.locked(root) as record:
            try:
                owner = (
                    copies.NOBODY if run_id is None else await finish_in_thread(retention.enrol, run_id, root)
                )
                argv, variables, barred, prediction = await self._prepare(
                    jail, record, seconds, owner, predict
                )
                result = await self._execute([*argv, *_shell(), command], variables, seconds, record)
            finally:
                settled = await finish_in_thread(locking.settle, root, late=False)
        result = dataclasses.replace(
            result,
            undone=[printable(path) for path in settled.restored],
            not_undone=[printable(path) for path in settled.failed],
        )
        overwritten = [step.path for step in settled.steps if step.path in prediction.unseen]
        return CommandReport(result, settled.steps, barred, settled.set_aside, overwritten)

    async def files_at_risk(self, run_id: str) -> list[str]:
        """Returns the files that are too large to copy, where there is no jail to keep a command from them."""
        if await self._find_jail(unconfined=True):
            return []
        with locking.explained(self.scope.root):
            return await finish_in_thread(
                undo.past_limits, self.scope, copies.owners_folder(run_id).name, self._room
            )

    async def _find_jail(self, unconfined: bool) -> Jail | None:
        stated = os.environ.get("KAJITORI_CONFINED") == "1" if self._confined is None else self._confined
        try:
            # Kept once found: a sandbox that breaks later fails the command, and is not quietly left out.
            self._jail = self._jail or await find_jail(self.scope.root)
        except SandboxUnavailable:
            if not (stated or unconfined):
                raise
        return self._jail

    async def _prepare(
        self, jail: Jail | None, record: Path, seconds: float, owner: str, predict: Callable[[], Prediction]
    ) -> tuple[list[str], dict[str, str], Restrictions, Prediction]:
        scope, root, limits, barred = self.scope, self.scope.root, self.limits, Restrictions()
        if owner != copies.NOBODY:
            scope = scope.without_instruction_files(
                await finish_in_thread(instruction_files.reached_from, root)
            )
        (record / "tmp").mkdir(parents=True)
        listing = await finish_in_thread(layout.survey, scope, self.withheld)
        await finish_in_thread(layout.drop_stale_bytecode, scope, listing)
        mounts, prefix, temporary = layout.Layout({"": "write"}), [], str(record / "tmp")
        if jail:
            mounts = await finish_in_thread(layout.plan, scope, self.withheld, listing)
        bare = await finish_in_thread(undo.prepare, scope, mounts, owner, self._room)
        prediction = await finish_in_thread(predict)
        if jail:
            if prediction.reach == []:  # so whatever changes meanwhile is certainly somebody else's work
                mounts = mounts.read_only()
            mounts, barred.uncopied = await finish_in_thread(layout.with_read_only, mounts, root, bare)
            mounts, barred.held = await finish_in_thread(layout.with_read_only, mounts, root, prediction.held)
            git = await git_view(root, listing, mounts, self.withheld, record)
            barred.in_git = git.hidden_for
            readable = await finish_in_thread(toolchain.readable, root)
            spec = JailSpec(root, mounts, git, readable, record, int(limits.file_bytes))
            if isinstance(jail, Bubblewrap):
                mounts, folders = await finish_in_thread(shadow_folders.prepare, record, root, mounts)
                spec = dataclasses.replace(spec, layout=mounts, shadows=folders)
            prefix = jail.prefix(spec)
            temporary = jail.temporary(record)
        await finish_in_thread(undo.arm, record, scope, mounts, owner, self._room, seconds, prediction.reach)
        sizes = [str(math.ceil(limits.memory_bytes / 1024)), str(math.ceil(limits.file_bytes / 512))]
        launcher = ["/bin/sh", "-c", _LAUNCHER, "sh", str(record), *sizes] * (os.name == "posix")
        # The jail gets this environment too: a command can read its jailer's in /proc/1/environ.
        return [*launcher, *prefix], toolchain.environment(root, temporary), barred, prediction

    async def _execute(
        self, argv: list[str], variables: dict[str, str], seconds: float, record: Path
    ) -> CommandResult:
        pid: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        watch = asyncio.ensure_future(self._watch(asyncio.shield(pid), record))
        try:
            done = await run_supervised(
                argv, cwd=self.scope.root, timeout=seconds, env=variables, started=pid.set_result
            )
        except ProcessTimeout as late:
            return CommandResult(TIMED_OUT, self._cut(late.stdout + late.stderr), timed_out=True)
        finally:
            excess = watch.result() if watch.done() and not watch.cancelled() else ""
            watch.cancel()
        code = done.exit_code if done.exit_code >= 0 else 128 - done.exit_code
        return CommandResult(code, self._cut(done.stdout + done.stderr) + excess)

    async def _watch(self, started: asyncio.Future[int], record: Path) -> str:
        """Ends a command that goes over its limits. The system's limit on memory is for each process, and its limit
        on processes does not bind root."""
        pid = await started
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(OSError):
                os.utime(record / undo.ALIVE)
            sizes = await threads.in_thread(_memory_of_family, pid)
            if len(sizes) > self.limits.processes:
                excess = f"{self.limits.processes:,} processes"
            elif sum(sizes) > self.limits.memory_bytes:
                excess = f"{self.limits.memory_bytes / 10**6:,.0f} MB of memory"
            else:
                continue
            kill_tree(pid, running=True)
            return f"\n[Ended: over the limit of {excess}.]"

    def _cut(self, output: str) -> str:
        limit = int(self.limits.output_characters)
        if len(output) <= limit:
            return output
        head = limit // 3
        return f"{output[:head]}\n[The middle of the output is left out.]\n{output[head - limit :]}"


def _shell() -> list[str]:
    if sys.platform == "win32":
        return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c"]
    return [shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh", "-c", "--"]


def _memory_of_family(pid: int) -> list[int]:
    import psutil

    sizes = []
    with contextlib.suppress(psutil.Error):
        for process in (first := psutil.Process(pid), *first.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_info().rss)
    return sizes


def _check_positive(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{what} is a number above zero; got {value!r}.")
