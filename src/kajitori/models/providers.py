"""This module lists the providers, and works out from their own variables where each is and how to be let in."""

from __future__ import annotations

import base64
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit, urlunsplit

from kajitori.core.errors import ModelError
from kajitori.core.model import Profile
from kajitori.network.http import is_this_machine

WireName = Literal["chat", "responses", "anthropic"]
SMALL_BELOW = 5e9
"""A model with fewer parameters than this needs to be led."""
FREE_CACHE: dict[str, Any] = {"cache_minimum": 0, "cache_read": 0.0, "cache_write": 1.0}
TIMEOUT_VARIABLE = "KAJITORI_MODEL_TIMEOUT"
_PATHS = {"chat": "/chat/completions", "responses": "/responses", "anthropic": "/v1/messages"}
_DIALECTS = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "openrouter.ai": "openrouter",
    "googleapis.com": "google",
    "azure.com": "azure",
    "api.deepseek.com": "deepseek",
    "mistral.ai": "mistral",
}
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
# A provider may echo a key with its middle masked.
_KEY_SHAPES = r"(?<![\w-])(?:sk-|gsk_|AIza)[\w*.-]{8,}[\w*]"


@dataclass(frozen=True, slots=True)
class Tuning:
    """A tuning holds the fields of a profile that a model string sets, as in `ollama/qwen3?small=true`.

    Its `suffix` stays in the model's name, so that any process which resumes the run gets the same profile.
    """

    suffix: str = ""
    changes: Mapping[str, Any] = field(default_factory=dict)

    def profile(self, **defaults: Any) -> Profile:
        return Profile(**{**defaults, **self.changes})


UNTUNED = Tuning()


@dataclass(frozen=True, slots=True)
class Provider:
    """A provider is a service that a model string can name.

    `wire` is None where the address decides. Of several key variables, the first that is set counts.
    """

    id: str
    wire: WireName | None
    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    example: str


_OPENAI = Provider(
    "openai", None, "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), "gpt-5.5"
)
PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": replace(_OPENAI, wire="chat"),
    "openai-responses": replace(_OPENAI, wire="responses"),
    "anthropic": Provider(
        "anthropic",
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "claude-sonnet-4-6",
    ),
    "openrouter": Provider(
        "openrouter",
        "chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        "anthropic/claude-sonnet-4.6",
    ),
    "google": Provider(
        "google",
        "chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini-3.5-flash",
    ),
    "azure": Provider(
        "azure",
        "chat",
        "",
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        "<deployment>",
    ),
    "ollama": Provider(
        "ollama", "chat", "http://127.0.0.1:11434", "OLLAMA_HOST", ("OLLAMA_API_KEY",), "<model>"
    ),
}


def found_keys() -> list[tuple[str, str]]:
    """Returns the name of each provider's key variable that is set, with a model string that would use it."""
    found = []
    for prefix, provider in PROVIDERS.items():
        if prefix == provider.id and (name := next(filter(_read, provider.key_variables), None)):
            found.append((name, f"{prefix}/{provider.example}"))
    return found


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An endpoint is where a provider is reached.

    `host` is all that a message may say of the address: any other part of a URL can hold a credential.
    """

    provider: Provider
    wire: WireName
    dialect: str
    host: str
    is_local: bool
    is_providers_own: bool
    key_variable: str | None
    timeout: float | None
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            # A placeholder key such as "x" must not eat the letters of other words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
            text = re.sub(pattern, "[redacted]", text)
        return re.sub(_KEY_SHAPES, "[redacted]", text)


def settings(provider: Provider) -> list[str | None]:
    """Returns the variables whose change calls for `locate` again."""
    return [
        os.environ.get(name) for name in (provider.url_variable, TIMEOUT_VARIABLE, *provider.key_variables)
    ]


def locate(provider: Provider) -> Endpoint:
    address = _address(provider)
    hostname = address.hostname or ""
    at = next((name for domain, name in _DIALECTS.items() if f".{hostname}".endswith(f".{domain}")), None)
    wire = provider.wire or ("responses" if at == "openai" else "chat")
    variable = next(filter(_read, provider.key_variables), None)
    key = _read(variable) if variable else ""
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{variable} holds characters that no key has. Copy the key again.", fault="auth")
    headers = {"Content-Type": "application/json"}
    if wire == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    if at == "openai":
        headers |= {header: _read(name) for header, name in _OPENAI_HEADERS.items() if _read(name)}
    if variable:
        name = {"ANTHROPIC_API_KEY": "x-api-key", "AZURE_OPENAI_API_KEY": "api-key"}.get(variable)
        headers[name or "Authorization"] = key if name else f"Bearer {key}"
    secrets = [key, quote(key, safe=""), *[value for _, value in parse_qsl(address.query) if len(value) >= 8]]
    if address.username or address.password:
        user, password = unquote(address.username or ""), unquote(address.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers["Authorization"] = f"Basic {token}"
        secrets += [token, password or user, address.password or ""]
    host = address.netloc.rpartition("@")[2]
    path = _base_path(provider, address.path.rstrip("/")).removesuffix(_PATHS[wire]) + _PATHS[wire]
    return Endpoint(
        provider,
        wire,
        dialect=(at or "compatible") if provider.id == "openai" else provider.id,
        host=host,
        is_local=is_this_machine(hostname),
        is_providers_own=at == provider.id,
        key_variable=variable,
        timeout=_timeout(),
        url=urlunsplit((address.scheme, host, path, address.query, "")),
        headers=headers,
        secrets=tuple(filter(None, secrets)),
    )


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _address(provider: Provider) -> SplitResult:
    variable = provider.url_variable
    url = _read(variable) or provider.url
    if not url:
        raise ModelError(f"Set {variable} to your resource's address, such as https://NAME.openai.azure.com.")
    if provider.id == "ollama":  # the variable is also the server's, where it says what to listen on
        if "://" not in url:
            host, slash, path = url.partition("/")
            host = f"127.0.0.1{host}" if host.startswith(":") else host
            url = f"http://{host}{'' if re.search(r':[0-9]+$', host) else ':11434'}{slash}{path}"
        url = url.replace("://0.0.0.0", "://127.0.0.1")
    try:
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    except ValueError:
        pass
    raise ModelError(f"{variable} is not an address. Write it as https://HOST/PATH or http://HOST:PORT/PATH.")


def _base_path(provider: Provider, path: str) -> str:
    if provider.id == "azure":
        return path.partition("/openai")[0] + "/openai/v1"
    if provider.id == "ollama":
        return path.removesuffix("/v1") + "/v1"
    return path.removesuffix("/v1") if provider.id == "anthropic" else path


def _timeout() -> float | None:
    if not (text := _read(TIMEOUT_VARIABLE)):
        return None
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ModelError(f"{TIMEOUT_VARIABLE} must be a number of seconds above zero; got {text!r}.")
