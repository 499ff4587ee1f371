"""`sleep` and `ask_person`: waits that outlast the process."""

from __future__ import annotations

import asyncio
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, dropwhile, takewhile
from typing import Any, TypeVar, overload

from kajitori.core.errors import StepFailed, UsageError
from kajitori.core.events import Decision, Pause
from kajitori.core.text import mend, shorten
from kajitori.core.typed import Codec
from kajitori.durable.answers import Question
from kajitori.durable.arguments import fingerprint
from kajitori.durable.basis import AGAIN, QUESTION, change_since, is_question
from kajitori.durable.execution import Execution
from kajitori.durable.scope import Scope, current
from kajitori.durable.steps import now, scope_for, step

T = TypeVar("T")
MAX_WAIT = timedelta(days=3_650)
MAX_QUESTION_CHARACTERS = 100_000
_LOOK_SECONDS = 30.0  # the event loop's clock stands still while a laptop sleeps


async def sleep(until: float | timedelta | datetime, *, pause: bool = False) -> None:
    """Wait for some seconds, a timedelta or a moment. A resumed run waits only for what is left.

    With `pause`, the run pauses and frees its process, and goes on when it is resumed at or after that time.
    """
    span = until if isinstance(until, datetime) else span_of(until, "sleep()")

    async def sleep() -> None:
        scope, wake = _here(), span.astimezone(UTC) if isinstance(span, datetime) else now() + span
        await scope.execution.log.flush()
        while not scope.execution.is_rehearsal and (left := (wake - datetime.now(UTC)).total_seconds()) > 0:
            if pause:
                at = wake.isoformat()
                asleep = scope.execution.pause("sleep", scope.key, "sleep", f"It sleeps until {at}.", "")
                await scope.execution.ask(replace(asleep, expires_at=at))
                return
            await asyncio.sleep(min(left, _LOOK_SECONDS))

    await step(sleep, effect="read", key=str(span))


@overload
async def ask_person(question: str, *, expires: float | timedelta | None = None) -> str: ...


@overload
async def ask_person(question: str, answer: type[T], *, expires: float | timedelta | None = None) -> T: ...


async def ask_person(question: str, answer: Any = str, *, expires: float | timedelta | None = None) -> Any:
    """Pause until a person answers, from any process. Raises `StepFailed` if they decline or the time runs out."""
    if not (isinstance(question, str) and 0 < len(question.strip()) <= MAX_QUESTION_CHARACTERS):
        raise UsageError(f"A question is a string of 1 to {MAX_QUESTION_CHARACTERS:,} characters.")
    span, codec = None if expires is None else span_of(expires, "expires="), Codec(answer, "The answer")

    parent = scope_for("ask_person()")
    key, change = await _version_of(question, parent)

    async def ask_person() -> Any:
        scope, text = _here(), mend(question)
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
    """The key of the question as it stands for what the code has done before it, and why that is not the first."""
    execution, first = parent.execution, parent.key_for(QUESTION, fingerprint(QUESTION, question))
    steps = execution.recorded.steps
    keys = (f"{first}{AGAIN}{number}" if number else first for number in count())
    versions = list(takewhile(steps.__contains__, keys))
    parent.questions.update([*versions, fresh := f"{first}{AGAIN}{len(versions)}" if versions else first])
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
    """A person's answer or, once the pause has expired, a rejection."""
    if execution.decided(pause) is None and pause.has_expired:
        decision = Decision("reject", pause.id, "It expired.", by="kajitori", at=pause.expires_at)
        execution.log.append("pause.decided", pause.step, {"decision": asdict(decision)})
    answer = await execution.ask(pause)
    await execution.waits.for_siblings()
    return answer


def span_of(given: float | timedelta, what: str) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_WAIT.total_seconds()):
        raise UsageError(f"{what} takes seconds or a timedelta, from zero to ten years; got {given!r:.80}.")
    return timedelta(seconds=seconds)


def _here() -> Scope:
    scope = current.get()
    assert scope is not None
    return scope
