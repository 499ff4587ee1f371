"""This package reads traces, metrics and logs of runs from the journal's events. Sending needs `kajitori[otlp]`."""

from kajitori.telemetry.exporting import Exported, export
from kajitori.telemetry.instrumenting import Instrumentation, instrument

__all__ = ["Exported", "Instrumentation", "export", "instrument"]
