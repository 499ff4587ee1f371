"""This module holds the one rule for which files are kajitori's own, and so are never opened for a user or a model.

POSIX drops every lock that a process holds on a file when any descriptor of that file closes. To read the journal
as a document would therefore hand live runs to another process, and let it delete the write-ahead log under us.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from functools import cached_property
from pathlib import Path

from kajitori.core import paths

CAUSE = "is one of kajitori's own files"
JOURNAL_FILES = (
    *("journal.db", "journal.db-wal", "journal.db-shm", "journal.db-journal", "journal.lock"),
    *("journal.key", "journal.new", "vault.key", "vault.new"),
)
# The home folder may be a project too, with a `mail` or a `services` of its own, so only our names in them count.
_IN_FOLDERS = {
    "mail": r"logins",
    "schedules": r"[0-9a-f]{24}\.(json|lock)",
    "services": r"lock|pgpass|postgresql/(data|unfinished)|temporal/temporal\.db[^/]*",
    "slack": r"[^/]+\.db(-wal|-shm|-journal)?",
    "workspaces": r"folders|runs",
}
_NAMES = "|".join(
    [*map(re.escape, JOURNAL_FILES), "mcp-tokens", *(f"{name}/({own})" for name, own in _IN_FOLDERS.items())]
)
SHARED_FOLDERS = ("", *_IN_FOLDERS, "services/postgresql", "services/temporal")
"""The folders, from the home folder, in which our files may stand beside a user's."""

held_homes: dict[int, Path] = {}
"""The folders of the journals that this process has chosen or has open, by the id of what holds each."""


class OwnFiles:
    """`OwnFiles` knows our files by their places and their inodes, which finds hard links and second mounts too.

    It looks at the disk once, so make one for each listing or reading.
    """

    def __init__(self) -> None:
        self._chosen = _chosen()
        named = {Path(os.path.realpath(home)) for home in {paths.home(), paths.default_home()}}
        self.homes = sorted({*named, *held_homes.copy().values()})
        starts = "|".join(sorted(re.escape(home.as_posix().rstrip("/")) for home in self.homes))
        self._paths = re.compile(f"({starts})/({_NAMES})(/|$)", re.IGNORECASE)

    def is_stale(self) -> bool:
        """Checks, cheaply, whether a journal has been chosen or opened since this was made."""
        return self._chosen != _chosen()

    def names(self, real: str | Path) -> bool:
        """Returns whether an absolute path with no links in it is ours, or would be if something were put there."""
        return bool(self._paths.match(os.fspath(real).replace(os.sep, "/")))

    def holds(self, real: str | Path, status: os.stat_result) -> bool:
        """Returns whether the file at such a path is ours, under that name or another."""
        return self.names(real) or self._is_twin(status)

    def leads_to(self, path: str | os.PathLike[str]) -> bool:
        """Returns whether any path, once its links are followed, is ours."""
        real = os.path.realpath(path)
        try:
            return self.holds(real, os.stat(real))
        except OSError:
            return self.names(real)

    def checked(self, descriptor: int) -> int:
        """Refuses a file of ours that was swapped in after its path was judged."""
        if self._is_twin(os.fstat(descriptor)):
            raise refusal()  # and the descriptor stays open, since it is closing it that does the harm
        return descriptor

    def _is_twin(self, status: os.stat_result) -> bool:
        if not status.st_ino or (path := self._inodes.get((status.st_dev, status.st_ino))) is None:
            return False
        try:  # the write-ahead log comes and goes, and its inode may be another file's by now
            return os.path.samestat(status, os.stat(path))
        except OSError:
            return False

    @cached_property
    def _inodes(self) -> dict[tuple[int, int], str]:
        """Returns the inodes of the files that are locked or hold a key."""
        files = [f"{home}/{name}" for home in self.homes for name in JOURNAL_FILES]
        for home in self.homes:
            with contextlib.suppress(OSError):
                files += filter(self.names, [f"{home}/slack/{name}" for name in os.listdir(f"{home}/slack")])
        found = {}
        for path in files:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                found[status.st_dev, status.st_ino] = path
        return found


def _chosen() -> tuple[object, ...]:
    journal = paths.active_journal.get()
    return journal and journal.folder, os.environ.get("KAJITORI_HOME"), *held_homes.copy().values()


def opener(path: str | os.PathLike[str], flags: int) -> int:
    """Opens a file for `open(path, opener=opener)`, and raises `OSError` for the journal's files and keys."""
    own = OwnFiles()
    if own.leads_to(path):
        raise refusal(path)
    return own.checked(os.open(path, flags, 0o666))


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Returns the whole of a file that is not ours. Raises `OSError`."""
    with open(path, "rb", opener=opener) as file:
        return file.read()


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes in place to a file that is not ours. Raises `OSError`."""
    with open(path, "wb", opener=opener) as file:
        file.write(content)


def refusal(path: str | os.PathLike[str] | None = None) -> OSError:
    return PermissionError(errno.EACCES, f"it {CAUSE}", path and os.fspath(path))
