"""This module hands our spans to an OpenTelemetry tracer, under the ids that they already have."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from kajitori import __version__
from kajitori.telemetry import conventions
from kajitori.telemetry.spans import Span, Trace

if TYPE_CHECKING:
    from kajitori.telemetry.content import Content


class _PresetIds(IdGenerator, threading.local):
    span: Span

    def generate_span_id(self) -> int:
        return int(self.span.id, 16)

    def generate_trace_id(self) -> int:
        return int(self.span.trace.id, 16)


_chosen = _PresetIds()


class Tracing:
    def __init__(self, provider: trace.TracerProvider, content: Content | None) -> None:
        self._content = content
        self._tracer = provider.get_tracer("kajitori", __version__)
        if isinstance(self._tracer, Tracer):  # otherwise the SDK is disabled
            self._tracer.id_generator = _chosen  # of this tracer alone, and not of its provider

    def place(self, own: Trace, name: str) -> Trace:
        """Returns the trace of a new run: the caller's, if there is one. The sampler decides once for all of it."""
        if (caller := trace.get_current_span().get_span_context()).is_valid:
            own = Trace(f"{caller.trace_id:032x}", f"{caller.span_id:016x}")
        if not isinstance(self._tracer, Tracer):
            return replace(own, sampled=False)
        result = self._tracer.sampler.should_sample(None, int(own.id, 16), name)
        return replace(own, sampled=result.decision is Decision.RECORD_AND_SAMPLE)

    def caller(self) -> list[Link]:
        current = trace.get_current_span().get_span_context()
        return [Link(current)] if current.is_valid else []

    def enter(self, span: Span) -> Any:
        """Makes the span current, so that what a tool or a library traces goes under it."""
        return context.attach(trace.set_span_in_context(_stand_in(span.trace, span.id, span.trace.sampled)))

    def leave(self, token: Any) -> None:
        context.detach(token)

    def send(self, span: Span, links: list[Link] | None = None) -> None:
        content, above = self._content, context.Context()
        if span.parent:
            above = trace.set_span_in_context(_stand_in(span.trace, span.parent, True), above)
        _chosen.span = span
        made = self._tracer.start_span(
            conventions.title(span),
            above,
            SpanKind.CLIENT if span.operation == "chat" else SpanKind.INTERNAL,
            conventions.attributes(span) | (content.of_span(span) if content else {}),
            links,
            _nanoseconds(span.start),
        )
        del _chosen.span
        for event in span.events:
            said = conventions.facts(event) | (content.of_event(event) if content else {})
            made.add_event(f"kajitori.{event.kind}", {"step": event.step, **said}, _nanoseconds(event.time))
        if span.error:
            said = content.of_event(span.ended) if content and span.ended else {}
            made.set_status(StatusCode.ERROR, said.get("error") or said.get("reason") or said.get("text"))
        made.end(_nanoseconds(span.end))


def _stand_in(within: Trace, span_id: str, sampled: bool) -> NonRecordingSpan:
    flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
    return NonRecordingSpan(SpanContext(int(within.id, 16), int(span_id, 16), False, flags))


def _nanoseconds(time: float) -> int:
    return round(time * 1e6) * 1_000
