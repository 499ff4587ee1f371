"""This module turns telemetry on and off for every run in this process. Whatever goes wrong here, the run goes on."""

from __future__ import annotations

import atexit
import logging
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from kajitori.core.errors import UsageError
from kajitori.core.events import Event
from kajitori.runtime.attempt import Attempt, observers
from kajitori.telemetry import logs, settings
from kajitori.telemetry.span_builder import SpanBuilder
from kajitori.telemetry.spans import Span

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from kajitori.events import RunStartedData
    from kajitori.journal.log import Log
    from kajitori.telemetry.content import Content
    from kajitori.telemetry.metrics import Metrics
    from kajitori.telemetry.otlp import OtlpSender
    from kajitori.telemetry.tracing import Tracing

PATIENCE = 3.0
"""Seconds that a flush, and the end of a program, wait for a receiver."""
_active: list[Instrumentation] = []


def instrument(
    *,
    content: bool | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> Instrumentation:
    """Traces, measures and logs the runs that this process starts or resumes. A second call replaces the first.

    Each signal goes to the provider given, or else to the application's global one, or else by OTLP to where
    the standard variables say, or else nowhere.

    Args:
        content: Whether messages, arguments, results and error texts are included. By default, what
            OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT says, and otherwise not.
    """
    where = logs.destination()
    tracers = (tracer_provider or _global("trace")) if settings.is_wanted("traces") else None
    meters = (meter_provider or _global("metrics")) if settings.is_wanted("metrics") else None
    if tracers and not _is_of_the_sdk(tracers, "trace"):
        raise UsageError("tracer_provider= takes a TracerProvider of opentelemetry-sdk.")
    urls = None if tracers else settings.endpoint("traces"), None if meters else settings.endpoint("metrics")
    outputs, sender = Outputs(content=content_if(content)), None
    handler = logs.handler_for(where)
    if any(urls):
        from kajitori.telemetry.otlp import OtlpSender

        sender = OtlpSender(*urls)
        tracers, meters = tracers or sender.tracers, meters or sender.meters
    if tracers:
        from kajitori.telemetry.tracing import Tracing

        outputs.tracing = Tracing(tracers, outputs.content)
    if meters:
        from kajitori.telemetry.metrics import Metrics

        outputs.metrics = Metrics(meters)
    return Instrumentation(outputs, sender, handler)


def logs_only() -> Instrumentation:
    """Turns on logs alone, for a command whose OTEL_ variables cannot be used."""
    return Instrumentation(Outputs(content=content_if(None)), None, logs.handler_for(logs.destination()))


def content_if(wanted: bool | None) -> Content | None:
    if not isinstance(wanted, bool | None):  # the text "false" would count as a yes
        raise UsageError(f"content= is True, False or None; got {wanted!r:.80}.")
    if not (settings.wants_content() if wanted is None else wanted):
        return None
    from kajitori.telemetry.content import Content

    return Content()


class Instrumentation:
    """`instrument` returns this. It closes itself when the program ends, or at the end of a `with` block."""

    def __init__(self, outputs: Outputs, sender: OtlpSender | None, handler: logging.Handler | None) -> None:
        close_active()
        self._outputs, self._sender, self._handler = outputs, sender, handler
        self._builders: weakref.WeakKeyDictionary[Attempt, SpanBuilder] = weakref.WeakKeyDictionary()
        self._level = logs.logger.level
        if handler:
            logs.logger.addHandler(handler)
            logs.logger.setLevel(self._level or logging.INFO)
        _active.append(self)
        observers.append(self._observe)

    def flush(self) -> bool:
        """Sends what waits, in 3 seconds at most. False if it did not get there.

        The application's own providers are left for it to flush.
        """
        return self._sender.flush(PATIENCE) if self._sender and self in _active else True

    def close(self) -> None:
        """Flushes, and leaves later runs alone."""
        if self not in _active:
            return
        _active.remove(self)
        observers.remove(self._observe)
        if self._sender:
            self._sender.close(PATIENCE)
        if self._handler:
            logs.logger.removeHandler(self._handler)
            logs.logger.setLevel(self._level)
            self._handler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _observe(self, attempt: Attempt, started: RunStartedData | None) -> None:
        above = self._builders.get(attempt.parent) if attempt.parent else None
        log, key = attempt.log, attempt.journal.database.key
        if started is None:  # a stand-in sends nothing, but its sub-agents are placed by its builder
            builder = self._builders[attempt] = SpanBuilder(log.run_id, log.events, above, key)
            for event in log.events:
                builder.read(event)
            return
        if attempt.parent and not above:
            return  # its parent began before this was turned on
        try:
            self._builders[attempt] = RunObserver(self._outputs, log, started, above, key).builder
        except Exception as error:
            _warn_incomplete(log.run_id, error)


@atexit.register
def close_active() -> None:
    for each in tuple(_active):
        each.close()


def _global(signal: str) -> Any:
    """Returns the provider that the application has set, if it has."""
    api = sys.modules.get(f"opentelemetry.{signal}")
    provider = api and (api.get_tracer_provider() if signal == "trace" else api.get_meter_provider())
    return provider if _is_of_the_sdk(provider, signal) else None


def _is_of_the_sdk(provider: object, signal: str) -> bool:
    sdk = sys.modules.get(f"opentelemetry.sdk.{signal}")
    return sdk is not None and isinstance(
        provider, sdk.TracerProvider if signal == "trace" else sdk.MeterProvider
    )


@dataclass(slots=True)
class Outputs:
    tracing: Tracing | None = None
    metrics: Metrics | None = None
    content: Content | None = None


class RunObserver:
    def __init__(
        self, outputs: Outputs, log: Log, started: RunStartedData, above: SpanBuilder | None, key: bytes
    ) -> None:
        self._outputs = outputs
        self._links: list[Any] = []
        self._current: dict[str, tuple[Span, Any]] = {}  # by step, with the token that leaves it
        self._has_warned = False
        builder = self.builder = SpanBuilder(log.run_id, log.events, above, key)
        for event in log.events:
            builder.read(event)
        if tracing := outputs.tracing:
            if not builder.has_trace:
                builder.trace = tracing.place(builder.trace, builder.created.data["name"])
            elif not above:
                self._links = tracing.caller()  # it stays in its own trace, and points at who resumed it
            trace = builder.trace
            started["trace"] = {"id": trace.id, "caller": trace.caller, "sampled": trace.sampled}
        # A process that was killed has sent the children of the spans that it had open, and not those.
        if (killed := builder.open.get("")) and "trace" in killed.began.data:
            builder.send = self._send
        builder.close_lost()
        builder.send = self._send
        # A fold and not a listener: it is called in the order of the events, in the task of each step.
        log.fold(self._hear)

    def _hear(self, event: Event) -> None:
        try:
            if span := self.builder.read(event):
                self._keep_current(event.step)
                logs.write(event, span, self._outputs.content)
        except Exception as error:
            self._warn(event, error)

    def _keep_current(self, step: str) -> None:
        tracing, now = self._outputs.tracing, self.builder.open.get(step)
        before, token = self._current.get(step, (None, None))
        if tracing and now is not before:
            if before:
                tracing.leave(token)
                del self._current[step]
            if now:
                self._current[step] = now, tracing.enter(now)

    def _send(self, span: Span) -> None:
        tracing, metrics = self._outputs.tracing, self._outputs.metrics
        if span.ended is None:  # it was cut short, and its task may be gone
            self._current.pop(span.began.step, None)
        try:
            if metrics:
                metrics.count(span)
            if tracing and span.trace.sampled:
                is_this_execution = span.began.kind == "run.started" and span.ended
                tracing.send(span, self._links if is_this_execution else None)
        except Exception as error:  # in the application's own processor or exporter, most likely
            self._warn(span.began, error)

    def _warn(self, event: Event, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn_incomplete(event.run_id, error)


def _warn_incomplete(run_id: str, error: Exception) -> None:
    """The error's text may quote content, so it is for the debug level."""
    logs.logger.warning(
        "Telemetry of run %s is incomplete: %s. The run goes on.", run_id, type(error).__name__
    )
    logs.logger.debug("The cause:", exc_info=error)
