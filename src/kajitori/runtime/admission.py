"""This module takes an action through the gates of its run and of the runs above, and through a person if one asks
for that.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from pydantic_core import to_jsonable_python

from kajitori.control.gate import STRICTNESS, Action, Verdict
from kajitori.core.error_reports import log_error, summary
from kajitori.core.errors import ToolError
from kajitori.core.events import Decision, Pause
from kajitori.core.text import dump, shorten
from kajitori.durable.arguments import fingerprint, glimpse, is_data, shown
from kajitori.durable.divergence import change_since, skipped_results
from kajitori.durable.execution import Ending, Execution
from kajitori.durable.keys import typed_key
from kajitori.durable.questions import answer_to
from kajitori.durable.redaction import Typed, as_typed
from kajitori.durable.scope import current
from kajitori.journal.sealing import Unreadable
from kajitori.runtime.guarding import guards_of, masked

if TYPE_CHECKING:
    from kajitori.events import GateDecidedData, GateEvent
    from kajitori.runtime.attempt import Attempt

Values = Callable[[], dict[str, Any]]
_NO_GATE = Verdict("allow", "own code")
MAX_SHOWN_BYTES = 1_000_000


class Admitted(NamedTuple):
    action: Action
    """As a person has edited it, if one has."""
    refusal: str | None = None
    by_a_person: bool = False
    is_edited: bool = False


class _Question(NamedTuple):
    action: Action
    pause: Pause
    data: Mapping[str, Any]
    """For the event that records it."""


class Editable(Protocol):
    """A person may change such a call before approving it."""

    async def edited(self, arguments: dict[str, Any]) -> Action:
        """Raises `ToolError` if the tool does not take them."""

    async def before_approval(self, pause: Pause) -> None: ...


async def admit(
    attempt: Attempt,
    key: str,
    action: Action,
    call: Editable | None = None,
    values: Values | None = None,
) -> Admitted:
    """Takes an action through the gates. `values` gives a step's arguments, whole; a tool's are in its action."""
    verdict, asked = await _verdict(attempt, action), attempt.execution.recorded.approvals.get(key)
    # A rejection or an edit stands even if the rules have been loosened since.
    is_answered = asked is not None and (_answer_given(attempt, asked) is not None or "round" in asked.data)
    if verdict.then == "allow" and not is_answered:
        if action.chosen_by == "model":
            attempt.log.append("gate.decided", key, _record(verdict, action))
        return Admitted(action)
    if verdict.then != "deny":
        question = await _question(attempt, key, action, verdict, call, values)
        is_unattended = any(gate.on_ask == "deny" for gate in attempt.gates)
        if not is_unattended or attempt.execution.decided(question.pause) is not None:
            return await _ask(attempt, key, question, replace(verdict, then="ask"), call)
        verdict = Verdict("deny", f"it needs approval, and nobody is there to give it ({verdict.reason})")
    attempt.log.append("gate.decided", key, _record(verdict, action))
    return Admitted(action, f"{action.name} is not permitted: {verdict.reason}.")


async def lift_hold(execution: Execution) -> None:
    """A run that a capability has paused goes on only when a person says so."""
    for event in reversed(execution.log.events):
        if event.kind == "run.created":
            return
        if holds := [
            each for each in event.data.get("pauses", ()) if each["kind"] == "hold" and not each["step"]
        ]:
            if (pause := Pause(**holds[0])).run_id != execution.log.run_id:
                continue  # a sub-agent's, which asks for itself
            await ask_to_go_on(execution, pause)
            return


async def ask_to_go_on(execution: Execution, hold: Pause) -> None:
    """A person who rejects a hold ends the run."""
    if (decision := await execution.ask(hold)).choice == "reject":
        await execution.end(Ending("cancelled", f"{decision.by} ended it. {decision.note}".strip()))


async def _verdict(attempt: Attempt, action: Action) -> Verdict:
    strictest: Verdict | None = None
    for gate in attempt.gates:
        try:
            verdict = await gate.final_verdict(action)
        except Exception as error:
            log_error(error, f"The gate of {action.name}", attempt.log.run_id)
            verdict = Verdict("deny", f"the gate failed ({summary(error, 200)})")
        if strictest is None or STRICTNESS[verdict.then] > STRICTNESS[strictest.then]:
            is_own = gate is attempt.program.gate
            strictest = verdict if is_own else replace(verdict, reason=f"{verdict.reason}, for a run above")
    strictest = strictest or _NO_GATE
    for guards in getattr(attempt.context, "guards", ()):
        found = guards.call_verdict(attempt.context, action)
        if found and STRICTNESS[found.then] > STRICTNESS[strictest.then]:
            strictest = found
    if action.reach.doubt and strictest.then != "deny":
        also = f"; {strictest.reason}" if strictest.then == "ask" else ""
        return Verdict("ask", action.reach.doubt.rstrip(".") + also)
    return strictest


async def _question(
    attempt: Attempt,
    key: str,
    action: Action,
    verdict: Verdict,
    call: Editable | None,
    values: Values | None,
) -> _Question:
    """Returns the earlier question if it still says what would be done, and else the next round of it."""
    execution, scope = attempt.execution, current.get() or attempt.execution.root
    asked, unseen, change = execution.recorded.approvals.get(key), "", ""
    data: dict[str, Any] = {}
    if call:
        action = await _with_steady_defaults(attempt, action, call, asked)
        arguments = with_defaults(action.arguments, action.values)
    elif values is None:
        arguments = action.arguments
    else:
        arguments, unseen = of_a_step(values(), attempt.deps, execution.recorded.seed)
        await execution.waits.for_turn(scope, asked.seq if asked else None)
        data, change = skipped_results(scope), change_since(asked, scope) if asked else ""
    number = asked.data.get("round", 0) if asked else 0
    subject = f"\n{action.reach.subject}" if action.reach.subject else ""
    reason = f"{action.name} needs approval: {verdict.reason}.{subject}"
    pause = _pause(attempt, key, action, arguments, unseen, number)
    if asked:
        answer, record = _answer_given(attempt, asked), execution.recorded.steps.get(key)
        is_rejected = answer is not None and answer.choice == "reject"
        if is_rejected and record and record.reopened > asked.data.get("reopened", 0):
            change = "the run has been resumed after it was refused"
        elif is_rejected or (attempt.is_replay and not execution.is_rehearsal):
            pause, change = replace(pause, id=asked.data["pause"]), ""
        elif pause.id != asked.data["pause"]:
            change = describe_difference(asked.data["arguments"], arguments)
        if change:
            number, data["reopened"] = number + 1, record.reopened if record else 0
            pause = _pause(attempt, key, action, arguments, unseen, number)
        if why := change or asked.data.get("because"):
            reason += f"\nThis is asked again, because {why}."
            data |= {"round": number, "because": why}
    is_same = asked is not None and asked.data["pause"] == pause.id
    expires_at = asked.data["expires_at"] if asked and is_same else _deadline(attempt)
    pause = replace(pause, reason=reason, editable=call is not None, expires_at=expires_at)
    return _Question(
        action, pause, {**data, "arguments": arguments, "pause": pause.id, "expires_at": expires_at}
    )


async def _with_steady_defaults(
    attempt: Attempt, action: Action, call: Editable, asked: GateEvent | None
) -> Action:
    """A default that differs each time, such as a new id, keeps the value that the person is shown."""
    now = with_defaults(action.arguments, action.values)
    if now == action.arguments:
        return action
    shown = asked.data["arguments"] if asked else now
    if asked and "round" in asked.data and _answer_given(attempt, asked):
        unsteady = differing(shown, now)  # it may be made once in each process, and would be asked for ever
    else:
        again = await call.edited(action.arguments)
        unsteady = differing(now, with_defaults(again.arguments, again.values))
    pinned = {name: shown.get(name, now[name]) for name in unsteady if name in now}
    return await call.edited({**action.arguments, **pinned}) if pinned else action


async def _ask(
    attempt: Attempt, key: str, question: _Question, verdict: Verdict, call: Editable | None
) -> Admitted:
    action, pause, data = question
    subject = f"\n{action.reach.subject}" if action.reach.subject else ""
    attempt.execution.recorded.apply(
        attempt.log.append("gate.decided", key, cast("GateDecidedData", {**_record(verdict, action), **data}))
    )
    if call:
        await call.before_approval(pause)
    # The gate and the tool get an edit as it was typed, and the journal gets it as the guards have left it.
    is_edited, kept, guards = False, action.arguments, guards_of(attempt.program, attempt.parent)
    while (decision := await _answer(attempt, pause)).choice == "edit" and call:
        again = attempt.execution.pause("approval", key, action.name, "", pause.id).id
        try:
            typed = attempt.execution.recorded.values.get(typed_key(decision.pause))
            changes = await typed_edit(attempt.execution, typed) if typed else decision.arguments or {}
            edited = await call.edited({**action.arguments, **changes})
            if (verdict := await _verdict(attempt, edited)).then == "deny":
                raise ToolError(f"{verdict.reason}.")
        except ToolError as error:
            why = await masked(guards, str(error), attempt.user)
            pause = replace(pause, id=again, reason=f"The edit of {action.name} was refused: {why}{subject}")
            continue
        kept = {**kept, **(decision.arguments or {})}
        if edited.reach.doubt in ("", action.reach.doubt):
            return Admitted(replace(edited, arguments=kept), by_a_person=True, is_edited=True)
        # The edit has brought up something that the person was not told, such as that it makes a repeat.
        action, is_edited, shown = edited, True, with_defaults(kept, edited.values)
        why = await masked(guards, verdict.reason, attempt.user)
        pause = replace(
            pause, id=again, reason=f"As edited, {action.name} needs approval: {why}.", arguments=shown
        )
    if decision.choice == "approve":
        approved = replace(action, arguments=kept) if is_edited else action
        return Admitted(approved, by_a_person=True, is_edited=is_edited)
    if decision.by == "kajitori" and pause.has_expired:
        return Admitted(action, f"Nobody approved this call of {action.name} in time, so it was not run.")
    return Admitted(action, f"A person rejected this call of {action.name}. {decision.note}".strip())


async def typed_edit(execution: Execution, typed: Typed) -> dict[str, Any]:
    """Returns the arguments of an edit that a guard has changed, as the person gave them. Raises `ToolError`."""
    try:
        return dict(await as_typed(execution, typed))
    except Unreadable as error:
        raise ToolError(str(error)) from None


async def _answer(attempt: Attempt, pause: Pause) -> Decision:
    return await (attempt.execution.ask(pause) if attempt.is_replay else answer_to(attempt.execution, pause))


def _pause(
    attempt: Attempt, key: str, action: Action, arguments: dict[str, Any], unseen: str, number: int
) -> Pause:
    bound = [action.name, arguments, *filter(None, [action.reach.subject, unseen, number])]
    if action.writes_files:  # the same words do something else in another folder or scope
        bound += [str(action.reach.folder), *map(str, action.reach.files)]
        bound += [str(scope) for gate in attempt.gates for scope in gate.write_scopes]
    exactly = json.dumps(bound, sort_keys=True)
    return attempt.execution.pause("approval", key, action.name, "", exactly, arguments=arguments)


def _answer_given(attempt: Attempt, asked: GateEvent) -> Decision | None:
    return attempt.execution.decided(Pause(asked.data["pause"], asked.run_id, "approval", asked.step, "", ""))


def _deadline(attempt: Attempt) -> str | None:
    if limits := [gate.expires for gate in attempt.gates if gate.expires]:
        return (datetime.now(UTC) + min(limits)).isoformat(timespec="milliseconds")
    return None


def _record(verdict: Verdict, action: Action) -> GateDecidedData:
    """The event that starts an allowed call has the rest."""
    data: GateDecidedData = {"then": verdict.then, "reason": verdict.reason}
    if action.destination:
        data["destination"] = action.destination
    if verdict.then != "allow":
        data |= {"name": action.name, "effect_asked": action.effect, "arguments": action.arguments}
    return data


def with_defaults(given: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's arguments, and whatever the tool's defaults add to them at any depth."""
    plain = to_jsonable_python(
        values, by_alias=True, bytes_mode="base64", fallback=lambda v: f"<{type(v).__name__}>"
    )
    filled: dict[str, Any] = _filled(given, plain)
    return filled


