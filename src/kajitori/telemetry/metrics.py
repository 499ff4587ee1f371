"""This module counts tokens, durations and cost as OpenTelemetry metrics, in the conventions' buckets."""

from __future__ import annotations

from opentelemetry.metrics import Histogram, MeterProvider

from kajitori import __version__
from kajitori.telemetry.conventions import dimensions
from kajitori.telemetry.spans import RUNS, Span

_TOKENS = [4.0**power for power in range(14)]
_SECONDS = [0.01 * 2**power for power in range(14)]
_RUN_SECONDS = [0.1 * 2**power for power in range(13)]


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("kajitori", __version__)

        def histogram(name: str, unit: str, description: str, buckets: list[float]) -> Histogram:
            return meter.create_histogram(
                name, unit, description, explicit_bucket_boundaries_advisory=buckets
            )

        runs = histogram("gen_ai.invoke_agent.duration", "s", "Time of a run, between pauses", _RUN_SECONDS)
        self._durations = {
            "chat": histogram("gen_ai.client.operation.duration", "s", "Time of a model call", _SECONDS),
            "execute_tool": histogram("gen_ai.execute_tool.duration", "s", "Time of a tool call", _SECONDS),
            **dict.fromkeys(RUNS, runs),
        }
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens of a model call", _TOKENS)
        self._cost = meter.create_counter("kajitori.cost", "{USD}", "Cost of the calls whose price is known")

    def count(self, span: Span) -> None:
        labels = dimensions(span)
        if span.is_timed and (duration := self._durations.get(span.operation)):
            outcome = {"kajitori.outcome": span.outcome} if span.operation in RUNS else {}
            duration.record(span.end - span.start, labels | outcome)
        if span.operation == "chat" and (usage := span.usage):
            self._tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
            self._tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})
            if usage.usd is not None:
                self._cost.add(usage.usd, labels)
