"""This module journals which version of a file a model was shown, so that a later write can be checked against it."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from kajitori.core import threads
from kajitori.core.errors import JournalError
from kajitori.core.events import EventKind
from kajitori.durable.keys import sightings_key
from kajitori.durable.scope import enclosing_scope

if TYPE_CHECKING:
    from kajitori.events import NoticeData, ValueData

Span = tuple[int, int]


class FileAccess(TypedDict):
    """An access is a read of a file, or the run's own change to it. Names and contents appear only as hashes."""

    file: str
    version: str | None
    """It is None if there is no such file."""
    spans: NotRequired[Sequence[Span]]
    """A read showed these stretches, out of `length`."""
    length: NotRequired[int]
    was: NotRequired[str | None]
    """A change started from this version."""
    known: NotRequired[bool]
    """The model can tell what came of the change. With no `was`, it wrote the whole."""


def name_of(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def version_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read(path: Path, content: bytes, spans: Sequence[Span], length: int) -> FileAccess:
    return FileAccess(file=name_of(path), version=version_of(content), spans=spans, length=length)


def record(accesses: Sequence[FileAccess]) -> None:
    if accesses:
        _append("value", {"value": list(accesses)})


def warn(text: str) -> None:
    """Tells the user of a file that was changed unseen."""
    _append("notice", {"text": text, "warning": True})


def _append(kind: EventKind, data: NoticeData | ValueData) -> None:
    """Journals an event from a step, on its loop or in its thread. Outside a run there is nothing to record."""
    if not (scope := enclosing_scope()):
        return

    def append() -> None:
        if scope.parent is None or scope in scope.parent.children:  # else the step was given up on
            with contextlib.suppress(JournalError):  # which the step meets again when it ends
                scope.execution.log.append(
                    kind, sightings_key(scope.key) if kind == "value" else scope.key, data
                )

    if threads.running_loop() is scope.execution.loop:
        append()
    else:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            scope.execution.loop.call_soon_threadsafe(append)
