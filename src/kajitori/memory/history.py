"""`History` keeps a thread's last messages in the context, and lets the older ones go in batches."""

from __future__ import annotations

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.memory.transcripts import earlier_turns_of, messages_in


class History(Capability):
    """Limits how much of its thread a run is shown.

    The model sees the `last` messages, and up to half as many again: a window that slid with every turn
    would cost the prompt cache every time.

    A message is what the user or the model said. A turn goes whole, with its tool calls.
    """

    def __init__(self, last: int = 20) -> None:
        if not (isinstance(last, int) and last >= 0):
            raise UsageError(f"last is a whole number of messages, zero or more; got {last!r}.")
        self._last = last

    async def before_run(self, ctx: RunContext) -> None:
        if ctx.turn:
            return
        untrimmed = await earlier_turns_of(ctx).fold("history", _Untrimmed)
        for event in ctx.events:
            untrimmed.trim(event)
        sizes = untrimmed.sizes
        count, upto = sum(sizes.values()), None
        if count <= self._last + max(self._last // 2, min(self._last, 2)):
            return
        for run in sizes:
            if (count := count - sizes[run]) < self._last:
                break
            upto = run
        if upto:
            ctx.trim(upto, reason=f"history keeps the last {self._last} messages")


class _Untrimmed:
    """This fold counts the messages of each turn since the last that was trimmed."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def apply(self, event: Event) -> None:
        self.trim(event)
        if "message" in event.data and any(messages_in([event])):
            self.sizes[event.run_id] = self.sizes.get(event.run_id, 0) + 1

    def trim(self, event: Event) -> None:
        if event.kind == "compaction" and (upto := event.data.get("upto")) in self.sizes:
            self.sizes = dict([*self.sizes.items()][[*self.sizes].index(upto) + 1 :])

    def to_data(self) -> dict[str, int]:
        return self.sizes

    def restore(self, data: dict[str, int]) -> None:
        self.sizes = dict(data)
