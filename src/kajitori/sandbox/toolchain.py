"""This module finds what a command needs from outside its folder: programs, and an environment with no secrets."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
# Not all of /etc: it holds password hashes, private keys and the tokens of package registries.
_SETTINGS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "localtime", "timezone", "os-release"),
    *("fonts", "java*", "python3*", "perl", "mime.types", "protocols", "services", "ssl/certs"),
    "ssl/openssl.cnf",
)
_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg", "pkg", "src", "Cellar", "opt")
_OF_A_MANAGER = (
    "bin",
    "shims",
    "libexec",
    "versions",
    "version",
    "plugins",
    "pyenv.d",
    "rbenv.d",
    "installs",
)
_INHERITED = (
    *("LANG", "LC_ALL", "LC_CTYPE", "TZ", "JAVA_HOME", "PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN"),
    *("SYSTEMROOT", "COMSPEC", "PATHEXT"),
)
_BIN = "Scripts" if sys.platform == "win32" else "bin"


def program(name: str, root: Path | None) -> str | None:
    """Returns a program to run outside the sandbox, so never one that a command could have put in the folder."""
    folders = [str(folder) for folder in _on_path() if not (root and folder.resolve().is_relative_to(root))]
    return shutil.which(name, path=os.pathsep.join(folders))


def environment(root: Path, temporary: str) -> dict[str, str]:
    own = [root / ".venv" / _BIN, root / "venv" / _BIN, root / "node_modules" / ".bin"]
    folders = [*filter(os.path.isdir, own), *_on_path(), Path(sys.executable).parent, "/usr/bin", "/bin"]
    variables = {
        "LANG": "C.UTF-8",
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        "PATH": os.pathsep.join(dict.fromkeys(map(str, folders))),
        **dict.fromkeys(("HOME", "TMPDIR", "TEMP", "TMP"), temporary),
        # Nobody is there to answer a prompt or to leave a pager.
        **{"TERM": "dumb", "NO_COLOR": "1", "CI": "1", "PAGER": "cat", "GIT_PAGER": "cat", "EDITOR": "false"},
        **{"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"},
        # Otherwise git prints a Japanese file name as octal escapes.
        **{"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.quotepath", "GIT_CONFIG_VALUE_0": "false"},
        **{"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
        "PYTEST_ADDOPTS": f"-o 'cache_dir={temporary}/pytest-cache'",
        "RUFF_CACHE_DIR": f"{temporary}/ruff-cache",
        "MYPY_CACHE_DIR": f"{temporary}/mypy-cache",
        **{"UV_OFFLINE": "1", "UV_NO_SYNC": "1"},
    }
    for folder in _on_path():
        for manager in ("pyenv", "rbenv"):
            if folder.name == "shims" and manager in folder.parent.name and (folder / "../versions").is_dir():
                variables[f"{manager.upper()}_ROOT"] = str(folder.parent)
    if rustup := _rustup():
        variables["RUSTUP_HOME"] = str(rustup)
    return variables


def readable(root: Path) -> list[Path]:
    """Returns paths outside the folder, none below another. Never the home folder, nor one that holds the project."""
    wanted = [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
    for prefix in {sys.prefix, sys.base_prefix}:
        wanted += _parts(Path(prefix))
    for folder in _on_path():
        if not _is_system(folder) and not folder.resolve().is_relative_to(root):
            wanted += _installed_at(folder)
    for python in (Path(sys.executable), root / ".venv/bin/python", root / "venv/bin/python"):
        wanted += _interpreter(python)
    if rustup := _rustup():
        wanted += [rustup]
    chosen = [Path(path) for path in _SYSTEM if os.path.exists(path)]
    for path in sorted(set(filter(os.path.exists, wanted))):
        too_wide = any(whole.is_relative_to(path.resolve()) for whole in (_home(), root))
        # Inside the folder, under whatever spelling, it could be a link that a command has made.
        planted = path.parent.resolve().is_relative_to(root) or path.is_relative_to("/proc")
        if not (too_wide or planted or any(map(path.is_relative_to, (root, *chosen)))):
            chosen.append(path)
    return chosen


def _installed_at(folder: Path) -> Iterator[Path]:
    yield folder
    if folder.name == "shims":
        yield from (folder.parent / name for name in _OF_A_MANAGER)
    elif folder.name == "bin":
        yield from _parts(folder.parent)
        # pipx and uv put links here, to environments of their own.
        for link in filter(os.path.islink, folder.glob("*")):
            target = Path(os.path.realpath(link))
            if target.parent.name == "bin" and not _is_system(target):
                yield from _parts(target.parent.parent)
                yield from _interpreter(target.with_name("python"))


def _interpreter(python: Path) -> Iterator[Path]:
    """Yields each Python that a chain of links passes. A command may have made the link, so it must be a real one."""
    for _ in range(10):
        if any(python.parent.parent.glob("lib/python3*/os.py")):
            yield from _parts(python.parent.parent)
        if not os.path.islink(python):
            break
        python = Path(os.path.normpath(python.parent / os.readlink(python)))


def _parts(prefix: Path) -> list[Path]:
    """Returns the parts of a prefix that may be read. `~/bin` does not make `~/src` part of a toolchain, and
    `~/.cargo` has its token beside `bin`."""
    if prefix.resolve() == _home() or prefix == prefix.parent:
        return [prefix / "bin"]
    is_go = os.path.exists(prefix / "bin/gofmt")
    return [prefix / name for name in _OF_A_PREFIX if is_go or name not in ("src", "pkg")]


def _rustup() -> Path | None:
    folder = Path(os.environ.get("RUSTUP_HOME") or _home() / ".rustup")
    return folder if os.path.isdir(folder / "toolchains") else None


def _home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))


def _is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, _SYSTEM))


def _on_path() -> list[Path]:
    folders = dict.fromkeys(map(os.path.normpath, os.get_exec_path()))
    return [Path(folder) for folder in folders if os.path.isabs(folder) and os.path.isdir(folder)]
