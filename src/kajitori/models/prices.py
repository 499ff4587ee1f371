"""This module turns token counts into dollars, at the list prices that genai-prices bundles."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from kajitori.core.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# At an address that genai-prices does not know, these names are taken to be a gateway to their maker.
_MAKERS = re.compile(r"(?P<openai>gpt-\d|o\d|chatgpt-|codex-)|(?P<anthropic>claude-)|(?P<google>gemini-)")
_ORDINARY_TIERS = ("", "default", "auto", "standard", "on_demand")


@dataclass(slots=True)
class Bill:
    """This says what a provider reported. `input` includes the cache counts, and `cache_write` the one-hour writes."""

    model: str
    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning: int = 0
    unlisted_output: int = 0
    tier: str = ""
    usd: float | None = None

    def usage(self, usd: float | None) -> Usage:
        return Usage(self.input, self.output, self.cache_read, self.cache_write, self.reasoning, usd)


@dataclass(frozen=True, slots=True)
class Rates:
    """Rates are the dollars for a million tokens of each kind. A prompt of over `up_to` tokens has other rates."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    up_to: float = math.inf


class Price:
    """This holds one model's rates. `calc_price` would take a quarter of a step's CPU time, so the sum is done here."""

    def __init__(self, provider: Provider, model: ModelInfo) -> None:
        self._provider = provider
        self._model = model
        self._rates: dict[int, dict[str, list[tuple[int, float]]]] = {}

    @property
    def window(self) -> int | None:
        return self._model.context_window

    def of(self, bill: Bill) -> float:
        now = datetime.now(UTC)  # some prices change on a date, or by the hour
        if bill.tier not in _ORDINARY_TIERS:
            return self._by_library(bill, now)
        listed = self._model.get_prices(now)
        if (tiers := self._rates.get(id(listed))) is None:
            tiers = self._rates[id(listed)] = {k: _tiers(v) for k, v in vars(listed).items() if v is not None}
        # A long prompt moves every token to the dearer tier.
        rate = {name: next(r for start, r in steps if bill.input > start) for name, steps in tiers.items()}
        fresh, output = rate.get("input_mtok", 0.0), rate.get("output_mtok", 0.0)
        write = rate.get("cache_write_mtok", fresh)
        millionths = (
            max(0, bill.input - bill.cache_read - bill.cache_write) * fresh
            + bill.cache_read * rate.get("cache_read_mtok", fresh)
            + (bill.cache_write - bill.cache_write_1h) * write
            + bill.cache_write_1h * rate.get("cache_write_1h_mtok", write)
            + (bill.output + bill.unlisted_output - bill.reasoning) * output
            + bill.reasoning * rate.get("output_reasoning_mtok", output)
        )
        return millionths / 1e6 + rate.get("requests_kcount", 0.0) / 1e3

    def rates(self, at: datetime, prompt_tokens: int, tier: str) -> Rates | None:
        listed = self._model.get_prices(at)
        if tier not in _ORDINARY_TIERS:
            ordinary, listed = listed, self._model.get_prices(at, {"service_tier": tier, "speed": tier})
            if vars(listed) == vars(ordinary):  # the list does not know this tier
                return None
        tiers = {name: _tiers(price) for name, price in vars(listed).items() if price is not None}
        rate = {name: next(r for start, r in steps if prompt_tokens > start) for name, steps in tiers.items()}
        if "input_mtok" not in rate:
            return None
        write = rate.get("cache_write_mtok", rate["input_mtok"])
        starts = [start for steps in tiers.values() for start, _ in steps if start >= prompt_tokens]
        return Rates(
            input=rate["input_mtok"],
            output=rate.get("output_mtok", 0.0),
            cache_read=rate.get("cache_read_mtok", rate["input_mtok"]),
            cache_write=write,
            cache_write_1h=rate.get("cache_write_1h_mtok", write),
            up_to=min(starts, default=math.inf),
        )

    def _by_library(self, bill: Bill, now: datetime) -> float:
        from genai_prices import Usage as Counts

        counts = Counts(
            input_tokens=max(bill.input, bill.cache_read + bill.cache_write),
            output_tokens=bill.output + bill.unlisted_output,
            cache_read_tokens=bill.cache_read,
            cache_write_tokens=bill.cache_write,
            cache_write_1h_tokens=min(bill.cache_write_1h, bill.cache_write),
        )
        context = {"service_tier": bill.tier, "speed": bill.tier}
        price = self._model.calc_price(
            counts, self._provider, genai_request_timestamp=now, price_context=context
        )
        return float(price.total_price)


def _tiers(price: Any) -> list[tuple[int, float]]:
    """Returns rates by the prompt size that they apply above, largest first."""
    above = [(tier.start, float(tier.price)) for tier in reversed(getattr(price, "tiers", ()))]
    return [*above, (-1, float(getattr(price, "base", price)))]


def might_be_listed(model: str, url: str) -> bool:
    """Tells whether to load the list. False spares a server of the user's own the third of a second that takes."""
    return url.startswith("https:") or bool(_MAKERS.match(model.lower().rpartition("/")[2]))


def find(model: str, url: str) -> Price | None:
    """Returns the price of `model` at `url`, or None if it is not known."""
    if not might_be_listed(model, url):
        return None
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    try:
        try:
            provider = snapshot.find_provider(None, None, url)
        except LookupError:
            model = model.lower().rpartition("/")[2]
            if not (maker := _MAKERS.match(model)):
                return None
            provider = snapshot.find_provider(None, maker.lastgroup, None)
        provider, info = snapshot.find_provider_model(model.removeprefix("models/"), provider, None, None)
    except LookupError:
        return None
    # An entry with no token rates may be free, or priced by something that we do not count.
    return Price(provider, info) if info.get_prices(datetime.now(UTC)).input_mtok is not None else None


def rates(model: str, *, at: datetime | None = None, prompt_tokens: int = 0, tier: str = "") -> Rates | None:
    """Returns what Anthropic, OpenAI or Google listed for a model of its own at that time, or None if it is not known.

    `tier` is a service tier or a speed, such as `flex`. One that the list does not have is not known.
    """
    price = _at_its_maker(model)
    return (
        price.rates((at or datetime.now(UTC)).astimezone(UTC), max(0, prompt_tokens), tier) if price else None
    )


@functools.lru_cache(maxsize=256)
def _at_its_maker(model: str) -> Price | None:
    return find(model, "")
