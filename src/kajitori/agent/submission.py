"""Hands runs to the fleet, through the outbox. Only a journal in PostgreSQL has one."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import AsyncIterator
from typing import Any

from kajitori.core.errors import RunBusy
from kajitori.journal import outbox
from kajitori.journal.store import Store


async def relay(store: Store, run_id: str) -> None:
    """Tell Temporal now what the outbox holds for a run and its root. Workers relay whatever is left."""
    if store.database.is_postgres and outbox.fleet_queue():
        # By name: the fleet is built on this package, and its client is slow to import.
        await importlib.import_module("kajitori.fleet.relay").relay_now(store, run_id)


async def resubmit(store: Store, run_id: str, route: outbox.Route, overrides: dict[str, Any]) -> None:
    await store.database.submit(
        lambda connection: outbox.submit(connection, run_id, route, overrides), "write", about=run_id
    )


@contextlib.asynccontextmanager
async def held_back(store: Store, run_id: str, *, must: bool) -> AsyncIterator[None]:
    """Keep workers from a run meanwhile. If one has it already and that `must` not be, raise `RunBusy`."""
    if not store.database.is_postgres:
        yield
        return
    try:
        await store._lock(run_id)
    except RunBusy:
        if must:
            raise
        yield
        return
    try:
        yield
    finally:
        store.database.release(run_id)
