"""Tells code which run it is part of."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from kajitori.agent.runner import enclosing
from kajitori.core.errors import UsageError
from kajitori.core.model import Profile
from kajitori.models import resolve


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
    if (runner := enclosing()) is None:
        raise UsageError("current_run() works inside a run: call it from a @workflow, a tool or a hook.")
    return CurrentRun(
        runner.log.run_id,
        runner.user,
        runner.thread,
        datetime.fromtimestamp(runner.state.created.time, UTC),
        runner.profile if runner.models or runner.is_replay else resolve(None).profile,
    )
