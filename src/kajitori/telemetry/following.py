"""Follows one execution as it happens. Whatever goes wrong here, the run goes on."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Event
from kajitori.telemetry import logs
from kajitori.telemetry.reader import Reader
from kajitori.telemetry.spans import Span

if TYPE_CHECKING:
    from kajitori.journal.log import Log
    from kajitori.telemetry.content import Content
    from kajitori.telemetry.metrics import Metrics
    from kajitori.telemetry.tracing import Tracing


@dataclass(slots=True)
class Outputs:
    tracing: Tracing | None = None
    metrics: Metrics | None = None
    content: Content | None = None


class Follower:
    def __init__(
        self, outputs: Outputs, log: Log, started: dict[str, Any], above: Reader | None, key: bytes
    ) -> None:
        self._outputs = outputs
        self._links: list[Any] = []
        self._current: dict[str, tuple[Span, Any]] = {}  # by step, with the token that leaves it
        self._has_complained = False
        reader = self.reader = Reader(log.run_id, log.events, above, key)
        for event in log.events:
            reader.read(event)
        if tracing := outputs.tracing:
            if not reader.has_trace:
                reader.trace = tracing.place(reader.trace, reader.created.data["name"])
            elif not above:
                self._links = tracing.caller()  # it stays in its own trace, and points at who resumed it
            started["trace"] = asdict(reader.trace)
        # A process that was killed has sent the children of the spans that it had open, and not those.
        if (killed := reader.open.get("")) and "trace" in killed.began.data:
            reader.send = self._send
        reader.lose()
        reader.send = self._send
        # A fold and not a listener: it is called in the order of the events, in the task of each step.
        log.fold(self._hear)

    def _hear(self, event: Event) -> None:
        try:
            if span := self.reader.read(event):
                self._keep_current(event.step)
                logs.write(event, span, self._outputs.content)
        except Exception as error:
            self._complain(event, error)

    def _keep_current(self, step: str) -> None:
        tracing, now = self._outputs.tracing, self.reader.open.get(step)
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
            self._complain(span.began, error)

    def _complain(self, event: Event, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            complain(event.run_id, error)


def complain(run_id: str, error: Exception) -> None:
    """The error's text may quote content, so it is for the debug level."""
    logs.logger.warning(
        "Telemetry of run %s is incomplete: %s. The run goes on.", run_id, type(error).__name__
    )
    logs.logger.debug("The cause:", exc_info=error)
