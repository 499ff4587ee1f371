"""This module tells what was in the context of each model call, what was left out and why, and what it cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from kajitori.context.parts import Part
from kajitori.context.projection import Projection
from kajitori.core.events import Event
from kajitori.core.text import shorten
from kajitori.core.usage import Usage
from kajitori.durable.keys import is_fitting, model_call_number

KINDS = ("instructions", "tools", "log", "input", "message", "summary", "reply", "results")


@dataclass(frozen=True, slots=True)
class PartView:
    kind: str
    handle: str
    tokens: int
    trust: str
    sources: list[str]
    reason: str
    state: str
    pinned: bool
    left_out: int
    start: str


@dataclass(slots=True)
class Call:
    """A call is one request to a model, with what its context held.

    `tokens` and `left_out` are our estimates, by kind of part and by cause. `usage` is the provider's count.
    """

    id: int
    epoch: int
    tokens: dict[str, int]
    left_out: dict[str, int]
    changes: list[str]
    """What was done to the context since the call before, and why."""
    parts: list[PartView]
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    summary_usage: Usage = field(default_factory=Usage)
    miss: str = ""
    """Why the cache did not serve what the call before had sent."""


@dataclass(slots=True)
class _Sums:
    """These sums are over the first parts of an epoch, which stay as they are until the next."""

    epoch: int
    parts: int = 0
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, part: Part) -> None:
        self.parts += 1
        self.tokens[part.kind] += part.tokens
        if part.left_out:
            cause = {"whole": "reasoning of an earlier epoch"}.get(part.state, part.state)
            self.left_out["summarised" if part.kind == "summary" else cause] += part.left_out


def explain(history: Iterable[Event], events: Iterable[Event], detailed: int | None = None) -> list[Call]:
    """Returns each model call. Only the one numbered `detailed` lists its `parts`: for all, that would be quadratic."""
    projection = Projection(history)
    sums = _Sums(projection.epoch_number)
    calls: dict[str, Call] = {}
    changes: list[str] = []
    last: Call | None = None
    last_time, summaries = 0.0, Usage()
    for event in events:
        if change := change_made_by(event):
            changes.append(change)
        if is_fitting(event.step) and "usage" in event.data:
            summaries += Usage(**event.data["usage"])
        elif event.kind == "model.started":
            number, earlier = model_call_number(event.step), calls.get(event.step)
            if sums.epoch != projection.epoch_number:
                sums = _Sums(projection.epoch_number)
            call = calls[event.step] = _snapshot(projection, sums, number, changes, number == detailed)
            call.summary_usage, call.usage = summaries, earlier.usage if earlier else Usage()
        elif event.kind in ("model.failed", "model.finished") and event.step in calls:
            call = calls[event.step]
            call.model, call.usage = event.data["model"], call.usage + Usage(**event.data.get("usage") or {})
            if event.kind == "model.finished":
                call.miss = _miss(last, call, event.time - last_time)
                last, last_time, changes, summaries = call, event.time, [], Usage()
        projection.apply(event)
    return list(calls.values())


def change_made_by(event: Event) -> str:
    match event.kind:
        case "pruning":
            return (
                f"pruned {event.data['tokens']:,} tokens of old results and arguments: {event.data['reason']}"
            )
        case "compaction" if "upto" in event.data:
            return f"left out {event.data['messages']} earlier messages: {event.data['reason']}"
        case "compaction":
            how = (
                "summarised"
                if "model" in event.data or "fields" not in event.data
                else "dropped, with no summary,"
            )
            return f"{how} {event.data.get('messages', 'the')} earlier messages: {event.data['reason']}"
        case "clipping":
            return f"cut {event.data['tokens']:,} tokens: {event.data['reason']}"
        case "epoch":
            return event.data.get("change", "")
    return ""


def _snapshot(projection: Projection, sums: _Sums, number: int, changes: list[str], detailed: bool) -> Call:
    for part in projection.parts[sums.parts :]:
        sums.add(part)
    tokens = sums.tokens | {"instructions": projection.instruction_tokens, "tools": projection.tool_tokens}
    views = [_view(part) for part in projection.parts] if detailed else []
    return Call(number, projection.epoch_number, tokens, dict(sums.left_out), list(changes), views)


def _view(part: Part) -> PartView:
    author = "model" if part.kind == "reply" else "harness"
    sources = list(dict.fromkeys(label["source"] for label in part.labels)) or [author]
    calls = [f"{call.name}(…)" for call in part.message.calls]
    start = shorten(" ".join([part.message.text[:400], *calls]), 60)
    return PartView(
        *(part.kind, part.handle, part.tokens, part.trust, sources),
        *(part.reason, part.state, bool(part.pin), part.left_out, start),
    )


def _miss(last: Call | None, call: Call, seconds: float) -> str:
    if last is None or (
        call.usage.cache_read_tokens >= last.usage.input_tokens * 0.8 and call.epoch == last.epoch
    ):
        return ""
    if call.epoch != last.epoch:
        return "; ".join(call.changes) or "a new epoch began"
    if call.model != last.model:
        return f"the model changed from {last.model} to {call.model}"
    if last.usage.cache_read_tokens or last.usage.cache_write_tokens:
        return f"nothing changed on our side: the provider dropped it, {seconds:.0f} s after the call before"
    return ""  # nothing has been cached, so nothing was missed
