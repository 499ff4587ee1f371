"""A meter counts what a run has spent with its sub-agents, against its budget and the budgets of the runs above it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kajitori.context.recorder import Recorder
from kajitori.core.errors import JournalError, ModelError, UsageError
from kajitori.core.events import StopCause
from kajitori.core.model import Listener, Model, Reply, Request
from kajitori.core.usage import Budget, Tally, Usage
from kajitori.durable.execution import Ending, Execution
from kajitori.models import ask, tokens

_FIRST_OUTPUT_TOKENS = 8_000  # assumed of a reply with no limit, until replies have shown what is usual
_ROUNDING = 1 - 1e-9  # twenty times 0.05 must fill a dollar, in whatever order it is added up
_MARGIN = 2  # times the most that has been seen


@dataclass(frozen=True, slots=True)
class Call:
    """This holds what is known of a model call beforehand. The prices are None if its model does not quote them."""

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
    """This is the cost of one call or several.

    `unpriced` counts those of which nothing says yet what they cost in dollars.
    """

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
        """Says whether this much, on top of what is spent, may leave nothing of the budget."""
        if budget.tokens is not None and spent.tokens + self.tokens >= budget.tokens:
            return True
        return budget.usd is not None and (
            self.unpriced > 0 or spent.usd is None or spent.usd + self.usd >= budget.usd * _ROUNDING
        )


@dataclass(slots=True)
class _Seen:
    """This holds the most that a call of one model has come to."""

    calls: int = 0
    input_tokens: int = 0  # by our own estimate
    output_tokens: int = 0
    usd: float = 0.0


class Forecast:
    """A tree of runs shares one forecast of what its model calls will cost."""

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
        """Returns what to count for a call that got no reply: its input, and as long a reply as has been seen."""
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


class SharedBudget(Protocol):
    """It keeps the meters of a tree of runs up with what the tree spends on other workers."""

    async def catch_up(self, meters: Sequence[Meter]) -> None: ...

    async def reserve(self, meter: Meter, limited: Sequence[Meter], key: str, call: Call) -> None: ...


class _Pool:
    """A pool holds the tokens and dollars that calls under one budget have reserved, and the queue of calls that
    wait.
    """

    def __init__(self) -> None:
        self.reserved = Cost()
        self.in_flight = 0
        self.queue = asyncio.Lock()  # held by the call that is next
        self.changed = asyncio.Event()


class Meter:
    """A model call reserves what it is likely to cost, and waits while the calls in flight may use up a budget.

    A call waits only for requests to a model, never for a hook or a person, so the wait always ends.
    """

    ledger: SharedBudget | None = None  # a root has one once some of its sub-agents are on other workers

    def __init__(self, budget: Budget, own: Usage, execution: Execution, parent: Meter | None) -> None:
        self.budget, self.execution = budget, execution
        self.tally = Tally(own)
        self.line: list[Meter] = [self, *(parent.line if parent else ())]
        # Steps under way count already, or concurrent sub-agents would each take the last one.
        self.reserved: dict[str, set[tuple[Meter, str]]] = {"steps": set(), "tool_calls": set()}
        self.forecast: Forecast = parent.forecast if parent else Forecast()
        self.pool: _Pool | None = None  # made once a call needs it
        self.call_in_flight: Call | None = None  # in flight. A run makes one at a time
        self._held: tuple[Cost, list[_Pool]] | None = None

    @property
    def spent(self) -> Usage:
        return self.tally.usage

    def add(self, key: str, amounts: Mapping[str, Any]) -> None:
        if (
            self._held and key and not self.call_in_flight
        ):  # the reply's own event, since a hook's charge has no key
            self.hold(None, None)
        for meter in self.line:
            meter.tally.add(amounts)
            meter.reserved["steps" if "steps" in amounts else "tool_calls"].discard((self, key))

    async def catch_up(self) -> None:
        if ledger := self.line[-1].ledger:
            await ledger.catch_up(self.line)

    async def admit_model_call(self) -> None:
        if self.line[-1].ledger:
            await self.catch_up()
        for meter in self.line:
            if meter.room("steps") <= 0:
                async with self._turn():  # calls that have their step and wait for dollars go first
                    pass
                if meter.room("steps") <= 0:
                    await self.stop(meter, "steps")
        await self._admit_spending()

    async def admit_spending(self) -> None:
        await self.catch_up()
        await self._admit_spending()

    async def _admit_spending(self) -> None:
        for meter in self.line:
            if (budget := meter.budget).tokens is None and budget.usd is None:
                continue
            spent = meter.spent
            if budget.tokens is not None and spent.tokens >= budget.tokens:
                await self.stop(meter, "tokens")
            if budget.usd is not None and (spent.usd is None or spent.usd >= budget.usd):
                await self.stop(meter, "usd")

    async def reserve_call(self, key: str, models: Sequence[Model], request: Request) -> None:
        """Returns once the call may be made, or stops the run. `ask` or `release` must follow."""
        if not (limited := self._limited()):
            return
        for meter in self.line:  # a model that runs an agent must not keep that agent waiting
            if meter.call_in_flight:
                meter.hold(None, None)
        priced = any(meter.budget.usd is not None for meter in limited)
        if ledger := self.line[-1].ledger:
            await ledger.reserve(self, limited, key, await describe(models, request, priced=priced))
            await self._admit_spending()
            return
        while True:
            async with self._turn():
                call = await describe(models, request, priced=priced)
                for meter in limited:
                    pool = meter.pool
                    while pool and pool.in_flight and pool.reserved.fills(meter.budget, meter.spent):
                        pool.changed.clear()
                        await pool.changed.wait()
                if not (full := [meter for meter in limited if meter.is_full()]):
                    self.hold(call, self.forecast.of(call))
                    return
            await self._admit_spending()
            for meter in full:
                if meter.pool and not meter.pool.in_flight:  # by replies that hooks are still looking at
                    most = Budget(tokens=meter.budget.tokens)
                    await self.stop(
                        meter, "tokens" if meter.pool.reserved.fills(most, meter.spent) else "usd"
                    )

    async def ask(self, models: Sequence[Model], request: Request, listener: Listener) -> Reply:
        """Makes the call that was reserved. What it cost stays reserved until its event is recorded."""
        try:
            reply = await ask(models, request, listener)
        except BaseException as error:
            call = self.call_in_flight
            self.hold(None, None)
            if call and isinstance(error, asyncio.CancelledError):  # the provider bills it all the same
                with contextlib.suppress(JournalError):
                    cut_off = ModelError("The call was cut off.", usage=self.forecast.cut_off(call))
                    listener.failed(call.model, cut_off, None)
            raise
        if self.call_in_flight:
            self.forecast.learn(self.call_in_flight, reply.usage)
            self.hold(None, Cost(reply.usage.tokens, reply.usage.usd or 0.0))
        return reply

    async def reserve_and_ask(self, models: Sequence[Model], request: Request, recorder: Recorder) -> Reply:
        await self.reserve_call(recorder.key, models, request)
        return await self.ask(models, request, recorder)

    def _limited(self) -> list[Meter]:
        return [each for each in self.line if each.budget.usd is not None or each.budget.tokens is not None]

    def is_full(self) -> bool:
        return (self.pool.reserved if self.pool else Cost()).fills(self.budget, self.spent)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Queues are joined from the innermost budget outwards, so that no two calls wait for each other."""
        async with contextlib.AsyncExitStack() as turns:
            for meter in self._limited():
                meter.pool = meter.pool or _Pool()
                await turns.enter_async_context(meter.pool.queue)
            yield

    def hold(self, call: Call | None, cost: Cost | None) -> None:
        """Reserves `cost` in place of what this run had reserved, for a call in flight or for one that is over."""
        if self._held:
            before, pools = self._held
            for pool in pools:
                pool.reserved = pool.reserved.plus(before, -1)
                pool.in_flight -= self.call_in_flight is not None
                pool.changed.set()
        self.call_in_flight, self._held = call, None
        if cost is not None:
            self._held = cost, [meter.pool for meter in self.line if meter.pool]
            for pool in self._held[1]:
                pool.reserved = pool.reserved.plus(cost)
                pool.in_flight += call is not None

    async def admit_tool_calls(self, wanted: int) -> int:
        """Returns how many may start now: at least one, or the run stops."""
        if self.line[-1].ledger:
            await self.catch_up()
        for meter in self.line:
            if (wanted := min(wanted, meter.room("tool_calls"))) <= 0:
                await self.stop(meter, "tool_calls")
        return wanted

    def steps_left(self) -> int:
        return min([meter.room("steps") for meter in self.line])

    def reserve(self, limit: str, keys: Sequence[str]) -> None:
        for meter in self.line:
            meter.reserved[limit].update([(self, key) for key in keys])

    def release(self) -> None:
        """Gives back what this run has reserved and not spent."""
        self.hold(None, None)
        for meter in self.line:
            for reserved in meter.reserved.values():
                reserved -= {each for each in reserved if each[0] is self}

    def out_of(self, limit: StopCause) -> Ending:
        allowed = getattr(self.budget, limit)
        amount = f"${allowed:g}" if limit == "usd" else f"{allowed:,} {limit.replace('_', ' ')}"
        reason = f"It has used its budget of {amount}."
        if limit == "usd" and self.spent.usd is None:
            reason = f"Its cost is unknown, so its budget of {amount} cannot be kept."
        # Calls that have been sent are paid for, so only the clock is a reason to cut them off.
        return Ending("stopped", reason, limit, spares="effects" if limit == "seconds" else "steps")

    def room(self, limit: str) -> int:
        allowed = getattr(self.budget, limit)
        return (
            1 << 30
            if allowed is None
            else int(allowed - self.tally.counts[limit] - len(self.reserved[limit]))
        )

    async def stop(self, owner: Meter, limit: StopCause) -> None:
        """The run that the budget belongs to stops, with all that are under it."""
        owner.execution.halt(ending := owner.out_of(limit))
        await self.execution.end(ending)


def check_priced(models: Iterable[Model], budgets: Iterable[Budget]) -> None:
    if any(budget.usd is not None for budget in budgets):
        for model in models:
            if not model.is_priced():
                raise UsageError(
                    f"The price of {model.name} is unknown, so a budget in dollars cannot be kept. "
                    "Limit tokens instead."
                )
