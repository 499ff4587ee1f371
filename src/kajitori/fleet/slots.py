"""Slots bound how many runs a worker takes at once. A run that waits for another lends its slot meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class Slots(CustomSlotSupplier):
    """Temporal asks for a slot before it polls, so a full worker leaves the queue to the others."""

    def __init__(self, size: int) -> None:
        self.lent = 0
        self._size, self._given = size, 0
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while self._given >= self._size + self.lent:
            self._changed.clear()
            await self._changed.wait()
        self._given += 1
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return None  # that would let a run jump the queue

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None: ...

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._take_back)

    def lend(self, count: int) -> None:
        self.lent += count
        self._changed.set()

    def _take_back(self) -> None:
        self._given -= 1
        self._changed.set()


class Slot:
    """One run's slot is lent once however many others the run waits for."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._waits = 0
        self._is_held = True

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        self._change(1, self._is_held)
        try:
            yield
        finally:
            self._change(-1, self._is_held)

    def give_up(self) -> None:
        """A task that the run has left behind may go on waiting, and has nothing to lend."""
        self._change(0, False)

    def _change(self, waits: int, is_held: bool) -> None:
        was_lent = self._is_held and self._waits > 0
        self._waits, self._is_held = self._waits + waits, is_held
        self._slots.lend((is_held and self._waits > 0) - was_lent)
