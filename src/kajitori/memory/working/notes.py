"""Notes in the journal's database. Each update is a version, and carries the label of the run that made it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label, joined
from kajitori.core.text import dump
from kajitori.core.threads import in_thread
from kajitori.journal.database import Connection
from kajitori.journal.store import Store
from kajitori.memory.working.changes import (
    MAX_VALUE_CHARACTERS,
    Change,
    Step,
    apply,
    as_text,
    lookup,
    same,
    sections,
)

MAX_NOTE_BYTES = 1_000_000
MAX_CHANGES = 5_000
DEFAULT_NAME = "memory"


class Key(NamedTuple):
    user: str
    name: str = DEFAULT_NAME
    thread: str = ""


@dataclass(frozen=True, slots=True)
class Update:
    version: int
    time: datetime
    run: str | None
    """None for a person's edit."""
    label: Label
    changes: list[Change]


@dataclass(frozen=True, slots=True)
class Note:
    """A working-memory note, and the updates that made it."""

    name: str
    thread: str | None
    data: dict[str, Any]
    updates: list[Update] = field(repr=False)

    @property
    def version(self) -> int:
        return len(self.updates)

    @property
    def text(self) -> str:
        return "\n".join(markdown(path, fields) for path, fields in sections(self.data))

    @property
    def label(self) -> Label:
        return joined([update.label for update in self.behind()], "memory")

    def behind(self) -> list[Update]:
        """The updates that still show in the note."""
        names: dict[tuple[str, ...], tuple[Sequence[Step], Update]] = {}  # the name of an entry is text too
        fields: dict[
            tuple[str, ...], tuple[Sequence[Step], dict[str, Update]]
        ] = {}  # by each of their values
        for update in self.updates:
            for how, path, value in update.changes:
                place, said = tuple(map(same, path)), same(value)
                held = fields.get(place, (path, {}))[1]
                if how == "clear" and value is None:
                    names = {at: made for at, made in names.items() if at[: len(place)] != place}
                    fields = {at: made for at, made in fields.items() if at[: len(place)] != place}
                elif how == "clear":
                    held.pop(said, None)
                else:
                    # A run that only says again what is there changes no label. A person who does vouches for it.
                    writer = held.get(said, update) if update.run else update
                    fields[place] = (path, {**(held if how == "add" else {}), said: writer})
                    for size in range(2, len(path)):
                        names.setdefault(place[:size], (path[:size], update))
        written = [
            *names.values(),
            *((path, update) for path, held in fields.values() for update in held.values()),
        ]
        return [update for path, update in written if lookup(self.data, path) is not None]


def markdown(path: Sequence[str], fields: dict[str, Any]) -> str:
    heading = [f"## {' / '.join(map(as_text, path))}"] if path else []
    return "\n".join([*heading, *(f"- {as_text(name)}: {as_text(value)}" for name, value in fields.items())])


async def read(key: Key, version: int | None = None) -> Note:
    query = "SELECT time, run, label, changes FROM memory_updates WHERE (user, name, thread) = (?, ?, ?) ORDER BY n"
    rows = await Store().database.submit(lambda db: db.execute(query, key).fetchall())
    if version is not None and not 0 <= version <= len(rows):
        raise UsageError(f"The note {key.name} has versions 0 to {len(rows)}, and no version {version}.")
    return await in_thread(_folded, key, rows[:version])


async def keys_of(user: str) -> list[Key]:
    query = "SELECT DISTINCT user, name, thread FROM memory_updates WHERE user = ?"
    rows = await Store().database.submit(lambda db: db.execute(query, (user,)).fetchall())
    return sorted((Key(*row) for row in rows), key=lambda key: (key.thread, key.name))


async def write(
    key: Key, changes: Sequence[Change], label: Label, *, run: str | None = None, step: str | None = None
) -> tuple[Note, bool]:
    """The note as it was before, and whether it differs now. The same `step` again changes nothing."""
    if len(changes) > MAX_CHANGES:
        raise UsageError(f"One update may change {MAX_CHANGES:,} fields at most.")
    if any(
        len(as_text(part)) > MAX_VALUE_CHARACTERS
        for change in changes
        for part in (*change.path, change.value)
    ):
        raise UsageError(
            f"A value in memory may have {MAX_VALUE_CHARACTERS:,} characters at most. Shorten it."
        )
    before, encoded = await read(key), dump([list(change) for change in changes]).decode()
    after = from_json(dump(before.data))
    for change in from_json(encoded):
        apply(after, Change(*change))
    if len(dump(after)) > max(MAX_NOTE_BYTES, len(dump(before.data))):
        raise UsageError(
            f"The note is full, at {MAX_NOTE_BYTES // 10**6} MB. Clear what is no longer needed."
        )

    def insert(db: Connection) -> None:
        values = (
            key.user,
            key.thread,
            key.name,
            run,
            step,
            time.time(),
            dump(label.to_data()).decode(),
            encoded,
        )
        db.execute(
            "INSERT INTO memory_updates (user, thread, name, run, step, time, label, changes) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            values,
        )

    if changes:  # even if they only repeat what is there, which may yet go with the run that first said it
        # In turn, so that no update comes to light before one that already has its version.
        await Store().database.submit(insert, "fsync", about=f"notes of {key.user}")
    return before, after != before.data


def _folded(key: Key, rows: Sequence[tuple[Any, ...]]) -> Note:
    data: dict[str, Any] = {}
    updates = []
    for version, (when, run, label, encoded) in enumerate(rows, 1):
        moment, changes = (
            datetime.fromtimestamp(when, UTC),
            [Change(*change) for change in from_json(encoded)],
        )
        updates.append(Update(version, moment, run, Label.from_data(from_json(label), moment), changes))
        for change in from_json(encoded):  # a copy, since later changes alter what it puts in
            apply(data, Change(*change))
    return Note(key.name, key.thread or None, data, updates)
