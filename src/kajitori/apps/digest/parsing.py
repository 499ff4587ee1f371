"""This module parses feeds in a process of its own, so that a source with odd markup fails alone."""

from __future__ import annotations

import asyncio
from zoneinfo import ZoneInfo

from kajitori.apps.digest.feeds import read_document
from kajitori.apps.digest.items import Listing, SourceError
from kajitori.sandbox import ParserProcess

SECONDS = 60.0
MAX_MEMORY_BYTES = 800_000_000
_HARMLESS_BYTES = 4_000


class Parser:
    """Its process starts when it is first needed. Close it."""

    def __init__(self) -> None:
        self._process = ParserProcess(_listing_json, refusal=SourceError, memory_bytes=MAX_MEMORY_BYTES)
        self._turn = asyncio.Lock()

    async def read(self, body: bytes, zone: ZoneInfo, base: str = "", content_type: str = "") -> Listing:
        """Raises `SourceError`."""
        if len(body) <= _HARMLESS_BYTES:
            return read_document(body, base=base, content_type=content_type, zone=zone)
        async with self._turn:
            try:
                answer = await self._process.parse(body, zone.key, base, content_type, timeout=SECONDS)
            except (TimeoutError, ChildProcessError):
                raise SourceError(
                    f"It is too complex to read within {SECONDS:g} s and {MAX_MEMORY_BYTES // 10**6} MB."
                ) from None
        return Listing.model_validate_json(answer)

    async def aclose(self) -> None:
        self._process.close()


def _listing_json(body: bytes, zone: str, base: str, content_type: str) -> bytes:
    return (
        read_document(body, base=base, content_type=content_type, zone=ZoneInfo(zone))
        .model_dump_json()
        .encode()
    )
