"""This module seals a URL's credentials with the vault key, so that a run can record the URL and still fetch it."""

from __future__ import annotations

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from typing import TYPE_CHECKING

from kajitori.core.errors import UsageError
from kajitori.core.text import mend
from kajitori.journal.journal import current_journal

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV


def seal_url(url: str) -> str:
    """Returns the URL encrypted, as text that only this journal's keys can open. The same URL gives the same text."""
    return base64.b32encode(_cipher().encrypt(mend(url).encode(), None)).decode().rstrip("=").lower()


def unseal_url(sealed: str) -> str:
    """Returns what `seal_url` was given. Raises `UsageError` if it was sealed for another journal."""
    from cryptography.exceptions import InvalidTag

    try:
        return _cipher().decrypt(base64.b32decode(sealed.upper() + "=" * (-len(sealed) % 8)), None).decode()
    except (InvalidTag, ValueError):
        raise UsageError(
            "A URL of this run has a credential that was sealed with another vault key. "
            "Resume the run where it began, or start it anew."
        ) from None


def _cipher() -> AESSIV:
    """Returns AES-SIV. It needs no nonce, so run ids and step keys, which hash the sealed text, stay alike."""
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    database = current_journal().database

    async def read() -> bytes | None:
        return await database.submit(lambda connection: database.vault_key(make=True))

    with ThreadPoolExecutor(1) as pool:  # the caller may be a validator, on a running loop
        key = pool.submit(asyncio.run, read()).result()
    assert key
    return AESSIV(blake2b(key=key, person=b"kajitori.url").digest())
