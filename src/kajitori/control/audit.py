"""This module reads from the journal who did what, why it was allowed and on which data, and seals each line."""

from __future__ import annotations

import hmac
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Event
from kajitori.core.labels import kind_of
from kajitori.journal import tombstones
from kajitori.journal.journal import Journal
from kajitori.journal.rows import RunRow, user_tag

if TYPE_CHECKING:
    from kajitori.events import LabelJson

Entry = dict[str, Any]
KINDS = (
    *("run.created", "gate.decided", "pause.decided", "tool.started", "tool.finished"),
    *("step.started", "step.finished", "step.failed"),
)
"""These are the events that say what was done and who allowed it."""

_LATEST_SOURCES = 20
_IMPERSONAL = ("name", "parent", "pause", "effect", "effect_asked", "then", "is_error")
_KEPT = ("time", "seq", "action", "effect", "verdict", "pause", "decisions", "outcome")


@dataclass(frozen=True, slots=True)
class AuditLog:
    entries: list[Entry]
    """They are oldest first. Each is sealed to those before it, and says how many there are."""
    tampering: list[str]
    """This says what in the journal is not as it was written."""


async def audit(
    journal: Journal, *, run_id: str | None = None, user: str | None = None, since: datetime | None = None
) -> AuditLog:
    if run_id:
        rows = await journal.reach(
            [await journal.row(run_id, deleted=True)], "parent = ?", through_tombstones=True
        )
    else:
        rows = await journal.all_rows()
    tag = None if user is None else user_tag(await journal.key(), user)
    tampering: list[str] = []
    entries: list[Entry] = []
    # A deleted run leaves its row, so a gap is a run that was removed behind the journal's back.
    if not run_id and rows and (missing := rows[-1].n - len(rows)):
        tampering.append(f"{missing} of the journal's runs have been removed from it.")
    for row in rows:
        if (seq := await journal.first_tampered(row)) is not None:
            tampering.append(f"Event {seq} of run {row.id} is not as it was written.")
        elif row.erased:
            remains = await journal.database.submit(partial(tombstones.remains_of, row=row))
            if user is None or (remains and remains.owner == tag):
                entries += _of_deleted(row, remains, user)
        else:
            events = await journal.events(row.id)
            entries += [entry for entry in _entries(row, events) if user in (None, entry["user"])]
    entries = [entry for entry in entries if not since or datetime.fromisoformat(entry["time"]) >= since]
    entries.sort(key=lambda entry: entry["time"])
    return AuditLog(list(_sealed(entries, await journal.key())), tampering)


