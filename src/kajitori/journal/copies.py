"""Marks the unfinished runs of which another store has a copy, and that may have gone on there.

A mark is a command in the run's inbox, so the run's events and their chain stay as they are.
"""

from __future__ import annotations

import secrets
from typing import Any, Literal, Protocol

from kajitori.core.events import FINAL
from kajitori.core.text import dump

Cause = Literal["restored", "copied"]


class _Executes(Protocol):
    def execute(self, query: str, values: Any, /) -> Any: ...


def mark_unfinished(connection: _Executes, cause: Cause) -> None:
    mark, where = f"copy-{secrets.token_hex(8)}", "parent IS NULL AND NOT erased AND status NOT IN (?, ?)"
    connection.execute(
        f"INSERT INTO inbox (run, id, kind, payload) SELECT n, ?, 'copy', ? FROM runs WHERE {where}",
        (mark, dump({"cause": cause}), *FINAL),
    )
    connection.execute(
        f"UPDATE runs SET mail = (SELECT max(inbox.n) FROM inbox WHERE run = runs.n) WHERE {where}",
        FINAL,
    )
