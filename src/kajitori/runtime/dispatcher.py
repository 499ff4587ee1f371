"""A dispatcher decides where a run executes: in the caller's process, or on the workers of a fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from kajitori.core.events import FINAL
from kajitori.journal.following import Heard
from kajitori.journal.journal import Journal
from kajitori.journal.outbox import Route
from kajitori.journal.rows import RunRow
from kajitori.runtime.attempt import Attempt
from kajitori.runtime.program import Program, ResumeOptions, RunInput, RunOptions
from kajitori.runtime.run import Run

Decide = Callable[[], Awaitable[object]]


class Dispatcher(Protocol):
    def route(self, journal: Journal, program: Program[Any], options: ResumeOptions) -> Route | None:
        """Returns the queue for a run, or None if it executes in this process."""

    async def resume(
        self, journal: Journal, program: Program[Any], row: RunRow, options: ResumeOptions, decide: Decide
    ) -> Heard | None:
        """Calls `decide`, at a moment when no worker would act on the decision alone.

        It returns where the news begins if workers go on with the run, and None if the caller is to.
        """

    async def run_child(
        self, parent: Attempt, program: Program[Any], run_id: str, given: RunInput, options: RunOptions
    ) -> Run[Any] | None:
        """Returns a sub-agent's run once it rests on another worker, or None if its parent is to execute it."""

    async def is_abandoned(self, journal: Journal, row: RunRow) -> bool:
        """Says whether a run that is started again under its id has lost its process, and is to be resumed."""

    async def notify(self, journal: Journal, run_id: str) -> None:
        """Tells the workers at once what the journal has been asked for a run."""

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Marks a stretch in which the calling run only waits for another."""


class LocalDispatcher:
    """This dispatcher executes every run in the process that starts or resumes it."""

    def route(self, journal: Journal, program: Program[Any], options: ResumeOptions) -> Route | None:
        return None

    async def resume(
        self, journal: Journal, program: Program[Any], row: RunRow, options: ResumeOptions, decide: Decide
    ) -> Heard | None:
        if row.status in FINAL or not await journal.in_fleet(row.id):
            await decide()
            return None
        async with journal.held_back(row.id, must=True):
            await decide()  # first, so that one that is refused leaves the run where it was
            await journal.withdraw(row.id)
        return None

    async def run_child(
        self, parent: Attempt, program: Program[Any], run_id: str, given: RunInput, options: RunOptions
    ) -> Run[Any] | None:
        return None

    async def is_abandoned(self, journal: Journal, row: RunRow) -> bool:
        if row.status not in FINAL and not await journal.in_fleet(row.id):
            await journal.outwait_dead_owner(row.id)
            row = await journal.row(row.id)
        return row.status in ("queued", "running") and not await journal.is_owned(row.id)

    async def notify(self, journal: Journal, run_id: str) -> None:
        """Does nothing: if the run is in a fleet, its workers find the request in the outbox."""

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