def of_a_step(values: Mapping[str, Any], deps: object, seed: bytes) -> tuple[dict[str, Any], str]:
    """Returns a step's arguments as they are shown, and a digest of the data among them that is not shown whole."""
    visible = {name: shown(name, value, deps) for name, value in values.items()}
    visible |= {
        name: glimpse(name, values[name]) for name in visible if len(dump(visible[name])) > MAX_SHOWN_BYTES
    }
    data = {name: value for name, value in values.items() if value is not deps and is_data(value)}
    whole = fingerprint("", data)
    if whole == fingerprint("", {name: visible[name] for name in data}):
        return visible, ""
    return visible, blake2b(whole, digest_size=8, key=seed).hexdigest()


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if _json(before, name) != _json(now, name)]


def describe_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Says why an earlier approval does not cover the call as it is now."""
    changes = [
        f"{name} was {_brief(before, name)} and is now {_brief(now, name)}"
        if name in before
        else f"it was not shown that {name} is {_brief(now, name)}"
        for name in differing(before, now)[:3]
    ]
    return ", and ".join(changes) or "what it acts on has changed"


def _filled(given: Any, plain: Any) -> Any:
    if isinstance(given, dict) and isinstance(plain, dict):
        added = {name: value for name, value in plain.items() if name not in given}
        return {**{name: _filled(value, plain.get(name)) for name, value in given.items()}, **added}
    if isinstance(given, list) and isinstance(plain, list) and len(given) == len(plain):
        return list(map(_filled, given, plain))
    return given


def _json(arguments: Mapping[str, Any], name: str) -> str:
    return json.dumps(arguments[name], sort_keys=True) if name in arguments else ""


def _brief(arguments: Mapping[str, Any], name: str) -> str:
    return shorten(dump(arguments[name]).decode(), 80) if name in arguments else "left out"
