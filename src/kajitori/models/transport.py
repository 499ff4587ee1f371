"""This module posts one request to a hosted model and feeds the answer to a decoder, within limits of time and size."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from yarl import URL

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.model import Listener
from kajitori.core.text import shorten
from kajitori.models import failures, sse
from kajitori.models.providers import TIMEOUT_VARIABLE, Endpoint
from kajitori.models.wire.body import Body
from kajitori.models.wire.decoder import Decoder, ProviderError, parse
from kajitori.network import http

IDLE_SECONDS = 180.0
PLAIN_SECONDS = 600.0
STREAM_SECONDS = 3_600.0  # keep-alive comments would hold off the idle limit for ever
MAX_REPLY_BYTES = 128_000_000  # a stream spends some 300 bytes on each token
_MAX_ERROR_BYTES = 64_000
_CHUNK_BYTES = 128_000
_LINGER_SECONDS = 0.25


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle = endpoint.timeout or IDLE_SECONDS
        connect = http.CONNECT_SECONDS
        self._timeouts = {
            False: aiohttp.ClientTimeout(total=endpoint.timeout or PLAIN_SECONDS, sock_connect=connect),
            True: aiohttp.ClientTimeout(
                total=max(STREAM_SECONDS, self._idle), sock_connect=connect, sock_read=self._idle
            ),
        }
        try:
            self._url = URL(endpoint.url)
            self._options = http.request_options(endpoint.url)
        except UsageError as error:
            raise ModelError(str(error)) from None
        except ValueError:
            raise ModelError(f"{endpoint.provider.url_variable} is not a valid address.") from None

    async def post(self, body: Body, decoder: Decoder, listener: Listener) -> None:
        """Raises `ProviderError` for what the provider said, and `ModelError` for anything else."""
        timeout = self._timeouts[decoder.request.stream]
        client = await http.session()
        try:
            async with client.post(
                self._url,
                data=bytes(body) if len(body) <= _CHUNK_BYTES else _chunks(body),
                headers={**self._endpoint.headers, "Content-Length": str(len(body))},
                timeout=timeout,
                allow_redirects=False,
                **self._options,
            ) as response:
                if response.status >= 300:
                    raise await _provider_error(response)
                await self._read(response.content, decoder, listener)
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.SocketTimeoutError):
                raise self._late(f"sent nothing for {self._idle:g} s") from None
            raise failures.unreachable(error, self._endpoint, "proxy" in self._options) from None
        except TimeoutError:
            raise self._late(f"did not finish its reply in {timeout.total:g} s") from None

    def _late(self, what: str) -> ModelError:
        message = f"{self._endpoint.host} {what}. For a slow model, raise {TIMEOUT_VARIABLE} (seconds)."
        return ModelError(message, fault="transient")

    async def _read(self, content: aiohttp.StreamReader, decoder: Decoder, listener: Listener) -> None:
        """Reads a reply. Servers send a stream or a plain body under either content type, so its first byte tells."""
        reader: sse.Reader | None = None
        held: list[bytes] = []
        size = events = 0
        while not decoder.ended and (chunk := await content.readany()):
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise ModelError(
                    f"The reply from {self._endpoint.host} is over {MAX_REPLY_BYTES // 10**6} MB."
                )
            if not held:
                if not (chunk := chunk.lstrip(b"\xef\xbb\xbf \t\r\n")):
                    continue
                reader = None if chunk.startswith((b"{", b"[")) else sse.Reader()
            if not events:
                held.append(chunk)
            for data in reader.feed(chunk) if reader else ():
                events += 1
                self._event(data, decoder, listener)
        if reader is None:
            self._decode(decoder.whole, b"".join(held), decoder, listener)
        elif decoder.ended:
            await _drain(content)
        elif last := reader.finish():
            self._event(last[0], decoder, listener)
        elif not events and not held[0].startswith((b":", b"event", b"data", b"id:", b"retry:")):
            raise self._foreign(b"".join(held))

    def _event(self, data: bytes, decoder: Decoder, listener: Listener) -> None:
        if decoder.ended:
            return
        if data.strip() == b"[DONE]":
            decoder.done()
        else:
            self._decode(decoder.event, data, decoder, listener)

    def _decode(self, take: Callable[[Any], None], data: bytes, decoder: Decoder, listener: Listener) -> None:
        try:
            value = parse(data)
        except ValueError:
            raise ModelError(
                f"The reply from {self._endpoint.host} is cut short or is not JSON.", fault="transient"
            ) from None
        try:
            take(value)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise self._foreign(data) from None
        if decoder.deltas:
            for visible, delta in decoder.deltas if decoder.request.stream else ():
                if delta:
                    (listener.text if visible else listener.reasoning)(delta)
            decoder.deltas.clear()

    def _foreign(self, data: bytes) -> ModelError:
        endpoint = self._endpoint
        sample = shorten(endpoint.redact(data[:_MAX_ERROR_BYTES].decode("utf-8", "replace")), 200)
        return ModelError(
            f"{endpoint.host} sent something other than a model's reply: {sample} "
            f"Check {endpoint.provider.url_variable}."
        )


async def _chunks(body: Body) -> AsyncIterator[bytes]:
    for chunk in body.chunks(_CHUNK_BYTES):
        yield chunk


async def _provider_error(response: aiohttp.ClientResponse) -> ProviderError:
    raw = b""
    with contextlib.suppress(aiohttp.ClientError):  # the status says enough, if the body breaks off
        while len(raw) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
            raw += chunk
    try:
        body = parse(raw)
    except ValueError:
        body = raw.decode("utf-8", "replace")
    return ProviderError(body, response.status, failures.retry_after(response.headers))


async def _drain(content: aiohttp.StreamReader) -> None:
    """Reads a body to its end, so that the connection is reused, but does not keep the reply waiting for long."""
    if not content.is_eof():
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await content.readany():
                    pass
