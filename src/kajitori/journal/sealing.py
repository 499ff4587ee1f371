"""This module encrypts what is stored though no guard has let it pass, such as the words of a waiting command."""

from __future__ import annotations

import base64
import secrets
from hashlib import blake2b
from typing import Any

from pydantic_core import from_json

from kajitori.core.errors import KajitoriError
from kajitori.core.text import dump
from kajitori.journal import cipher
from kajitori.journal.journal import current_journal
from kajitori.journal.vault import Entry, Vault


class Unreadable(KajitoriError):
    def __init__(self) -> None:
        super().__init__(
            "A stored value can no longer be decrypted: its key is forgotten, lost or in another journal."
        )


async def seal(value: Any, user: str | None = None) -> str:
    """Encrypts a value. With a `user`, half of the key is in their vault, and is forgotten with their values."""
    name = "" if user is None else (await Vault().keep(user, [Entry("salt", "", secrets.token_hex(32))]))[0]
    sealed = cipher.encrypt(await _key(name, user), dump(value))
    return f"{name.strip('<>')}:{base64.b64encode(sealed).decode()}"


async def unseal(token: str, user: str | None = None) -> Any:
    """Returns what `seal` was given, or raises `Unreadable`."""
    name, _, encoded = token.partition(":")
    key = await _key(f"<{name}>", user)
    try:
        return from_json(cipher.decrypt(key, base64.b64decode(encoded)) or b"")
    except ValueError:
        raise Unreadable from None


async def _key(name: str, user: str | None) -> bytes:
    salt = "" if user is None else (await Vault().values(user, [name])).get(name, "")
    return blake2b(
        await current_journal().key() + salt.encode(), digest_size=32, person=b"kajitori.typed"
    ).digest()
