"""This module folds one run's events into spans, the same way as they happen and long afterwards.

Each execution of a run is a span, because a span is sent when it ends, and a paused run may never go on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kajitori.core.events import STATUS_AFTER, Event
from kajitori.core.usage import Usage
from kajitori.durable.keys import parent_of
from kajitori.telemetry.conventions import fallback_of, model_error, run_error
from kajitori.telemetry.spans import Operation, Span, Thread, Trace, derived_id

if TYPE_CHECKING:
    from kajitori.events import CreatedEvent, EpochData, ModelFailedData, UsageJson

_NOTED = frozenset({"gate.decided", "pause.decided", "compaction", "pruning", "clipping", "notice"})
_BEGINS: dict[str, Operation] = {"tool.started": "execute_tool", "step.started": "step"}
_ENDS: dict[str, Operation] = {
    "tool.finished": "execute_tool",
    "step.finished": "step",
    "step.failed": "step",
}


class SpanBuilder:
    """This class gives `send` each span as it ends. While it is None, the events are only caught up with."""

    def __init__(self, run_id: str, events: Sequence[Event], above: SpanBuilder | None, key: bytes) -> None:
        """`events` are looked through for the run's identity. They must still be given to `read`."""
        own = [event for event in events if event.run_id == run_id]
        assert own[0].kind == "run.created"
        self.created: CreatedEvent = own[0]
        self._above = above
        self._operation: Operation = "invoke_agent" if "message" in events[0].data else "invoke_workflow"
        self.thread: Thread | None = above.thread if above else None
        if name := self.created.data.get("thread"):
            self.thread = Thread.of(name, self.created.data["user"], key)
        traced = next((each for each in own if each.kind == "run.started" and "trace" in each.data), None)
        self.has_trace = bool(above or traced)
        self.trace: Trace = Trace(derived_id(self.created, "trace", 16))
        if above:
            self.trace = above.trace
        elif traced:
            self.trace = Trace(**traced.data["trace"])
        # The span of the first execution that was sent. The later ones go under it.
        self._root = self._span_id(traced) if traced else None
        self.send: Callable[[Span], None] | None = None
        self.open: dict[str, Span] = {}  # by step. The execution's own is under ""
        self._children: dict[str, list[tuple[float, Span]]] = {}
        self._verdicts: dict[str, Event] = {}
        self._unfinished: dict[str, str] = {}
        self._models: list[str] = []
        self._epoch: EpochData | None = None
        self._inputs: list[Event] = []
        self._previous: Event = self.created

    def read(self, event: Event) -> Span | None:
        """Returns the span that the event is part of."""
        if event.kind == "epoch":
            self._epoch = event.data
        # The events that a fork inherits are in the trace of its base.
        span = self._apply(event) if event.run_id == self.created.run_id else None
        self._previous = event
        return span

    def close_lost(self) -> None:
        """Ends what is open: its process died, some time after the latest event."""
        for key in reversed(list(self.open)):
            self._close(key, None, "lost", "ProcessLost")

    def _apply(self, event: Event) -> Span | None:
        key = event.step
        if event.kind in ("run.created", "message", "tool.finished"):
            self._inputs.append(event)
        if event.kind == "run.created":
            return None
        if event.kind == "run.started":
            return self._begin_execution(event)
        if event.kind in STATUS_AFTER:
            return self._end_execution(event)
        if not self.open:
            return None  # written between executions, as a handoff is
        if event.kind == "model.started":
            span = self._begin(event, "chat", self._models[0] if self._models else "")
            span.inputs, span.epoch = self._inputs[:], self._epoch
            return span
        if event.kind == "model.finished" and key in self.open:
            span = self.open[key]
            self._charge(span, event.data["usage"])
            self._inputs = self._inputs[len(span.inputs) :]
            return self._close(key, event, "completed")
        if event.kind == "model.failed" and key in self.open:
            return self._model_failed(event, event.data)
        if event.kind in ("tool.started", "step.started"):
            self._unfinished[key] = event.data["name"]
            return self._begin(event, _BEGINS[event.kind], event.data["name"])
        if event.kind in _ENDS:
            return self._end_step(event)
        span = self._around(key)
        if event.kind == "child.started":
            self._children.setdefault(event.data["run"], []).append((event.time, span))
        elif event.kind == "gate.decided" and event.data["then"] != "ask":
            self._verdicts[key] = event  # for the span of the call, which has not begun
        elif event.kind in _NOTED or event.kind == "model.failed":
            span.events.append(event)
        if event.kind in ("compaction", "charge", "model.failed") and "usage" in event.data:
            self._side_call(event, event.data["usage"], span)
        return span

    def _begin_execution(self, event: Event) -> Span:
        self.close_lost()
        self._models = event.data.get("models", [])
        span = self.open[""] = self._span(event, self._operation, self.created.data["name"], None)
        span.totals = [span]
        if self._above:
            if starter := self._above.starting_span(event):
                span.parent, span.totals = starter.id, [span, *starter.totals]
        else:
            if self.send and not self._root:
                self._root = span.id
            span.parent = self.trace.caller if span.id == self._root else self._root
        return span

    def starting_span(self, started: Event) -> Span | None:
        """Returns the span that this execution of a sub-agent was started from."""
        starts = self._children.get(started.run_id, [])
        earlier = [span for time, span in starts if time <= started.time]
        return earlier[-1] if earlier else starts[0][1] if starts else None

    def _end_execution(self, event: Event) -> Span:
        if not self.open or event.data.get("afterwards"):  # it was cancelled while nothing ran it
            self._begin_execution(event).is_timed = False
        status = STATUS_AFTER[event.kind]
        for key in reversed(list(self.open)[1:]):
            self._close(key, None, "paused" if status == "paused" else "unfinished", end=event.time)
        error = ""
        if event.kind == "run.failed":
            error = run_error(event.data)
        elif status == "paused":
            self.open[""].events.append(event)
        return self._close("", event, status, error)

    def _model_failed(self, event: Event, data: ModelFailedData) -> Span:
        """Retries are events of one span. A fallback gets a span of its own, since its model is another."""
        span = self.open[event.step]
        if "usage" in data:
            self._charge(span, data["usage"])
        span.events.append(event)
        fallback = fallback_of(data)
        if data["then"] and not fallback:
            return span
        self._close(event.step, event, "failed", model_error(data))
        if fallback:
            following = self._begin(event, "chat", fallback)
            following.inputs, following.epoch = span.inputs, span.epoch
        return span

    def _side_call(self, event: Event, usage: UsageJson, parent: Span) -> None:
        """Sends a span for a model call that is no step, such as a summary. Only its end is in the journal."""
        span = self._span(event, "chat", event.data.get("model", ""), parent)
        if event.kind == "compaction":
            span.start = min(self._previous.time, event.time)
        span.ended, span.end, span.is_timed = event, event.time, False
        span.error = model_error(event.data) if event.kind == "model.failed" else ""
        span.outcome = "failed" if span.error else "completed"
        self._charge(span, usage)
        if self.send:
            self.send(span)

    def _end_step(self, event: Event) -> Span:
        key, data = event.step, event.data
        earlier_name, error = self._unfinished.pop(key, None), ""
        if event.kind == "step.failed":
            error = event.data["error"]["type"].removeprefix("builtins.")
        elif data.get("is_error"):
            error = "ToolError"
        if key in self.open:
            return self._close(key, event, "failed" if error else "completed", error)
        # It was refused before it began, or a person has said what became of it.
        name = earlier_name or data.get("name", "")
        offered = self._epoch["tools"] if self._epoch else ()
        if event.kind == "tool.finished" and all(name != each["name"] for each in offered):
            name = "unknown"  # the model made it up, so it is content
        self._begin(event, _ENDS[event.kind], name).is_timed = False
        return self._close(key, event, "settled" if earlier_name else "refused", error)

    def _begin(self, event: Event, operation: Operation, name: str) -> Span:
        if event.step in self.open:
            self._close(event.step, None, "unfinished", end=event.time)
        span = self.open[event.step] = self._span(event, operation, name, self._around(event.step))
        if verdict := self._verdicts.pop(event.step, None):
            span.events.append(verdict)
            span.start = verdict.time
        return span

    def _span(self, event: Event, operation: Operation, name: str, parent: Span | None) -> Span:
        ids = self.trace, self._span_id(event), parent.id if parent else None
        totals = parent.totals if parent else []
        return Span(operation, name, *ids, event, event.time, self.created, self.thread, totals=totals)

    def _span_id(self, began: Event) -> str:
        return derived_id(self.created, str(began.seq), 8)

    def _around(self, key: str) -> Span:
        while key not in self.open:
            key = parent_of(key)
        return self.open[key]

    def _charge(self, span: Span, spent: UsageJson) -> None:
        usage = Usage(**spent)
        # What is being caught up with has been charged to the runs above already.
        for each in (span, *(span.totals if self.send else span.totals[:1])):
            each.charge(usage)

    def _close(self, key: str, event: Event | None, outcome: str, error: str = "", end: float = 0.0) -> Span:
        span = self.open.pop(key)
        span.ended, span.outcome, span.error = event, outcome, error
        span.is_timed = span.is_timed and event is not None
        span.end = max(span.start, end or (event or self._previous).time)
        if self.send:
            self.send(span)
        return span
