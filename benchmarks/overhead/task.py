"""The task that every contestant is given."""

from hashlib import shake_128

QUESTION = "Look everything up."
STEPS = 100
RESULT_BYTES = 1_000


def lookup_sync(key: str) -> str:
    """Look a key up."""
    return shake_128(key.encode()).hexdigest(RESULT_BYTES // 2)  # so that no store can squeeze it to nothing


async def lookup(key: str) -> str:
    """Look a key up."""
    return lookup_sync(key)
