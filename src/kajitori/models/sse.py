"""This module reads server-sent events from bytes that arrive in chunks of any size."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator

from kajitori.core.errors import ModelError

MAX_EVENT_BYTES = 32_000_000


class Reader:
    """A reader gives each event's data as bytes, so a character cut between chunks is whole before it is decoded.

    Lines end at LF or CRLF and nowhere else: U+2028 and its kin are ordinary text inside JSON. Event names
    are dropped, as every provider repeats them in the data.
    """

    __slots__ = ("_data", "_held", "_line")

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._held = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the events that this chunk completes."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        events = []
        for line in lines:
            if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                self._data.append(line.partition(b":")[2].removeprefix(b" ").removesuffix(b"\r"))
            elif line in (b"", b"\r"):
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data.clear()
                self._held = 0
        if rest:
            self._line.append(rest)
        if self._line or self._data:
            self._held += len(chunk)
            if self._held > MAX_EVENT_BYTES:
                raise ModelError(f"An event in the stream is larger than {MAX_EVENT_BYTES // 10**6} MB.")
        return events

    def finish(self) -> list[bytes]:
        """Returns the last event, from a server that leaves out the closing blank line. It may be cut short."""
        return self.feed(b"\n\n")


async def events(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields the data of each event in a body such as aiohttp's `response.content.iter_any()`."""
    reader = Reader()
    async for chunk in chunks:
        for data in reader.feed(chunk):
            yield data
    for data in reader.finish():
        yield data
