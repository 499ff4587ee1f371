"""This module reads stdin and writes results. What a model or a file says is text, never a command to the terminal."""

from __future__ import annotations

import json
import os
import re
import select
import stat
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.secrets import mask
from kajitori.core.text import decode, mend

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STDIN_NOTICE_AFTER = 2.0
_SUFFIXES = {".md": "markdown", ".htm": "html", ".txt": "text"}


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Prints progress or advice on stderr."""
    print(inert(mask(text)), file=sys.stderr, flush=True)


def show(text: str, end: str = "\n") -> None:
    """Prints a result on stdout. A pipe gets it unchanged."""
    print(inert(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_bytes(content: bytes) -> None:
    """Prints UTF-8, whatever the locale says, unless a person is looking at it."""
    if sys.stdout.isatty():
        show(content.decode())
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()


def write_new(name: str | None, content: bytes) -> None:
    """Writes to stdout, or to a file that does not exist yet and that only its owner may read."""
    if name is None or name == "-":
        return show_bytes(content)
    try:
        with open(name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}. Choose another name.") from None
    return None


def show_json(data: Any, indent: int | None = 2) -> None:
    text = mend(json.dumps(data, ensure_ascii=False, indent=indent))
    show_bytes((text if sys.stdout.isatty() else text + "\n").encode())


def show_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show(
            "  ".join(
                cell + " " * (room - width(cell)) for cell, room in zip(row, widths, strict=True)
            ).rstrip()
        )


def width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def piped_input(limit: int, *, needed: bool) -> bytes:
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    if os.name == "posix" and not select.select([sys.stdin], [], [], _STDIN_NOTICE_AFTER)[0]:
        if not needed and stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode):
            return b""  # a parent program's idle channel, not a shell's pipe
        say("Waiting for the end of stdin. If there is none to come, add </dev/null.")
    content = sys.stdin.buffer.read(limit + 1)
    if len(content) > limit:
        raise UsageError(f"stdin may carry {limit // 10**6:,} MB at most.")
    return content


def read_line(prompt: str) -> str | None:
    """Reads a line, or returns None at the end of the input."""
    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline()
        try:
            return decode(line).strip() if line else None
        except UnicodeError:
            raise UsageError("A line of stdin is neither UTF-8 nor cp932.") from None
    try:
        if sys.stdout.isatty():
            return input(prompt).strip()
        print(prompt, end="", file=sys.stderr, flush=True)
        return input().strip()
    except (EOFError, KeyboardInterrupt):
        say("")
        return None


def says_yes(question: str) -> bool:
    return (read_line(question) or "").lower() in ("y", "yes", "ｙ", "はい")


class ReportOutput:
    """A ReportOutput says where a report goes, and in which format.

    It is made before the work starts, so that a mistyped folder costs nothing.
    """

    def __init__(self, arguments: Namespace) -> None:
        name = arguments.output
        self.path = None if name in (None, "-") else Path(name).expanduser().absolute()
        if arguments.json and arguments.format not in (None, "json"):
            raise UsageError(f"--json and --format {arguments.format} disagree. Leave one out.")
        suffix = self.path.suffix.lower() if self.path else ""
        named = _SUFFIXES.get(suffix, suffix[1:])
        implied = named if named in arguments.formats else arguments.formats[0]
        self.format: str = "json" if arguments.json else arguments.format or implied
        if self.path and self.path.is_dir():
            raise UsageError(f"{name} is a folder. Give --output the name of a file.")
        if self.path and not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
            raise UsageError(f"Cannot write {name}: its folder does not exist, or you may not write there.")

    def write(self, text: str) -> None:
        content = (text.rstrip("\n") + "\n").encode()
        if self.path is None:
            return show_bytes(content)
        try:
            own_files.write_bytes(self.path, content)
        except OSError as error:
            show_bytes(content)
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror}. The report is on stdout."
            ) from None
        return say(f"Wrote {self.path}")
