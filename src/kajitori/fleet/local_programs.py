"""This module finds the programs of PostgreSQL and Temporal, and fetches them from conda-forge where there are none."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from kajitori.core import paths
from kajitori.core.errors import KajitoriError, UsageError

# A data folder belongs to one major version of PostgreSQL, so that one is pinned.
PACKAGES = ("postgresql=18", "pgvector>=0.8", "temporalio-cli")
OLDEST_POSTGRES = 17  # for the built-in locale, which is the same on every system
_SYSTEM_CACHE = Path("/var/cache/kajitori")
_COMPLETE = "kajitori-format-1"  # written last, so that half a download is never used


class ServiceError(KajitoriError):
    """A local server cannot be found, fetched or started."""


class ProgramMissing(ServiceError):
    """Fetching would help."""


def is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise UsageError("The local servers need Linux or macOS. On Windows, use WSL or compose.yaml.")


def find(name: str) -> Path:
    """Finds `postgres` or `temporal` in KAJITORI_SERVICES_BIN, or else on PATH, or else in the fetched copy."""
    if chosen := os.environ.get("KAJITORI_SERVICES_BIN"):
        program = Path(chosen).expanduser().absolute() / name
        if flaw := _flaw(program):
            raise ServiceError(
                f"KAJITORI_SERVICES_BIN cannot be used: {program} {flaw}. Correct or unset it."
            )
        return program
    if (found := shutil.which(name)) and not _flaw(Path(found).resolve()):
        return Path(found).resolve()
    if folder := fetched():
        return folder / name
    raise ProgramMissing(f"No usable `{name}` was found. `kajitori services` fetches one.")


def every_copy(name: str) -> list[Path]:
    """Returns every copy of a client program, in the order in which `find` looks."""
    folders = (os.environ.get("KAJITORI_SERVICES_BIN"), os.environ.get("PATH"), fetched())
    return [Path(found) for folder in folders if folder and (found := shutil.which(name, path=folder))]


def fetched() -> Path | None:
    """Returns the folder of the fetched programs, if all of them have arrived."""
    prefix = _prefix()
    return prefix / "bin" if (prefix / _COMPLETE).exists() else None


def fetch_if_missing(say: Callable[[str], None]) -> None:
    try:
        find("postgres"), find("temporal")
    except ProgramMissing:
        fetch(say)


def fetch(say: Callable[[str], None]) -> Path:
    """Downloads the programs unless that has been done, and returns their folder."""
    refuse_windows()
    if folder := fetched():
        return folder
    try:
        from rattler import VirtualPackage, install, solve
    except ImportError:
        raise UsageError("Fetching the servers needs an extra: pip install 'kajitori[temporal]'") from None
    from filelock import FileLock

    async def download() -> None:
        records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
        await install(records, target_prefix=prefix, show_progress=False)

    prefix = _prefix()
    say(f"Fetching PostgreSQL and Temporal from conda-forge, once: about 90 MB, and 730 MB in {prefix}.")
    mask = os.umask(0o022)  # PostgreSQL may be run by another user
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not fetched():
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(download())
                (prefix / _COMPLETE).touch()
    except Exception as error:  # rattler's errors have no base class of their own
        raise ServiceError(
            f"Cannot fetch the servers: {error}\nTry again, or install PostgreSQL, pgvector and the "
            "Temporal CLI yourself and name the folder of their programs in KAJITORI_SERVICES_BIN."
        ) from None
    finally:
        os.umask(mask)
    return prefix / "bin"


def _prefix() -> Path:
    cache = paths.cache()
    return (_SYSTEM_CACHE if _is_out_of_reach(cache) else cache) / "services"


def _is_out_of_reach(path: Path) -> bool:
    """Root runs PostgreSQL as another user, who cannot enter a folder such as /root."""
    if not is_root():
        return False
    path = path.resolve()
    return any(step.exists() and not step.stat().st_mode & stat.S_IXOTH for step in (path, *path.parents))


def _flaw(program: Path) -> str | None:
    if not os.access(program, os.X_OK):
        return "is missing"
    if program.name != "postgres":
        return None
    if _is_out_of_reach(program):
        return "is out of the reach of the unprivileged user who runs it in place of root"
    try:
        asking = [str(program.with_name("pg_config")), "--version", "--sharedir"]
        version, share = subprocess.check_output(asking, text=True, timeout=30).splitlines()
    except (OSError, ValueError, subprocess.SubprocessError):
        return "has no working pg_config beside it"
    major = re.search(r"\d+", version)
    if not major or int(major[0]) < OLDEST_POSTGRES:
        return f"is older than PostgreSQL {OLDEST_POSTGRES}"
    if not Path(share, "extension", "vector.control").exists():
        return "lacks pgvector"
    return None
