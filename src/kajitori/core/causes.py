"""What an exception from a user's client means, without importing any client."""

from __future__ import annotations

import sys

from kajitori.core.errors import ToolError

_NETWORK_ERRORS = (
    ("socket", "gaierror"),
    ("ssl", "SSLEOFError"),
    ("http.client", "IncompleteRead"),
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("httpx", "TransportError"),
    ("httpx2", "TransportError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
)
_TIMEOUTS = (
    ("subprocess", "TimeoutExpired"),
    ("httpx", "TimeoutException"),
    ("httpx2", "TimeoutException"),
    ("requests", "Timeout"),
)


def is_network_error(error: BaseException) -> bool:
    return _is_caused_by(error, (ConnectionError, TimeoutError, *_loaded(_NETWORK_ERRORS)))


def is_timeout(error: BaseException) -> bool:
    return _is_caused_by(error, (TimeoutError, *_loaded(_TIMEOUTS)))


def _is_caused_by(error: BaseException, kinds: tuple[type, ...]) -> bool:
    """Clients wrap the socket's error: as the cause, or in `urllib` as the `reason`."""
    inner = getattr(error, "reason", None) or error.__cause__
    return not isinstance(error, ToolError) and (isinstance(error, kinds) or isinstance(inner, kinds))


def _loaded(names: tuple[tuple[str, str], ...]) -> list[type]:
    return [kind for module, name in names if (kind := getattr(sys.modules.get(module), name, None))]