def impersonal(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of an event's data that `to_keep` needs, with nothing that a user, model or tool said."""
    kept = {"user": None, "arguments": None, **{name: data[name] for name in _IMPERSONAL if name in data}}
    if "decision" in data:
        kept["decision"] = {name: data["decision"].get(name) for name in ("choice", "by", "at")}
    return kept


def to_keep(row: RunRow, events: Sequence[Event]) -> list[Entry]:
    """Returns the entries that outlast a run: all but the reads that nobody was asked about."""
    if changed := next((event for event in events if event.kind == "notice"), None):  # a changed event
        events = [event for event in events if event.seq < changed.seq]
    kept: list[Entry] = [
        {name: entry[name] for name in _KEPT}
        for entry in [*_entries(row, events)]  # each is whole only at the end
        if entry["verdict"] != "allow" or entry["effect"] != "read"
    ]
    if changed:
        kept.append(
            {"time": _moment(changed.time), "seq": changed.seq, "outcome": "the event had been changed"}
        )
    return kept


def first_changed(lines: Iterable[str], key: bytes) -> int | None:
    """Returns the number of the first line of a saved log that was changed, moved, added or removed."""
    seal, number, total = "", 0, 1
    for number, line in enumerate((line for line in lines if line.strip()), 1):
        try:
            entry = json.loads(line, object_pairs_hook=_without_repeats)
            claimed, total = entry.pop("seal"), entry["of"]
            if not hmac.compare_digest(claimed, seal := _seal(entry, seal, key)):
                return number
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return number
    return None if number == total else number + 1


def _of_deleted(row: RunRow, remains: tombstones.Remains | None, user: str | None) -> Iterator[Entry]:
    """Yields the entries of deleted runs, whose `user` is known only to whoever names them."""
    yield {"time": _moment(row.created), "run": row.id, "outcome": "the run was deleted"}
    if remains:
        who = {"run": row.id, "parent": row.parent, "agent": remains.agent, "user": user}
        erased: Entry = {"arguments": None, "destination": None, "why": None, "data": [], "erased": True}
        yield from ({"time": entry["time"], **who, **erased, **entry} for entry in remains.entries)


def _entries(row: RunRow, events: Sequence[Event]) -> Iterator[Entry]:
    latest: dict[str, Entry] = {}  # by step
    kinds: dict[tuple[str, ...], LabelJson] = {}
    sources: dict[tuple[str, ...], LabelJson] = {}
    for event in events:
        kind, data, entry = event.kind, event.data, latest.get(event.step)
        if event.kind == "run.created":
            created = event.data
        is_asked_again = entry is not None and "pause" in data and entry.get("pause") == data["pause"]
        is_own_effect = (
            kind == "step.started" and "effect" in data and not (entry and entry["verdict"] == "ask")
        )
        is_hold = kind == "pause.decided" and not event.step
        if event.run_id == row.id and (
            (kind == "gate.decided" and not is_asked_again) or is_own_effect or is_hold
        ):
            labels = [*kinds.values(), *list(sources.values())[-_LATEST_SOURCES:]]
            entry = latest[event.step] = {
                "time": _moment(event.time),
                "run": row.id,
                "seq": event.seq,
                "parent": created.get("parent"),
                "agent": created["name"],
                "user": created["user"],
                "action": "go on after a hold" if is_hold else data.get("name"),
                "arguments": data.get("arguments"),
                "effect": data.get("effect_asked"),
                "destination": data.get("destination"),
                "verdict": "ask" if is_hold else data.get("then", "allow"),
                "why": "a monitor paused the run" if is_hold else data.get("reason", "own code"),
                "pause": data.get("pause"),
                "decisions": [],
                "data": [label for index, label in enumerate(labels) if label not in labels[:index]],
                "outcome": "not run",
            }
            yield entry
        if entry is not None:
            _follow(entry, event)
        for label in data.get("labels", ()):
            kinds.setdefault(kind_of(label), label)
            sources.setdefault((label["source"], *kind_of(label)), label)


def _follow(entry: Entry, event: Event) -> None:
    if event.kind == "pause.decided":
        said = {
            name: event.data["decision"].get(name) for name in ("choice", "by", "at", "note", "arguments")
        }
        entry["decisions"].append({name: value for name, value in said.items() if value})
        if not event.step:
            entry["outcome"] = "done" if said["choice"] == "approve" else "not run"
    elif event.kind in ("tool.started", "step.started"):
        data, effect = event.data, event.data.get("effect", "read")
        entry.update(action=data["name"], arguments=data["arguments"], effect=effect, outcome="unknown")
    elif event.kind in ("tool.finished", "step.finished", "step.failed"):
        entry["action"] = entry["action"] or event.data.get("name")
        if entry["outcome"] == "unknown":
            entry["outcome"] = (
                "failed" if event.kind == "step.failed" or event.data.get("is_error") else "done"
            )


def _sealed(entries: Sequence[Entry], key: bytes) -> Iterator[Entry]:
    seal = ""
    for number, entry in enumerate(entries, 1):
        counted = {"n": number, "of": len(entries), **entry}
        yield {**counted, "seal": (seal := _seal(counted, seal, key))}


def _seal(entry: Entry, previous: str, key: bytes) -> str:
    content = previous + json.dumps(entry, sort_keys=True)
    return blake2b(content.encode(), digest_size=16, key=key, person=b"audit-log").hexdigest()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, since a reader that takes the first of two would see what was never sealed."""
    if len(entry := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return entry


def _moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")
