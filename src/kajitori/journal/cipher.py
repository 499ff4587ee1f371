"""This module encrypts with AES-GCM, for the vault, logins, waiting commands and PostgreSQL's keys."""

from __future__ import annotations

import os

KEY_SIZE = 32
_NONCE_SIZE = 12


def encrypt(key: bytes, value: bytes, bound_to: bytes | None = None) -> bytes:
    """Returns a new nonce and the ciphertext, which opens only with the same `bound_to`."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    nonce = os.urandom(_NONCE_SIZE)
    return nonce + AESGCM(key).encrypt(nonce, value, bound_to)


def decrypt(key: bytes, sealed: bytes, bound_to: bytes | None = None) -> bytes | None:
    """Returns what `encrypt` was given, or None if it had another key or the ciphertext is damaged."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], bound_to)
    except (InvalidTag, ValueError):
        return None
