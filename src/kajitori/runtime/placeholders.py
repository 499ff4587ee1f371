"""A guarded workflow's code holds placeholders, and its steps, which do the real work, get the values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from kajitori.control.guards import placeholders
from kajitori.core.errors import StepFailed
from kajitori.durable.function_step import FunctionStep
from kajitori.durable.step_index import is_question
from kajitori.journal.vault import PLACEHOLDER, Vault
from kajitori.runtime.guarding import never_issued, placeholders_in

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards
    from kajitori.runtime.attempt import Attempt


class StepValues:
    def __init__(self, attempt: Attempt, guards: Sequence[Guards]) -> None:
        self._attempt, self._guards = attempt, guards
        self._issued: set[str] = set()
        self._planted: set[str] = set()
        self._read = 0

    async def __call__(self, step: FunctionStep, call: partial[Any]) -> tuple[partial[Any], dict[str, str]]:
        """Returns the call with real values, and those by placeholder.

        Raises `StepFailed` for an effect that lacks one.
        """
        is_effect, is_tool = step.effect != "read", step.label is not None
        if self._attempt.context or (
            placeholders.is_built_in(step.bound.func) and not (is_effect and is_tool)
        ):
            return call, {}
        given = placeholders.strings_in([call.args, call.keywords])
        held = placeholders.strings_in(step.held.values()) if step.held and is_effect else []
        if captured := self._placeholders(held):
            raise StepFailed(
                f"{step.name} was not run: it has captured {captured[0]}, which stands for a hidden value. "
                "Pass it as an argument of step(), and the step gets the value."
            )
        names = self._placeholders(given)
        marks = [
            text for text in (*given, *held) if any(text in each.redaction_marks for each in self._guards)
        ]
        known = await self._known({*names, *marks}) if names or marks else set()
        values = await Vault().values(self._attempt.user, known)
        lacking = [name for name in names if name not in values] + [mark for mark in marks if mark in known]
        if lacking and is_effect:
            raise StepFailed(
                f"{step.name} was not run: it would get {lacking[0]} in place of a value. That value was redacted "
                "or forgotten, did not come up in this run, or was named by a step's result."
            )
        args, keywords = placeholders.filled((call.args, call.keywords), values)
        return partial(call.func, *args, **keywords), values

    def _placeholders(self, texts: Sequence[str]) -> list[str]:
        return [name for name in placeholders_in(self._guards, "\n".join(texts)) if PLACEHOLDER.match(name)]

    async def _known(self, names: set[str]) -> set[str]:
        """No guard swaps a step's result, so a placeholder in one may be a stranger's way to ask for its value."""
        recorded, new = self._attempt.execution.recorded, self._attempt.log.events[self._read :]
        self._read += len(new)
        self._issued |= placeholders.issued_in(new)
        for event in new:
            is_plain = event.kind == "step.finished" and event.step not in recorded.inside
            if is_plain and not is_question(recorded.steps[event.step]):
                self._planted.update(self._placeholders(placeholders.strings_in(event.data)))
        missing = names - self._issued
        self._issued |= missing - await never_issued(list(missing), self._attempt.user, self._attempt)
        return (names & self._issued) - self._planted
