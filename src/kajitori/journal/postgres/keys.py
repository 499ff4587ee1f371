"""This module keeps the keys of the hash chain and the vault in the database, since every machine needs them.

With `KAJITORI_SECRET` they are sealed, and whoever has only the database can neither rewrite it nor read the vault.
"""

from __future__ import annotations

import os
from hashlib import blake2b
from typing import NamedTuple

from kajitori.core.errors import JournalError, UsageError
from kajitori.journal import cipher
from kajitori.journal.cipher import KEY_SIZE
from kajitori.journal.database import Connection

MIN_SECRET_CHARACTERS = 32


class Keys(NamedTuple):
    journal: bytes
    vault: bytes


def load(connection: Connection) -> Keys:
    """Makes the keys if there are none, and seals them the first time that there is a secret."""
    if not (stored := connection.execute("SELECT journal, vault, sealed FROM keys").fetchone()):
        made = Keys(os.urandom(KEY_SIZE), os.urandom(KEY_SIZE))
        connection.execute("INSERT INTO keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING", _stored(made))
        return load(connection)
    *values, sealed = stored
    if sealed:
        return Keys(*map(_unsealed, values))
    if _secret():
        connection.execute(
            "UPDATE keys SET journal = ?, vault = ?, sealed = ? WHERE NOT sealed", _stored(Keys(*values))
        )
    return Keys(*values)


def replace(connection: Connection, keys: Keys) -> None:
    """Replaces the keys, for a journal that is copied into an empty one."""
    connection.execute("UPDATE keys SET journal = ?, vault = ?, sealed = ?", _stored(keys))


def _stored(keys: Keys) -> tuple[bytes, bytes, bool]:
    if (secret := _secret()) is None:
        return (*keys, False)
    return cipher.encrypt(secret, keys.journal), cipher.encrypt(secret, keys.vault), True


def _unsealed(value: bytes) -> bytes:
    if (secret := _secret()) is None:
        raise JournalError("its keys are sealed. Set KAJITORI_SECRET as on the other machines")
    if (key := cipher.decrypt(secret, value)) is None:
        raise JournalError("KAJITORI_SECRET is not the one that its keys were sealed with")
    return key


def _secret() -> bytes | None:
    if not (secret := os.environ.get("KAJITORI_SECRET", "").strip()):
        return None
    if len(secret) < MIN_SECRET_CHARACTERS:
        raise UsageError(
            f"KAJITORI_SECRET needs {MIN_SECRET_CHARACTERS} random characters or more, "
            "as from `openssl rand -hex 32`."
        )
    return blake2b(os.fsencode(secret), digest_size=32, person=b"kajitori.secret").digest()
