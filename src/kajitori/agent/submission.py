"""Hands runs to the fleet, through the outbox. Only a journal in PostgreSQL has one."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import logging
import time
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any

from kajitori.agent import station
from kajitori.core.errors import RunBusy
from kajitori.core.events import FINAL
from kajitori.journal import outbox
from kajitori.journal.journal import Journal
from kajitori.journal.rows import RunRow
from kajitori.runtime.run import RunState


async def relay(journal: Journal, run_id: str) -> None:
    """Tell Temporal now what the outbox holds for a run and its root. Workers relay whatever is left."""
    if journal.database.is_postgres and outbox.fleet_queue() and (module := _relay_module()):
        await module.relay_now(journal, run_id)


@functools.cache
def _relay_module() -> ModuleType | None:
    try:
        return importlib.import_module("kajitori.fleet.relay")  # by name: the fleet is built on this package
    except ImportError as error:
        logging.getLogger("kajitori.fleet").warning(
            "Runs reach the workers late without the temporal extra (%s): pip install 'kajitori[temporal]'.",
            error,
        )
        return None


async def has_lost_its_process(journal: Journal, row: RunRow) -> bool:
    """Of a run that is started again under its id.

    One that a worker was executing for the run that started it lost its process together with that run. Its lease
    may outlast that run's, and a worker that drained has left it stopped.
    """
    in_fleet = await journal.in_fleet(row.id)
    is_beside_a_run = station.here.get() is not None and not in_fleet
    if row.status not in FINAL and not (in_fleet or is_beside_a_run):
        await journal.outwait_dead_owner(row.id)
        row = await journal.row(row.id)
    deadline = time.monotonic() + (journal.database.lease_seconds if is_beside_a_run else 0)
    while row.status not in FINAL and await journal.is_owned(row.id):
        if time.monotonic() >= deadline or row.id in journal.database.watchers:
            return False
        await asyncio.sleep(0.1)
    if not is_beside_a_run:
        return row.status in ("queued", "running")
    state = RunState(await journal.events(row.id))
    return state.status in ("queued", "running") or state.ended.get("reason") == station.HANDOVER.reason


async def resubmit(journal: Journal, run_id: str, route: outbox.Route, overrides: dict[str, Any]) -> None:
    await journal.database.submit(
        lambda connection: outbox.submit(connection, run_id, route, overrides), "write", about=run_id
    )


@contextlib.asynccontextmanager
async def held_back(journal: Journal, run_id: str, *, must: bool) -> AsyncIterator[None]:
    """Keep workers from a run meanwhile. If one has it already and that `must` not be, raise `RunBusy`."""
    if not journal.database.is_postgres:
        yield
        return
    try:
        await journal._lock(run_id)
    except RunBusy:
        if must:
            raise
        yield
        return
    try:
        yield
    finally:
        journal.database.release(run_id)
