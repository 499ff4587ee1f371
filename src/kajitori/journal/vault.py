"""This module keeps the values behind placeholders such as `<EMAIL_1>` in the database, encrypted for each user."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, NamedTuple

from kajitori.core.text import dump, mend
from kajitori.core.users import holder_of
from kajitori.journal import cipher
from kajitori.journal.database import Connection, Database
from kajitori.journal.journal import current_journal
from kajitori.journal.pacing import for_each
from kajitori.journal.rows import PLACEHOLDER as PLACEHOLDER
from kajitori.journal.rows import vault_owner

_VALUE = "owner = ? AND kind = ? AND number = ?"
_AT_ONCE = 25
_on_trial: ContextVar[dict[str, dict[str, int]] | None] = ContextVar("kajitori_vault_trial", default=None)


class Entry(NamedTuple):
    """Values of one kind and `identity`, such as two spellings of a phone number, share a placeholder."""

    kind: str
    identity: str
    value: str


class Vault:
    """The vault holds the values behind the placeholders of the journal in use."""

    async def keep(self, user: str, entries: Sequence[Entry]) -> list[str]:
        """Returns the placeholder of each entry: the one that it has, or the next of its kind."""
        if (numbers := _on_trial.get()) is not None:
            return [_numbered(numbers, entry) for entry in entries]
        database = current_journal().database

        def look_up(connection: Connection) -> list[str | None]:
            if not (key := _key(database, user, make=False)):
                return [None for _ in entries]
            return [_placeholder_of(connection, _fingerprint(key, entry)) for entry in entries]

        def insert(connection: Connection) -> list[str | None]:
            key = _key(database, user, make=True)  # under the write lock, so that only one is made
            return [_kept(connection, key, user, entry) for entry in entries]

        found = await database.submit(look_up)
        return [name for name in (found if all(found) else await database.submit(insert, "fsync")) if name]

    async def values(self, user: str, placeholders: Iterable[str]) -> dict[str, str]:
        """Returns the values, but for those that this user does not have or that were sealed under a lost key."""
        wanted = [match for name in placeholders if (match := PLACEHOLDER.fullmatch(name))]
        if not wanted:
            return {}
        database = current_journal().database

        def read(connection: Connection) -> dict[str, str]:
            if not (key := _key(database, user, make=False)):
                return {}
            found = {}
            query = f"SELECT sealed FROM vault WHERE {_VALUE} AND sealed IS NOT NULL"
            for match in wanted:
                for (sealed,) in connection.execute(query, (vault_owner(user), match[1], int(match[2]))):
                    if (value := cipher.decrypt(key[:32], sealed, match[0].encode())) is not None:
                        found[match[0]] = value.decode()
            return found

        return await database.submit(read)

    async def values_in(self, user: str, data: Any) -> dict[str, str]:
        """Returns the values of the placeholders that are named anywhere in a text or in plain data."""
        return await self.values(
            user, sorted({each[0] for each in PLACEHOLDER.finditer(dump(data).decode())})
        )

    async def reveal(self, user: str, text: str) -> str:
        """Returns the text with this user's values in place of their placeholders. Keep it out of the journal."""
        values = await self.values_in(user, text)
        return PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), text)

    async def forget(self, user: str) -> int:
        """Erases this user's values, from the write-ahead log too, and says how many there were."""
        count = await self.discard(user)
        await current_journal().scrub()
        return count

    async def discard(self, user: str) -> int:
        """Takes a user's values out of the table, with those of their end users. The caller scrubs the files."""
        blanked: set[tuple[bytes, str, int]] = set()

        def blank(connection: Connection, column: str) -> bool:
            query = (
                f"SELECT owner, kind, number FROM vault WHERE {column} = ? AND sealed IS NOT NULL LIMIT 50"
            )
            found = connection.execute(query, (vault_owner(user),)).fetchall()
            for value in found:
                _blank(connection, value)
            blanked.update(found)
            return bool(found)

        # It takes turns with `keep`.
        await for_each(current_journal().database, ("owner", "holder"), blank, "fsync", about="")
        return len(blanked)


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """Starts a trial of the guards, which must store no value and use up nobody's placeholders."""
    token = _on_trial.set({})
    try:
        yield
    finally:
        _on_trial.reset(token)


def _key(database: Database, user: str, *, make: bool) -> bytes:
    """Returns the user's own key, which is empty if there is none. One half seals values, and one fingerprints them."""
    key = database.vault_key(make=make)
    return blake2b(mend(user).encode(), key=key).digest() if key else b""


def _numbered(numbers: dict[str, dict[str, int]], entry: Entry) -> str:
    of_its_kind = numbers.setdefault(kind := entry.kind.upper(), {})
    return f"<{kind}_{of_its_kind.setdefault(entry.identity, len(of_its_kind) + 1)}>"


def _fingerprint(key: bytes, entry: Entry) -> bytes:
    return blake2b(mend(f"{entry.kind}\0{entry.identity}").encode(), digest_size=16, key=key[32:]).digest()


def _placeholder_of(connection: Connection, fingerprint: bytes) -> str | None:
    query = "SELECT kind, number FROM vault WHERE fingerprint = ?"
    row = connection.execute(query, (fingerprint,)).fetchone()
    return f"<{row[0]}_{row[1]}>" if row else None


def _kept(connection: Connection, key: bytes, user: str, entry: Entry) -> str:
    fingerprint, kind = _fingerprint(key, entry), entry.kind.upper()
    if known := _placeholder_of(connection, fingerprint):
        return known
    owner, holder = vault_owner(user), None if holder_of(user) == user else vault_owner(holder_of(user))
    query = "SELECT max(number) FROM vault WHERE owner = ? AND kind = ?"
    number = (connection.execute(query, (owner, kind)).fetchone()[0] or 0) + 1
    placeholder = f"<{kind}_{number}>"
    sealed = cipher.encrypt(key[:32], mend(entry.value).encode(), placeholder.encode())
    connection.execute(
        "INSERT INTO vault VALUES (?, ?, ?, ?, ?, ?)", (owner, kind, number, fingerprint, sealed, holder)
    )
    return placeholder


def drop_mentions(connection: Connection, n: int) -> bool:
    """Drops some of a run's mentions, and the values that no other run has. Returns True if there may be more."""
    query = f"SELECT owner, kind, number FROM mentions WHERE run = ? LIMIT {_AT_ONCE}"
    values = connection.execute(query, (n,)).fetchall()
    for value in values:
        connection.execute(f"DELETE FROM mentions WHERE run = ? AND {_VALUE}", (n, *value))
        if not connection.execute(f"SELECT 1 FROM mentions WHERE {_VALUE} LIMIT 1", value).fetchone():
            _blank(connection, value)
    return len(values) == _AT_ONCE


def _blank(connection: Connection, value: tuple[bytes, str, int]) -> None:
    """Blanks a value. Its row stays, so that its number is never given again."""
    connection.execute(
        f"UPDATE vault SET fingerprint = NULL, sealed = NULL, holder = NULL WHERE {_VALUE}", value
    )
