"""This module says where kajitori keeps things. It reads the environment on every call, so a test can move them."""

from __future__ import annotations

import os
from contextvars import Context, ContextVar
from pathlib import Path
from typing import Protocol


class _Journal(Protocol):
    folder: Path
    location: str


active_journal: ContextVar[_Journal | None] = ContextVar("kajitori_journal", default=None)
"""The `Journal` in use, if one is set. It is here so that every layer finds the files that go with it."""


def journal_context() -> Context:
    """Returns a context that has only the journal in use, for work that must not keep its caller's run alive."""
    context = Context()
    context.run(active_journal.set, active_journal.get())
    return context


def journal_location() -> str:
    """Returns the folder or URL of the journal in use, without opening it. A URL may hold a password."""
    journal = active_journal.get()
    return journal.location if journal else default_url() or os.path.realpath(default_home())


def default_url() -> str:
    """Returns `KAJITORI_DB`, which is empty for SQLite."""
    return os.environ.get("KAJITORI_DB", "").strip()


def home() -> Path:
    """Returns the folder of the journal in use: by default `KAJITORI_HOME`, or else the user's data folder."""
    journal = active_journal.get()
    return journal.folder if journal else default_home()


def default_home() -> Path:
    """Returns `KAJITORI_HOME`, or else the user's data folder."""
    if chosen := os.environ.get("KAJITORI_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("kajitori", appauthor=False)


def cache() -> Path:
    """Returns the folder of what can be made again, such as models: `KAJITORI_CACHE`, or the user's cache folder."""
    if chosen := os.environ.get("KAJITORI_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("kajitori", appauthor=False)
