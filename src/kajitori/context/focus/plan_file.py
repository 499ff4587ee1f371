"""This module keeps a plan in a file. People edit it too, so each change starts from what it holds now."""

from __future__ import annotations

import codecs
import hashlib
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from kajitori.context.focus import checklist
from kajitori.context.focus.checklist import Checklist
from kajitori.core import own_files
from kajitori.core.errors import ToolError
from kajitori.core.saving import save_shared
from kajitori.core.text import decode

MAX_BYTES = 1_000_000
_ENCODINGS = (
    *((b"", encoding) for encoding in ("utf-8", "cp932")),
    *(("\ufeff".encode(each), each) for each in ("utf-8", "utf-16-le", "utf-16-be")),
)
_writing = threading.Lock()  # runs in one process may share a file


@dataclass(frozen=True, slots=True)
class Edit:
    """An edit is new open `steps`, or the title and the occurrence of a step to `tick`. Twice is the same as once."""

    steps: tuple[str, ...] = ()
    afresh: bool = False
    tick: tuple[str, int] | None = None

    def apply(self, text: str) -> str:
        return (
            checklist.tick(text, *self.tick) if self.tick else checklist.revise(text, self.steps, self.afresh)
        )


@dataclass(frozen=True, slots=True)
class Found:
    """This is what a step found in the file. A problem is a value, since a step that raised would on every resume."""

    plan: Checklist | None = None
    digest: str = ""
    edited: bool = False
    """By someone else, since the run last saw it."""
    problem: str = ""


def read_plan_file(path: str, seen: str) -> Found:
    """Reads the file. It gives no plan if the digest is still `seen`, so that the journal does not grow each call."""
    try:
        content = _content(Path(path))
        if (digest := _digest(content)) == seen:
            return Found()
        return Found(checklist.read(_text(content)), digest, edited=True)
    except (OSError, ToolError) as error:
        return Found(problem=_why(error))


def write_plan_file(path: str, seen: str, edit: Edit) -> Found:
    try:
        with _writing:
            content = _content(Path(path))
            before, edited = _text(content), _digest(content) != seen
            after = edit.apply(before)
            plan = checklist.read(after)
            if after != before:
                if edited and not edit.tick:
                    raise ToolError("A person has just edited it. Look at the plan again first.")
                content = _encoded(after, like=content)
                _replace(Path(path), content)
        return Found(plan, _digest(content), edited)
    except (OSError, ToolError) as error:
        return Found(problem=_why(error))


def _why(error: OSError | ToolError) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) else str(error)


def _content(path: Path) -> bytes:
    if not path.exists():
        return b""
    if not path.is_file():
        raise ToolError("It is not a file.")
    _check_size(path.stat().st_size)
    return own_files.read_bytes(path)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ToolError(f"A plan file holds {MAX_BYTES:,} bytes at most.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16] if content else ""


def _text(content: bytes) -> str:
    try:
        if "\0" not in (text := decode(content)):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        pass
    raise ToolError("It is not text in a known encoding. Save it as UTF-8.")


def _encoded(text: str, *, like: bytes) -> bytes:
    """Encodes a text with the line ends and the encoding that the file had, if that encoding has the new letters."""
    before = decode(like)
    text = text.replace("\n", "\r\n") if "\r\n" in before else text
    for bom, encoding in _ENCODINGS:
        if bom + before.encode(encoding, "replace") == like:
            try:
                return bom + text.encode(encoding)
            except UnicodeError:
                break
    return codecs.BOM_UTF8 + text.encode("utf-8", "replace")


def _replace(path: Path, content: bytes) -> None:
    _check_size(len(content))
    path = path.resolve()  # a link stays a link
    if path.exists() and not os.access(path, os.W_OK):  # which a rename would not notice
        raise ToolError("It is read-only.")
    save_shared(path, content)
