"""This module computes the keyed hash chain over envelopes and salted digests, which outlives an erased payload."""

from __future__ import annotations

import os
from hashlib import blake2b
from pathlib import Path

from kajitori.core.errors import JournalError
from kajitori.core.events import Event
from kajitori.core.text import mend

EVENT_VERSION = 1
SIZE = 16
KEY_SIZE = 32


def load_key(path: Path) -> bytes:
    """Reads or makes a key. It lives beside the database, so that whoever has only that cannot rewrite it."""
    if not path.exists():
        draft = path.with_suffix(".new")
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(os.urandom(KEY_SIZE))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    key = path.read_bytes()
    if len(key) != KEY_SIZE:
        raise JournalError(f"its key {path} is damaged. Restore that file, or remove it to start a new key")
    return key


def digest(salt: bytes, payload: bytes) -> bytes:
    return blake2b(payload, digest_size=SIZE, salt=salt).digest()


def link(key: bytes, head: bytes, event: Event, version: int, payload_digest: bytes) -> bytes:
    envelope = f"{version}\0{event.run_id}\0{event.seq}\0{event.kind}\0{event.step}\0{event.time.hex()}"
    return blake2b(head + payload_digest + envelope.encode(), digest_size=SIZE, key=key).digest()


def tag(key: bytes, user: str) -> bytes:
    """Returns what stands for a user in the records of their erased runs."""
    return blake2b(mend(user).encode(), digest_size=SIZE, key=key, person=b"user").digest()


def seal(key: bytes, agent: str, *parts: bytes) -> bytes:
    """Returns the keyed digest of what is kept of an erased run."""
    content = b"".join(len(part).to_bytes(8) + part for part in (agent.encode(), *parts))
    return blake2b(content, digest_size=SIZE, key=key, person=b"remains").digest()
