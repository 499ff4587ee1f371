"""What a model call is likely to cost, from its model's prices and from the calls that have finished."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kajitori.core.model import Model, Request
from kajitori.core.usage import Budget, Usage
from kajitori.models import tokens

_FIRST_OUTPUT_TOKENS = 8_000  # assumed of a reply with no limit, until replies have shown what is usual
_ROUNDING = 1 - 1e-9  # twenty times 0.05 must fill a dollar, in whatever order it is added up
_MARGIN = 2  # times the most that has been seen


@dataclass(frozen=True, slots=True)
class Call:
    """What is known of a model call beforehand. The prices are None if its model does not quote them."""

    model: str
    input_tokens: int
    max_output_tokens: int | None
    input_usd: float | None = None
    usd_per_output_token: float = 0.0


async def describe(models: Sequence[Model], request: Request, *, priced: bool) -> Call:
    """A fallback may answer in the first model's place, so the dearest quote counts."""
    size, limit = max(1, tokens.in_request(request)), request.epoch.settings.max_output_tokens
    quotes = [await each.quote(size) if priced and hasattr(each, "quote") else None for each in models]
    prices = map(max, zip(*filter(None, quotes), strict=True)) if quotes[0] else ()
    return Call(models[0].name, size, limit, *prices)


class Cost(NamedTuple):
    """Of one call or several. `unpriced` counts those of which nothing says yet what they cost in dollars."""

    tokens: int = 0
    usd: float = 0.0
    unpriced: int = 0

    def plus(self, other: Cost, times: int = 1) -> Cost:
        return Cost(
            self.tokens + other.tokens * times,
            self.usd + other.usd * times,
            self.unpriced + other.unpriced * times,
        )

    def fills(self, budget: Budget, spent: Usage) -> bool:
        """Whether this much, on top of what is spent, may leave nothing of the budget."""
        if budget.tokens is not None and spent.tokens + self.tokens >= budget.tokens:
            return True
        return budget.usd is not None and (
            self.unpriced > 0 or spent.usd is None or spent.usd + self.usd >= budget.usd * _ROUNDING
        )


@dataclass(slots=True)
class _Seen:
    """The most that a call of one model has come to."""

    calls: int = 0
    input_tokens: int = 0  # by our own estimate
    output_tokens: int = 0
    usd: float = 0.0


class Forecast:
    """One for each tree of runs."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def of(self, call: Call) -> Cost:
        seen = self._seen.get(call.model) or _Seen()
        # Short replies come back first, so the first few are no proof that the rest will be short.
        usual = max(_MARGIN * seen.output_tokens, _FIRST_OUTPUT_TOKENS // (1 + seen.calls))
        output = call.max_output_tokens or usual
        size = call.input_tokens + output
        if call.input_usd is not None:
            return Cost(size, call.input_usd + output * call.usd_per_output_token)
        if not seen.calls:
            return Cost(size, unpriced=1)
        return Cost(size, _MARGIN * seen.usd * max(1.0, call.input_tokens / seen.input_tokens))

    def cut_off(self, call: Call) -> Usage:
        """What to count for a call that got no reply: its input, and as long a reply as has been seen."""
        seen = self._seen.get(call.model) or _Seen()
        usd = (
            seen.usd
            if call.input_usd is None
            else call.input_usd + seen.output_tokens * call.usd_per_output_token
        )
        return Usage(call.input_tokens, seen.output_tokens, usd=usd)

    def learn(self, call: Call, usage: Usage) -> None:
        seen = self._seen.setdefault(call.model, _Seen(input_tokens=call.input_tokens))
        seen.calls += 1
        seen.output_tokens = max(seen.output_tokens, usage.output_tokens)
        if usage.usd is not None and usage.usd > seen.usd:
            seen.usd, seen.input_tokens = usage.usd, call.input_tokens
