"""This module walks and changes the names below a root without ever following a link, even one swapped in meanwhile."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from kajitori.core import own_files
from kajitori.core.errors import UsageError

MAX_ENTRIES = 1_000_000
PIECE_BYTES = 4_000_000
Listing = dict[str, os.stat_result]

# By name alone: a command could plant a marker file, to have a folder taken for one of these.
_DEPENDENCY = re.compile(r"(?:^|/)(node_modules|bower_components|site-packages|\.?venv|\.tox|\.nox)(?=/|$)")
_CACHE = re.compile(r"(?:^|/)(__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache)(?=/|$)")
_UNFINISHED = re.compile(r"\.kajitori-[0-9a-f]{12}\.tmp")


def dependency_folder(path: str) -> str | None:
    """Returns the outermost folder of installed packages that the path is, or is in."""
    return path[: found.end()] if (found := _DEPENDENCY.search(path)) else None


def is_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def journals_in(root: Path) -> set[str]:
    """Returns the journals' folders that are inside the root, as paths from it. The root itself does not count."""
    return {home.relative_to(root).as_posix() for home in own_files.OwnFiles().homes if root in home.parents}


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(path: str) -> list[str]:
    """Returns the folders above a path, from the outermost, without the root."""
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]


def walk(
    root: Path, enters: Callable[[str], bool], closed: list[str] | None = None, *, with_own: bool = False
) -> Listing:
    """Returns every name, each folder before what it holds. Folders that cannot be listed are added to `closed`.

    Kajitori's own files and folders are left out or, `with_own`, named and not entered.
    """
    found: Listing = {}
    journals, own = journals_in(root), own_files.OwnFiles()
    waiting = [""]
    for folder in waiting:
        prefix = f"{folder}/" if folder else ""
        try:
            with os.scandir(os.path.join(root, folder)) as items:
                for item in items:
                    try:
                        status = found[path := prefix + item.name] = item.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if own.holds(item.path, status):
                        if not with_own:
                            del found[path]
                        continue
                    is_folder = stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0)
                    if is_folder and path not in journals and enters(path):
                        waiting.append(path)
        except FileNotFoundError:
            continue
        except OSError:
            if closed is not None:
                closed.append(folder)
        if len(found) > MAX_ENTRIES:
            raise UsageError(f"{root} holds over {MAX_ENTRIES:,} files. Work in a smaller folder.")
    return found


@contextlib.contextmanager
def beside(root: Path, path: str, *, create: bool = False) -> Iterator[tuple[str, int | None]]:
    """Yields a path's last name and its open folder, for the `dir_fd` of a system call."""
    *folders, name = path.split("/")
    if sys.platform == "win32":  # which has no such calls, so the check and the use are two steps
        parent = root.joinpath(*folders)
        if Path(os.path.realpath(parent)) != parent:
            raise OSError(errno.ELOOP, "a folder has become a link")
        if create:
            parent.mkdir(parents=True, exist_ok=True)
        yield str(parent / name), None
    else:
        opened = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=opened)
                inner = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=opened)
                os.close(opened)
                opened = inner
            yield name, opened
        finally:
            os.close(opened)


def changed_at(status: os.stat_result) -> float:
    """Returns when a file last changed. On Windows, `st_ctime` is when the file was made."""
    return status.st_mtime if sys.platform == "win32" else status.st_ctime


def status_of(root: Path, path: str) -> os.stat_result | None:
    try:
        with beside(root, path) as (name, folder):
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def read(root: Path, path: str, limit: int) -> bytes:
    """Returns a file's content, or a link's target. Raises `OSError` for anything else, and past the limit."""
    return b"".join(pieces(root, path, own_files.OwnFiles(), limit))


def pieces(
    root: Path, path: str, own: own_files.OwnFiles, limit: float = float("inf")
) -> Generator[bytes, None, None]:
    """Reads like `read`, for a file of any size. All but the last piece have `PIECE_BYTES`."""
    flags = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
    with beside(root, path) as (name, folder):
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if stat.S_ISLNK(status.st_mode):
            yield os.fsencode(os.readlink(name, dir_fd=folder))
            return
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not an ordinary file")
        if own.holds(os.path.join(root, path), status):
            raise own_files.refusal()
        if status.st_size > limit:
            raise OSError(errno.EFBIG, f"it is over the limit of {limit / 10**6:g} MB")
        with open(own.checked(os.open(name, os.O_RDONLY | flags, dir_fd=folder)), "rb") as file:
            left = status.st_size
            while piece := file.read(min(left + 1, PIECE_BYTES)):
                if (left := left - len(piece)) < 0:
                    raise OSError(errno.EBUSY, "another program is writing it")
                yield piece


def replace(
    root: Path,
    path: str,
    content: bytes | Iterable[bytes],
    mode: int | None = None,
    check: Callable[[], None] | None = None,
) -> None:
    """Puts a whole new file under the name, so a reader never sees half and a hard link's twin stays as it is.

    The mode and the owner are the old file's. A `mode` of a link makes a link to `content`.
    `check` is called at the last moment, and may raise.
    """
    content = [content] if isinstance(content, bytes) else content
    with beside(root, path, create=True) as (name, folder):
        temporary = os.path.join(os.path.dirname(name), f".kajitori-{secrets.token_hex(6)}.tmp")
        try:
            if mode is not None and stat.S_ISLNK(mode):
                os.symlink(os.fsdecode(b"".join(content)), temporary, dir_fd=folder)
            else:
                _fill(temporary, folder, content, mode, status_of(root, path))
            if check:
                check()
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise


def _fill(
    name: str, folder: int | None, content: Iterable[bytes], mode: int | None, old: os.stat_result | None
) -> None:
    if mode is None and old and stat.S_ISREG(old.st_mode):
        mode = old.st_mode
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    with open(os.open(name, flags, 0o666 if mode is None else 0o600, dir_fd=folder), "wb") as file:
        file.writelines(content)
        file.flush()
        if sys.platform != "win32" and mode is not None:
            if old:
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.fchmod(file.fileno(), mode & 0o777)
        os.fsync(file.fileno())


def remove(root: Path, path: str) -> None:
    """Removes a file, a link or an empty folder."""
    with beside(root, path) as (name, folder):
        is_folder = stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)


def remove_unfinished(root: Path, folder: str) -> None:
    """Removes what `replace` left in a folder when its process was killed."""
    with contextlib.suppress(OSError):
        for name in filter(_UNFINISHED.fullmatch, os.listdir(root / folder)):
            remove(root, f"{folder}/{name}".lstrip("/"))
