"""This module has providers that send OTLP over HTTP, and never keep a program waiting for long."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import Sampler

from kajitori.core.errors import UsageError
from kajitori.telemetry.logs import logger
from kajitori.telemetry.settings import origin

BATCH = 128  # spans with content must still fit in one request
_DELAY_MILLISECONDS = 1_000  # what ended this long before a `kill -9` may not have been sent


class _ExporterLog(logging.Handler):
    """This handler takes the exporters' complaints, one for every try, off stderr. Only they tell the HTTP status."""

    def __init__(self) -> None:
        super().__init__()
        self.by_thread: dict[int | None, int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        for value in record.args if isinstance(record.args, tuple) else ():
            if isinstance(value, int) and 400 <= value < 600:
                self.by_thread[record.thread] = value


_exporter_log = _ExporterLog()
logging.getLogger("opentelemetry.exporter.otlp").addHandler(_exporter_log)


class OtlpSender:
    def __init__(self, traces: str | None, metrics: str | None, sampler: Sampler | None = None) -> None:
        self.tracers: TracerProvider | None = None
        self.meters: MeterProvider | None = None
        self.failing: set[str] = set()  # the signals whose latest request failed
        self.has_dropped = False
        self._urls = {"traces": traces or "", "metrics": metrics or ""}
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "kajitori"}))
        try:
            if traces:
                self.tracers = TracerProvider(sampler, resource, shutdown_on_exit=False)
                processor = BatchSpanProcessor(
                    _Spans(self, traces),
                    schedule_delay_millis=None
                    if "OTEL_BSP_SCHEDULE_DELAY" in os.environ
                    else _DELAY_MILLISECONDS,
                    max_queue_size=None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else 16_384,
                    max_export_batch_size=None if "OTEL_BSP_MAX_EXPORT_BATCH_SIZE" in os.environ else BATCH,
                )
                self.tracers.add_span_processor(processor)
            if metrics:
                reader = PeriodicExportingMetricReader(_Metrics(self, metrics))
                self.meters = MeterProvider([reader], resource, shutdown_on_exit=False)
        except (ValueError, OSError) as error:
            raise UsageError(f"An OTEL_ variable cannot be used: {error}") from None
        # Started now, because Python 3.12 starts no thread once a program is ending.
        self._closing = threading.Event()
        self._closers, self._process = self._start(self._shut_down), os.getpid()

    def flush(self, seconds: float) -> bool:
        return self._wait(self._start(lambda provider: provider.force_flush()), seconds)

    def close(self, seconds: float) -> bool:
        self._closing.set()
        is_forked = os.getpid() != self._process  # and so without the threads of its parent
        return self._wait(self._start(self._shut_down) if is_forked else self._closers, seconds)

    def report(self, signal: str, was_sent: bool) -> None:
        """An outage is told of once."""
        status = _exporter_log.by_thread.pop(threading.get_ident(), None)
        if was_sent:
            self.failing.discard(signal)
        elif signal not in self.failing:
            self.failing.add(signal)
            self.has_dropped = True
            why = f"it answered HTTP {status}" if status else "it is unreachable, busy or too slow"
            logger.warning(
                "Cannot send %s to %s: %s. Runs are not affected.", signal, origin(self._urls[signal]), why
            )

    def _shut_down(self, provider: TracerProvider | MeterProvider) -> None:
        self._closing.wait()
        provider.shutdown()

    def _start(self, action: Callable[[Any], object]) -> dict[str, threading.Thread]:
        threads = {
            signal: threading.Thread(target=action, args=(provider,), daemon=True)
            for signal, provider in (("traces", self.tracers), ("metrics", self.meters))
            if provider
        }
        for thread in threads.values():
            thread.start()
        return threads

    def _wait(self, threads: dict[str, threading.Thread], seconds: float) -> bool:
        """The SDK's own timeouts do not cover a request under way, so the waiting is done from outside."""
        deadline = time.monotonic() + seconds
        for signal, thread in threads.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self.report(signal, False)
        return not self.failing


class _Spans(OTLPSpanExporter):
    def __init__(self, sender: OtlpSender, url: str) -> None:
        super().__init__(url)
        self._sender = sender

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        self._sender.report("traces", result is SpanExportResult.SUCCESS)
        return result


class _Metrics(OTLPMetricExporter):
    def __init__(self, sender: OtlpSender, url: str) -> None:
        super().__init__(url)
        self._sender = sender

    def export(self, *args: Any, **kwargs: Any) -> MetricExportResult:
        result = super().export(*args, **kwargs)
        self._sender.report("metrics", result is MetricExportResult.SUCCESS)
        return result
