"""Keeps meters up with what a tree of runs spends on other workers, by reading that from the journal."""

from __future__ import annotations

import asyncio
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kajitori.agent import following
from kajitori.agent.run import RunState
from kajitori.core.events import Event
from kajitori.core.usage import Tally
from kajitori.journal.store import Store

if TYPE_CHECKING:
    from kajitori.agent.meter import Meter
    from kajitori.agent.runner import Runner

_ledgers: weakref.WeakValueDictionary[str, Ledger] = weakref.WeakValueDictionary()


def share_budget(runner: Runner) -> None:
    """From now on, each run of its tree in this process counts the others' spending before it spends."""
    root = runner.line[-1]
    root.meter.ledger = _ledgers.setdefault(root.log.run_id, Ledger(runner.store, root.log.run_id))


class Ledger:
    """One for each root in a process, which reads each event of the tree once."""

    def __init__(self, store: Store, root: str) -> None:
        self._store, self._root = store, root
        self._heard: following.Heard = {}
        self._parents: dict[str, str | None] = {}
        self._spent: dict[str, Tally] = defaultdict(Tally)  # by each run with those under it
        self._reading = asyncio.Lock()
        self._reads_begun = self._reads_done = 0

    async def catch_up(self, meters: Sequence[Meter]) -> None:
        """A meter counts its own process's events before they are committed, so neither figure is too high."""
        await self._refresh()
        for meter in meters:
            counts = meter.tally.counts
            for name, amount in self._spent[meter.execution.log.run_id].counts.items():
                counts[name] = None if amount is None or counts[name] is None else max(amount, counts[name])

    async def _refresh(self) -> None:
        wanted = self._reads_begun + 1  # one that begins after this call, which many callers can share
        async with self._reading:
            if self._reads_done >= wanted:
                return
            self._reads_begun += 1
            self._count(await following.unheard(self._store, self._root, self._heard))
            self._reads_done = self._reads_begun

    def _count(self, events: list[Event]) -> None:
        self._parents |= {
            each.run_id: each.data.get("parent") for each in events if each.kind == "run.created"
        }
        for event in events:
            self._heard[event.run_id] = event.seq
            above: str | None = event.run_id
            spent = RunState(()).apply(event)
            while spent and above:
                self._spent[above].add(spent)
                above = self._parents.get(above)
