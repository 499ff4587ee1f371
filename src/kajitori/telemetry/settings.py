"""This module reads the standard OTEL_ variables without importing OpenTelemetry."""

from __future__ import annotations

import os
import re
from importlib.util import find_spec
from typing import Literal
from urllib.parse import unquote, urlsplit

from kajitori.core.errors import UsageError

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+ *=[ !#-:<-\[\]-~]*", re.A)


def is_disabled() -> bool:
    return _setting("OTEL_SDK_DISABLED") == "true"


def wants_content() -> bool:
    capture = _setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
    return capture in ("true", "span_only", "span_and_event")


def is_wanted(signal: Signal) -> bool:
    return not is_disabled() and _setting(f"OTEL_{signal.upper()}_EXPORTER") != "none"


def endpoint(signal: Signal) -> str | None:
    """Returns where a signal is sent. There is no default: with no address given, nothing is."""
    variable = _variable(signal, "ENDPOINT")
    if not (url := os.environ.get(variable, "").strip()) or not is_wanted(signal):
        return None
    chooser = f"OTEL_{signal.upper()}_EXPORTER"
    if "otlp" not in re.split(r"[ ,]", _setting(chooser) or "otlp"):
        raise UsageError(f"{chooser} is {_setting(chooser)!r}, and kajitori has only otlp and none.")
    protocol = _variable(signal, "PROTOCOL")
    if _setting(protocol) not in ("", "http/protobuf"):
        raise UsageError(
            f"{protocol} is {_setting(protocol)!r}, and kajitori sends only http/protobuf. Set it to that, "
            f"and {variable} to the receiver's HTTP port, which is usually 4318."
        )
    if not _is_http(url):  # it is not quoted, since it may hold a password
        raise UsageError(f"{variable} must be an address that starts with http:// or https://.")
    _check_headers(_variable(signal, "HEADERS"))
    if not _is_installed("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"):
        raise UsageError(f"{variable} is set, and sending needs an extra: pip install 'kajitori[otlp]'")
    return url if signal.upper() in variable else f"{url.rstrip('/')}/v1/{signal}"


def origin(url: str) -> str:
    """Returns the part of an address that is safe to show."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _variable(signal: Signal, what: str) -> str:
    """The signal's own variable wins over the shared one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{what}"
    return own if os.environ.get(own, "").strip() else f"OTEL_EXPORTER_OTLP_{what}"


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_headers(variable: str) -> None:
    """The exporter would log a malformed header, with the key in it."""
    for number, header in enumerate(os.environ.get(variable, "").split(","), 1):
        header = header.strip()
        if header and not (_HEADER.fullmatch(header) and unquote(header).isprintable()):
            raise UsageError(
                f"Header {number} in {variable} is not name=value in ASCII on one line. "
                "Separate headers with commas, and percent-encode any other character."
            )


def _is_installed(*modules: str) -> bool:
    try:
        return all(find_spec(module) for module in modules)
    except ImportError:
        return False
