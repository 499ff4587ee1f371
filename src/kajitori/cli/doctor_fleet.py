"""The checks of `kajitori doctor` that ask PostgreSQL and Temporal, where they are set."""

from __future__ import annotations

import asyncio
import os
from datetime import UTC, datetime, timedelta

from kajitori.cli.doctor import Check
from kajitori.core.errors import KajitoriError
from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal

_TEMPORAL_SECONDS = 10
_POLLED_WITHIN = timedelta(seconds=90)  # a poll lasts a minute, and Temporal lists a worker for five
_SERVER = """
    SELECT current_setting('server_version'), current_setting('max_connections'),
        (SELECT extversion FROM pg_extension WHERE extname = 'vector'),
        (SELECT default_version FROM pg_available_extensions WHERE name = 'vector'),
        (SELECT sealed FROM keys)
"""


async def postgres() -> list[Check]:
    """Nothing if the journal cannot be opened, which its own check reports."""
    try:
        return await current_journal().database.submit(_postgres)
    except KajitoriError:
        return []


def _postgres(connection: Connection) -> list[Check]:
    version, connections, installed, available, is_sealed = connection.execute(_SERVER).fetchone()
    advice = "Have an administrator run CREATE EXTENSION vector" if available else "Install it on the server"
    return [
        Check("postgresql", "ok", f"version {version}, for up to {connections} connections"),
        Check("pgvector", "ok", f"version {installed}")
        if installed
        else Check("pgvector", "note", f"is not in this database, and search by meaning needs it. {advice}."),
        Check("KAJITORI_SECRET", "ok", "seals the keys of the hash chain and the vault")
        if is_sealed
        else Check(
            "KAJITORI_SECRET", "note", "is not set, so whoever can read the database has its keys too."
        ),
    ]


async def temporal() -> list[Check]:
    address = os.environ["TEMPORAL_ADDRESS"].strip().rpartition("@")[2]
    if not os.environ.get("KAJITORI_DB"):
        return [Check("temporal", "problem", "TEMPORAL_ADDRESS is set without KAJITORI_DB. Set both.")]
    try:
        async with asyncio.timeout(_TEMPORAL_SECONDS):
            queue, workers = await _workers()
    except KajitoriError as error:
        return [Check("temporal", "problem", str(error))]
    except TimeoutError:
        return [Check("temporal", "problem", f"{address} gave no answer in {_TEMPORAL_SECONDS} s.")]
    return [
        Check("temporal", "ok", f"at {address}"),
        Check("workers", "ok", f"{workers} polling the queue {queue}")
        if workers
        else Check(
            "workers", "note", f"None polls the queue {queue}, so runs would wait: kajitori worker FILE.py"
        ),
    ]


async def _workers() -> tuple[str, int]:
    """The task queue, and how many workers have polled it lately."""
    from kajitori.fleet.client import connect
    from kajitori.journal.outbox import fleet_queue

    client, queue = await connect(), fleet_queue() or ""  # first, since it names a missing extra

    from temporalio.api.enums.v1 import TaskQueueType
    from temporalio.api.taskqueue.v1 import TaskQueue
    from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
    from temporalio.service import RPCError

    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # a full worker stops asking for activities
    )
    try:
        pollers = (await client.workflow_service.describe_task_queue(request)).pollers
    except RPCError as error:
        raise KajitoriError(f"Temporal refused to describe the queue {queue}: {error.message}") from None
    since = datetime.now(UTC) - _POLLED_WITHIN
    return queue, len({each.identity for each in pollers if each.last_access_time.ToDatetime(UTC) > since})
