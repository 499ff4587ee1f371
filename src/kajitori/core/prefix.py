"""The messages of a request, as a view that costs the same however long the conversation has grown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import overload

from kajitori.core.messages import Message


class Prefix(Sequence[Message]):
    """A list as it is now. The list may grow at its end, and must not change otherwise.

    All views of one list share `encoded`, where an adapter keeps what it has made of the messages so far.
    """

    __slots__ = ("_length", "_messages", "encoded")

    def __init__(self, messages: list[Message], encoded: dict[str, list[bytes]]) -> None:
        self._messages, self._length, self.encoded = messages, len(messages), encoded

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Message, ...]: ...

    def __getitem__(self, index: int | slice) -> Message | tuple[Message, ...]:
        places = range(self._length)[index]
        if isinstance(places, range):
            return tuple(map(self._messages.__getitem__, places))
        return self._messages[places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prefix | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))
