"""This module screens what a person says to a run that has begun, in a message or in a decision.

Whoever posts it may not have the run's code, so its words wait in the inbox encrypted. The run's owner opens them and
shows them to the guards, and only then are they journalled.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kajitori.core.capability import Notice
from kajitori.core.errors import Blocked
from kajitori.core.events import Pause
from kajitori.durable.keys import typed_key
from kajitori.durable.redaction import Typed
from kajitori.durable.scope import Scope
from kajitori.journal.log import Command
from kajitori.journal.sealing import Unreadable, seal, unseal
from kajitori.journal.vault import keeping_nothing
from kajitori.runtime.guarding import guards_of, hidden, masked, placeholders_in

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards
    from kajitori.events import NoticeData, RunCreatedData
    from kajitori.runtime.attempt import Attempt

_WORDS = ("text", "note", "result", "arguments")
# By choice, the words that a tool gets as they were typed.
_FOR_CODE = {
    "edit": "arguments",
    "answer": "result",
}
_QUOTING = ("input", "unknown_outcome")  # the pauses whose reason may quote what a tool was given


def notice_data(notice: Notice) -> NoticeData:
    return {"text": notice["text"], "warning": True} if notice["warning"] else {"text": notice["text"]}


def words_of(data: dict[str, Any]) -> dict[str, Any]:
    return {name: data[name] for name in _WORDS if data.get(name) not in (None, "")}


def without_words(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if name not in (*_WORDS, "sealed")}


async def sealed(
    data: dict[str, Any], created: RunCreatedData, guards: Sequence[Guards] | None = None
) -> dict[str, Any]:
    """Returns a command's data as it may be stored. Raises `Blocked` if it is known already that the run would
    refuse it.

    Without the program's own `guards`, those that the run has described in its `created` event are asked.
    """
    if not (words := words_of(data)):
        return data
    if guards is None and created.get("guards"):
        from kajitori.control.guards.capability import Guards

        guards = [Guards.from_description(each) for each in created["guards"] if each]
    with keeping_nothing():
        trial = words
        for each in guards or ():
            trial, _ = await each.screen_values(trial, created["user"], data.get("choice"))
    return {**without_words(data), "sealed": await seal(words)}


async def opened(data: dict[str, Any]) -> dict[str, Any]:
    """Raises `Unreadable`."""
    return {**without_words(data), **await unseal(data["sealed"])} if "sealed" in data else data


async def attend(attempt: Attempt) -> None:
    """Has the guards see each decision and what each step records. A program calls it before its first step."""
    execution, inbox, guards = (
        attempt.execution,
        attempt.log.inbox,
        guards_of(attempt.program, attempt.parent),
    )

    async def wait(scope: Scope, pause: Pause) -> None:
        if pause.kind in _QUOTING and guards:
            pause = replace(pause, reason=await masked(guards, pause.reason, attempt.user))
        if pause.id in inbox:
            await _take_decision(attempt, inbox[pause.id])
        else:
            await execution.waits.for_person(scope, [pause])

    if guards:
        execution.hide = partial(hidden, guards)
    if attempt.is_replay:
        return
    if guards:
        from kajitori.runtime.placeholders import StepValues

        execution.restore = StepValues(attempt, guards)
    execution.wait_for_answer = wait
    for command in [each for each in inbox.values() if each.kind == "decision"]:
        await _take_decision(attempt, command)


async def _take_decision(attempt: Attempt, command: Command) -> None:
    """Leaves it in the inbox as it may be journalled, or refuses it, so that its pause is put again."""
    log, notices, guards = attempt.log, list[Notice](), guards_of(attempt.program, attempt.parent)
    try:
        data = await opened(command.data)
        given = words = words_of(data)
        for each in guards if given else ():
            words, told = await each.screen_values(words, attempt.user, data["choice"])
            notices += told
    except (Blocked, Unreadable) as refusal:
        log.append("notice", "", {"text": str(refusal), "warning": True})
        attempt.execution.refuse(command.id, f"The last answer was refused. {refusal}")
        return
    step = _step_of(attempt, command.id) if guards else ""
    for notice in notices:
        log.append("notice", "", notice_data(notice))
    issue_placeholders(attempt, f"{step}/{command.id}", words)
    name = _FOR_CODE.get(data["choice"], "")
    if words.get(name) != given.get(name):
        token, in_tool = await seal(given[name], attempt.user), attempt.context is not None
        typed = Typed(step=step, screened=words[name], sealed=token, in_tool=in_tool)
        log.append("value", typed_key(command.id), {"value": typed})
    log.inbox[command.id] = replace(command, data={**data, **words})


def issue_placeholders(attempt: Attempt, key: str, said: Any) -> None:
    """The placeholders in what a person has said may be restored from now on."""
    if names := placeholders_in(guards_of(attempt.program, attempt.parent), said):
        from kajitori.control.guards.placeholders import note_of

        attempt.log.append("note", key, note_of(names))


def _step_of(attempt: Attempt, pause_id: str) -> str:
    """A pause can be answered only once an event has listed it."""
    listed = (pause for event in reversed(attempt.log.events) for pause in event.data.get("pauses", ()))
    return next((str(pause["step"]) for pause in listed if pause["id"] == pause_id), "")
