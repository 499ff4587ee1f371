"""`History`: keeps a thread's last messages in the context, and lets the older ones go in batches."""

from __future__ import annotations

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.memory.transcripts import by_turn, messages_in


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
        sizes = {run: len(said) for run, said in by_turn(messages_in(ctx.earlier)).items()}
        turns = list(sizes)
        trimmed = [
            event.data.get("upto") for event in (*ctx.earlier, *ctx.events) if event.kind == "compaction"
        ]
        turns = turns[max((turns.index(run) + 1 for run in trimmed if run in sizes), default=0) :]
        count, upto = sum(sizes[run] for run in turns), None
        if count <= self._last + max(self._last // 2, min(self._last, 2)):
            return
        for run in turns:
            if (count := count - sizes[run]) < self._last:
                break
            upto = run
        if upto:
            ctx.trim(upto, reason=f"history keeps the last {self._last} messages")
