"""Tells code which run it is part of."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from kajitori.core.errors import UsageError
from kajitori.core.model import Profile
from kajitori.models import resolve
from kajitori.runtime.attempt import enclosing


@dataclass(frozen=True, slots=True)
class CurrentRun:
    """Which run the calling code is part of, and whose it is."""

    id: str
    user: str
    thread: str | None
    created_at: datetime
    profile: Profile
    """Of the run's model, or of the default one for a workflow that was given none."""


def current_run() -> CurrentRun:
    """The run that the calling code is part of.

    A fork has another id, and a resumed run may have another model: to branch on those, make this a step.
    """
    if (attempt := enclosing()) is None:
        raise UsageError("current_run() works inside a run: call it from a @workflow, a tool or a hook.")
    return CurrentRun(
        attempt.log.run_id,
        attempt.user,
        attempt.thread,
        datetime.fromtimestamp(attempt.state.created.time, UTC),
        attempt.profile if attempt.models or attempt.is_replay else resolve(None).profile,
    )
