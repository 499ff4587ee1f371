"""This module opens mailboxes on disk: a Maildir, and a folder of .eml files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import threading
import time
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from kajitori import UsageError
from kajitori.apps.mail.post import parsing
from kajitori.apps.mail.post.mailbox import Mailbox, Readable, Writable, role_of, search_words
from kajitori.apps.mail.post.message import Mail, MailError
from kajitori.text import mend, opener, save

POLL_SECONDS = 1.0
MAX_FILES = 500_000
HEAD_BYTES = 256_000
_SAMPLED = 200


def open_mailbox(location: str) -> Mailbox:
    """Opens `imaps://user@host`, `imap://user@host`, a Maildir, or a folder of .eml files.

    Raises `UsageError` for a location that is none of them. A server is first reached when it is needed.
    """
    if re.match(r"\s*(imaps?:|[a-z]{2,10}://)", unicodedata.normalize("NFKC", location), re.I):
        from kajitori.apps.mail.post.imap import Imap

        return Imap(location)
    path = Path(os.path.expanduser(location)).absolute()
    if not location.strip() or not os.path.isdir(path):
        raise UsageError(
            f"{location or 'An empty name'} is not a folder. A mailbox is a folder of .eml files, a Maildir, "
            "or a URL such as imaps://you@example.com@imap.example.com."
        )
    # Copying or unzipping a Maildir drops whichever of its three folders are empty.
    is_maildir = (path / "cur").is_dir() or (
        (path / "new").is_dir() and not any(path.glob("new/*.[eE][mM][lL]"))
    )
    return Maildir(path) if is_maildir else EmlFolder(path)


def read_file(path: Path) -> Mail:
    """Parses a message's file. Raises `OSError`."""
    with open(path, "rb", opener=opener) as file:
        if os.fstat(file.fileno()).st_size > parsing.MAX_BYTES:
            return parsing.parse_beginning(file.read(parsing.BEGINNING_BYTES))
        return parsing.parse(file.read(parsing.MAX_BYTES + 1))


class _OnDisk(Mailbox):
    def __init__(self, root: Path) -> None:
        self._root = root
        self._closed = threading.Event()
        self._saving = threading.Lock()
        self._seen: set[str] | None = None
        self._dates: dict[tuple[Path, float], float] = {}
        with _explained():
            recent = list(self._files("sent").values())[-20:]
            senders = Counter(mail.sender.address for path in recent if (mail := _head(path)) and mail.sender)
        self.owner = senders.most_common(1)[0][0] if senders else None

    @abstractmethod
    def _files(self, folder: str) -> dict[str, Path]:
        """Returns the files, by key."""

    @abstractmethod
    def _write(self, folder: Writable, name: str, content: bytes) -> None: ...

    def keys(self, folder: Readable = "inbox") -> list[str]:
        with _explained():
            files = self._files(folder)
            if folder == "inbox" and self._seen is None:
                self._seen = set(files)
            return sorted(files, key=lambda key: (self._date(files[key]), key))

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Mail]]:
        with _explained():
            files = self._all()
            for key in keys:
                if key in files and not files[key].exists():
                    files = self._all()  # a mail program renames a file to flag it
                if key in files:
                    with contextlib.suppress(FileNotFoundError):
                        yield key, read_file(files[key])

    def search(self, text: str, limit: int = 20) -> list[str]:
        words = [_folded(word) for word in search_words(text)]
        if not words or limit < 1:
            return []
        with _explained():
            files = self._all()
            newest_first = sorted(files, key=lambda key: (self._date(files[key]), key), reverse=True)
        found = []
        for key, mail in self.read(newest_first):
            people = map(str, [mail.sender or "", *mail.to, *mail.cc])
            whole = _folded("\n".join([*people, mail.subject, *mail.attachments, mail.body]))
            if all(word in whole for word in words):
                found.append(key)
                if len(found) == limit:
                    break
        return found

    def save(self, folder: Writable, content: bytes) -> None:
        message_id = parsing.parse(content).message_id
        with self._saving, _explained():
            heads = map(_head, self._files(folder).values())
            if not any(mail and mail.message_id == message_id for mail in heads):
                # Named after the id, so that two processes that save at once write one file.
                self._write(folder, hashlib.sha256(message_id.encode()).hexdigest()[:24], content)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with _explained():
                before, self._seen = self._seen, set(self._files("inbox"))
            left = deadline - time.monotonic()
            if (before is not None and self._seen - before) or left <= 0:
                return
            if self._closed.wait(min(left, POLL_SECONDS)):
                return

    def close(self) -> None:
        self._closed.set()

    def usual_recipient(self) -> str | None:
        """Guesses the owner by the oldest mail, so that new mail soon stops changing it. The later breaks a tie."""
        with _explained():
            keys, files = self.keys()[:_SAMPLED], self._files("inbox")
            heads = [_head(files[key]) for key in reversed(keys) if key in files]
        named = Counter(each.address.lower() for mail in heads if mail for each in mail.to or mail.cc)
        return named.most_common(1)[0][0] if named else None

    def _all(self) -> dict[str, Path]:
        return self._files("inbox") | self._files("sent")

    def _date(self, path: Path) -> float:
        """Dates a message by the Date header, since copying a folder changes the times of its files."""
        try:
            changed = path.stat().st_mtime
        except FileNotFoundError:
            return 0.0
        if (path, changed) not in self._dates:
            mail = _head(path)
            self._dates[path, changed] = mail.date.timestamp() if mail and mail.date else changed
        return self._dates[path, changed]


