"""`sleep` and `ask_person`: waits that outlast the process."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, overload

from pydantic_core import from_json

from kajitori.core.annotations import validated
from kajitori.core.errors import StepFailed, UsageError
from kajitori.core.events import Decision, Pause
from kajitori.core.text import mend, shorten
from kajitori.core.typed import Codec
from kajitori.journal.execution import Execution
from kajitori.journal.scope import Scope, current
from kajitori.journal.steps import now, step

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
        while (left := (wake - datetime.now(UTC)).total_seconds()) > 0:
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

    async def ask_person() -> Any:
        scope, text = _here(), mend(question)
        execution, deadline = scope.execution, None if span is None else (now() + span).isoformat()
        pause = execution.pause("input", scope.key, "ask_person", text, "", expires_at=deadline)
        while (decision := await answer_to(execution, pause)).choice == "answer":
            try:
                return _decoded(codec, decision.result)
            except ValueError as error:
                reason = f"{text}\nThe last answer does not fit: {shorten(str(error), 300)}"
                pause = execution.pause("input", scope.key, pause.name, reason, pause.id, expires_at=deadline)
        raise StepFailed(f"Nobody answered: {shorten(question, 200)} {decision.note}".strip())

    return await step(ask_person, effect="read", key=question, returns=validated(answer))


async def answer_to(execution: Execution, pause: Pause) -> Decision:
    """A person's answer or, once the pause has expired, a rejection."""
    if execution.decided(pause) is None and pause.has_expired:
        decision = Decision("reject", pause.id, "It expired.", by="kajitori", at=pause.expires_at)
        execution.log.append("pause.decided", pause.step, {"decision": asdict(decision)})
    return await execution.ask(pause)


def span_of(given: float | timedelta, what: str) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_WAIT.total_seconds()):
        raise UsageError(f"{what} takes seconds or a timedelta, from zero to ten years; got {given!r:.80}.")
    return timedelta(seconds=seconds)


def _decoded(codec: Codec, given: Any) -> Any:
    """What was typed at a terminal is text, and may be JSON."""
    try:
        return codec.decode(codec.accept(given))
    except ValueError:
        with contextlib.suppress(ValueError):
            if isinstance(given, str):
                return codec.decode(codec.accept(from_json(given)))
        raise


def _here() -> Scope:
    scope = current.get()
    assert scope is not None
    return scope
