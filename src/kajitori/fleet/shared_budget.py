"""This module keeps meters up with what a tree of runs spends on other workers, by reading that from the journal.

Workers share no memory, so a call's reservation is an event too. It ends with the event that bills the call.
"""

from __future__ import annotations

import asyncio
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kajitori.core.events import STATUS_AFTER, Event
from kajitori.core.usage import Tally, Usage
from kajitori.fleet import worker_context
from kajitori.journal import following
from kajitori.journal.journal import Journal
from kajitori.runtime.meter import Call, Cost, Forecast
from kajitori.runtime.run import RunState

if TYPE_CHECKING:
    from kajitori.runtime.attempt import Attempt
    from kajitori.runtime.meter import Meter

_POLL_SECONDS = 0.1
_ledgers: weakref.WeakValueDictionary[tuple[Journal, str], Ledger] = weakref.WeakValueDictionary()


def share_budget(attempt: Attempt) -> None:
    """From now on, each run of its tree in this process counts the others' spending before it spends."""
    root = attempt.line[-1]
    root.meter.ledger = _ledgers.setdefault(
        (root.journal, root.log.run_id), Ledger(attempt.journal, root.log.run_id)
    )


class Ledger:
    """A process has one ledger for each root, which reads each event of the tree once."""

    def __init__(self, journal: Journal, root: str) -> None:
        self._journal, self._root = journal, root
        self._heard: following.Heard = {}
        self._parents: dict[str, str | None] = {}
        self._spent: dict[str, Tally] = defaultdict(Tally)  # by each run with those under it
        self._reading = asyncio.Lock()
        self._reads_begun = self._reads_done = 0
        self._reservations: dict[str, tuple[float, Call]] = {}  # by run, with the time at which it was made
        self._forecast = Forecast()

    async def catch_up(self, meters: Sequence[Meter]) -> None:
        """A meter counts its own process's events before they are committed, so neither figure is too high."""
        await self._refresh()
        for meter in meters:
            counts = meter.tally.counts
            for name, amount in self._spent[meter.execution.log.run_id].counts.items():
                counts[name] = None if amount is None or counts[name] is None else max(amount, counts[name])

    async def reserve(self, meter: Meter, limited: Sequence[Meter], key: str, call: Call) -> None:
        """Waits while the calls that were reserved earlier, on any worker, may use up one of these budgets."""
        log = meter.execution.log
        # As in Lamport's bakery: whoever has an earlier time is at least seen to be taking one, and counts as first.
        reserved: Any = asdict(call)
        await log.commit("charge", key, {"reason": "reserving", "call": reserved})
        made = await log.commit("charge", key, {"reason": "reserved", "call": reserved})
        await self.catch_up(meter.line)
        if self._first_in_the_way(limited, (made.time, log.run_id)) is None:
            return
        with worker_context.waiting_for_a_run():
            while ahead := self._first_in_the_way(limited, (made.time, log.run_id)):
                reservation = self._reservations[ahead]
                await asyncio.sleep(_POLL_SECONDS)
                is_lost = not await self._journal.is_owned(ahead)
                await self.catch_up(meter.line)
                if is_lost and self._reservations.get(ahead) is reservation:
                    del self._reservations[ahead]

    def _first_in_the_way(self, limited: Sequence[Meter], mine: tuple[float, str]) -> str | None:
        earlier = sorted((at, run) for run, (at, _) in self._reservations.items() if (at, run) < mine)
        own_line = self._line(mine[1])  # a model that runs an agent must not keep that agent waiting
        for meter in limited:
            owner = meter.execution.log.run_id
            under = [run for _, run in earlier if run not in own_line and owner in self._line(run)]
            reserved = Cost()
            for run in under:
                reserved = reserved.plus(self._forecast.of(self._reservations[run][1]))
            if under and reserved.fills(meter.budget, meter.spent):
                return under[0]
        return None

    def _line(self, run_id: str) -> list[str]:
        line = [run_id]
        while above := self._parents.get(line[-1]):
            line.append(above)
        return line

    async def _refresh(self) -> None:
        wanted = self._reads_begun + 1  # one that begins after this call, which many callers can share
        async with self._reading:
            if self._reads_done >= wanted:
                return
            self._reads_begun += 1
            self._count(await following.unheard(self._journal, self._root, self._heard))
            self._reads_done = self._reads_begun

    def _count(self, events: list[Event]) -> None:
        self._parents |= {
            each.run_id: each.data.get("parent") for each in events if each.kind == "run.created"
        }
        for event in events:
            self._heard[event.run_id] = event.seq
            if spent := RunState(()).apply(event):
                for run_id in self._line(event.run_id):
                    self._spent[run_id].add(spent)
            if event.kind == "charge" and "call" in event.data:
                at = event.time if event.data["reason"] == "reserved" else 0.0
                self._reservations[event.run_id] = at, Call(**event.data["call"])
            elif (
                _ends_a_call(event) and (reservation := self._reservations.pop(event.run_id, None)) and spent
            ):
                self._forecast.learn(reservation[1], Usage(**spent))


def _ends_a_call(event: Event) -> bool:
    """A sub-agent that starts before the reply is recorded is a hook's, which others must not wait for."""
    if event.kind == "model.failed":
        return event.data["then"] is None
    return event.kind in ("model.finished", "compaction", "summary", "child.started", *STATUS_AFTER)
