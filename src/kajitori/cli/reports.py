"""Where the report of a ready agent goes, and in which format."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from kajitori.cli.terminal import say, show_bytes
from kajitori.core import own_files
from kajitori.core.errors import UsageError

_SUFFIXES = {".md": "markdown", ".htm": "html", ".txt": "text"}


class Report:
    """Made before the work starts, so that a mistyped folder costs nothing."""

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
