"""The peers, and their environments, which are built from `locks/` in the cache folder on first use."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from kajitori.core import paths

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Each peer, with the package whose version is its own.
PACKAGES = {
    "pydantic_ai": "pydantic-ai-slim",
    "openai_agents": "openai-agents",
    "langgraph": "langgraph",
    "agno": "agno",
    "mastra": "@mastra/core",
}
PYTHON_PEERS = [name for name in PACKAGES if name != "mastra"]
OLDEST_NODE = (22, 13)


@dataclass(frozen=True)
class Peer:
    command: list[str]
    version: str


class Missing(Exception):
    """A peer cannot be installed here."""


def module(name: str, python: str | Path = sys.executable) -> list[str]:
    return [str(python), "-m", f"benchmarks.overhead.contestants.{name}"]


def prepare(name: str) -> Peer:
    """Raises `Missing`."""
    try:
        cache().mkdir(parents=True, exist_ok=True)
        with FileLock(cache() / "building.lock"):
            return _python_peer(name) if name in PYTHON_PEERS else _mastra()
    except OSError as error:
        raise Missing(str(error)) from None


def cache() -> Path:
    return paths.cache() / "overhead"


def _python_peer(name: str) -> Peer:
    lock = HERE / "locks" / f"{name}.txt"
    pins = lock.read_text(encoding="utf-8")
    folder = _folder(name, pins + sys.version + sys.base_prefix)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (folder / "ready").exists():
        uv = os.environ.get("UV") or shutil.which("uv")
        if not uv:
            raise Missing("uv is not on the PATH")
        _begin(folder)
        _run([uv, "venv", "--python", sys.executable, folder], cache())
        _run([uv, "pip", "sync", "--compile-bytecode", "--python", python, lock], cache())
        (folder / "ready").touch()
    (version,) = re.findall(rf"^{PACKAGES[name]}==(\S+)", pins, re.MULTILINE)
    return Peer(module(f"with_{name}", python), version)


def _mastra() -> Peer:
    locks = HERE / "locks" / "mastra"
    pins = (locks / "package-lock.json").read_text(encoding="utf-8")
    node = _node()
    folder = _folder("mastra", pins)
    if not (folder / "ready").exists():
        path = os.pathsep.join([str(Path(node).parent), os.environ.get("PATH", "")])
        if not (npm := shutil.which("npm", path=path)):
            raise Missing("npm is not on the PATH")
        _begin(folder)
        shutil.copytree(locks, folder)
        _run([npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"], folder, PATH=path)
        (folder / "ready").touch()
    script = shutil.copy(
        HERE / "contestants" / "with_mastra.mjs", folder
    )  # Node looks for packages beside it
    version = json.loads(pins)["packages"][f"node_modules/{PACKAGES['mastra']}"]["version"]
    return Peer([node, str(script)], f"{version} on Node {_run([node, '--version'], folder)}")


def _node() -> str:
    """The PATH's Node if it is new enough, or else conda-forge's."""
    if node := shutil.which("node"):
        version = tuple(map(int, re.findall(r"\d+", _run([node, "--version"], cache()))))
        if version >= OLDEST_NODE:
            return node
    folder = cache() / "node"
    if not (folder / "ready").exists():
        _begin(folder)
        wanted = "nodejs>={}.{}".format(*OLDEST_NODE)
        _run([sys.executable, ROOT / ".ci" / "conda.py", folder, wanted], cache())
        (folder / "ready").touch()
    return str(folder / ("node.exe" if os.name == "nt" else "bin/node"))


def _folder(name: str, made_from: str) -> Path:
    return cache() / f"{name}-{hashlib.sha256(made_from.encode()).hexdigest()[:12]}"


def _begin(folder: Path) -> None:
    print(f"Building {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted try left


def _run(command: list[str | Path], folder: Path, **variables: str) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise Missing(f"{Path(command[0]).name} failed: {' '.join(done.stderr.split())[-300:]}")
    return done.stdout.strip()
