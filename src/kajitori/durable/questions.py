"""This module has `ask_person`, a step that waits for a person's answer for longer than the process lasts."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from functools import partial
from itertools import count, dropwhile, takewhile
from typing import Any, TypeVar, overload

from pydantic_core import from_json

from kajitori.core.errors import StepFailed, UsageError
from kajitori.core.events import Decision, Pause
from kajitori.core.text import mend, shorten
from kajitori.core.typed import Codec
from kajitori.durable.arguments import fingerprint
from kajitori.durable.divergence import change_since
from kajitori.durable.execution import Execution, Outcome
from kajitori.durable.function_step import FunctionStep
from kajitori.durable.keys import QUESTION, question_version, typed_key
from kajitori.durable.redaction import Typed, as_typed, concealed
from kajitori.durable.scope import Scope, here
from kajitori.durable.step_index import is_question
from kajitori.durable.steps import now, scope_for, span_of

T = TypeVar("T")
MAX_QUESTION_CHARACTERS = 100_000


@overload
async def ask_person(question: str, *, expires: float | timedelta | None = None) -> str: ...


@overload
async def ask_person(question: str, answer: type[T], *, expires: float | timedelta | None = None) -> T: ...


# A union or a `Literal` is no class, and checkers cannot yet take a result's type from it.
@overload
async def ask_person(question: str, answer: object, *, expires: float | timedelta | None = None) -> Any: ...


async def ask_person(question: str, answer: Any = str, *, expires: float | timedelta | None = None) -> Any:
    """Pauses until a person answers, from any process. Raises `StepFailed` if they decline or the time runs out."""
    if not (isinstance(question, str) and 0 < len(question.strip()) <= MAX_QUESTION_CHARACTERS):
        raise UsageError(f"A question is a string of 1 to {MAX_QUESTION_CHARACTERS:,} characters.")
    span, codec = None if expires is None else span_of(expires, "expires="), Codec(answer, "The answer")

    parent = scope_for("ask_person()")
    key, change = await _version_of(question, parent)

    async def ask_person() -> Any:
        scope, text = here(), mend(question)
        execution, deadline = scope.execution, None
        if change:
            text += f"\nThis is asked again, because {change} since it was first asked."
        elif _follows_a_dropped_question(key, parent):
            text += (
                "\nThe code has changed since an earlier question, whose answer does not count for this one."
            )
        reopened = execution.recorded.steps[key].reopened  # a resume asks anew what nobody answered
        if span is not None:
            deadline = ([now() for _ in range(reopened + 1)][-1] + span).isoformat()
        pause = execution.pause("input", key, QUESTION, text, reopened or "", expires_at=deadline)
        while (decision := await answer_to(execution, pause)).choice == "answer":
            try:
                return await asking.accepted(decision, codec)
            except ValueError as error:
                reason = f"{text}\nThe last answer does not fit: {shorten(str(error), 300)}"
                pause = execution.pause("input", key, pause.name, reason, pause.id, expires_at=deadline)
        raise StepFailed(f"Nobody answered: {shorten(question, 200)} {decision.note}".strip())

    asking = Question(parent.execution, key, QUESTION, codec.for_validated(), partial(ask_person))
    return await asking.result()


async def _version_of(question: str, parent: Scope) -> tuple[str, str]:
    """Returns the question's key as it stands for what the code has done so far, and why it is not the first."""
    execution, first = parent.execution, parent.key_for(QUESTION, fingerprint(QUESTION, question))
    steps = execution.recorded.steps
    keys = (question_version(first, number) for number in count())
    versions = list(takewhile(steps.__contains__, keys))
    parent.questions.update([*versions, fresh := question_version(first, len(versions))])
    for key in versions[:-1]:
        parent.order.pop(key, None)
    with Scope(execution, parent, first) as scope:
        await execution.waits.for_turn(scope, steps[versions[-1]].first.seq if versions else None)
    if not versions:
        return first, ""
    changes = {key: change_since(steps[key].first, scope) for key in versions}
    chosen = next((key for key in reversed(versions) if not changes[key]), fresh)
    if chosen != versions[-1]:
        parent.order.pop(versions[-1], None)
    return chosen, "" if chosen == first else next(filter(None, reversed(changes.values())), "")


def _follows_a_dropped_question(key: str, parent: Scope) -> bool:
    siblings = parent.execution.recorded.inside[parent.key]
    earlier = dropwhile(key.__ne__, reversed(siblings))
    before = next((other for other in earlier if other != key and is_question(siblings[other])), None)
    return before is not None and before not in parent.questions


async def answer_to(execution: Execution, pause: Pause) -> Decision:
    """Returns a person's answer or, once the pause has expired, a rejection."""
    if execution.decided(pause) is None and pause.has_expired:
        decision = Decision("reject", pause.id, "It expired.", by="kajitori", at=pause.expires_at)
        execution.log.append("pause.decided", pause.step, {"decision": decision.to_data()})
    answer = await execution.ask(pause)
    await execution.waits.for_siblings()
    return answer


class Question(FunctionStep):
    _shown: Any = None

    async def accepted(self, decision: Decision, codec: Codec) -> Any:
        """Returns the answer, for the step's function to return. Raises `ValueError` if it does not fit."""
        typed: Typed | None = self.execution.recorded.values.get(typed_key(decision.pause))
        if typed is None:
            return _decoded(codec, decision.result)
        if not typed["in_tool"]:
            with contextlib.suppress(ValueError):  # its type may have no room for a placeholder
                return _decoded(codec, decision.result)
        try:
            answer = _decoded(codec, await as_typed(self.execution, typed))
        except ValueError:  # whose words would quote the real value
            raise ValueError(f"{decision.result!r} is not of the type that was asked for.") from None
        self._shown = decision.result
        return answer

    async def _concealed(self, outcome: Outcome) -> Outcome:
        return await concealed(self.execution, outcome, self._shown if "result" in outcome.data else None)


def _decoded(codec: Codec, given: Any) -> Any:
    """Decodes an answer. What was typed at a terminal is text, and may be JSON."""
    try:
        return codec.decode(codec.accept(given))
    except ValueError:
        with contextlib.suppress(ValueError):
            if isinstance(given, str):
                return codec.decode(codec.accept(from_json(given)))
        raise
