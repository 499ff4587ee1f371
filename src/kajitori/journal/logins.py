"""This module keeps each user's OAuth tokens for MCP servers in the database, sealed under the vault's key."""

from __future__ import annotations

import os
import time
from hashlib import blake2b
from pathlib import Path

from kajitori.core import paths, users
from kajitori.core.errors import JournalError
from kajitori.core.users import DEFAULT_USER
from kajitori.journal import cipher
from kajitori.journal.database import Connection, Database
from kajitori.journal.journal import current_journal, has_journal


class Logins:
    """This class stores one user's values by key. No key reaches another user's."""

    def __init__(self, user: str) -> None:
        self._user = user

    async def get(self, key: str) -> str | None:
        """Returns the value, or None if it is missing, has expired, or was sealed under a key that is lost."""
        if not has_journal():
            return None
        database = current_journal().database
        return await database.submit(lambda connection: self._read(database, connection, key))

    async def swap(self, key: str, expected: str | None, value: str | None, seconds: float | None) -> bool:
        """Stores the value, or deletes it for None, if the present one is as expected. Says whether it was."""
        database = current_journal().database

        def write(connection: Connection) -> bool:
            if self._read(database, connection, key) != expected:
                return False
            now = time.time()
            connection.execute(
                "DELETE FROM mcp_logins WHERE user = ? AND (key = ? OR expires <= ?)", (self._user, key, now)
            )
            if value is not None:
                sealed = cipher.encrypt(self._secret(database, make=True), value.encode(), key.encode())
                row = self._user, key, sealed, seconds and now + seconds
                connection.execute("INSERT INTO mcp_logins VALUES (?, ?, ?, ?)", row)
            return True

        return await database.submit(write, "fsync", about=_about(self._user))

    def _read(self, database: Database, connection: Connection, key: str) -> str | None:
        query = (
            "SELECT sealed FROM mcp_logins WHERE user = ? AND key = ? AND (expires IS NULL OR expires > ?)"
        )
        row = connection.execute(query, (self._user, key, time.time())).fetchone()
        if not (row and (secret := self._secret(database, make=False))):
            return None
        value = cipher.decrypt(secret, row[0], key.encode())
        return None if value is None else value.decode()

    def _secret(self, database: Database, *, make: bool) -> bytes:
        if not (key := database.vault_key(make=make)):
            return b""
        return blake2b(self._user.encode(), digest_size=32, key=key, person=b"kajitori.logins").digest()


def file_of(user: str) -> Path | None:
    """Returns the SDK's file in the home folder, if there is one. The logins in it are the default user's."""
    path = paths.home() / "mcp-tokens" / "oauth.sqlite3"
    return path if user == DEFAULT_USER and os.path.isfile(path) else None


async def forget(user: str) -> None:
    """Deletes the logins of a user and of their end users. The caller scrubs the database."""

    def delete(connection: Connection) -> None:
        theirs, values = users.within(user)
        connection.execute(f"DELETE FROM mcp_logins WHERE {theirs}", values)

    await current_journal().database.submit(delete, "fsync", about=_about(user))
    if path := file_of(user):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise JournalError(f"Cannot delete the logins in {path}: {error.strerror}.") from None


def _about(user: str) -> str:
    return f"mcp logins {user}"
