"""This module tells whether a commit took place when its answer was lost, by a row that was part of it.

`pg_xact_status` would not do: after a crash, the server may give a lost transaction's number to another.
"""

from __future__ import annotations

import secrets
import time
from typing import NamedTuple

from kajitori.journal.database import Connection

TABLES = """
    -- For each connection, the last of its writes that must not be done twice.
    CREATE TABLE receipts (writer TEXT PRIMARY KEY, number BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL);
"""
_KEPT_SECONDS = 3_600
_SWEEP = f"""
    DELETE FROM receipts WHERE writer IN (
        SELECT writer FROM receipts WHERE at < now() - interval '{_KEPT_SECONDS} s' FOR UPDATE SKIP LOCKED
    );
"""


class Receipt(NamedTuple):
    writer: str
    number: int
    time: float

    @classmethod
    def after(cls, last: Receipt | None) -> Receipt:
        writer, number = (last.writer, last.number) if last else (secrets.token_hex(12), 0)
        return cls(writer, number + 1, time.time())

    @property
    def statements(self) -> str:
        """Returns the SQL that records it. A connection's first also clears away those of long silent connections."""
        return (
            f"{_SWEEP if self.number == 1 else ''}"
            f"INSERT INTO receipts VALUES ('{self.writer}', {self.number}, now()) "
            "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
        )

    def was_committed(self, connection: Connection) -> bool | None:
        """Checks once its transaction has ended. Returns None if it is so old that it may have been cleared away."""
        query = "SELECT 1 FROM receipts WHERE writer = ? AND number = ?"
        if connection.execute(query, (self.writer, self.number)).fetchone():
            return True
        return False if time.time() - self.time < _KEPT_SECONDS / 2 else None
