"""This module carries what the outbox holds to Temporal. Doing so twice is harmless, so any process may."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import timedelta
from typing import NamedTuple

from temporalio.client import Client
from temporalio.common import Priority, WorkflowIDConflictPolicy
from temporalio.service import RPCError

from kajitori.core.errors import KajitoriError
from kajitori.core.text import shorten
from kajitori.fleet import client
from kajitori.fleet.delivery import SIGNAL, Delivery, Order, journal_tag, workflow_id
from kajitori.journal import outbox
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal

BATCH = 50
_CALL_SECONDS = 5.0
_COLUMNS = "run, queue, urgent, asked, asked > sent"
_log = logging.getLogger("kajitori.fleet")
_down_until: dict[str, float] = {}  # by address, so that an outage costs a submitter one wait and not many


class _Row(NamedTuple):
    run_id: str
    queue: str
    urgent: bool
    asked: int
    is_unsent: bool


async def relay_now(journal: Journal, run_id: str) -> None:
    """Relays at once, and never fails: what is in the outbox is safe, and a worker relays it once Temporal is back."""

    def unsent(connection: Connection) -> list[_Row]:
        query = f"SELECT {_COLUMNS} FROM outbox WHERE run IN (?, ?) AND asked > sent"
        return [_Row(*row) for row in connection.execute(query, (run_id, outbox.root_of(connection, run_id)))]

    if time.monotonic() < _down_until.get(address := client.address(), 0):
        return
    try:
        for row in await journal.database.submit(unsent):
            await _deliver(journal, await client.connect(), row)
        _down_until.pop(address, None)
    except (KajitoriError, RPCError, TimeoutError) as error:
        if address not in _down_until:
            _log.warning("Run %s is recorded, and waits until Temporal is told of it. %s", run_id, why(error))
        _down_until[address] = time.monotonic() + _CALL_SECONDS


async def relay_leftovers(journal: Journal, temporal: Client, queue: str) -> int:
    """Sends what nobody has, and what has been due so long that its workflow may be lost. It says how many."""

    def take(connection: Connection) -> list[_Row]:
        query = f"""
            WITH taken AS MATERIALIZED (
                SELECT run AS id FROM outbox WHERE queue = ? AND check_at <= now()
                ORDER BY asked > sent DESC, check_at LIMIT {BATCH} FOR UPDATE SKIP LOCKED
            )
            UPDATE outbox SET check_at = now() + make_interval(secs => ?) FROM taken WHERE run = taken.id
            RETURNING {_COLUMNS}
        """
        return [_Row(*row) for row in connection.execute(query, (queue, _CALL_SECONDS))]

    taken = await journal.database.submit(take)  # one statement, which needs no turn
    for outcome in await asyncio.gather(
        *(_deliver(journal, temporal, row) for row in taken), return_exceptions=True
    ):
        if outcome:
            raise outcome
    return len(taken)


def why(error: BaseException) -> str:
    if isinstance(error, KajitoriError):
        return str(error)
    return f"Temporal at {client.address()} failed: {shorten(str(error), 200) or 'it does not answer'}."


async def _deliver(journal: Journal, temporal: Client, row: _Row) -> None:
    database = journal.database
    order = Order(row.run_id, journal_tag(database.key), database.lease_seconds)
    async with asyncio.timeout(_CALL_SECONDS):
        await temporal.start_workflow(
            Delivery.run,
            order,
            id=workflow_id(row.queue, order.journal, row.run_id),
            task_queue=row.queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            # With nothing new to say, a workflow that is there is left alone, and its history does not grow.
            start_signal=SIGNAL if row.is_unsent else None,
            priority=Priority(priority_key=1) if row.urgent else Priority(),
            rpc_timeout=timedelta(seconds=_CALL_SECONDS),
        )
    # The longer a run has been due, the less often it is checked, so that a backlog is no load.
    query = f"""
        UPDATE outbox SET sent = greatest(sent, :asked), check_at = CASE
            WHEN asked > :asked THEN check_at
            WHEN {outbox.PENDING} THEN
                now() + least(greatest(now() - asked_at, make_interval(secs => :lease)), interval '5 minutes')
            ELSE wake_at + make_interval(secs => :lease) END
        WHERE run = :run
    """
    values = {"run": row.run_id, "asked": row.asked, "lease": database.lease_seconds}
    await database.submit(lambda connection: connection.execute(query, values).rowcount)
