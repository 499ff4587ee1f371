"""Turns telemetry on for every run in this process, and off again."""

from __future__ import annotations

import atexit
import logging
import sys
import weakref
from typing import TYPE_CHECKING, Any, Self

from kajitori.core.errors import UsageError
from kajitori.runtime.attempt import Attempt, observers
from kajitori.telemetry import logs, settings
from kajitori.telemetry.following import Follower, Outputs, complain
from kajitori.telemetry.reader import Reader

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from kajitori.telemetry.content import Content
    from kajitori.telemetry.otlp import Sender

PATIENCE = 3.0
"""Seconds that a flush, and the end of a program, wait for a receiver."""
_active: list[Instrumentation] = []


def instrument(
    *,
    content: bool | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> Instrumentation:
    """Trace, measure and log the runs that this process starts or resumes. A second call replaces the first.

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
    handler = logs.handler_for(where) if where else None
    if any(urls):
        from kajitori.telemetry.otlp import Sender

        sender = Sender(*urls)
        tracers, meters = tracers or sender.tracers, meters or sender.meters
    if tracers:
        from kajitori.telemetry.tracing import Tracing

        outputs.tracing = Tracing(tracers, outputs.content)
    if meters:
        from kajitori.telemetry.metrics import Metrics

        outputs.metrics = Metrics(meters)
    return Instrumentation(outputs, sender, handler)


def logs_only() -> Instrumentation:
    """For a command whose OTEL_ variables cannot be used."""
    where = logs.destination()
    return Instrumentation(
        Outputs(content=content_if(None)), None, logs.handler_for(where) if where else None
    )


def content_if(wanted: bool | None) -> Content | None:
    if not isinstance(wanted, bool | None):  # the text "false" would count as a yes
        raise UsageError(f"content= is True, False or None; got {wanted!r:.80}.")
    if not (settings.wants_content() if wanted is None else wanted):
        return None
    from kajitori.telemetry.content import Content

    return Content()


class Instrumentation:
    """What `instrument` returns. It closes itself when the program ends, or at the end of a `with` block."""

    def __init__(self, outputs: Outputs, sender: Sender | None, handler: logging.Handler | None) -> None:
        close_active()
        self._outputs, self._sender, self._handler = outputs, sender, handler
        self._readers: weakref.WeakKeyDictionary[Attempt, Reader] = weakref.WeakKeyDictionary()
        self._level = logs.logger.level
        if handler:
            logs.logger.addHandler(handler)
            logs.logger.setLevel(self._level or logging.INFO)
        _active.append(self)
        observers.append(self._observe)

    def flush(self) -> bool:
        """Send what waits, in 3 seconds at most. False if it did not get there.

        The application's own providers are left for it to flush.
        """
        return self._sender.flush(PATIENCE) if self._sender and self in _active else True

    def close(self) -> None:
        """Flush, and leave later runs alone."""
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

    def _observe(self, attempt: Attempt, started: Any) -> None:
        above = self._readers.get(attempt.parent) if attempt.parent else None
        if (
            started is None
        ):  # a sub-agent is placed by its parent's reader, so a stand-in gets one that sends nothing
            log = attempt.log
            reader = self._readers[attempt] = Reader(
                log.run_id, log.events, above, attempt.journal.database.key
            )
            for event in log.events:
                reader.read(event)
            return
        if attempt.parent and not above:
            return  # its parent began before this was turned on
        try:
            key = attempt.journal.database.key
            self._readers[attempt] = Follower(self._outputs, attempt.log, started, above, key).reader
        except Exception as error:
            complain(attempt.log.run_id, error)


@atexit.register
def close_active() -> None:
    for each in tuple(_active):
        each.close()


def _global(signal: str) -> Any:
    """The provider that the application has set, if it has."""
    api = sys.modules.get(f"opentelemetry.{signal}")
    provider = api and (api.get_tracer_provider() if signal == "trace" else api.get_meter_provider())
    return provider if _is_of_the_sdk(provider, signal) else None


def _is_of_the_sdk(provider: object, signal: str) -> bool:
    sdk = sys.modules.get(f"opentelemetry.sdk.{signal}")
    return sdk is not None and isinstance(
        provider, sdk.TracerProvider if signal == "trace" else sdk.MeterProvider
    )
