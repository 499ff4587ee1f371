"""This module stores notes. Each update is a version, and each row has the run and label of its text.

An update that moves what others wrote goes on in further rows, under their runs and labels. So deleting a run's rows
takes its text away wherever it has been moved to.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from pydantic_core import from_json

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label, joined
from kajitori.core.secrets import mask_data
from kajitori.core.text import dump
from kajitori.core.threads import in_thread
from kajitori.journal import folds
from kajitori.journal.database import Connection
from kajitori.journal.folds import SavedFold
from kajitori.journal.journal import current_journal
from kajitori.memory.working import tree
from kajitori.memory.working.changes import Change, Draft, as_data, as_text, exactly, rebased, sections
from kajitori.memory.working.diffing import Diff
from kajitori.memory.working.tree import Node, Operation, Source

MAX_NOTE_BYTES = 1_000_000
MAX_CHANGES = 5_000
DEFAULT_NAME = "memory"
_A_PERSON = Source(None, Label("user"))
_TURNS: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
_OF_A_NOTE = "FROM memory_updates WHERE (user, name, thread) = (?, ?, ?)"
_CONTINUES = "continues"  # beside the label of a row that is of the same version as the row before it


class Key(NamedTuple):
    user: str
    name: str = DEFAULT_NAME
    thread: str = ""

    @property
    def of_fold(self) -> folds.Key:
        return self.user, self.thread, f"note {self.name}"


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
    """A note is what a working memory holds, with the updates that made it."""

    NOT_IN_STEP_KEYS: ClassVar = ("sources",)
    name: str
    thread: str | None
    data: dict[str, Any]
    updates: list[Update] = field(repr=False)
    sources: list[Source] = field(default_factory=list, repr=False)
    """Who wrote what is in the note now."""

    @property
    def version(self) -> int:
        return len(self.updates)

    @property
    def text(self) -> str:
        return "\n".join(markdown(path, fields) for path, fields in sections(self.data))

    @property
    def label(self) -> Label:
        return Contents(self.data, self.sources).label


class Contents(NamedTuple):
    """This is what a note holds now, and who wrote it."""

    data: dict[str, Any]
    sources: list[Source]

    @classmethod
    def of(cls, root: Node) -> Contents:
        return cls(root.plain(), list(dict.fromkeys(root.sources())))

    @property
    def label(self) -> Label:
        return joined([source.label for source in self.sources], "memory")


class Saved(NamedTuple):
    before: Contents
    differs: bool
    replaced: list[Any]
    """The values that others have taken the place of."""


def markdown(path: Sequence[str], fields: dict[str, Any]) -> str:
    heading = [f"## {' / '.join(map(as_text, path))}"] if path else []
    return "\n".join([*heading, *(f"- {as_text(name)}: {as_text(value)}" for name, value in fields.items())])


async def read(key: Key, version: int | None = None) -> Note:
    """Returns the note with its history, which takes reading every update."""
    rows = await current_journal().database.submit(lambda db: _rows(db, key, 0))
    root = Node(children={})
    updates = await in_thread(_fold, root, rows, version)
    if version is not None and not 0 <= version <= len(updates):
        raise UsageError(f"The note {key.name} has versions 0 to {len(updates)}, and no version {version}.")
    data, sources = Contents.of(root)
    return Note(key.name, key.thread or None, data, updates[:version], sources)


async def contents(key: Key) -> Contents:
    """Returns the note as it is now, at a cost that does not grow with its history."""
    return await in_thread(Contents.of, (await _latest(key)).root)


async def keys_of(user: str) -> list[Key]:
    query = "SELECT DISTINCT user, name, thread FROM memory_updates WHERE user = ?"
    rows = await current_journal().database.submit(lambda db: db.execute(query, (user,)).fetchall())
    return sorted((Key(*row) for row in rows), key=lambda key: (key.thread, key.name))


async def write(
    key: Key,
    changes: Sequence[Change],
    label: Label,
    *,
    run: str | None = None,
    step: str | None = None,
    check: Callable[[Any, Any], None] | None = None,
) -> Saved:
    """Merges changes into the note. The same `step` again changes nothing. `check` gets the data before and after."""

    def edit(diff: Diff, data: dict[str, Any]) -> list[Any]:
        draft = Draft(data)
        for change in changes:
            draft.apply(change)
        if check:
            check(data, draft.data)
        diff.change_to(draft.data)
        # A run that only says again what is there is a witness of its own, and outlasts the first.
        if run and not diff.operations and all(change.how == "set" for change in changes):
            diff.repeat(draft.repeated)
        return draft.replaced

    return await _save(key, edit, Source(run, label), step)


async def replace(key: Key, data: dict[str, Any], base: dict[str, Any] | None = None) -> None:
    """Makes the note `data`, as a person. `base` is what they began from: what has changed since stays changed."""
    data = as_data(data)
    await _save(key, lambda diff, now: diff.change_to(rebased(now if base is None else base, data, now)))


async def trust(key: Key) -> None:
    """Records that a person vouches for all that is in the note. Each part still goes with the run that wrote it."""
    await _save(key, lambda diff, _: diff.vouch())


async def _save(
    key: Key,
    edit: Callable[[Diff, dict[str, Any]], list[Any] | None],
    editor: Source = _A_PERSON,
    step: str | None = None,
) -> Saved:
    def prepare(root: Node, is_repeat: bool) -> tuple[Saved, list[tuple[Any, ...]]]:
        before = Contents.of(root)
        if is_repeat:
            return Saved(before, True, []), []
        diff = Diff(root, editor)
        replaced = edit(diff, before.data)
        if sum(source is editor for source, _ in diff.operations) > MAX_CHANGES:
            raise UsageError(f"One update may change {MAX_CHANGES:,} fields at most.")
        tree.apply(root, diff.operations)
        after = root.plain()
        if len(dump(after)) > max(MAX_NOTE_BYTES, len(dump(before.data))):
            raise UsageError(
                f"The note is full, at {MAX_NOTE_BYTES // 10**6} MB. Clear what is no longer needed."
            )
        saved = Saved(before, exactly(after) != exactly(before.data), replaced or [])
        return saved, [(*key, *row) for row in _encoded(diff.operations, editor, step)]

    def insert(db: Connection) -> bool:
        is_stale = latest.saved.n and folds.read(db, key.of_fold).token != latest.saved.token
        numbers = db.execute(f"SELECT n {_OF_A_NOTE} AND n > ? ORDER BY n", (*key, latest.saved.n))
        if is_stale or [n for (n,) in numbers] != latest.numbers:
            return False  # another has saved, or a run has been deleted
        db.executemany(
            "INSERT INTO memory_updates (user, name, thread, run, step, time, label, changes) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            new,
        )
        return True

    # Only another process or thread can then make it start again.
    async with _TURNS.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
        while True:
            latest = await _latest(key, step)
            saved, new = await in_thread(prepare, latest.root, latest.has_step)
            if not new or await current_journal().database.submit(
                insert, "fsync", about=f"notes of {key.user}"
            ):
                return saved


class _Latest(NamedTuple):
    root: Node
    saved: SavedFold
    numbers: list[int]
    """These are the rows that came after the saved fold."""
    has_step: bool


async def _latest(key: Key, step: str | None = None) -> _Latest:
    """Folds the updates that have come since the note's tree was saved, and saves it again if they are many."""

    def load(db: Connection) -> tuple[SavedFold, list[tuple[Any, ...]], bool]:
        saved = folds.read(db, key.of_fold)
        rows = _rows(db, key, saved.n)
        has_step = step and db.execute("SELECT 1 FROM memory_updates WHERE step = ?", (step,)).fetchone()
        return saved, rows, bool(has_step)

    database = current_journal().database
    saved, rows, has_step = await database.submit(load)
    try:
        root = await in_thread(_restored, saved.state) if saved.state else Node(children={})
    except folds.DAMAGED:
        saved, root = SavedFold(saved.token), Node(children={})
        rows = await database.submit(lambda db: _rows(db, key, 0))
    if rows:
        await in_thread(_fold, root, rows)
    if len(rows) >= folds.SAVE_AFTER and saved.token:
        state = await in_thread(lambda: dump(tree.to_data(root)))
        await folds.save(database, key.of_fold, SavedFold(saved.token, rows[-1][0], 0, state))
    elif len(rows) >= folds.SAVE_AFTER:
        await folds.reserve(database, key.of_fold, "memory_updates", rows[-1][0])
    return _Latest(root, saved, [row[0] for row in rows], has_step)


