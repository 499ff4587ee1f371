"""`kajitori doctor` tells whether a run would work here. It calls no model and downloads nothing."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
from argparse import Namespace
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Literal, NamedTuple

from kajitori import __version__
from kajitori.core import paths
from kajitori.core.errors import KajitoriError
from kajitori.terminal.console import show_json, show_table
from kajitori.terminal.flags import Parser, set_handler

if TYPE_CHECKING:
    from kajitori.journal.database import Connection


_RUNS_VERIFIED = 100
_TEMPORAL_SECONDS = 10
_POLLED_WITHIN = timedelta(seconds=90)  # a poll lasts a minute, and Temporal lists a worker for five
_SERVER = """
    SELECT current_setting('server_version'), current_setting('max_connections'),
        (SELECT extversion FROM pg_extension WHERE extname = 'vector'),
        (SELECT default_version FROM pg_available_extensions WHERE name = 'vector'),
        (SELECT sealed FROM keys)
"""


def configure(command: Parser) -> None:
    set_handler(command, doctor)
    command.add_argument("--model", help="the model to check the settings of")
    command.set_defaults(telemetry=False)  # it reads those settings itself


class Check(NamedTuple):
    id: str
    status: Literal["ok", "note", "problem"]
    detail: str


async def doctor(arguments: Namespace) -> int:

    system = f"kajitori {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    checks = [
        Check("system", "ok", system),
        _search(),
        await _journal(),
        *await _mcp(),
        *(await _postgres_checks() if os.environ.get("KAJITORI_DB", "").strip() else ()),
        *(await _temporal_checks() if os.environ.get("TEMPORAL_ADDRESS", "").strip() else ()),
        await _sandbox(),
        *_model(arguments.model),
        *_network(),
        *_telemetry(),
    ]
    if arguments.json:
        show_json([check._asdict() for check in checks])
    else:
        show_table([(check.status, check.id, check.detail) for check in checks])
    return int(any(check.status == "problem" for check in checks))


def _search() -> Check:
    import sqlite3

    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("CREATE VIRTUAL TABLE probe USING fts5(text)")
    except sqlite3.Error:
        return Check(
            "search", "problem", "This Python's SQLite lacks FTS5, which --dir needs. Use another Python."
        )
    return Check("search", "ok", f"SQLite {sqlite3.sqlite_version} with FTS5")


async def _journal() -> Check:
    from kajitori.journal.journal import current_journal

    try:
        journal = current_journal()
        await journal.database.submit(lambda connection: None, "write")
        rows = await journal.newest(_RUNS_VERIFIED)
        if changed := [row.id for row in rows if await journal.first_tampered(row) is not None]:
            return Check(
                "journal", "problem", f"These runs are not as they were written: {', '.join(changed)}"
            )
    except KajitoriError as error:
        return Check("journal", "problem", str(error))
    if orphans := [row.id for row in rows if row.status == "running" and not await journal.is_owned(row.id)]:
        return Check(
            "journal", "note", f"These runs lost their process and can be resumed: {', '.join(orphans)}"
        )
    return Check("journal", "ok", f"{journal.database.address}, the newest {len(rows)} runs verified")


async def _mcp() -> list[Check]:
    from kajitori.mcp import first_use

    try:
        names = ", ".join(dict.fromkeys(server.name for server, _ in await first_use.waiting()))
    except KajitoriError:  # which the check of the journal reports
        return []
    advice = f"Tools of {names} are withheld. See why: kajitori mcp accept"
    return [Check("mcp", "note", advice)] if names else []


async def _sandbox() -> Check:
    """Checks the sandbox, whose lack is never a problem: only the shell needs it, and the shell can ask."""
    from kajitori.sandbox.jails import SandboxUnavailable, find_jail

    try:
        jail = await find_jail(None)
    except SandboxUnavailable as error:
        if os.environ.get("KAJITORI_CONFINED") == "1":
            return Check(
                "sandbox", "note", "None can start. KAJITORI_CONFINED=1, so commands run without one."
            )
        return Check("sandbox", "note", f"None can start, so each command needs approval: {error.cause}")
    return Check("sandbox", "ok", f"{jail.name} at {jail.program}")


def _model(spec: str | None) -> Iterator[Check]:
    from kajitori.models import resolve
    from kajitori.models.hosted import HostedModel
    from kajitori.models.providers import found_keys

    try:
        model = resolve(spec)
        if isinstance(model, HostedModel):
            price = "its price is known" if model.is_priced() else "its price is unknown"
            yield Check("model", "ok", f"{model.name} at {model.check()}; {price}")
        else:
            yield from _local(model.name.partition("?")[0])
    except KajitoriError as error:
        yield Check("model", "problem", str(error))
    for variable, example in found_keys():
        yield Check(variable, "note", f"is set, and is used only by a model such as {example}")


def _local(name: str) -> Iterator[Check]:
    from kajitori.models import local
    from kajitori.models.local.weights import NAMED

    path = name.removeprefix("local/")
    status = local.status(path)
    if status.devices:
        yield Check("runtime", "ok", f"xllamacpp {status.runtime} on {', '.join(status.devices)}")
    else:
        trouble = "does not start on this processor" if status.runtime else "is not installed"
        yield Check("runtime", "problem", f"xllamacpp {trouble}. Choose another model with --model.")
    if name != "local" and path not in NAMED:
        yield (
            Check("model", "ok", name)
            if os.path.isfile(path)
            else Check("model", "problem", f"No file {path}")
        )
    elif status.prepared:
        yield Check("model", "ok", f"{name}, {status.model}, at {status.path}")
    else:
        free = shutil.disk_usage(next(p for p in (paths.cache(), *paths.cache().parents) if p.exists())).free
        detail = f"{name} downloads {status.download_bytes / 1e9:.1f} GB on first use; {free / 1e9:.0f} GB are free"
        yield Check("model", "note" if free > status.download_bytes else "problem", detail)


def _network() -> Iterator[Check]:
    for variable in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):
        if os.environ.get(variable):  # its value may hold a password
            yield Check(
                "proxy", "note", f"{variable} is set, and is used for every address but this machine's"
            )
            break
    if (bundle := os.environ.get("SSL_CERT_FILE")) and not os.path.isfile(bundle):
        yield Check("certificates", "problem", f"SSL_CERT_FILE names {bundle}, which is not a file")


def _telemetry() -> Iterator[Check]:
    from kajitori.telemetry import logs, settings

    content = "with content" if settings.wants_content() else "without content"
    for signal in settings.SIGNALS:
        try:
            if url := settings.endpoint(signal):
                detail = f"sent to {settings.origin(url)}"
                yield Check(signal, "ok", f"{detail}, {content}" if signal == "traces" else detail)
        except KajitoriError as error:
            yield Check(signal, "problem", str(error))
    try:
        if where := logs.destination():
            yield Check("log", "ok", f"written to {'stderr' if where == 'json' else where}, {content}")
    except KajitoriError as error:
        yield Check("log", "problem", str(error))


async def _postgres_checks() -> list[Check]:
    """Checks PostgreSQL, unless the journal cannot be opened, which its own check reports."""
    from kajitori.journal.journal import current_journal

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


async def _temporal_checks() -> list[Check]:
    import asyncio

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
    """Returns the task queue, and how many workers have polled it lately."""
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