class Maildir(_OnDisk):
    def _files(self, folder: str) -> dict[str, Path]:
        files = {}
        for part in ("new", "cur"):  # in this order, so that a file that is moving is seen in one of them
            place = self._place(folder) / part
            for entry in os.scandir(place) if place.is_dir() else ():
                name, *flags = re.split("[:;!]2,", entry.name, maxsplit=1)
                if not name.startswith(".") and "T" not in "".join(flags) and entry.is_file():
                    files[mend(f"{folder}/{name}")] = Path(entry)
        return files

    def _write(self, folder: Writable, name: str, content: bytes) -> None:
        place = self._place(folder)
        place.mkdir(mode=0o700, exist_ok=True)
        for part in ("tmp", "new", "cur"):
            (place / part).mkdir(mode=0o700, exist_ok=True)
        flags = (";" if os.name == "nt" else ":") + ("2,DS" if folder == "drafts" else "2,S")
        path = place / "cur" / f"{name}.kajitori{flags}"
        save(path, content.replace(b"\r\n", b"\n"), scratch=place / "tmp")

    def _place(self, folder: str) -> Path:
        if folder == "inbox":
            return self._root
        return _child(self._root, folder) or self._root / f".{folder.title()}"


class EmlFolder(_OnDisk):
    """An EmlFolder holds .eml files. Its inbox is whatever is not under a folder for sent mail, drafts or rubbish."""

    def _files(self, folder: str) -> dict[str, Path]:
        if not self._root.is_dir():
            raise MailError(f"The folder {self._root} is gone.")
        files, count = {}, 0
        for place, children, names in os.walk(self._root):
            children[:] = [each for each in children if not each.startswith((".", "__MACOSX"))]
            if (count := count + len(names) + 1) > MAX_FILES:
                raise MailError(
                    f"{self._root} holds over {MAX_FILES:,} files. Name the folder of the mail itself."
                )
            inside = Path(place).relative_to(self._root)
            if next(filter(None, map(role_of, inside.parts)), "inbox") != folder:
                continue
            for name in names:
                path = Path(place, name)
                if name.lower().endswith(".eml") and not name.startswith(".") and path.is_file():
                    files[os.fsencode((inside / name).as_posix()).decode(errors="backslashreplace")] = path
        return files

    def revisions(self, folder: Readable) -> dict[str, str]:
        """Returns each file's revision: people reuse a file's name, and a file may be seen before it is whole."""
        found = {}
        with _explained():
            for key, path in self._files(folder).items():
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    found[key] = f"{status.st_size}-{status.st_mtime_ns}"
        return found

    def _write(self, folder: Writable, name: str, content: bytes) -> None:
        save((_child(self._root, folder) or self._root / folder) / f"{name}.eml", content)


def _child(root: Path, role: str) -> Path | None:
    from imapclient import imap_utf7

    for path in sorted(root.iterdir()):
        name = path.name.lstrip(".").removeprefix("INBOX.")
        with contextlib.suppress(UnicodeError):  # a server writes Japanese names on disk as IMAP does
            name = imap_utf7.decode(name.encode("ascii"))
        if role_of(name) == role and path.is_dir():
            return path
    return None


def _head(path: Path) -> Mail | None:
    try:
        with open(path, "rb", opener=opener) as file:
            return parsing.parse_head(file.read(HEAD_BYTES))
    except FileNotFoundError:
        return None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MailError(f"Cannot use {error.filename or 'the mailbox'}: {error.strerror}.") from None
