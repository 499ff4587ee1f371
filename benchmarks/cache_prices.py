"""What a series of requests costs under Anthropic's published rules for its prompt cache.

An entry is written at each breakpoint. A request reads the longest entry that lies at one of its breakpoints
or within 20 blocks before it. Entries do not expire, since the trajectories have no times.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from kajitori import Message, Usage
from kajitori.core.model import Epoch
from kajitori.core.text import dump, estimate_tokens
from kajitori.models.tokens import in_message

WRITE, READ, OUTPUT = 1.25, 0.1, 5.0
MINIMUM, LOOKBACK, BREAKPOINTS = 1_024, 20, 4


class Till:
    """`cost` is of the input, in tokens at the plain price."""

    def __init__(self) -> None:
        self.cost = 0.0
        self.peak = 0
        self._entries: set[int] = set()

    def charge(self, epoch: Epoch, messages: Sequence[Message], points: Sequence[int]) -> Usage:
        if len(points) > BREAKPOINTS:
            raise ValueError("a request may have four breakpoints")
        fixed = epoch.instructions + dump(epoch.tools).decode()
        sizes = list(itertools.accumulate(map(in_message, messages), initial=estimate_tokens(fixed)))
        blocks = list(itertools.accumulate((len(message.parts) for message in messages), initial=0))
        prefixes = list(
            itertools.accumulate(map(_content, messages), lambda a, b: hash((a, b)), initial=hash(fixed))
        )
        points = [point for point in points if sizes[point] >= MINIMUM]
        reachable = (
            at for point in points for at in range(point + 1) if blocks[point] - blocks[at] < LOOKBACK
        )
        read = max((sizes[at] for at in reachable if prefixes[at] in self._entries), default=0)
        written = max((sizes[point] - read for point in points), default=0)
        self._entries.update(prefixes[point] for point in points)
        self.cost += read * READ + written * WRITE + sizes[-1] - read - written
        self.peak = max(self.peak, sizes[-1])
        return Usage(sizes[-1], 0, read, written)


def _content(message: Message) -> int:
    if "content hash" not in message.encoded:
        message.encoded["content hash"] = hash(dump(message.to_data()))
    return int(message.encoded["content hash"])
