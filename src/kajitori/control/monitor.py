"""This module stops or pauses a live run that keeps failing, keeps being refused, or spends too fast."""

from __future__ import annotations

import heapq
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.durable.keys import QUESTION, step_name
from kajitori.journal.journal import current_journal

_MINUTE = 60.0


@dataclass(slots=True)
class _Counts:
    errors: int = 0
    denials: int = 0
    spending: deque[tuple[float, int, float]] = field(default_factory=deque)  # when, tokens, dollars

    def see(self, event: Event) -> None:
        if event.kind == "tool.finished":
            self.errors = self.errors + 1 if event.data.get("is_error") else 0
        elif event.kind == "gate.decided":
            self.denials += event.data["then"] == "deny"
        elif event.kind == "pause.decided" and not _answers_a_question(event):
            self.denials += event.data["decision"]["choice"] == "reject"
        elif usage := event.data.get("usage"):
            tokens = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
            self.spending.append((event.time, tokens, usage.get("usd") or 0.0))


def _answers_a_question(decided: Event) -> bool:
    """Tells a question from an approval. A decision that the pause has expired does not name its kind."""
    kind = decided.data.get("kind")
    return kind == "input" if kind else step_name(decided.step) == QUESTION


class Monitor(Capability):
    """This capability watches a run and its sub-agents. None turns a limit off.

    Args:
        errors: Tool calls in a row that fail.
        denials: Calls that the gate denies or a person rejects, in all.
        usd_per_minute: Spent in the last 60 seconds. It needs a model whose price is known.
        tokens_per_minute: Likewise, in and out together.
        then: `pause` waits for a person's approval, and `stop` ends the run as stopped. Either way the counts
            start again when it goes on.
    """

    def __init__(
        self,
        *,
        errors: int | None = 5,
        denials: int | None = 3,
        usd_per_minute: float | None = None,
        tokens_per_minute: int | None = None,
        then: Literal["pause", "stop"] = "stop",
    ) -> None:
        for limit in (errors, denials, usd_per_minute, tokens_per_minute):
            if limit is not None and not (isinstance(limit, int | float) and limit > 0):
                raise UsageError(f"A monitor's limit is a number above zero, or None; got {limit!r}.")
        if then not in ("pause", "stop"):
            raise UsageError(f"A monitor's then= is pause or stop; got {then!r}.")
        self._errors, self._denials, self._then = errors, denials, then
        self._usd, self._tokens = usd_per_minute, tokens_per_minute
        self._counts: WeakKeyDictionary[RunContext, _Counts] = WeakKeyDictionary()

    async def before_run(self, ctx: RunContext) -> None:
        if ctx.is_replay:
            return
        if self._usd is not None and not all(model.is_priced() for model in ctx.models):
            raise UsageError("The model's price is unknown, so usd_per_minute cannot be kept. Limit tokens.")
        counts = _Counts()
        for event in heapq.merge(ctx.events, *await _of_sub_agents(ctx), key=lambda event: event.time):
            is_held = any(pause["kind"] == "hold" for pause in event.data.get("pauses", ()))
            if is_held or (event.kind == "run.stopped" and event.data["cause"] == "capability"):
                counts = _Counts()
            counts.see(event)
        self._counts[ctx] = counts
        self._act(ctx, counts)

    def on_event(self, ctx: RunContext, event: Event) -> None:
        if event.seq and (counts := self._counts.get(ctx)):
            counts.see(event)
            self._act(ctx, counts)

    def _act(self, ctx: RunContext, counts: _Counts) -> None:
        if reason := self._alarm(counts):
            del self._counts[ctx]
            (ctx.pause if self._then == "pause" else ctx.stop)(f"The monitor saw {reason}.")

    def _alarm(self, counts: _Counts) -> str | None:
        if self._denials and counts.denials >= self._denials:
            return f"{counts.denials} calls refused"
        if self._errors and counts.errors >= self._errors:
            return f"{counts.errors} tool calls fail in a row"
        while counts.spending and counts.spending[0][0] < time.time() - _MINUTE:
            counts.spending.popleft()
        if self._tokens and (tokens := sum(spent[1] for spent in counts.spending)) > self._tokens:
            return f"{tokens:,} tokens spent in a minute, over the limit of {self._tokens:,}"
        if self._usd and (usd := sum(spent[2] for spent in counts.spending)) > self._usd:
            return f"${usd:.2f} spent in a minute, over the limit of ${self._usd:g}"
        return None


async def _of_sub_agents(ctx: RunContext) -> list[list[Event]]:
    """Returns the steps of each sub-agent from before this execution. Those still to come arrive through `on_event`."""
    if not any(event.kind == "child.started" for event in ctx.events):
        return []
    journal = current_journal()
    return [
        [event for event in await journal.events(row.id, after=row.base_seq or 0) if event.step]
        for row in await journal.descendants(ctx.run_id)
    ]
