"""This module keeps changed code from repeating a recorded effect, or from reusing an answer that no longer holds."""

from __future__ import annotations

import asyncio
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Decision, Event, Pause
from kajitori.durable.keys import parent_of
from kajitori.durable.scope import Scope
from kajitori.durable.step_index import StepRecord

if TYPE_CHECKING:
    from kajitori.durable.execution import CodeStep, Execution, Outcome

_ALIKE = 0.49
_COMPARED_CHARACTERS = 500
_SHORTLIST = 8
# What a pause is about when a handler has had an effect, in unchanged code.
_AFTER_A_FAILURE = "after a failure"


@dataclass(frozen=True)
class _Call:
    name: str
    effect: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, record: StepRecord) -> _Call:
        return cls(record.name, (record.started or record.first).data.get("effect", "read"), record.arguments)

    @classmethod
    def asked_for(cls, step: CodeStep) -> _Call:
        return cls(step.name, step.effect, step.arguments)

    @cached_property
    def values(self) -> set[str]:
        return set(map(_text, self.arguments.values()))

    def likeness(self, other: _Call) -> float:
        """Scores two calls: 1 for the same name, a half for the same effect, and up to 1 for the arguments."""
        before, now = (_text(list(each.arguments.values()))[1:-1] for each in (self, other))
        return (self.name == other.name) + (self.effect == other.effect) / 2 + _ratio(before, now)

    def clues(self, other: _Call) -> set[str]:
        """Returns the values that both have. With no arguments to go by, the other could be this one under any name."""
        if not self.arguments:
            return {other.name} if not other.arguments and self.effect == other.effect else set()
        return self.values & other.values

    def closeness(self, other: _Call) -> tuple[float, ...]:
        """Returns a rank, for choosing the recorded effect that a new one most likely stands for."""
        return len(self.clues(other)), self.likeness(other), _ratio(self.name, other.name)


@dataclass(slots=True)
class _Suspect:
    """A suspect is a dismissed effect. A person is asked about a new one that is like it as none before was."""

    call: _Call
    bar: float = -1.0  # the first comes in its place, and may have it inside
    clues: set[str] = field(default_factory=set)

    def could_be(self, new: _Call) -> bool:
        if not new.arguments and new.effect == self.call.effect:  # a lambda, say, with nothing to tell it by
            return True
        return not self.clues.issuperset(self.call.clues(new)) or self.call.likeness(new) > self.bar

    def rule_out(self, other: _Call) -> None:
        self.bar = max(self.bar, _ALIKE, self.call.likeness(other))
        self.clues |= self.call.clues(other)


