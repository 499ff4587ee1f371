"""Marks the unfinished runs of which another store has a copy, and that may have gone on there.

A mark is a command in the run's inbox, so the run's events and their chain stay as they are.
"""

from __future__ import annotations

import secrets
from typing import Any, Literal, Protocol

from kajitori.core.events import FINAL
from kajitori.core.text import dump

Cause = Literal["restored", "imported", "copied"]


class _Executes(Protocol):
    def execute(self, query: str, values: Any, /) -> Any: ...


def mark_unfinished(connection: _Executes, cause: Cause, run_id: str | None = None) -> None:
    """Every run that could be resumed, or only this one."""
    mark, only = f"copy-{secrets.token_hex(8)}", [run_id] if run_id else []
    where = f"parent IS NULL AND NOT erased AND status NOT IN (?, ?){' AND id = ?' * len(only)}"
    connection.execute(
        f"INSERT INTO inbox (run, id, kind, payload) SELECT n, ?, 'copy', ? FROM runs WHERE {where}",
        (mark, dump({"cause": cause}), *FINAL, *only),
    )
    connection.execute(
        f"UPDATE runs SET mail = (SELECT max(inbox.n) FROM inbox WHERE run = runs.n) WHERE {where}",
        (*FINAL, *only),
    )
