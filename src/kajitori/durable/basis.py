"""What a run had done when it asked a person. Their answer holds only while that is still so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from kajitori.core.events import Event
from kajitori.durable.scope import Scope
from kajitori.durable.step_index import StepRecord

QUESTION = "ask_person"
AGAIN = "~again"  # in the key of a question that is put a second time


def basis(scope: Scope) -> dict[str, Any]:
    """For the event that begins a step or asks about it: the recorded results that the code has passed over."""
    return {"skips": digest} if (digest := _digest(_skipped(scope, None))) else {}


def change_since(asked: Event, scope: Scope) -> str:
    """How the code has come to `scope` by another way than when it `asked`. Empty if by the same.

    A new step is harmless if it returns nothing, or if it comes ahead of all those that led to the question.
    """
    if scope.execution.is_looking_ahead:
        return ""
    skipped = list(_skipped(scope, asked.seq))
    has_skipped = _digest(skipped) != asked.data.get("skips", "")
    if any(above.newest > asked.seq for above in scope.ancestors()):
        path = reversed([scope, *scope.ancestors()])
        passed = [record for each in path if each.parent for record in each.parent.passed[: each.arrival]]
        oldest = next((place for place, record in enumerate(passed) if _end(record) < asked.seq), 0)
        for record in passed[0 if has_skipped else oldest :]:
            if _end(record) > asked.seq and _has_result(record):
                return f"{record.name} has been done anew"
    if not has_skipped:
        return ""
    return f"the code has stopped using {skipped[0].name}" if skipped else "the code before it has changed"


def is_question(record: StepRecord) -> bool:
    return record.name == QUESTION and record.first.kind.startswith("step.")


def _skipped(scope: Scope, before: int | None) -> Iterator[StepRecord]:
    steps = scope.execution.recorded.steps
    for above in scope.ancestors():
        for key, seq in above.order.items():
            if before is not None and seq > before:
                break
            if _has_result(steps[key]):
                yield steps[key]


def _digest(records: Iterable[StepRecord]) -> str:
    keys = "\n".join(record.first.step for record in records)
    return keys and blake2b(keys.encode(), digest_size=8).hexdigest()


def _end(record: StepRecord) -> int:
    return (record.ended or record.first).seq


def _has_result(record: StepRecord) -> bool:
    ended = record.ended
    return ended is None or ended.kind != "step.finished" or ended.data.get("result") is not None
