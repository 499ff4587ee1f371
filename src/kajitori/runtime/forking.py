"""This module plans a fork: where it branches, which later results it keeps, and which effects it would do again."""

from __future__ import annotations

import secrets
from typing import Any

from kajitori.core.errors import UsageError, WouldRepeat
from kajitori.core.events import Event
from kajitori.durable.keys import is_top_level, parent_of
from kajitori.durable.step_index import BEGINS, ENDS, StepIndex
from kajitori.journal.journal import Journal
from kajitori.runtime.opening import check_run_id
from kajitori.runtime.run import RunState, effects_of

_INHERITED = ("name", "user", "seed", "entry", "cwd", "options")
_KEPT_KINDS = {*BEGINS, *ENDS, "value", "note", "message"} - {"model.started", "model.finished"}


async def fork(
    journal: Journal,
    run_id: str,
    at: int | None,
    fork_id: str | None,
    overrides: dict[str, Any],
    repeat_effects: bool,
) -> str:
    """Makes a fork and returns its id. Whatever is refused is refused before that is recorded."""
    check_run_id(fork_id := fork_id or secrets.token_hex(6))
    row, history = await journal.row(run_id), await journal.events(run_id)
    if row.parent:
        raise UsageError(f"Run {run_id} is part of run {row.parent}. Fork that one.")
    recorded, origin = StepIndex(history), RunState(history)
    if at is None:
        at = _before_last_step(history, recorded)
    if not 1 <= at <= len(history):
        raise UsageError(f"Run {run_id} has events 1 to {len(history)}, so it cannot be forked at {at}.")
    if not RunState(history[:at]).started and (previous := origin.started.get("previous")):
        at = next(event.seq for event in history if event.data.get("previous") == previous)  # with its thread
    kept = _beside(history, recorded, at)
    if not repeat_effects:
        redone = [
            record
            for key, record in recorded.steps.items()
            if key not in kept and not _is_settled_by(record.started, record.ended, at)
        ]
        if effects := await effects_of(journal, recorded, redone):
            raise WouldRepeat(run_id, at, effects)
    data: Any = {key: origin.created.data.get(key) for key in _INHERITED}
    data |= {"fork": [history[at - 1].run_id, at], "overrides": overrides}
    if row.imported or origin.created.data.get("imported"):
        data["imported"] = True
    if repeat_effects:
        data["repeats"] = True
    if origin.created.data.get("deps"):
        data["deps"] = True
    copied: list[Any] = [
        (event.kind, event.step, {**event.data, "kept": True})
        for event in history[at:]
        if event.kind in _KEPT_KINDS and _is_within(event.step, kept)
    ]
    if (lease := await journal.create(fork_id, data, copied)) is None:
        raise UsageError(f"There is already a run {fork_id}.")
    lease.release()
    return fork_id


def _is_settled_by(started: Event | None, ended: Event | None, at: int) -> bool:
    """It had ended by then, or the fork finds its outcome unknown and so does not repeat it unasked."""
    if ended and ended.seq <= at:
        return True
    return started is not None and started.seq <= at and bool(started.data.get("once"))


def _beside(history: list[Event], recorded: StepIndex, at: int) -> set[str]:
    """Returns the finished steps that ran beside the one that is forked at, and so cannot have used its result."""
    later = [event for event in history[at:] if event.kind in BEGINS + ENDS]
    if not later or later[0].kind.startswith("model."):
        return set()
    target = later[0].step
    end = next((event.seq for event in later if event.step == target and event.kind in ENDS), len(history))
    beside = {
        key
        for key, record in recorded.steps.items()
        if record.ended and record.ended.seq > at and record.first.seq < end
        if not (
            _is_within(key, {target}) or _is_within(target, {key}) or record.first.kind == "model.started"
        )
    }
    return {key for key in recorded.steps if _is_within(key, beside)}


def _is_within(key: str, keys: set[str]) -> bool:
    while key and key not in keys:
        key = parent_of(key)
    return bool(key)


def _before_last_step(history: list[Event], recorded: StepIndex) -> int:
    kinds = ("model.started",) if "message" in history[0].data else ("step.started", "child.started")
    starts = [event.seq - 1 for event in history if event.kind in kinds and is_top_level(event.step)]
    effects = [record.ended or record.started for record in recorded.steps.values() if record.effects]
    return max([*starts, *(event.seq for event in effects if event)], default=len(history))
