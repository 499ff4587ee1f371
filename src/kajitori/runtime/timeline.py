"""A timeline lists a run's steps and those of its sub-agents, with the time and the tokens that each took."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from kajitori.core.events import Event
from kajitori.core.usage import Usage
from kajitori.core.users import is_within
from kajitori.journal.journal import Journal
from kajitori.journal.rows import RunRow

_KINDS = {"model": "model", "tool": "tool", "step": "step", "child": "agent", "gate": "tool"}


@dataclass(slots=True)
class Span:
    """Its tokens and cost include those of the spans under it."""

    run: str
    step: str
    kind: str
    name: str
    arguments: dict[str, Any] | None
    seq: int
    """Of its first event."""
    start: float
    status: str = "unfinished"
    seconds: float | None = None
    child: str | None = None
    """The run of a sub-agent."""
    parent: int | None = None
    """The place in the timeline of the span that it is under."""
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0
    has_begun: bool = field(default=False, repr=False)

    def charge(self, spent: Usage | Span) -> None:
        self.input_tokens += spent.input_tokens
        self.output_tokens += spent.output_tokens
        self.usd = None if self.usd is None or spent.usd is None else self.usd + spent.usd


async def timeline_of(journal: Journal, run_id: str, *, user: str | None = None) -> list[Span]:
    """A span comes after the one that it is under. Of a fork, only what came after it branched off.

    With a `user`, a sub-agent that works for someone else is not looked into.
    """
    below = {row.id: row for row in await journal.descendants(run_id)}
    spans: list[Span] = []
    waiting: list[tuple[str, int | None]] = [(run_id, None)]
    while waiting:
        run, under = waiting.pop()
        first = len(spans)
        _fold([event for event in await journal.events(run) if event.run_id == run], spans, under)
        for place, span in enumerate(spans[first:], first):
            if _enters(span, below.get(span.child or ""), user):
                waiting.append((str(span.child), place))
    for span in reversed(spans):
        if span.parent is not None:
            spans[span.parent].charge(span)
    return spans


def _enters(span: Span, child: RunRow | None, user: str | None) -> bool:
    # None if its parent died before it was created.
    if child is None or not (user is None or is_within(child.user, user)):
        span.child = None
        return False
    span.status = child.status
    return True


def _fold(events: list[Event], spans: list[Span], under: int | None) -> None:
    places: dict[str, int] = {}
    for event in events:
        what, _, moment = event.kind.partition(".")
        data = event.data
        if what not in _KINDS or data.get("then") == "allow":
            continue
        if event.step not in places:
            if event.kind == "model.failed":  # of a summary, which is no step
                continue
            above = event.step
            while (above := above.rpartition("/")[0]) and above not in places:
                pass  # a hook is a place for steps, and no step itself
            places[event.step] = len(spans)
            named = _KINDS[what], data.get("name", event.step), data.get("arguments")
            parent = places[above] if above else under
            spans.append(Span(event.run_id, event.step, *named, event.seq, event.time, parent=parent))
        span = spans[places[event.step]]
        if what == "model" and moment != "started":
            span.name = data.get("model", span.name)
            span.charge(Usage(**data["usage"]) if "usage" in data else Usage())
        if moment == "started":
            span.kind, span.status, span.child = _KINDS[what], "unfinished", data.get("run")
            span.start, span.has_begun = event.time, True
        elif moment == "finished" or event.kind == "step.failed":
            failed = moment == "failed" or data.get("is_error")
            span.status = "refused" if not span.has_begun else "failed" if failed else "done"
            span.seconds = round(event.time - span.start, 3) if span.has_begun else None
    for pause in events[-1].data.get("pauses", ()):
        if pause["run_id"] == events[-1].run_id and pause["step"] in places:
            is_unknown = pause["kind"] == "unknown_outcome"
            spans[places[pause["step"]]].status = "unknown outcome" if is_unknown else "waiting"