class Matcher:
    """The matcher pairs the effects that the code asks for with those that are recorded.

    Before a new effect, and before finishing, the code must have asked for every recorded effect.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution, self._recorded = execution, execution.recorded
        self._added: set[str] = set()  # new steps after which the code still asks for them all
        self._suspects: dict[str, _Suspect] = {}
        self._calls: dict[str, _Call] = {}
        self._coming: list[tuple[CodeStep, _Call]] = []  # the new steps that the last look ahead met
        self._looking = asyncio.Lock()
        self._looked_at = 0  # the length of the journal when a look ahead last found an effect missing

    async def clear(self, step: CodeStep, scope: Scope) -> Outcome | None:
        """Returns once the step may start, or has the key of the recorded one that stands for it, or has ended."""
        assert scope.parent is not None
        for above in scope.parent.reach():
            while above.unmatched and not await self._is_added(step, above):
                # A sibling may have settled the last of them while the code was run ahead.
                if above.unmatched and await self._ask(above, step):
                    return None
        if key := self._recorded.aliases.get(step.key):  # by the answer to a sibling's question
            step.key = key
            return None
        # Two steps may have been called the same as one, which stands only for the first.
        for key in self._recorded.aliases.values():
            if self._could_be(key, step) and self._is_called_the_same(key, step):
                return await self._execution.recovery.consult(step, self._look_alike(step, key))
        for key in scope.parent.dismissed:  # by the answer to a sibling's question, which says less
            if self._could_be(key, step) and self._is_called_the_same(key, step):
                del scope.parent.dismissed[key]
                self._alias(step, key)
                return None
        return await self._ask_if_alike(step, [key for above in scope.ancestors() for key in above.dismissed])

    async def finish(self, scope: Scope) -> None:
        while scope.unmatched:
            await self._ask(scope, None)

    async def _is_added(self, step: CodeStep, above: Scope) -> bool:
        """Tells whether the code still asks for every recorded effect after this new one.

        Only a workflow's own code can be run again without running a step.
        """
        look_ahead = self._execution.look_ahead
        if look_ahead and above.parent is None and step.key not in self._added:
            async with self._looking:
                size = len(self._execution.log.events)
                if step.key not in self._added and self._looked_at != size:
                    is_whole, new = await look_ahead()
                    self._added |= {step.key, *new} if is_whole else set()
                    self._looked_at = 0 if is_whole else size
                    self._coming = [(each, _Call.asked_for(each)) for each in new.values()]
        return step.key in self._added

    async def _ask(self, above: Scope, step: CodeStep | None) -> bool:
        """Asks about one unmatched effect. Returns True if the person says that it stands for `step`."""
        execution, steps = self._execution, self._recorded.steps
        twins = [key for key in above.unmatched if step and self._could_be(key, step)]
        twin = None
        if step and twins:
            key = self._closest(twins, call := _Call.asked_for(step))
            twin = self._better_twin(key, call) or step
        else:
            key = next(iter(above.unmatched))
        record = steps[key]
        reason = f"The journal has the effect {record.name} ({key}), which the code no longer asks for."
        alone, about = f"{reason} Put the code back, or say `happened` to go on without it.", ""
        if step and self._has_begun(step) and steps[step.key].reopened and not self._could_repeat(key, step):
            about = _AFTER_A_FAILURE
            alone = (
                f"{record.name} was done after {step.name} had failed, and {step.name} is about to be tried again. "
                "Say `happened` to go on all the same."
            )
        pause = execution.pause("diverged", key, record.name, alone, about, arguments=record.arguments)
        if twin and execution.decided(pause) is None:
            reason += (
                f" It now asks for {twin.name}. Say `same` if the recorded effect stands for that one, which is then "
                "not done, or `happened` to go on without the recorded one. Or put the code back."
            )
            new = {"name": twin.name, "arguments": twin.arguments}
            pause = execution.pause(
                "diverged", key, record.name, reason, twin.key, arguments=record.arguments, replacement=new
            )
        # Nothing may be awaited from here on: a look ahead would find the effect dismissed, and the scope not.
        choice = (await execution.ask(pause)).choice
        if key not in above.unmatched:  # a sibling has taken it meanwhile
            return False
        del above.unmatched[key]
        if twin and choice == "same":
            self._alias(twin, key)
            return twin is step
        above.order.pop(key, None)
        above.dismissed[key] = None
        return False

    def _better_twin(self, key: str, call: _Call) -> CodeStep | None:
        """Returns a later new effect that shares more with the recorded one, as when one is added and one reworded."""
        recorded, aliases = self._calls[key], self._recorded.aliases
        later = [
            (len(recorded.clues(each)), -place, step)
            for place, (step, each) in enumerate(self._coming)
            if step.effect != "read" and step.key not in aliases and self._could_be(key, step)
        ]
        clues, _, step = max(later, default=(0, 0, None))
        return step if clues > len(recorded.clues(call)) else None

    async def _ask_if_alike(self, step: CodeStep, dismissed: Sequence[str]) -> Outcome | None:
        """Asks about an effect like a dismissed one: going on without one is no leave to redo it in other words."""
        execution, new = self._execution, _Call.asked_for(step)
        suspects = {key: self._suspect(key) for key in dismissed if self._could_repeat(key, step)}
        pauses = {key: self._look_alike(step, key) for key in suspects}
        # An answer stands, even if a closer look-alike has been let through since it was asked for.
        alike = [key for key, pause in pauses.items() if execution.decided(pause)]
        if not (alike := alike or [key for key, suspect in suspects.items() if suspect.could_be(new)]):
            return None
        key = self._closest(alike, new)
        decision = await execution.ask(pauses[key])
        lacks_result = decision.choice == "happened" and (decision.result is None or step.kind != "step")
        if lacks_result and self._could_be(key, step):
            self._alias(step, key)
            return None
        outcome = await execution.recovery.consult(step, pauses[key])
        ended = self._recorded.steps[key].ended
        if outcome and lacks_result and ended and ended.kind == outcome.kind:
            # It has moved into another step, and keeps its result.
            return outcome._replace(data=ended.data.copy())
        for suspect in suspects.values() if outcome is None else ():
            suspect.rule_out(new)
        return outcome

    def _closest(self, keys: Sequence[str], new: _Call) -> str:
        """Returns the recorded effect that is most like the new one.

        Texts are slow to compare, so only those that share the most with the new effect are.
        """
        calls = self._calls
        calls |= {key: _Call.of(self._recorded.steps[key]) for key in keys if key not in calls}
        best = heapq.nlargest(
            _SHORTLIST, keys, lambda key: (len(calls[key].clues(new)), calls[key].name == new.name)
        )
        return max(best, key=lambda key: calls[key].closeness(new))

    def _look_alike(self, step: CodeStep, key: str) -> Pause:
        record, own = self._recorded.steps[key], self._recorded.steps.get(step.key)
        about = (key, own.reopened) if own and own.reopened else key  # `failed` holds for one try
        reason = (
            f"{step.name} may have happened already, as {record.name} with "
            f"{_text(record.arguments)}, before the code changed. `retry` does it now."
        )
        return self._execution.pause(
            "unknown_outcome", step.key, step.name, reason, about, arguments=step.arguments
        )

    def _suspect(self, key: str) -> _Suspect:
        if key not in self._suspects:
            suspect = self._suspects[key] = _Suspect(_Call.of(self._recorded.steps[key]))
            if self._decision(key, _AFTER_A_FAILURE):
                suspect.bar = math.inf  # it may be a compensation, so only a shared value makes a look-alike
            since = self._recorded.dismissed.get(key, 0)
            for later in self._recorded.inside[parent_of(key)].values() if since else ():
                if later.first.seq > since and later.ended and later.is_effect:
                    suspect.rule_out(_Call.of(later))
        return self._suspects[key]

    def _is_called_the_same(self, key: str, step: CodeStep) -> bool:
        decision = self._decision(key, step.key)
        return decision is not None and decision.choice == "same"

    def _decision(self, key: str, about: str) -> Decision | None:
        return self._execution.decided(self._execution.pause("diverged", key, "", "", about))

    def _could_repeat(self, key: str, step: CodeStep) -> bool:
        """Tells whether a step could repeat a dismissed effect, as any new one could.

        So could a step that has failed before, if later code did the dismissed effect in its place.
        """
        steps = self._recorded.steps
        if (record := steps.get(step.key)) is None:
            return True
        between = self._execution.log.events[(record.started or record.first).seq : steps[key].first.seq]
        return not record.effects and any(event.kind == "run.started" for event in between)

    def _has_begun(self, step: CodeStep) -> bool:
        return step.key in self._recorded.steps

    def _could_be(self, key: str, step: CodeStep) -> bool:
        is_sibling = parent_of(key) == parent_of(step.key)
        is_of_its_kind = self._recorded.steps[key].first.kind.startswith(step.kind)
        return is_sibling and is_of_its_kind and not self._has_begun(step)

    def _alias(self, step: CodeStep, key: str) -> None:
        reason = f"A person says that {self._recorded.steps[key].name} stands for {step.name}."
        self._execution.log.append("alias", step.key, {"step": key, "reason": reason})
        step.key = key


def _ratio(one: str, other: str) -> float:
    from difflib import SequenceMatcher

    return SequenceMatcher(None, one, other, autojunk=False).ratio()


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:_COMPARED_CHARACTERS]


def skipped_results(scope: Scope) -> dict[str, Any]:
    """Returns a digest of the results that the code has passed over, for the event that begins a step or asks."""
    return {"skips": digest} if (digest := _digest(_skipped(scope, None))) else {}


def change_since(asked: Event, scope: Scope) -> str:
    """Says how the code has come to `scope` by another way than when it `asked`, or returns nothing if it has not.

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
