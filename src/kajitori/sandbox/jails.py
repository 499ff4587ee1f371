"""This module confines a command with bubblewrap on Linux, or with Seatbelt, which is untried, on macOS."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kajitori.core.errors import KajitoriError
from kajitori.core.own_files import JOURNAL_FILES, OwnFiles
from kajitori.core.text import shorten
from kajitori.sandbox import toolchain
from kajitori.sandbox.gitview import GitView
from kajitori.sandbox.layout import Layout
from kajitori.sandbox.process import ProcessTimeout, run_process

_PROBE_SECONDS = 20.0
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_ALREADY = "If this process is already confined, as in a throwaway container, set KAJITORI_CONFINED=1."
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
_MAC_SYSTEM = ("/System", "/Library/Developer", "/Library/Frameworks", "/Applications/Xcode.app", "/dev")
_MAC_SETTINGS = ("/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select")


class SandboxUnavailable(KajitoriError):
    """Commands cannot be confined here. The message has the cause and the fix."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"The sandbox cannot start: {self.cause}\n{_ALREADY}"


@dataclass(frozen=True, slots=True)
class JailSpec:
    """`JailSpec` holds all that one command may see. `record` is a private folder that lasts as long as the command."""

    root: Path
    layout: Layout
    git: GitView
    readable: list[Path]
    record: Path
    temporary_bytes: int
    shadows: dict[str, Path] = field(default_factory=dict)

    def hidden(self) -> list[Path]:
        """Returns the paths to hide beyond what the layout hides."""
        ours: list[Path] = []
        for home in OwnFiles().homes:
            if not home.is_relative_to(self.root) and any(map(home.is_relative_to, self.readable)):
                ours += [home / name for name in JOURNAL_FILES] if self.root.is_relative_to(home) else [home]
        return [*self.git.hidden, *filter(Path.exists, ours)]


