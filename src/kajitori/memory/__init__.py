"""This package has what agents remember across turns and threads, and the documents that they can look things up in.

The capabilities are exported by `kajitori`. These functions, all async, look into a user's memory and change it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.memory.archive import Recalled, Recollection, Said
    from kajitori.memory.contents import (
        add,
        edit,
        export,
        listed,
        messages,
        notes,
        observations,
        prepare,
        read,
        search,
    )
    from kajitori.memory.erasure import forget
    from kajitori.memory.observing.log import Observation
    from kajitori.memory.thread_list import Thread, rename, threads
    from kajitori.memory.working.notes import Note

__all__ = [
    "Note",
    "Observation",
    "Recalled",
    "Recollection",
    "Said",
    "Thread",
    "add",
    "edit",
    "export",
    "forget",
    "listed",
    "messages",
    "notes",
    "observations",
    "prepare",
    "read",
    "rename",
    "search",
    "threads",
]

# Loaded on first use: deleting a run, for one, needs no search.
if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
