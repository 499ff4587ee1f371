"""This module exports a run as JSON Lines, with every run that it refers to, and imports such a file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from pydantic_core import from_json

from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.events import Event, EventKind, creation, new_event
from kajitori.core.secrets import disowned
from kajitori.core.text import decode, dump
from kajitori.journal import folds, rows
from kajitori.journal.database import Connection
from kajitori.journal.journal import Journal
from kajitori.journal.rows import RunRow

FORMAT = "kajitori-runs"
VERSION = 1
MAX_BYTES = 1_000_000_000
_LAST_TIME = 2**35  # about the year 3000
RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")


@dataclass(slots=True)
class _Incoming:
    id: str
    gap: list[Any] | None = None  # of a deleted turn: where the thread goes on before it
    events: list[Event] = field(default_factory=list)


async def export_runs(journal: Journal, run_id: str) -> bytes:
    def lines(connection: Connection) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for row in _closure(connection, rows.require(connection, run_id)):
            if row.erased:
                found.append({"run": row.id, "deleted": [row.previous, row.previous_seq]})
                continue
            found += [
                {"run": row.id, "seq": e.seq, "kind": e.kind, "step": e.step, "time": e.time, "data": e.data}
                for e in rows.own_events(connection, row)
            ]
        return found

    body = await journal.database.submit(lines, "snapshot")
    header = {"format": FORMAT, "version": VERSION, "run": run_id, "lines": len(body)}
    return b"".join(dump(line) + b"\n" for line in (header, *body))


def _closure(connection: Connection, start: RunRow) -> list[RunRow]:
    found, waiting = {start.id: start}, [start]
    while waiting:
        row = waiting.pop()
        linked = rows.select(
            connection, "id IN (?, ?, ?) OR parent = ?", row.base, row.previous, row.parent, row.id
        )
        waiting += [other for other in linked if other.id not in found]
        found.update({other.id: other for other in linked})
    return sorted(found.values(), key=lambda row: row.n)


async def import_runs(journal: Journal, content: bytes, check: Callable[[list[Event]], None]) -> str:
    """Imports all of the file or none, and returns the run's id. `check` raises if a run's events make no sense."""
    run_id, incoming = parse_export(content)

    def insert(connection: Connection) -> None:
        for run in incoming:
            if (existing := rows.lookup(connection, run.id)) is None:
                _insert(connection, journal.database.key, run, check)
            elif existing.erased and run.events:
                # The tombstone stays, as the record that a deletion took place, and gives up its id.
                query = "UPDATE runs SET id = id || ' ' || n, parent = NULL WHERE n = ?"
                connection.execute(query, (existing.n,))
                _insert(connection, journal.database.key, run, check)
            elif run.events and _as_imported(connection, existing)[: len(run.events)] != run.events:
                raise UsageError(
                    f"This journal already has a different run {run.id}. Nothing was imported. "
                    "Delete that run, or import into another journal."
                )

    await journal.database.submit(insert, "fsync")
    return run_id


def _as_imported(connection: Connection, row: RunRow) -> list[Event]:
    return [replace(event, data=disowned(event.data)) for event in rows.own_events(connection, row)]


def _insert(connection: Connection, key: bytes, run: _Incoming, check: Callable[[list[Event]], None]) -> None:
    if run.gap is not None:
        connection.execute(
            "INSERT INTO runs (id, previous, previous_seq, status, created, imported, erased) "
            "VALUES (?, ?, ?, 'cancelled', 0, true, true)",
            (run.id, *run.gap),
        )
        return
    try:
        created = creation(run.events)
        base, seq = created.get("fork", (None, 0))
        inherited = rows.inherited(connection, base, seq)
        events = [*inherited, *run.events]
        if run.events[0].kind != "run.created" or [e.seq for e in events] != list(range(1, len(events) + 1)):
            raise ValueError("its events are not complete and in order")
        if not all(
            isinstance(created.get(name), str | None) for name in ("name", "user", "thread", "parent")
        ):
            raise ValueError("its names are not text")
        check(events)
        n = rows.insert_run(connection, run.events[0], imported=True)
        folds.drop(connection, created["user"], created.get("thread"))  # it may fill a gap in its thread
        rows.insert_events(connection, key, n, b"", [(event, dump(event.data)) for event in run.events])
    except (KajitoriError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"Run {run.id} in the file is damaged ({error!r}). Nothing was imported.") from None


def parse_export(content: bytes) -> tuple[str, list[_Incoming]]:
    if len(content) > MAX_BYTES:
        raise UsageError(f"An export may be {MAX_BYTES // 10**9} GB at most.")
    try:
        # Only LF ends a line: a JSON string may hold U+2028.
        lines = [(n, line) for n, line in enumerate(decode(content).split("\n"), 1) if line.strip()]
        header = from_json(lines[0][1])
        if header["format"] != FORMAT:
            raise ValueError
        version, run_id, count = int(header["version"]), str(header["run"]), int(header["lines"])
    except (ValueError, LookupError, TypeError, OverflowError):
        raise UsageError(
            "That is not a file from `kajitori runs export`: its first line is no header."
        ) from None
    if version > VERSION:
        raise UsageError(f"The export has format {version}, and this kajitori reads {VERSION}. Upgrade it.")
    runs: dict[str, _Incoming] = {}
    for number, line in itertools.islice(lines, 1, None):
        try:
            _read_line(from_json(line), runs)
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise UsageError(
                f"Line {number} of the export is damaged ({error!r}). Nothing was imported."
            ) from None
    if count != len(lines) - 1 or run_id not in runs:
        raise UsageError(f"The export should have {count} events and has {len(lines) - 1}. Export it again.")
    return run_id, list(runs.values())


def _read_line(line: dict[str, Any], runs: dict[str, _Incoming]) -> None:
    if not RUN_ID.fullmatch(line["run"]):
        raise ValueError("bad run id")
    run = runs.setdefault(line["run"], _Incoming(line["run"]))
    if not 0 <= float(line.get("time", 0)) < _LAST_TIME:
        raise ValueError("bad time")
    if "deleted" in line:
        previous, seq = line["deleted"]
        run.gap = [previous and str(previous), seq and int(seq)]
    elif (
        line["kind"] in get_args(EventKind)
        and isinstance(line["data"], dict)
        and isinstance(line["step"], str)
    ):
        data = disowned(line["data"])  # or the file could name a variable of ours, and be given its value
        run.events.append(
            new_event(run.id, int(line["seq"]), line["kind"], line["step"], float(line["time"]), data)
        )
    else:
        raise ValueError("bad event")
