"""Keeps changed code from repeating a recorded effect under a new name or with new words."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from kajitori.journal.recorded import StepRecord
from kajitori.journal.scope import Scope

if TYPE_CHECKING:
    from kajitori.journal.execution import CodeStep, Execution, Outcome

_ALIKE = 0.49
_COMPARED_CHARACTERS = 500


class Matcher:
    """Before a new effect, and before finishing, the code must have asked for every recorded effect."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._recorded = execution, execution.recorded
        self._added: set[str] = set()  # new steps after which the code still asks for them all
        self._bars: dict[str, float] = {}  # how like a dismissed effect a new one must be, to be asked about

    def is_needed(self, parent: Scope) -> bool:
        return any(above.unmatched or above.dismissed for above in _reach(parent))

    async def clear(self, step: CodeStep, scope: Scope) -> Outcome | None:
        """Returns once the step may start, or has the key of the recorded one that stands for it, or has ended."""
        assert scope.parent is not None
        around = list(_reach(scope.parent))
        for above in around:
            while above.unmatched and not await self._is_added(step, above):
                # A sibling may have settled the last of them while the code was run ahead.
                if above.unmatched and await self._ask(above, step):
                    return None
        if self._has_begun(step):
            return None
        return await self._ask_if_alike(step, [key for above in around for key in above.dismissed])

    async def finish(self, scope: Scope) -> None:
        while scope.unmatched:
            await self._ask(scope, None)

    async def _is_added(self, step: CodeStep, above: Scope) -> bool:
        """Only a workflow's own code can be run again without running a step."""
        look_ahead = self._execution.look_ahead
        if look_ahead and above.parent is None and step.key not in self._added:
            self._added |= await look_ahead(step.key)
        return step.key in self._added

    async def _ask(self, above: Scope, step: CodeStep | None) -> bool:
        """About one unmatched effect. True if the person says that it stands for `step`."""
        execution, steps = self._execution, self._recorded.steps
        twins = [key for key in above.unmatched if step and self._could_be(key, step)]
        if step and twins:
            key = max(twins, key=lambda key: _likeness(steps[key], step.name, step.effect, step.arguments))
        else:
            key = next(iter(above.unmatched))
        record = steps[key]
        reason = f"The journal has the effect {record.name} ({key}), which the code no longer asks for."
        if step and self._has_begun(step) and steps[step.key].reopened:
            reason += (
                f" It was done after {step.name} had failed, and {step.name} is about to be tried again."
            )
        put_back = f"{reason} Put the code back, or say `happened` to go on without it."
        pause = execution.pause("diverged", key, record.name, put_back, "", arguments=record.arguments)
        if step and twins and execution.decided(pause) is None:
            reason += (
                f" It now asks for {step.name}. Say `same` if the recorded effect stands for that one, which is then "
                "not done, or `happened` to go on without the recorded one. Or put the code back."
            )
            new = {"name": step.name, "arguments": step.arguments}
            pause = execution.pause(
                "diverged", key, record.name, reason, step.key, arguments=record.arguments, replacement=new
            )
        choice = (await execution.ask(pause)).choice
        if key not in above.unmatched:  # a sibling has taken it meanwhile
            return False
        del above.unmatched[key]
        if step and choice == "same":
            self._alias(step, key)
            return True
        above.order.pop(key, None)
        above.dismissed[key] = None
        return False

    async def _ask_if_alike(self, step: CodeStep, dismissed: Iterable[str]) -> Outcome | None:
        """Going on without an effect is no leave to do it again in other words."""
        steps = self._recorded.steps
        alike = [
            (likeness, key)
            for key in dismissed
            if (likeness := _likeness(steps[key], step.name, step.effect, step.arguments)) > self._bar(key)
        ]
        if not alike:
            return None
        likeness, key = max(alike)
        reason = (
            f"{step.name} may have happened already, as {steps[key].name} with "
            f"{_text(steps[key].arguments)}, before the code changed. `retry` does it now."
        )
        pause = self._execution.pause(
            "unknown_outcome", step.key, step.name, reason, key, arguments=step.arguments
        )
        decision = await self._execution.ask(pause)
        is_given = decision.result is not None and step.kind == "step"
        if decision.choice == "happened" and not is_given and self._could_be(key, step):
            self._alias(step, key)
            return None
        outcome, _ = await self._execution.consult(step, pause)
        self._bars[key] = likeness
        return outcome

    def _bar(self, key: str) -> float:
        """Once a person has let a look-alike through, only a closer one is put to them."""
        if key not in self._bars:
            record, since = self._recorded.steps[key], self._recorded.dismissed.get(key, 0)
            self._bars[key] = max(
                [_ALIKE]
                + [
                    _likeness(record, later.name, later.first.data.get("effect", "read"), later.arguments)
                    for later in self._recorded.inside[key.rpartition("/")[0]].values()
                    if since and later.first.seq > since and later.first.data.get("effect")
                ]
            )
        return self._bars[key]

    def _has_begun(self, step: CodeStep) -> bool:
        return step.key in self._recorded.steps

    def _could_be(self, key: str, step: CodeStep) -> bool:
        is_sibling = key.rpartition("/")[0] == step.key.rpartition("/")[0]
        is_of_its_kind = self._recorded.steps[key].first.kind.startswith(step.kind)
        return is_sibling and is_of_its_kind and not self._has_begun(step)

    def _alias(self, step: CodeStep, key: str) -> None:
        reason = f"A person says that {self._recorded.steps[key].name} stands for {step.name}."
        self._execution.log.append("alias", step.key, {"step": key, "reason": reason})
        step.key = key


def _reach(scope: Scope | None) -> Iterator[Scope]:
    """The scopes whose effects a new one could be taken for. Those around a running effect have been cleared."""
    while scope:
        yield scope
        scope = None if scope.is_effect else scope.parent


def _likeness(record: StepRecord, name: str, effect: str, arguments: dict[str, Any]) -> float:
    """A name counts for 1, the kind of effect for a half, and the arguments for up to 1."""
    before, now = (_text(list(each.values())) for each in (record.arguments, arguments))
    words = SequenceMatcher(None, before[1:-1], now[1:-1], autojunk=False).ratio()
    return (record.name == name) + (record.first.data.get("effect") == effect) / 2 + words


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:_COMPARED_CHARACTERS]
