"""This module tracks which runs hold which placeholders, so that a value leaves the vault with the last of them."""

from __future__ import annotations

import re
from hashlib import blake2b

from kajitori.core.text import mend
from kajitori.journal.database import Connection

PLACEHOLDER = re.compile(r"<([A-Z][A-Z_]{0,30})_([1-9][0-9]{0,8})>")
_ENCODED = re.compile(PLACEHOLDER.pattern.encode())
_VALUE = "owner = ? AND kind = ? AND number = ?"
_AT_ONCE = 25


def owner_of(user: str) -> bytes:
    # Not keyed: after the loss of the key, numbers must go on from where they were.
    return blake2b(mend(user).encode(), digest_size=16, person=b"kajitori.vault").digest()


def record(connection: Connection, n: int, payload: bytes) -> None:
    """Notes a payload's placeholders. It is on the path of every event, and nearly always finds nothing."""
    if b"<" in payload and (found := set(_ENCODED.findall(payload))):
        owner = owner_of(connection.execute("SELECT user FROM runs WHERE n = ?", (n,)).fetchone()[0])
        connection.executemany(
            f"INSERT INTO mentions SELECT CAST(? AS BIGINT), owner, kind, number FROM vault WHERE {_VALUE} "
            "ON CONFLICT DO NOTHING",
            [(n, owner, kind.decode(), int(number)) for kind, number in found],
        )


def drop_some(connection: Connection, n: int) -> bool:
    """Drops some of a run's mentions, and the values that no other run has. Returns True if there may be more."""
    query = f"SELECT owner, kind, number FROM mentions WHERE run = ? LIMIT {_AT_ONCE}"
    values = connection.execute(query, (n,)).fetchall()
    for value in values:
        connection.execute(f"DELETE FROM mentions WHERE run = ? AND {_VALUE}", (n, *value))
        if not connection.execute(f"SELECT 1 FROM mentions WHERE {_VALUE} LIMIT 1", value).fetchone():
            blank(connection, value)
    return len(values) == _AT_ONCE


def blank(connection: Connection, value: tuple[bytes, str, int]) -> None:
    """Blanks a value. Its row stays, so that its number is never given again."""
    connection.execute(
        f"UPDATE vault SET fingerprint = NULL, sealed = NULL, holder = NULL WHERE {_VALUE}", value
    )
