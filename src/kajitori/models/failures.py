"""This module turns what a provider or the network said into an error that says whether to retry, and what to do."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from kajitori.core.errors import ModelError, ModelFault
from kajitori.core.text import dump, mend, shorten
from kajitori.models.providers import Endpoint
from kajitori.models.wire.decoder import ProviderError

_SHOWN = 600
_NO_CREDIT = (
    r"insufficient_quota|billing_hard_limit|billing_not_active|credit balance|insufficient (balance|credits)"
)
_BAD_KEY = r"invalid_api_key|authentication_error|permission_error|api key not valid|valid api key"
_TOO_LONG = (
    r"context_length_exceeded|maximum context length|(prompt|input) is too long|request_too_large"
    r"|exceeds? (the )?(available |model.s )?context|exceeds the maximum number of tokens"
    r"|maximum (prompt|model) length|reduce the length of the messages|exceeded model token limit"
    r"|exceed the configured limit|context length is only"
)
_SIZE = r"([1-9]\d{2,8})\b"
_LIMITS = (
    rf"(?:context|prompt|model) length (?:is only|is|of) {_SIZE}",
    rf"(?:tokens|context limit: \d+ \+ \d+) > {_SIZE}",
    rf"(?:context size|context length|tokens allowed) \(?{_SIZE}",
    rf"(?:configured limit of|model token limit:) {_SIZE}",
    rf"\b{_SIZE} maximum context length",
    rf"tokens per min.{{0,20}}limit {_SIZE}",  # no larger request will ever be let through
)
_HOPELESS = r"invalid_request|not_found|invalid_prompt|content_filter|content_policy|invalid_image"


def explain(provider_error: ProviderError, endpoint: Endpoint) -> ModelError:
    error = _error_object(provider_error.body)
    said = shorten(endpoint.redact(mend(_words(provider_error))), _SHOWN)
    # Inside a 200, the status that was meant may be in the error object.
    codes = (provider_error.status, error.get("status_code"), error.get("code"), error.get("status"))
    status = next((code for code in codes if isinstance(code, int) and 300 <= code < 600), None)
    fault = _fault(status, f"{said} {error.get('type')} {error.get('code')}".lower())
    how = f"answered {provider_error.status}" if provider_error.status else "reported an error"
    message = f"{endpoint.host} {how}: {said}" if said else f"{endpoint.host} {how}"
    advice = _advice(fault, status, endpoint)
    message += ("" if message.endswith((".", "!", "?", "。")) else ".") + (f" {advice}" if advice else "")
    explained = ModelError(message, fault=fault, status=status, retry_after=provider_error.retry_after)
    if fault == "too_long":
        explained.window = _window(error, _words(provider_error))
    return explained


def _window(error: dict[str, Any], words: str) -> int | None:
    if isinstance(size := error.get("n_ctx"), int) and size > 0:  # llama.cpp
        return size
    text = re.sub(r"(?<=\d),(?=\d{3})", "", words.lower())
    return next((int(match[1]) for pattern in _LIMITS if (match := re.search(pattern, text))), None)


def _words(provider_error: ProviderError) -> str:
    """Returns the provider's own message, not yet redacted."""
    error = _error_object(provider_error.body)
    said = error.get("message") or error.get("detail") or error
    text = said if isinstance(said, str) else dump(said).decode() if provider_error.body else ""
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        text += f": {metadata['raw']}"  # OpenRouter's message says only that its upstream failed
    return text[:10_000]


def _error_object(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini wraps it in a list
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"] if isinstance(body["error"], dict) else {"message": body["error"]} | body
    return body if isinstance(body, dict) else {"message": body}


def _fault(status: int | None, text: str) -> ModelFault:
    if status == 402 or re.search(_NO_CREDIT, text):
        return "auth"
    if status == 429:
        # A request above the whole per-minute allowance will not fit in the next minute either.
        return "too_long" if "request too large" in text else "transient"
    if status == 413 or re.search(_TOO_LONG, text):
        return "too_long"
    if status in (401, 403) or re.search(_BAD_KEY, text):
        return "auth"
    if "tool_use_failed" in text:  # the server rejected its own model's call, and the next sample may do
        return "transient"
    if status is None:
        return "invalid" if re.search(_HOPELESS, text) else "transient"
    is_passing = status in (408, 409, 425) or (status >= 500 and status not in (501, 505))
    return "transient" if is_passing else "invalid"


def _advice(fault: ModelFault, status: int | None, endpoint: Endpoint) -> str:
    provider = endpoint.provider
    if fault == "too_long":
        return "Send less, or use a model with a larger window."
    if fault == "auth" and not endpoint.key_variable:
        return f"Set {provider.key_variables[0]}."
    if fault == "auth":
        return f"Check {endpoint.key_variable} and its account."
    if status == 404:
        return "Check the model's name" + (
            "." if endpoint.is_providers_own else f" and {provider.url_variable}."
        )
    if status and status < 400:
        return f"Following it would give the key away. Set {provider.url_variable} to the final address."
    return ""


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds that the server asks us to wait, from any of the three ways to say it."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if math.isfinite(seconds):
            return max(0.0, seconds)
    try:
        if until := parsedate_tz(headers.get("retry-after", "")):
            now = parsedate_tz(headers.get("date", ""))  # by the server's clock, in case ours is off
            return max(0.0, mktime_tz(until) - (mktime_tz(now) if now else time.time()))
    except (ValueError, OverflowError):
        pass
    return None


def unreachable(error: Exception, endpoint: Endpoint, proxied: bool) -> ModelError:
    """Builds an error from the cause's type, because its text can quote a URL with the credentials in it."""
    import aiohttp

    host = endpoint.host
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", None) or "it is not trusted"
        return ModelError(
            f"The certificate of {host} was refused: {reason}. If your network has its own certificate "
            "authority, add it to the system's trust store or name its file in SSL_CERT_FILE."
        )
    if isinstance(error, aiohttp.ClientHttpProxyError):
        fault: ModelFault = "transient" if error.status >= 500 else "invalid"
        return ModelError(f"The proxy answered {error.status} for {host}. Check HTTPS_PROXY.", fault=fault)
    if isinstance(error, aiohttp.ClientProxyConnectionError) or (
        proxied and isinstance(error, aiohttp.ClientConnectorDNSError)
    ):
        return ModelError(
            f"Cannot connect to the proxy for {host}. Check HTTPS_PROXY and HTTP_PROXY.", fault="transient"
        )
    if isinstance(error, aiohttp.InvalidURL):
        return ModelError(f"{endpoint.provider.url_variable} or the proxy's variable is not a valid address.")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        check = f"that it is running, and {endpoint.provider.url_variable}"
        check = "the network" if endpoint.is_providers_own else check
        reason = "no answer" if isinstance(error, TimeoutError) else _reason(error.os_error)
        return ModelError(f"Cannot connect to {host} ({reason}). Check {check}.", fault="transient")
    return ModelError(f"The connection to {host} broke before the reply was complete.", fault="transient")


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return error.strerror or type(error).__name__