@dataclass(frozen=True, slots=True)
class Bubblewrap:
    program: str
    limits_tmpfs: bool
    name = "bubblewrap"

    def temporary(self, record: Path) -> str:
        return "/tmp"

    def prefix(self, spec: JailSpec) -> list[str]:
        """Returns the arguments, without `--ro-bind / /`, which leaves every file readable and every Unix socket
        connected."""
        size = ["--size", str(spec.temporary_bytes)] * self.limits_tmpfs
        argv = [self.program, *_ISOLATION, "--info-fd", "4", "--proc", "/proc", "--dev", "/dev"]
        argv += [*size, "--tmpfs", "/dev/shm", *size, "--tmpfs", "/tmp"]
        (empty := spec.record / "empty").touch()
        (nothing := spec.record / "nothing").mkdir()
        (hosts := spec.record / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n", encoding="utf-8")
        mounts = [("--ro-bind", path, path) for path in spec.readable]
        mounts.append(("--ro-bind", hosts, Path("/etc/hosts")))
        hidden = spec.hidden()
        for name, access in spec.layout.mounts.items():
            path = spec.root / name
            if access == "none":
                hidden.append(path)
            else:
                mounts.append(
                    ("--bind" if access == "write" else "--ro-bind", spec.shadows.get(name, path), path)
                )
        mounts += [("--ro-bind", source, path) for path, source in spec.git.shown.items()]
        mounts += [("--ro-bind", nothing if path.is_dir() else empty, path) for path in hidden]
        for option, source, path in sorted(mounts, key=lambda mount: len(mount[2].parts)):
            argv += [option, str(source), str(path)]
        return [*argv, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(spec.root), "--"]


@dataclass(frozen=True, slots=True)
class Seatbelt:
    program: str
    name = "Seatbelt (untried)"

    def temporary(self, record: Path) -> str:
        return os.path.realpath(record / "tmp")

    def prefix(self, spec: JailSpec) -> list[str]:
        """Returns the arguments and the profile. The last rule that matches decides.
        Paths are parameters, so no name can be read as a rule."""
        paths: list[str] = []

        def rule(verdict: str, path: str | Path) -> str:
            paths.append(os.path.realpath(path))
            return f'({verdict} (subpath (param "P{len(paths) - 1}")))'

        rules = [
            "(version 1) (deny default) (allow process-exec process-fork sysctl-read file-read-metadata)",
            "(allow signal process-info* (target same-sandbox))",
            '(deny sysctl-read (sysctl-name-prefix "kern.procargs"))',
            '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
            '(allow file-read* (literal "/")) (allow file-write-data (literal "/dev/null"))',
        ]
        shared = [path for path, source in spec.git.shown.items() if path == source]
        rules += [
            rule("allow file-read*", p)
            for p in (*map(Path, _MAC_SYSTEM + _MAC_SETTINGS), *spec.readable, *shared)
        ]
        for name, access in sorted(spec.layout.mounts.items()):
            rules.append(rule(f"{'deny' if access == 'none' else 'allow'} file-read*", spec.root / name))
            rules.append(rule(f"{'allow' if access == 'write' else 'deny'} file-write*", spec.root / name))
            # As with a mount point, the folder itself stays where it is.
            rules.append(f'(deny file-write-unlink (literal (param "P{len(paths) - 1}")))')
        # Seatbelt cannot show one file in place of another.
        configs = [path for path in spec.git.shown if path.name.startswith("config")]
        rules += [rule("deny file-read*", path) for path in (*spec.hidden(), *configs)]
        for home in OwnFiles().homes:
            rules += [rule("deny file-read* file-write*", home / name) for name in JOURNAL_FILES]
        rules.append(rule("allow file-read* file-write*", self.temporary(spec.record)))
        defined = [f"-DP{number}={path}" for number, path in enumerate(paths)]
        return [self.program, "-p", "\n".join(rules), *defined, "--"]


Jail = Bubblewrap | Seatbelt


async def find_jail(root: Path | None) -> Jail:
    """Returns a jail that has just run a command here. Raises `SandboxUnavailable`."""
    system: str = sys.platform
    if system == "darwin":
        jail = Seatbelt("/usr/bin/sandbox-exec")
        if failure := await _failure(jail.program, "-p", "(version 1) (allow default)", "/usr/bin/true"):
            raise SandboxUnavailable(f"Seatbelt said: {failure}. Run kajitori outside any other sandbox.")
        return jail
    if system != "linux":
        raise SandboxUnavailable("there is none for this system. On Windows, run kajitori in WSL 2.")
    if not (program := toolchain.program("bwrap", root)):
        raise SandboxUnavailable(
            "bubblewrap is not installed. Install it: sudo apt install bubblewrap (or dnf, pacman, apk)."
        )
    # Only `true` runs, so it may see everything.
    trial = (*_ISOLATION, "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    if not await _failure(program, *trial, "--size", "4096", "--tmpfs", "/tmp", "/bin/sh", "-c", "true"):
        return Bubblewrap(program, limits_tmpfs=True)
    if not (failure := await _failure(program, *trial, "/bin/sh", "-c", "true")):
        return Bubblewrap(program, limits_tmpfs=False)  # before 0.7
    raise SandboxUnavailable(f"{failure}. {_fix(failure, program)}")


def first_process(record: Path) -> int | None:
    """Returns the process that bubblewrap started in the sandbox. It outlives all the others."""
    try:
        return int(json.loads((record / "info").read_bytes())["child-pid"])
    except (OSError, ValueError, KeyError):
        return None


async def _failure(*argv: str) -> str:
    try:
        done = await run_process(argv, env={}, timeout=_PROBE_SECONDS)
    except (OSError, ProcessTimeout) as error:
        return str(error).rstrip(".")
    said = shorten(done.stderr, 200).rstrip(".")
    return (said or f"{argv[0]} exited with {done.exit_code}") if done.exit_code else ""


def _fix(failure: str, program: str) -> str:
    restricted = os.access(_APPARMOR, os.R_OK) and _APPARMOR.read_bytes().strip() == b"1"
    if restricted or "RTM_NEWADDR" in failure or "uid map" in failure:
        profile = f"abi <abi/4.0>, profile bwrap {os.path.realpath(program)} flags=(unconfined) {{ userns, }}"
        return (
            "AppArmor forbids user namespaces, as on Ubuntu 24.04. Allow them for bubblewrap: "
            f"echo '{profile}' | sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"
        )
    return (
        "It needs user namespaces. Start a container with --security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined; "
        "on a host, run sudo sysctl user.max_user_namespaces=15000."
    )
