"""This module sends the trace of a run that is in the journal."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.journal.journal import current_journal
from kajitori.telemetry import settings
from kajitori.telemetry.instrumenting import content_if
from kajitori.telemetry.span_builder import SpanBuilder
from kajitori.telemetry.spans import Span

if TYPE_CHECKING:
    from kajitori.telemetry.content import Content

_SECONDS_A_BATCH = 15.0


class Exported(NamedTuple):
    """This names the trace that a past run was sent as."""

    trace_id: str
    spans: int


async def export(run_id: str, *, content: bool | None = None) -> Exported:
    """Sends a run and its sub-agents by OTLP, under the ids that they had or would have had live.

    The sampler is not asked, and no metric is counted.
    """
    if not (url := settings.endpoint("traces")):
        raise UsageError(
            "There is nowhere to send it. Set OTEL_EXPORTER_OTLP_ENDPOINT, "
            "and neither OTEL_SDK_DISABLED=true nor OTEL_TRACES_EXPORTER=none."
        )
    journal = current_journal()
    if parent := (await journal.row(run_id)).parent:
        raise UsageError(f"Run {run_id} is part of run {parent}. Send that one.")
    if await journal.is_owned(run_id):
        raise UsageError(f"Run {run_id} is at work. Send it once it has paused or ended.")
    spans: list[Span] = []
    builders: dict[str, SpanBuilder] = {}
    waiting: list[tuple[str, SpanBuilder | None]] = [(run_id, None)]
    below = await journal.descendants(run_id)
    for each, above in waiting:  # which grows
        events = await journal.events(each)
        builder = builders[each] = SpanBuilder(each, events, above, journal.database.key)
        builder.send = spans.append
        for event in events:
            builder.read(event)
        builder.close_lost()
        waiting += [(row.id, builder) for row in below if row.parent == each and not row.erased]
    if not spans:
        raise UsageError(f"Run {run_id} has not started, so it has no trace.")
    await asyncio.to_thread(_send, url, spans, content_if(content))
    return Exported(builders[run_id].trace.id, len(spans))


def _send(url: str, spans: Sequence[Span], content: Content | None) -> None:
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    from kajitori.telemetry.otlp import BATCH, OtlpSender
    from kajitori.telemetry.tracing import Tracing

    sender = OtlpSender(url, None, ALWAYS_ON)
    assert sender.tracers is not None
    tracing = Tracing(sender.tracers, content)
    try:
        for first in range(0, len(spans), BATCH):  # a batch at a time, since a full queue drops spans
            for span in spans[first : first + BATCH]:
                tracing.send(span)
            if not sender.flush(_SECONDS_A_BATCH) or sender.has_dropped:
                raise KajitoriError(
                    f"{settings.origin(url)} did not take the trace. Check the address and the headers."
                )
    finally:
        sender.close(1.0)
