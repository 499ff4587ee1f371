"""What a run has spent with its sub-agents, against its budget and the budgets of the runs above it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import UsageError
from kajitori.core.model import Model
from kajitori.core.usage import Budget, Tally, Usage
from kajitori.journal.execution import Ending, Execution

if TYPE_CHECKING:
    from kajitori.agent.spending import Ledger


class Meter:
    ledger: Ledger | None = None  # a root has one once some of its sub-agents are on other workers

    def __init__(self, budget: Budget, own: Usage, execution: Execution, parent: Meter | None) -> None:
        self.budget, self.execution = budget, execution
        self.tally = Tally(own)
        self.line: list[Meter] = [self, *(parent.line if parent else ())]
        # Steps under way count already, or concurrent sub-agents would each take the last one.
        self._reserved: dict[str, set[tuple[Meter, str]]] = {"steps": set(), "tool_calls": set()}

    @property
    def spent(self) -> Usage:
        return self.tally.usage

    def add(self, key: str, amounts: Mapping[str, Any]) -> None:
        for meter in self.line:
            meter.tally.add(amounts)
            meter._reserved["steps" if "steps" in amounts else "tool_calls"].discard((self, key))

    async def catch_up(self) -> None:
        if ledger := self.line[-1].ledger:
            await ledger.catch_up(self.line)

    async def admit_model_call(self) -> None:
        if self.line[-1].ledger:
            await self.catch_up()
        for meter in self.line:
            if meter._room("steps") <= 0:
                await self.stop(meter, "steps")
        await self._admit_spending()

    async def admit_spending(self) -> None:
        await self.catch_up()
        await self._admit_spending()

    async def _admit_spending(self) -> None:
        """Tokens and dollars are known only afterwards, so the last call can overshoot."""
        for meter in self.line:
            if (budget := meter.budget).tokens is None and budget.usd is None:
                continue
            spent = meter.spent
            if budget.tokens is not None and spent.tokens >= budget.tokens:
                await self.stop(meter, "tokens")
            if budget.usd is not None and (spent.usd is None or spent.usd >= budget.usd):
                await self.stop(meter, "usd")

    async def admit_tool_calls(self, wanted: int) -> int:
        """How many may start now: at least one, or the run stops."""
        if self.line[-1].ledger:
            await self.catch_up()
        for meter in self.line:
            if (wanted := min(wanted, meter._room("tool_calls"))) <= 0:
                await self.stop(meter, "tool_calls")
        return wanted

    def steps_left(self) -> int:
        return min([meter._room("steps") for meter in self.line])

    def reserve(self, limit: str, keys: Sequence[str]) -> None:
        for meter in self.line:
            meter._reserved[limit].update([(self, key) for key in keys])

    def release(self) -> None:
        """Give back what this run has reserved and not spent."""
        for meter in self.line:
            for reserved in meter._reserved.values():
                reserved -= {each for each in reserved if each[0] is self}

    def out_of(self, limit: str) -> Ending:
        allowed = getattr(self.budget, limit)
        amount = f"${allowed:g}" if limit == "usd" else f"{allowed:,} {limit.replace('_', ' ')}"
        reason = f"It has used its budget of {amount}."
        if limit == "usd" and self.spent.usd is None:
            reason = f"Its cost is unknown, so its budget of {amount} cannot be kept."
        # Calls that have been sent are paid for, so only the clock is a reason to cut them off.
        return Ending("stopped", reason, limit, spares="effects" if limit == "seconds" else "steps")

    def _room(self, limit: str) -> int:
        allowed = getattr(self.budget, limit)
        return (
            1 << 30
            if allowed is None
            else int(allowed - self.tally.counts[limit] - len(self._reserved[limit]))
        )

    async def stop(self, owner: Meter, limit: str) -> None:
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
