"""This module asks Ollama for a model's size, and for the window that it serves and cuts a prompt to in silence."""

from __future__ import annotations

import re
from typing import Any

import aiohttp

from kajitori.core.errors import UsageError
from kajitori.core.text import dump
from kajitori.models.providers import Endpoint
from kajitori.models.wire.decoder import parse
from kajitori.network import http

ASK_SECONDS = 2.0
# The default rises with the server's video memory, which no API shows. Only the lowest is safe to assume.
DEFAULT_WINDOW = 4_096
# The model call that follows will say what is wrong with the server.
_NO_ANSWER = (aiohttp.ClientError, OSError, UsageError, ValueError, TypeError, AttributeError)


async def window(endpoint: Endpoint, model: str) -> int | None:
    try:
        return _loaded(await _ask(endpoint, "ps"), model) or _on_loading(
            await _ask(endpoint, "show", {"model": model}), is_cloud=endpoint.host == "ollama.com"
        )
    except _NO_ANSWER:
        return None


async def parameters(endpoint: Endpoint, model: str) -> int | None:
    """Returns the model's number of parameters: 0 if Ollama does not state it, and None if it did not answer."""
    try:
        shown = await _ask(endpoint, "show", {"model": model})
        return (_size((shown.get("model_info") or {}).get("general.parameter_count")) or 0) if shown else None
    except _NO_ANSWER:
        return None


async def _ask(endpoint: Endpoint, what: str, body: dict[str, str] | None = None) -> Any:
    url = endpoint.url.replace("/v1/chat/completions", f"/api/{what}")
    client = await http.session()
    async with client.request(
        "POST" if body else "GET",
        url,
        data=dump(body) if body else None,
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(total=ASK_SECONDS),
        allow_redirects=False,
        **http.request_options(url),
    ) as response:
        return parse(await response.read()) if response.status == 200 else {}


def _loaded(running: Any, model: str) -> int | None:
    for entry in running.get("models") or ():
        if _plain(entry.get("name", "")) == _plain(model):
            return _size(entry.get("context_length"))
    return None


def _on_loading(shown: Any, is_cloud: bool) -> int | None:
    if not shown:
        return None
    facts = shown.get("model_info") or {}
    trained = _size(facts.get(f"{facts.get('general.architecture')}.context_length"))
    if is_cloud or shown.get("remote_host"):
        return trained
    chosen = re.search(r"^\s*num_ctx\s+([1-9]\d*)\s*$", shown.get("parameters") or "", re.MULTILINE)
    served = int(chosen[1]) if chosen else DEFAULT_WINDOW
    return min(served, trained or served)


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _size(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
