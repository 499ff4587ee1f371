"""`kajitori doctor`: whether a run would work here. It calls no model and downloads nothing."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import sqlite3
from argparse import Namespace
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kajitori import __version__
from kajitori.cli.terminal import show_json, show_table
from kajitori.core import paths
from kajitori.core.errors import KajitoriError
from kajitori.journal.journal import current_journal
from kajitori.models import local, resolve
from kajitori.models.hosted import HostedModel
from kajitori.models.local.weights import NAMED
from kajitori.models.providers import found_keys
from kajitori.sandbox.jails import SandboxUnavailable, find_jail
from kajitori.telemetry import logs, settings

_RUNS_VERIFIED = 100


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
        *await _fleet(),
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
    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("CREATE VIRTUAL TABLE probe USING fts5(text)")
    except sqlite3.Error:
        return Check(
            "search", "problem", "This Python's SQLite lacks FTS5, which --dir needs. Use another Python."
        )
    return Check("search", "ok", f"SQLite {sqlite3.sqlite_version} with FTS5")


async def _journal() -> Check:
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
    return (
        [Check("mcp", "note", f"Tools of {names} are withheld. See why: kajitori mcp accept")]
        if names
        else []
    )


async def _fleet() -> list[Check]:
    from kajitori.cli import doctor_fleet

    return [
        *(await doctor_fleet.postgres() if os.environ.get("KAJITORI_DB", "").strip() else ()),
        *(await doctor_fleet.temporal() if os.environ.get("TEMPORAL_ADDRESS", "").strip() else ()),
    ]


async def _sandbox() -> Check:
    """Never a problem: only the shell needs it, and the shell can ask."""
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
    try:
        model = resolve(spec)
        if isinstance(model, HostedModel):
            price = "its price is known" if model.is_priced() else "its price is unknown"
            yield Check("model", "ok", f"{model.name} at {model.check()}; {price}")
        else:
            yield from _local(model.name)
    except KajitoriError as error:
        yield Check("model", "problem", str(error))
    for variable, example in found_keys():
        yield Check(variable, "note", f"is set, and is used only by a model such as {example}")


def _local(name: str) -> Iterator[Check]:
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
