"""This module tells which files are the user's own code, and whether any has changed."""

from __future__ import annotations

import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_Stamp = tuple[int, int] | None


def own_files(names: Iterable[object]) -> set[Path]:
    """Returns the files that are not of Python's library, an installed package or kajitori."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = [_PACKAGE, *map(Path, libraries)]
    paths = {Path(name).absolute() for name in names if isinstance(name, str) and name.endswith(".py")}
    return {path for path in paths if not any(path.is_relative_to(each) for each in installed)}


def imported_files() -> set[Path]:
    # By `vars`, since asking a lazy module for an attribute would load it.
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    return own_files(vars(module).get("__file__") for module in modules)


def files_behind(error: BaseException) -> set[Path]:
    """A module that failed to load is no longer among the imported ones."""
    frames = traceback.extract_tb(error.__traceback__)
    return own_files([*(frame.filename for frame in frames), getattr(error, "filename", None)])


class Watch:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._since = time.time_ns()
        self.stamps = {path: _stamp(path) for path in paths}

    def add(self, paths: Iterable[Path]) -> None:
        for path in set(paths) - self.stamps.keys():
            stamp = _stamp(path)
            # It may have been saved again between its import and now.
            is_newer = stamp and self._since < stamp[0] <= time.time_ns()
            self.stamps[path] = None if is_newer else stamp

    def changed(self) -> Path | None:
        return next((path for path, stamp in self.stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: Path) -> _Stamp:
    """Of a folder, only the names of its modules count."""
    try:
        if path.is_dir():
            return 0, hash(frozenset(path.glob("*.py")))
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
