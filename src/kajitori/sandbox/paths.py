"""This module reads inside one folder and nowhere else, whatever path a model writes and wherever a link leads."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.own_files import CAUSE, OwnFiles
from kajitori.core.text import shorten
from kajitori.sandbox.patterns import Patterns

MAX_PATH_CHARS = 4_096

_SECRET_NAME = re.compile(
    r"""(
        .*\.(env|pem|key|p8|p12|pfx|jks|keystore|kdbx|ppk|tfstate|tfvars)
        | id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).* | _netrc | kubeconfig | credentials
        | (credentials|secrets?)\.(json|ya?ml|toml|ini|csv|txt)
        | (client[-_]secret|service[-_]account).*\.json
    )(\.(bak|backup|old|orig)|~)?""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_SECRET_DOT_NAME = re.compile(
    r"""\.(
        env[._-](?!(example|sample|template|dist)$).* | envrc | dev\.vars | netrc | npmrc | pypirc | pgpass
        | htpasswd | git-credentials | ssh | aws | azure | gnupg | kube | docker | secrets? | vault-token
    )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# With a body, so that a manual that only quotes the first line of a key stays readable.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\[rn])+[A-Za-z0-9+/]{60}")
_UNPRINTABLE = re.compile("[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_OUTSIDE = "is outside the folder"
_JUNCTION = 0xA0000003  # stat.IO_REPARSE_TAG_MOUNT_POINT, which exists on Windows only


class Unreadable(ToolError):
    """A path gives no content. `cause` completes a sentence that begins with the path."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{shorten(printable(path), 200) or '.'} {cause}.")
        self.cause = cause


class Missing(Unreadable):
    """Nothing has that name."""


@dataclass(frozen=True, slots=True)
class Entry:
    """An `Entry` is a name in a folder. `status` is that of a link's target; without one, `problem` says why."""

    path: str
    status: os.stat_result | None
    is_link: bool = False
    problem: str = ""

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