def _restored(state: bytes) -> Node:
    return tree.from_data(from_json(state))


def _rows(db: Connection, key: Key, after: int) -> list[tuple[Any, ...]]:
    query = f"SELECT n, time, run, label, changes {_OF_A_NOTE} AND n > ? ORDER BY n"
    return list(db.execute(query, (*key, after)).fetchall())


def _encoded(
    operations: Sequence[tuple[Source, Operation]], editor: Source, step: str | None
) -> Iterator[tuple[Any, ...]]:
    groups = [(by, [each for _, each in group]) for by, group in groupby(operations, itemgetter(0))]
    if groups and groups[0][0] != editor:
        groups.insert(0, (editor, []))
    now = time.time()
    for at, (by, group) in enumerate(groups):
        label = by.label.to_data() | ({_CONTINUES: True} if at else {})
        changes = mask_data({"": [*map(list, group)]})[""]
        yield by.run, None if at else step, now, dump(label).decode(), dump(changes).decode()


def _fold(root: Node, rows: Sequence[tuple[Any, ...]], version: int | None = None) -> list[Update]:
    """Applies the rows to the tree, up to a `version`, and returns all the updates that they hold."""
    updates: list[Update] = []
    operations: list[list[tuple[Source, Operation]]] = []
    for _, when, run, encoded_label, encoded in rows:
        moment, stored = datetime.fromtimestamp(when, UTC), from_json(encoded_label)
        source = Source(run, Label.from_data(stored, moment))
        if not (updates and stored.get(_CONTINUES)):
            updates.append(Update(len(updates) + 1, moment, run, source.label, []))
            operations.append([])
        is_own = (run, source.label) == (updates[-1].run, updates[-1].label)
        for operation in map(Operation._make, from_json(encoded)):
            operations[-1].append((source, operation))
            updates[-1].changes.extend(operation.shown(is_own))
    for each in operations[:version]:
        tree.apply(root, each)
    return updates
