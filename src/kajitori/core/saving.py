"""This module writes a small file so that a crash leaves the old content or the new, and never half of either."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import BinaryIO

from kajitori.core import own_files


def save(path: str | os.PathLike[str], content: bytes, *, scratch: Path | None = None) -> None:
    """Replaces the file in one move, making its folder if need be. Only its owner may read it. Raises `OSError`.

    `scratch` is another folder on the same disk for the unfinished file.
    """
    folder = Path(path).parent
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=scratch or folder, prefix=".", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            _write_to_disk(file, content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def save_shared(path: Path, content: bytes) -> None:
    """Saves a file in the user's project, which keeps its permissions, or gets the usual ones if it is new."""
    if own_files.OwnFiles().leads_to(path):
        raise own_files.refusal(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            _write_to_disk(file, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_to_disk(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())