class Folder:
    """A `Folder` takes and gives paths relative to its root, with forward slashes."""

    def __init__(
        self, root: str | os.PathLike[str], *, hidden: bool = False, withheld: Sequence[str] = ()
    ) -> None:
        if not os.fspath(root):
            raise UsageError('The name of the folder is empty. Use "." for the current one.')
        try:
            self.root = Path(os.path.realpath(os.path.expanduser(root), strict=True))
            os.scandir(self.root).close()
        except NotADirectoryError:
            raise UsageError(f"{root} is not a folder. Name the folder that holds it.") from None
        except (FileNotFoundError, ValueError):
            raise UsageError(f"There is no folder {root}. Check the name and where you run from.") from None
        except OSError as error:
            raise UsageError(f"Cannot open the folder {root}: {error.strerror}.") from None
        self.hidden = hidden
        self.withheld = Patterns.forbidding(withheld, "withheld", self.root)

    def locate(self, path: str) -> Entry:
        """Returns what a path names, under the name that it has once links are followed. Raises `Unreadable`."""
        return self._locate(path, OwnFiles())

    def read(self, path: str, limit: int) -> bytes:
        """Returns the content of an ordinary file of at most `limit` bytes. Raises `Unreadable`."""
        own = OwnFiles()
        entry = self._locate(path, own)  # before opening: to open a device can be enough to set it off
        if entry.is_folder:
            raise Unreadable(path, "is a folder")
        with _explained(path), open(own.checked(self._open(entry.path)), "rb") as file:
            status = os.fstat(file.fileno())
            _check_kind(path, status)
            content = b"" if status.st_size > limit else file.read(limit + 1)
        if max(status.st_size, len(content)) > limit:
            raise Unreadable(path, f"is over the limit of {limit / 10**6:g} MB; split it")
        if not self.hidden and holds_private_key(content):
            raise Unreadable(path, "holds a private key")
        return content

    def entries(self, path: str = "") -> list[Entry]:
        """Returns what a folder holds, by name, without what is hidden. Raises `Unreadable`."""
        own = OwnFiles()
        folder = self._locate(path, own)
        if not folder.is_folder:
            raise Unreadable(path, "is a file, not a folder")
        prefix = f"{folder.path}/" if folder.path else ""
        with _explained(path), os.scandir(self.root / folder.path) as listing:
            found = [self._entry(prefix + item.name, item, own) for item in listing if self._shows(item.name)]
        found = [entry for entry in found if entry.problem != CAUSE and not self.withheld.matches(entry.path)]
        return sorted(found, key=lambda entry: entry.path)

    def _locate(self, path: str, own: OwnFiles) -> Entry:
        with _explained(path):
            real = self._resolve(path)
            status = os.stat(real)
        if own.holds(real, status):
            raise Unreadable(path, CAUSE)
        _check_kind(path, status)
        return Entry("/".join(real.relative_to(self.root).parts), status)

    def _entry(self, path: str, item: os.DirEntry[str], own: OwnFiles) -> Entry:
        if _UNPRINTABLE.search(item.name):
            return Entry(printable(path), None, problem="has a name that cannot be shown; rename it")
        try:
            with _explained(path):
                status = item.stat(follow_symlinks=False)
            if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
                return Entry(path, self._locate(path, own).status, is_link=True)
            if own.holds(item.path, status):
                raise Unreadable(path, CAUSE)
            _check_kind(path, status)
        except Unreadable as error:
            return Entry(path, None, problem=error.cause)
        return Entry(path, status)

    def _shows(self, name: str) -> bool:
        return self.hidden or name == ".." or not (name.startswith(".") or _SECRET_NAME.fullmatch(name))

    def _resolve(self, path: str) -> Path:
        if not is_valid(path):
            raise Unreadable(path, "is not a valid path")
        # A backslash is a separator everywhere, unless a file really has one in its name.
        literal = sys.platform != "win32" and "\\" in path and os.path.lexists(self.root / path)
        asked = PurePath(path if literal else path.replace("\\", "/"))
        if asked.is_relative_to(self.root):
            asked = asked.relative_to(self.root)
        # Judged by spelling first: on Windows, merely resolving \\host\share would contact that host.
        if asked.anchor or (PureWindowsPath(path).drive and not _is_posix_name(self.root / asked)):
            raise Unreadable(path, _OUTSIDE)
        if PurePath(os.path.normpath(asked)).parts[:1] == ("..",):
            raise Unreadable(path, _OUTSIDE)
        if sys.platform == "win32" and any(map(is_windows_alias, asked.parts)):
            raise Unreadable(path, "is not a valid path")
        real = Path(os.path.realpath(self.root / asked))
        if not real.is_relative_to(self.root):
            raise Unreadable(path, "leads outside the folder")
        if not all(map(self._shows, (*asked.parts, *real.relative_to(self.root).parts))):
            raise Unreadable(path, "is hidden or may hold secrets")
        names = (PurePath(os.path.normpath(asked)), real.relative_to(self.root))
        if any(self.withheld.matches(name.as_posix()) for name in names):
            raise Unreadable(path, "is withheld from this run")
        # At a loop, the lenient pass above gives up and leaves later links unresolved.
        if Path(os.path.realpath(self.root / asked, strict=True)) != real:
            raise Unreadable(path, "changed while it was being opened")
        return real

    def _open(self, path: str) -> int:
        """Opens a resolved path, and fails if a link has been swapped in since it was resolved."""
        if sys.platform == "win32":
            file = os.open(self.root / path, os.O_RDONLY | os.O_BINARY)
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, file)
                if not os.path.samestat(os.fstat(file), os.stat(self._resolve(path))):
                    raise Unreadable(path, "changed while it was being opened")
                undo.pop_all()
            return file
        opened = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        for name in path.split("/"):
            parent = opened
            try:
                opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            finally:
                os.close(parent)
        return opened


def is_valid(path: str) -> bool:
    return len(path) <= MAX_PATH_CHARS and not _UNPRINTABLE.search(path)


def is_secret_name(name: str) -> bool:
    """Returns whether a name that a `Folder` hides is one that holds secrets. `.gitignore` is merely hidden."""
    return bool(_SECRET_NAME.fullmatch(name) or _SECRET_DOT_NAME.fullmatch(name))


def is_secret_path(path: str) -> bool:
    return any(map(is_secret_name, path.split("/")))


def holds_private_key(content: bytes) -> bool:
    return bool(_PRIVATE_KEY.search(content))


def printable(path: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", path)


def is_windows_alias(name: str) -> bool:
    """Returns whether Windows takes the name for something else: a device, a stream, or `a.pem` for `a.pem.`."""
    return name != ".." and (":" in name or name.endswith((".", " ")) or bool(_DEVICE.fullmatch(name)))


def _is_posix_name(path: Path) -> bool:
    """Returns whether a path only looks as if it had a drive: `Q:A.md` is an ordinary name on Linux and macOS."""
    return sys.platform != "win32" and os.path.lexists(path)


def _check_kind(path: str, status: os.stat_result) -> None:
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise Unreadable(path, "is a pipe, socket or device, not a file")


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    """Rewords the system's errors, whose own messages would tell the model where the folder is."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Missing(path, "does not exist") from None
    except OSError as error:
        cause = "is a loop of links" if error.errno == errno.ELOOP else f"cannot be read: {error.strerror}"
        raise Unreadable(path, cause) from None
