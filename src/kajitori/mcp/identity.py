"""This module decides what makes a server the same one as before, so that its pins are found again.
Only digests leave here."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from hashlib import sha256
from json import dumps
from pathlib import Path
from typing import NamedTuple

from kajitori.mcp.config import Server
from kajitori.mcp.redaction import KeyRedactor

_WORD = re.compile(r"[A-Za-z0-9_+.~%-]{8,}")
_VERSION = re.compile(r"v?[0-9]{1,4}(?:\.[0-9]{1,4})+")
_RANDOM = re.compile(r"[0-9]|[A-Za-z]{16}")
_SCRIPT = re.compile(r"[^\s=]+\.(?:py|[cm]?[jt]s|sh|rb|php|jar|dll)")
_RELEASE = re.compile(r"/releases/[^/\"]+")  # a folder that is new at each deploy
_CONTAINERS = ("docker", "podman")


class Identity(NamedTuple):
    """A server with a new `id` takes over the pins of one of the same `shape`, or else of the same `origin`."""

    id: str
    """Of its name and what it runs or reaches, without the keys that are known to be keys."""
    shape: str
    """The same, also without any word that could be a key."""
    origin: str
    """Of its name and its project. An entry keeps this when it is edited."""
    name: str
    place: str
    """For a person to tell two servers of one name apart."""


def identity_of(server: Server, file: Path | None) -> Identity:
    """Returns a server's identity. `file` is the configuration that it stands in, unless it was made in code."""
    entry, keys = server.entry, KeyRedactor(server)

    def plain(text: str) -> str:
        return str(keys.hide(server.expand(text, strict=False)))

    args = list(map(plain, entry.args))
    settings = [f"{name}={plain(value)}" for name, value in sorted((entry.env | entry.headers).items())]
    if entry.url:
        kind = where = [server.destination]
        words = [plain(entry.url), *settings]
    else:
        command = server.expand(entry.command, strict=False)
        program = re.sub(r"[0-9.]*(\.exe)?$", "", os.path.basename(command))  # python3.12 is python
        scripts = [arg for arg in args if _SCRIPT.fullmatch(arg)]
        kind = [program, *(_resolved(script, server.cwd) for script in scripts)]
        where = [program, "" if scripts else _installation(command, program, args, server.cwd)]
        words = [*(_resolved(arg, server.cwd) for arg in args), *settings]
    return Identity(
        _digest(server.name, *where, *words),
        _digest(server.name, *where, *(word if os.path.isabs(word) else _masked(word) for word in words)),
        _digest(server.name, *([str(file.resolve())] if file else [str(server.cwd.resolve()), *kind])),
        server.name,
        f"{kind[0]}, from {file or server.cwd}",
    )


def _resolved(arg: str, cwd: Path) -> str:
    path = os.path.join(cwd, arg)
    return os.path.normpath(path) if arg and os.path.exists(path) else arg


def _installation(command: str, program: str, args: list[str], cwd: Path) -> str:
    """Returns the folder that decides what code a program with no script runs, if there is such a folder."""
    modules = [name.partition(".")[0] for flag, name in itertools.pairwise(args) if flag == "-m"]
    nearby = [*modules, *(f"{name}.py" for name in modules), *(["node_modules"] if program == "npx" else [])]
    is_task = args[:1] in (["run"], ["start"], ["exec"]) and program not in _CONTAINERS  # as in `uv run`
    if is_task or any(os.path.exists(cwd / name) for name in nearby):
        return str(cwd)
    if os.path.dirname(command):
        return os.path.dirname(os.path.normpath(cwd / command))
    folder = os.path.dirname(shutil.which(command) or "")
    return folder if folder and os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg")) else ""


def _masked(text: str) -> str:
    return _WORD.sub(lambda m: "*" if _RANDOM.search(m[0]) and not _VERSION.fullmatch(m[0]) else m[0], text)


def _digest(*parts: str) -> str:
    return sha256(_RELEASE.sub("/releases/*", dumps(parts)).encode()).hexdigest()[:32]
