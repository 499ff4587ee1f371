"""The values behind placeholders such as `<EMAIL_1>`: in the journal's database, encrypted for each user."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

from kajitori.core.text import dump, mend
from kajitori.core.users import holder_of
from kajitori.journal import mentions
from kajitori.journal.database import Connection, Database
from kajitori.journal.journal import current_journal
from kajitori.journal.mentions import PLACEHOLDER as PLACEHOLDER
from kajitori.journal.mentions import owner_of
from kajitori.journal.pacing import for_each

_NONCE_SIZE = 12
_on_trial: ContextVar[dict[str, dict[str, int]] | None] = ContextVar("kajitori_vault_trial", default=None)


class Entry(NamedTuple):
    """Values of one kind and `identity`, such as two spellings of a phone number, share a placeholder."""

    kind: str
    identity: str
    value: str


class Vault:
    """The vault of the journal that the settings name."""

    @cached_property
    def _database(self) -> Database:
        """Found at its first use, so that a trial leaves nothing on disk."""
        return current_journal().database

    async def keep(self, user: str, entries: Sequence[Entry]) -> list[str]:
        """The placeholder of each entry: the one that it has, or the next of its kind."""
        if (numbers := _on_trial.get()) is not None:
            return [_numbered(numbers, entry) for entry in entries]

        def look_up(connection: Connection) -> list[str | None]:
            if not (key := self._key(user, make=False)):
                return [None for _ in entries]
            return [_placeholder_of(connection, _fingerprint(key, entry)) for entry in entries]

        def insert(connection: Connection) -> list[str | None]:
            key = self._key(
                user, make=True
            )  # made under the write lock, so two processes cannot each make one
            return [_kept(connection, key, user, entry) for entry in entries]

        found = await self._database.submit(look_up)
        return [
            name for name in (found if all(found) else await self._database.submit(insert, "fsync")) if name
        ]

    async def values(self, user: str, placeholders: Iterable[str]) -> dict[str, str]:
        """Leaves out those that this user does not have, or that were sealed under a key that is lost."""
        wanted = [match for name in placeholders if (match := PLACEHOLDER.fullmatch(name))]

        def read(connection: Connection) -> dict[str, str]:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            if not (key := self._key(user, make=False)):
                return {}
            cipher, found = AESGCM(key[:32]), {}
            query = (
                "SELECT sealed FROM vault WHERE owner = ? AND kind = ? AND number = ? AND sealed IS NOT NULL"
            )
            for match in wanted:
                for (sealed,) in connection.execute(query, (owner_of(user), match[1], int(match[2]))):
                    try:
                        value = cipher.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], match[0].encode())
                    except InvalidTag:
                        continue
                    found[match[0]] = value.decode()
            return found

        return await self._database.submit(read) if wanted else {}

    async def values_in(self, user: str, data: Any) -> dict[str, str]:
        """Those of the placeholders that are named anywhere in a text or in plain data."""
        return await self.values(
            user, sorted({each[0] for each in PLACEHOLDER.finditer(dump(data).decode())})
        )

    async def reveal(self, user: str, text: str) -> str:
        """The text with this user's values in place of their placeholders. Keep it out of the journal."""
        values = await self.values_in(user, text)
        return PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), text)

    async def forget(self, user: str) -> int:
        """Erase this user's values, from the write-ahead log too, and say how many there were."""
        count = await self.discard(user)
        await current_journal().scrub()
        return count

    async def discard(self, user: str) -> int:
        """From the table, with those of their end users. The caller scrubs the files."""
        blanked: set[tuple[bytes, str, int]] = set()

        def blank(connection: Connection, column: str) -> bool:
            query = (
                f"SELECT owner, kind, number FROM vault WHERE {column} = ? AND sealed IS NOT NULL LIMIT 50"
            )
            found = connection.execute(query, (owner_of(user),)).fetchall()
            for value in found:
                mentions.blank(connection, value)
            blanked.update(found)
            return bool(found)

        await for_each(self._database, ("owner", "holder"), blank, "fsync", about="")  # in turn with `keep`
        return len(blanked)

    def _key(self, user: str, *, make: bool) -> bytes:
        """The user's own: one half seals values, and the other makes their fingerprints. Empty if there is none."""
        key = self._database.vault_key(make=make)
        return blake2b(mend(user).encode(), key=key).digest() if key else b""


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """For a trial of the guards, which must store no value and use up nobody's placeholders."""
    token = _on_trial.set({})
    try:
        yield
    finally:
        _on_trial.reset(token)


def _numbered(numbers: dict[str, dict[str, int]], entry: Entry) -> str:
    of_its_kind = numbers.setdefault(kind := entry.kind.upper(), {})
    return f"<{kind}_{of_its_kind.setdefault(entry.identity, len(of_its_kind) + 1)}>"


def _fingerprint(key: bytes, entry: Entry) -> bytes:
    return blake2b(mend(f"{entry.kind}\0{entry.identity}").encode(), digest_size=16, key=key[32:]).digest()


def _placeholder_of(connection: Connection, fingerprint: bytes) -> str | None:
    row = connection.execute(
        "SELECT kind, number FROM vault WHERE fingerprint = ?", (fingerprint,)
    ).fetchone()
    return f"<{row[0]}_{row[1]}>" if row else None


def _kept(connection: Connection, key: bytes, user: str, entry: Entry) -> str:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    fingerprint, kind = _fingerprint(key, entry), entry.kind.upper()
    if known := _placeholder_of(connection, fingerprint):
        return known
    owner, holder = owner_of(user), None if holder_of(user) == user else owner_of(holder_of(user))
    query = "SELECT max(number) FROM vault WHERE owner = ? AND kind = ?"
    number = (connection.execute(query, (owner, kind)).fetchone()[0] or 0) + 1
    placeholder, nonce = f"<{kind}_{number}>", os.urandom(_NONCE_SIZE)
    sealed = nonce + AESGCM(key[:32]).encrypt(nonce, mend(entry.value).encode(), placeholder.encode())
    connection.execute(
        "INSERT INTO vault VALUES (?, ?, ?, ?, ?, ?)", (owner, kind, number, fingerprint, sealed, holder)
    )
    return placeholder


async def reveal(user: str, text: str) -> str:
    """`Vault().reveal`."""
    return await Vault().reveal(user, text)


async def forget(user: str) -> int:
    """`Vault().forget`."""
    return await Vault().forget(user)
