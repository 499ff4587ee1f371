"""This module does long work on the database in slices so short that no run waits noticeably for its turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from kajitori.journal.database import Connection, Database, Mode

T = TypeVar("T")
LONG_WORK = "(long work)"


async def in_slices(
    database: Database,
    step: Callable[[Connection, T], T | None],
    start: T,
    mode: Mode,
    about: str | None = None,
) -> None:
    """Repeats `step`, which does a little and returns where to go on, or None at the end. It may be done twice."""
    if about is None:  # long writes take turns with each other, and with nothing else
        about = "" if mode == "read" else LONG_WORK

    def work(place: T, connection: Connection) -> T | None:
        deadline = time.monotonic() + database.slice_seconds
        while (further := step(connection, place)) is not None and time.monotonic() < deadline:
            place = further
        return further

    place: T | None = start
    while place is not None:
        began = time.monotonic()
        place = await database.submit(partial(work, place), mode, about=about)
        if mode != "read":
            await database.give_way(began)


async def each_in_slices(
    database: Database,
    items: Sequence[T],
    step: Callable[[Connection, T, int], int | None],
    start: int,
    mode: Mode = "write",
    about: str | None = None,
) -> None:
    """Does `in_slices` for one item after another."""

    def step_on(connection: Connection, place: tuple[int, int]) -> tuple[int, int] | None:
        at, within = place
        if (further := step(connection, items[at], within)) is not None:
            return at, further
        return (at + 1, start) if at + 1 < len(items) else None

    if items:
        await in_slices(database, step_on, (0, start), mode, about)


async def for_each(
    database: Database,
    items: Sequence[T],
    work: Callable[[Connection, T], bool | None],
    mode: Mode = "write",
    about: str | None = None,
) -> None:
    """Repeats `work` on each item for as long as it says that there is more."""
    await each_in_slices(database, items, lambda db, item, _: 0 if work(db, item) else None, 0, mode, about)
