"""This module gets vectors from an OpenAI-compatible `/embeddings` endpoint."""

from __future__ import annotations

import hashlib
import math
import os
from asyncio import sleep
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.model import Listener
from kajitori.core.text import dump, estimate_tokens, fitting, mend, shorten
from kajitori.core.threads import in_thread
from kajitori.models import failures, retries
from kajitori.models.providers import PROVIDERS, TIMEOUT_VARIABLE, locate
from kajitori.models.wire.decoder import ProviderError, parse
from kajitori.network import http
from kajitori.search.embedding.protocols import listed, normalised

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

THRESHOLD_VARIABLE = "KAJITORI_EMBEDDINGS_THRESHOLD"
BATCH_TEXTS = 32  # the least that a common server allows: Text Embeddings Inference
BATCH_TOKENS = 50_000
TEXT_TOKENS = 8_000
MAX_REPLY_BYTES = 32_000_000
SECONDS = 120.0
_SHORTEST = 64  # characters; a server that refuses so few is not refusing their number
_TOO_LONG = ("too large to process", "must have less than", "maximum input length", "batch size")

# By a part of the model's name: the threshold, and what its publisher puts before a query and a passage.
# The thresholds follow each family's usual range of cosines, and were not measured.
_ASK = "Represent this sentence for searching relevant passages: "
_FAMILIES = {
    "text-embedding-3": (0.3, "", ""),
    "ada-002": (0.78, "", ""),
    "nomic-embed-text": (0.55, "search_query: ", "search_document: "),
    "mxbai-embed-large": (0.55, _ASK, ""),
    "embeddinggemma": (0.35, "task: search result | query: ", "title: none | text: "),
    "e5-": (0.8, "query: ", "passage: "),
}


class HostedEmbedder:
    """A `HostedEmbedder` keeps to the address that it was made with, since its name vouches for its vectors' origin."""

    def __init__(self, provider: str, model: str) -> None:
        self._model = model
        self._endpoint = locate(PROVIDERS["openai-chat" if provider == "openai" else provider])
        address = urlsplit(self._endpoint.url)
        path = address.path.removesuffix("/chat/completions").removesuffix("/embeddings")
        self._url = address._replace(path=f"{path}/embeddings").geturl()
        family = next((known for part, known in _FAMILIES.items() if part in model.lower()), (0.5, "", ""))
        usual, self._before_query, self._before_passage = family
        self.threshold = _threshold(usual)
        # Two servers may give one name to different models. A path can hold a secret, so it is hashed.
        variant = hashlib.sha256(f"{address.netloc}{path} {family[1:]}".encode()).hexdigest()[:8]
        self.name = f"{provider}/{model}@{variant}"

    def is_ready(self) -> bool:
        return True

    async def prepare(self, listener: Listener | None = None) -> None:
        """Does nothing, since there is nothing to download."""

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        before = self._before_query if query else self._before_passage
        rows: list[NDArray[np.float32]] = []
        for batch in await in_thread(lambda: list(_batches(listed(texts), before))):
            rows += await self._fit(batch)
        if len({len(row) for row in rows}) > 1:
            raise ModelError(f"{self._endpoint.host} sent vectors of different lengths for {self._model}.")
        return await in_thread(normalised, rows)

    async def _fit(self, texts: list[str]) -> list[NDArray[np.float32]]:
        """Embeds texts, halving what the server calls too long until it fits. Its limits are not known in advance."""
        try:
            return await self._ask(texts)
        except ModelError as error:
            if error.fault != "too_long" or (len(texts) == 1 and len(texts[0]) <= _SHORTEST):
                raise
        if half := len(texts) // 2:
            return await self._fit(texts[:half]) + await self._fit(texts[half:])
        return await self._fit([texts[0][: len(texts[0]) // 2]])

    async def _ask(self, texts: list[str]) -> list[NDArray[np.float32]]:
        body = dump({"model": self._model, "input": texts, "encoding_format": "float"})
        attempt = 0
        while True:
            try:
                return await in_thread(self._read, *await self._post(body), len(texts))
            except ModelError as error:
                if (seconds := retries.pause(error, attempt := attempt + 1)) is None:
                    raise
            await sleep(seconds)

    async def _post(self, body: bytes) -> tuple[bytes, int, float | None]:
        import aiohttp

        endpoint, options = self._endpoint, http.request_options(self._url)
        timeout = aiohttp.ClientTimeout(total=endpoint.timeout or SECONDS, sock_connect=http.CONNECT_SECONDS)
        client = await http.session()
        try:
            async with client.post(
                self._url,
                data=body,
                headers=endpoint.headers,
                timeout=timeout,
                allow_redirects=False,
                **options,
            ) as response:
                raw = await http.read_up_to(response.content, MAX_REPLY_BYTES + 1)
        except aiohttp.ClientError as error:
            raise failures.unreachable(error, endpoint, "proxy" in options) from None
        except TimeoutError:
            raise ModelError(
                f"{endpoint.host} sent no vectors in {timeout.total:g} s. "
                f"For a slow model, raise {TIMEOUT_VARIABLE} (seconds).",
                fault="transient",
            ) from None
        if len(raw) > MAX_REPLY_BYTES:
            raise ModelError(f"The reply from {endpoint.host} is over {MAX_REPLY_BYTES // 10**6} MB.")
        return raw, response.status, failures.retry_after(response.headers)

    def _read(self, raw: bytes, status: int, wait: float | None, count: int) -> list[NDArray[np.float32]]:
        endpoint = self._endpoint
        try:
            reply = parse(raw)
        except ValueError:
            reply = raw[:10_000].decode("utf-8", "replace")
        if status >= 300 or (isinstance(reply, dict) and reply.get("error")):
            error = failures.explain(ProviderError(reply, status if status >= 300 else None, wait), endpoint)
            if any(words in str(error).lower() for words in _TOO_LONG):
                error.fault = "too_long"
            raise error
        try:
            return _vectors(reply["data"], count)
        except (LookupError, TypeError, ValueError, AttributeError):
            sample = shorten(endpoint.redact(raw[:10_000].decode("utf-8", "replace")), 120)
            raise ModelError(
                f"{endpoint.host} did not send one vector for each text: {sample} "
                f"Check {endpoint.provider.url_variable}, and that {self._model} is an embedding model."
            ) from None


def _vectors(data: list[dict[str, Any]], count: int) -> list[NDArray[np.float32]]:
    import numpy as np

    # Some servers number nothing, and some leave out an index that is zero.
    order = [item.get("index") or 0 for item in data]
    if len(data) != count or (any(order) and sorted(order) != list(range(count))):
        raise ValueError
    rows = [np.array(data[at]["embedding"], np.float32) for at in sorted(range(count), key=order.__getitem__)]
    if not all(row.ndim == 1 and row.any() and np.isfinite(row).all() for row in rows):
        raise ValueError
    return rows


def _batches(texts: list[str], before: str) -> Iterator[list[str]]:
    batch: list[str] = []
    tokens = 0
    for whole in texts:
        text = mend(whole[: TEXT_TOKENS * 8])
        text = before + (text[: fitting(text, TEXT_TOKENS)].strip() or ".")  # OpenAI refuses an empty one
        size = estimate_tokens(text)
        if len(batch) == BATCH_TEXTS or tokens + size > BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(text)
        tokens += size
    if batch:
        yield batch


def _threshold(usual: float) -> float:
    if not (text := os.environ.get(THRESHOLD_VARIABLE, "").strip()):
        return usual
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise UsageError(f"{THRESHOLD_VARIABLE} must be a cosine from 0 to 1; got {text!r}.")
    return value
