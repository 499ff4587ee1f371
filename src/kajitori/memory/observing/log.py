"""This module keeps a thread's observations in the journal's database, in the batches in which they were made."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from kajitori.core.labels import Label
from kajitori.core.text import estimate_tokens
from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal

Priority = Literal["high", "medium", "low"]
Kind = Literal["observer", "reflector"]


class Observation(BaseModel, frozen=True):
    """An observation is a dated line of a thread's log, and the messages that it comes from."""

    id: int
    date: str
    """The day on which it was said."""
    priority: Priority
    text: str
    messages: list[str]
    """What it was made from, each as `RUN/SEQ`: a run's id and the number of an event."""
    replaces: list[int]
    label: Label

    def __str__(self) -> str:
        replaces = f" (replaces {', '.join(f'#{each}' for each in self.replaces)})" if self.replaces else ""
        return f"#{self.id} {self.date} [{self.priority}] {self.text}{replaces}"


_STORED = TypeAdapter(list[Observation])


@dataclass(frozen=True, slots=True)
class Batch:
    n: int
    run: str
    kind: Kind
    upto: str
    observations: list[Observation] | None
    """None while its run is at work, and if that gave nothing that could be used."""


@dataclass(frozen=True, slots=True)
class Log:
    user: str
    thread: str
    batches: list[Batch]

    @property
    def active(self) -> list[Batch]:
        """Returns the latest reflection, and what was observed after it."""
        adopted = [batch for batch in self.batches if batch.observations]
        return adopted[
            max((at for at, batch in enumerate(adopted) if batch.kind == "reflector"), default=0) :
        ]

    @property
    def written(self) -> list[Observation]:
        return [each for batch in self.active for each in batch.observations or ()]

    @property
    def current(self) -> list[Observation]:
        """Returns the observations that no newer one has superseded."""
        superseded = {old for each in self.written for old in each.replaces}
        return [each for each in self.written if each.id not in superseded]

    @property
    def unadopted(self) -> list[Batch]:
        """Returns the tries since the last that succeeded."""
        last = self.active[-1].n if self.active else 0
        return [batch for batch in self.batches if batch.n > last]

    @property
    def tokens(self) -> int:
        return tokens_of(self.written)

    @property
    def _turn(self) -> str:
        return f"observations of {self.user} in {self.thread}"

    async def begin(self, kind: Kind, upto: str) -> str:
        """Returns the id for a run of the observer.

        It is recorded first, so that its text can always be found and erased.
        """
        values = (self.user, self.thread, run_id := secrets.token_hex(6), kind, upto)
        query = "INSERT INTO memory_batches (user, thread, run, kind, upto) VALUES (?, ?, ?, ?, ?)"
        await current_journal().database.submit(
            lambda db: db.execute(query, values).rowcount, "write", about=self._turn
        )
        return run_id

    async def adopt(self, run_id: str, observations: list[Observation]) -> bool:
        """Returns False if another process has added to the log since it was read, or the thread has been forgotten."""
        first = self.batches[0].n if self.batches else 0
        known = sum(1 for batch in self.batches if batch.observations)

        def update(db: Connection) -> bool:
            query = "SELECT count(observations) FROM memory_batches WHERE user = ? AND thread = ? AND n >= ?"
            if db.execute(query, (self.user, self.thread, first)).fetchone()[0] != known:
                return False
            values = (_STORED.dump_json(observations).decode(), run_id)
            return bool(
                db.execute("UPDATE memory_batches SET observations = ? WHERE run = ?", values).rowcount
            )

        return await current_journal().database.submit(update, "fsync", about=self._turn)


async def read(user: str, thread: str) -> Log:
    """Returns the batches from the latest reflection on, which stands for those before it."""
    batches = "FROM memory_batches WHERE user = ?1 AND thread = ?2"
    reflection = (
        f"SELECT n {batches} AND kind = 'reflector' AND observations IS NOT NULL ORDER BY n DESC LIMIT 1"
    )
    query = (
        f"SELECT n, run, kind, upto, observations {batches} AND n >= coalesce(({reflection}), 0) ORDER BY n"
    )
    rows = await current_journal().database.submit(lambda db: db.execute(query, (user, thread)).fetchall())
    found = [
        Batch(n, run, kind, upto, made and _STORED.validate_json(made)) for n, run, kind, upto, made in rows
    ]
    return Log(user, thread, found)


def tokens_of(observations: Sequence[Observation]) -> int:
    return sum(estimate_tokens(str(each)) + 1 for each in observations)
