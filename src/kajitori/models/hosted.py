"""This module calls a model behind an HTTP API, and tells its profile from its name."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from kajitori.core.errors import ModelError
from kajitori.core.messages import Message
from kajitori.core.model import Listener, Profile, Reply, Request, Stop
from kajitori.core.threads import in_thread
from kajitori.core.usage import Usage
from kajitori.models import failures, prices, providers, tokens
from kajitori.models.providers import FREE_CACHE, SMALL_BELOW, UNTUNED, Endpoint, Provider, Tuning
from kajitori.models.wire.anthropic import AnthropicDecoder
from kajitori.models.wire.body import Body, build, takes_breakpoints
from kajitori.models.wire.chat import ChatDecoder
from kajitori.models.wire.config import WireConfig, assume, claude_version, family_of, remedies, version_of
from kajitori.models.wire.decoder import Decoder, ProviderError
from kajitori.models.wire.responses import ResponsesDecoder

if TYPE_CHECKING:
    from kajitori.models.transport import Transport

_DECODERS: dict[str, type[Decoder]] = {
    "chat": ChatDecoder,
    "responses": ResponsesDecoder,
    "anthropic": AnthropicDecoder,
}
_MAX_REMEDIES = 6
_NOTED = "noted"
# These ratios repeat genai-prices, which takes too long to load before every run. A test compares the two.
# In each table, the first pattern that is found in the name counts.
_CLAUDE_MINIMUMS = (
    (r"opus-4[-.][56](?!\d)|haiku-4", 4_096),
    (r"opus-4[-.]7(?!\d)|mythos-preview|3(?:[-.]5)?-haiku", 2_048),
    (r"sonnet-5(?![-.]\d(?!\d))", 1_024),
    (r"claude-[a-z]+-[5-9]", 512),
)
_CLAUDE_READS = ((r"(?:fable|mythos)-5[-.]\d(?!\d)", 0.025), (r"(?:opus|sonnet)-5[-.]5(?!\d)", 0.05))
_OTHER_MINIMUMS = ((r"^gemini-2", 2_048), (r"^gemini-", 4_096), (r"^deepseek", 64))
_OTHER_READS = (
    (r"^(?:gpt-[\d.]+|o\d)-pro|^gpt-3|^gpt-4(?:-|$)", 1.0),
    (r"^(?:gpt-4o|gpt-4\.5|o1|o3-mini|gpt-oss)", 0.5),
    (r"^(?:gpt-4\.1|o3|o4|codex-mini|gemini-2\.0|grok)", 0.25),
    (r"^(?:gpt-6\.\d|gemini-4)", 0.05),
    (r"^deepseek-v4-pro", 0.033),
    (r"^deepseek-(?:v4-)?flash", 0.02),
)
# The total that OpenAI publishes keeps 128,000 tokens for the reply, however short that is.
_GPT_INPUT_LIMITS = {400_000: 272_000, 1_000_000: 922_000, 1_050_000: 922_000}
_CLAUDE_WINDOW_WITHOUT_BETA = 200_000


@dataclass(slots=True)
class _Server:
    """This record is what is known of the model at one address. It is dropped when the variables change."""

    settings: list[str | None]
    endpoint: Endpoint
    config: WireConfig
    transport: Transport | None = None
    prices: dict[str, prices.Price | None] = field(default_factory=dict)


class HostedModel:
    def __init__(self, name: str, provider: Provider, model: str, tuning: Tuning = UNTUNED) -> None:
        self.name = name
        self._provider = provider
        self._model = model
        self._tuning = tuning
        self._parameters = _parameters_in_tag(model) if provider.id == "ollama" else None
        self._known: _Server | None = None

    def __repr__(self) -> str:
        return f"HostedModel({self.name!r})"

    @cached_property
    def profile(self) -> Profile:
        return self._current_profile()

    def _current_profile(self) -> Profile:
        provider = self._provider
        terms = _cache_terms(assume(provider.wire or "chat", self.name, self._model, provider.id)).to_data()
        if provider.id == "ollama":
            with suppress(ModelError):  # a wrong address is for `complete` to report
                terms |= FREE_CACHE if self._is_free(self._server().endpoint) else {}
            # Ollama serves a small window unless told otherwise, and cuts a longer prompt in silence.
            terms |= {"result_tokens": 1_500, "small": 0 < (self._parameters or 0) < SMALL_BELOW}
        return self._tuning.profile(**terms)

    async def learn_size(self) -> None:
        """Asks Ollama for the size of a model whose tag does not state it, so that `profile` follows that."""
        if self._provider.id != "ollama" or self._parameters is not None or "small" in self._tuning.changes:
            return
        from kajitori.models import ollama

        with suppress(ModelError):
            self._parameters = await ollama.parameters(self._server().endpoint, self._model)
            if self._parameters:
                self.profile = self._current_profile()

    async def served_window(self) -> int | None:
        """Returns the tokens that a request may fill, or None if that is not known. Only Ollama is asked for it."""
        try:
            server = self._server()
        except ModelError:
            return None
        if server.endpoint.dialect == "ollama":
            from kajitori.models import ollama

            return await ollama.window(server.endpoint, self._model)
        price = await _price(server, self._model)
        return usable_window(self._model, price.window) if price and price.window else None

    def is_priced(self) -> bool:
        try:
            endpoint = self._server().endpoint
        except ModelError:
            return False
        if self._is_free(endpoint) or endpoint.dialect == "openrouter":  # its every reply states the cost
            return True
        return endpoint.dialect != "ollama" and prices.find(self._model, endpoint.url) is not None

    async def quote(self, input_tokens: int) -> tuple[float, float] | None:
        """Returns the most that a prompt costs and the price of each token of the reply, or None if not listed."""
        try:
            server = self._server()
        except ModelError:
            return None
        if self._is_free(server.endpoint):
            return 0.0, 0.0
        price = await _price(server, self._model)
        if price is None or (rates := price.rates(datetime.now(UTC), input_tokens, "")) is None:
            return None
        return input_tokens * max(rates.input, rates.cache_write) / 1e6, rates.output / 1e6

    def check(self) -> str:
        """Returns the host that requests would go to. Raises `ModelError` if the settings cannot work."""
        endpoint = self._server().endpoint
        if endpoint.is_providers_own and not endpoint.key_variable:
            variable = self._provider.key_variables[0]
            raise ModelError(f"{variable} is not set. Set it, or use the model 'local'.", fault="auth")
        return endpoint.host

    async def complete(self, request: Request, listener: Listener) -> Reply:
        server = self._server()
        config = server.config
        body, notes = build(config, request)
        refused: list[bytes] = []
        while True:
            try:
                message, stop, usage = await self._exchange(server, body, request, listener)
                break
            except _Refused as refusal:
                refused.append(bytes(body))
                remedy = _remedy(config, request, str(refusal.error), refused)
                if remedy is None:
                    refusal.error.sent = config.data, len(body)
                    raise refusal.error from None
                config = remedy
                body, notes = build(config, request)
            except ModelError as error:
                error.sent = config.data, len(body)
                raise
        if refused:  # kept only now that it has worked
            server.config = replace(config, quirks=config.quirks - {"bad_signature"})
            if "bad_signature" in config.quirks:
                notes = (*notes, "rejected its own earlier reasoning, so that was left out")
        for note in notes:
            if (_NOTED, self.name, note) not in request.epoch.encoded:
                request.epoch.encoded[_NOTED, self.name, note] = True
                listener.notice(f"{self.name} {note}.")
        return Reply(message, usage, self.name, stop, config.data, len(body))

    def _server(self) -> _Server:
        settings = providers.settings(self._provider)
        if self._known is None or self._known.settings != settings:
            endpoint = providers.locate(self._provider)
            config = assume(endpoint.wire, self.name, self._model, endpoint.dialect)
            self._known = _Server(settings, endpoint, config)
        return self._known

    async def _exchange(
        self, server: _Server, body: Body, request: Request, listener: Listener
    ) -> tuple[Message, Stop, Usage]:
        endpoint = server.endpoint
        if server.transport is None:
            self.check()
            from kajitori.models.transport import Transport

            server.transport = Transport(endpoint)
        decoder = _DECODERS[endpoint.wire](self.name, request)
        try:
            await server.transport.post(body, decoder, listener)
            message, stop = _finish(decoder, endpoint)
        except ProviderError as complaint:
            error = failures.explain(complaint, endpoint)
            if complaint.status and error.fault == "invalid":
                raise _Refused(error) from None
        except ModelError as raised:
            error = raised
        else:
            if decoder.bill:
                return message, stop, await self._usage(server, decoder.bill)
            # With no counts a token budget would never run out, so they are estimated. The price is not.
            usd = 0.0 if self._is_free(endpoint) else None
            return message, stop, Usage(tokens.in_request(request), tokens.in_message(message), usd=usd)
        if decoder.bill:
            error.usage = await self._usage(server, decoder.bill)
        raise error

    async def _usage(self, server: _Server, bill: prices.Bill) -> Usage:
        endpoint = server.endpoint
        if bill.usd is not None:
            return bill.usage(bill.usd)
        if endpoint.dialect == "ollama":
            return bill.usage(0.0 if self._is_free(endpoint) else None)
        # The reply names the model that ran, which an alias or an Azure deployment hides.
        for model in (str(bill.model), self._model):
            if price := await _price(server, model):
                return bill.usage(price.of(bill))
        return bill.usage(None)

    def _is_free(self, endpoint: Endpoint) -> bool:
        return endpoint.dialect == "ollama" and endpoint.is_local and not self._model.endswith("cloud")


@dataclass(eq=False)
class _Refused(Exception):
    """The request was turned down before any work was done, so a changed one may follow at once."""

    error: ModelError


async def _price(server: _Server, model: str) -> prices.Price | None:
    if model not in server.prices and prices.might_be_listed(model, server.endpoint.url):
        server.prices[model] = await in_thread(prices.find, model, server.endpoint.url)
    return server.prices.setdefault(model, None)


def _finish(decoder: Decoder, endpoint: Endpoint) -> tuple[Message, Stop]:
    try:
        return decoder.finish()
    except (LookupError, TypeError, AttributeError):
        raise ModelError(f"The reply from {endpoint.host} is not in the format that was asked for.") from None


def _remedy(config: WireConfig, request: Request, complaint: str, refused: list[bytes]) -> WireConfig | None:
    if len(refused) > _MAX_REMEDIES:
        return None
    return next(
        (new for new in remedies(config, complaint) if bytes(build(new, request)[0]) not in refused), None
    )


def _cache_terms(config: WireConfig) -> Profile:
    """Returns the terms of a model's cache. An unknown name gets the commonest of its format."""
    family = family_of(config.model)
    if takes_breakpoints(config):
        return Profile(
            cache_minimum=int(_find(_CLAUDE_MINIMUMS, family, 1_024)),
            cache_read=_find(_CLAUDE_READS, family, 0.1),
            cache_write=1.25,
        )
    if "claude" in family:  # it caches nothing without breakpoints
        return Profile(cache_read=1.0, cache_write=1.0)
    return Profile(
        cache_minimum=int(_find(_OTHER_MINIMUMS, family, 1_024)),
        cache_read=_find(_OTHER_READS, family, 0.1),
        cache_write=1.25 if (version_of("^gpt-", family) or (0, 0)) >= (5, 6) else 1.0,
    )


def _find(table: tuple[tuple[str, float], ...], family: str, otherwise: float) -> float:
    return next((value for pattern, value in table if re.search(pattern, family)), otherwise)


def _parameters_in_tag(model: str) -> float | None:
    """Returns the size that an Ollama tag states, as in `smollm:135m` or `qwen2.5:72b-instruct`."""
    size = re.search(r"(?:^|-)(\d+(?:\.\d+)?)([mb])(?:-|$)", model.lower().partition(":")[2])
    return float(size[1]) * (1e6 if size[2] == "m" else 1e9) if size else None


def usable_window(model: str, listed: int) -> int:
    """Returns the part of a listed window that an ordinary request may fill."""
    family = family_of(model)
    if (version_of("^gpt-", family) or (0, 0)) >= (5, 0):
        return _GPT_INPUT_LIMITS.get(listed, listed)
    if (version := claude_version(family)) and version < (4, 6):
        return min(listed, _CLAUDE_WINDOW_WITHOUT_BETA)
    return listed
