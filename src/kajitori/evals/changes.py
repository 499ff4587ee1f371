"""What has changed since an eval was interrupted. Its earlier trials would then be of another agent."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path

from kajitori.core.own_files import OwnFiles
from kajitori.evals.trials import Task
from kajitori.evals.variants import Variant


def changed_file(since: datetime, variants: Sequence[Variant], tasks: Sequence[Task]) -> Path | None:
    """Some code, or a document that the cases give, which was written, moved or deleted after that time."""
    folders = {task.packet.folder if task.packet else task.folder for task in tasks}
    documents = (path for folder in folders if folder for path in _files_under(folder))
    for path in chain(_code_files(variants), documents):
        with contextlib.suppress(OSError):  # a file that has gone shows in its folder's time
            status = path.stat()
            if max(status.st_mtime, status.st_ctime) > since.timestamp():
                return path
    return None


def _code_files(variants: Sequence[Variant]) -> Iterator[Path]:
    """Every loaded module, and those beside an agent's file, which a tool may import only when it is called."""
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield Path(file)
    for variant in variants:
        if variant.source:
            yield from variant.source.parent.glob("*.py")


def _files_under(root: Path) -> Iterator[Path]:
    own = OwnFiles()
    for folder, inner, names in os.walk(root.resolve()):
        inner[:] = [
            name
            for name in inner
            if name not in (".git", "__pycache__") and Path(folder, name) not in own.homes
        ]
        yield from (Path(folder, name) for name in names if not own.names(Path(folder, name)))
        yield Path(folder)
