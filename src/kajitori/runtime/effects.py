"""The effects that a run and its sub-agents have had, for whoever might otherwise have them done again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from kajitori.core.errors import RunNotFound
from kajitori.core.events import Event, PastEffect
from kajitori.core.text import dump, shorten
from kajitori.durable.step_index import StepIndex, StepRecord
from kajitori.journal.journal import Journal

_RESULT_CHARACTERS = 200


async def effects_of(
    journal: Journal,
    recorded: StepIndex,
    records: Iterable[StepRecord],
    known: Mapping[str, Sequence[Event]] = {},
) -> list[PastEffect]:
    """Of these steps, in order. `known` has the events of the sub-agents that have been read already."""
    found: list[PastEffect] = []
    for record in records:
        if not (record.is_effect and (started := record.started)):
            continue
        if started.kind == "child.started":
            run_id = started.data["run"]
            with contextlib.suppress(RunNotFound):  # its parent died before it was recorded
                below = StepIndex(known.get(run_id) or await journal.events(run_id))
                own = (each for each in below.steps.values() if each.first.run_id == run_id)
                found += await effects_of(journal, below, own, known)
        elif not _only_holds_others(recorded, record):
            found.append(_described(record, started))
    return found


def _only_holds_others(recorded: StepIndex, record: StepRecord) -> bool:
    assert record.started is not None
    return not record.started.data.get("once") and record.first.step in recorded.inside


def _described(record: StepRecord, started: Event) -> PastEffect:
    ended, result = record.ended, ""
    is_certain = ended is not None and ended.kind != "step.failed" and not ended.data.get("is_error")
    if ended and is_certain:
        value = ended.data.get("text", ended.data.get("result"))
        result = "" if value is None else value if isinstance(value, str) else dump(value).decode()
    return PastEffect(
        started.run_id,
        started.step,
        record.name,
        record.arguments,
        shorten(result, _RESULT_CHARACTERS),
        is_certain,
    )
