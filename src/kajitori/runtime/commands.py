"""Any process can cancel a run, or send it a message or a decision, without owning it."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from kajitori.core.errors import RunBusy, UsageError
from kajitori.core.events import APPROVALS, FINAL, Choice, Decision, Pause, creation
from kajitori.core.secrets import of_environment
from kajitori.core.text import dump
from kajitori.durable.execution import Execution
from kajitori.journal.journal import Journal
from kajitori.journal.log import Command
from kajitori.journal.sealing import Unreadable
from kajitori.runtime import steering
from kajitori.runtime.program import Program, to_message
from kajitori.runtime.run import RunState, load

if TYPE_CHECKING:
    from kajitori.control.guards.capability import Guards
    from kajitori.events import RunCreatedData

CANCEL_WAIT = 15.0
CANCELLED = "It was cancelled."
Decisions = Choice | Decision | Sequence[Decision]


async def cancel(journal: Journal, run_id: str, reason: str = CANCELLED) -> None:
    """Returns once the run is final. The command stands even if the wait for a stuck owner is given up."""
    with contextlib.suppress(UsageError):  # it is final already, or does not exist, which the next line says
        await journal.post(run_id, Command("cancel", "cancel", {"reason": reason}))
    deadline = time.monotonic() + CANCEL_WAIT + journal.database.lease_seconds
    while (status := (await journal.row(run_id)).status) not in FINAL:
        # One that is due in the fleet need not wait for a worker.
        if not await journal.database.is_taken(run_id):
            with contextlib.suppress(RunBusy):
                await _cancel_unowned(journal, run_id, reason)
        elif time.monotonic() > deadline:
            raise RunBusy(
                f"The process that owns run {run_id} is not answering. The run takes no further step, "
                "and is cancelled as soon as that process moves or ends."
            )
        else:
            await asyncio.sleep(0.01)
    if status == "cancelled":
        await cancel_descendants(journal, run_id, reason)


async def cancel_descendants(journal: Journal, run_id: str, reason: str) -> None:
    for row in await journal.descendants(run_id):
        if row.parent == run_id and row.status not in FINAL:
            await cancel(journal, row.id, reason)


async def _cancel_unowned(journal: Journal, run_id: str, reason: str) -> None:
    lease = await journal.claim(run_id)
    try:
        state = RunState(lease.events)
        if state.status not in FINAL:
            execution = Execution(lease)
            for command in [
                each for each in lease.inbox.values() if each.kind == "decision" and "sealed" in each.data
            ]:
                is_guarded = "guards" in lease.events[0].data  # and its guards are not here to read the words
                data = steering.without_words(command.data) if is_guarded else await _readable(command.data)
                lease.inbox[command.id] = replace(command, data=data)
            for pause in state.pauses:
                execution.decided(pause)  # an answer that was given is part of the record
            cause: Any = lease.inbox["cancel"].data.get("cause", "") if "cancel" in lease.inbox else ""
            await execution.record_afterwards("run.cancelled", reason, cause, command="cancel")
    finally:
        lease.release()


async def supersede(journal: Journal, run_id: str) -> None:
    """A new turn has come on a thread that waits for an approval."""
    approvals = [pause for pause in (await load(journal, run_id)).pauses if pause.kind in APPROVALS]
    if not approvals:
        return
    reason = "Its approval was superseded by a new turn on the thread."
    # Or a worker would go on from the first rejection, before the cancel has come.
    async with journal.held_back(run_id, must=False):
        for pause in approvals:
            decision = Decision("reject", pause.id, "Superseded by a new turn on the thread.", by="kajitori")
            with contextlib.suppress(UsageError):  # another turn has just done the same
                await journal.post(pause.run_id, Command(pause.id, "decision", asdict(decision)))
        with contextlib.suppress(UsageError):
            await journal.post(run_id, Command("cancel", "cancel", {"reason": reason, "cause": "superseded"}))
    await cancel(journal, run_id, reason)


async def send(journal: Journal, run_id: str, text: str, program: Program[Any] | None = None) -> None:
    """Posts a message. Without the program, its hooks see the text when the run takes it. Raises `Blocked`."""
    if "message" not in (created := await _created(journal, run_id)):
        raise UsageError(f"Run {run_id} has no conversation to send a message to.")
    data: dict[str, Any] = {"text": to_message(text).text}
    if program:
        screened = await program.screen(to_message(text), created["user"])
        labels = [label.to_data() for label in screened.labels]
        data = {"text": screened.message.text, "notices": list(screened.notices), "labels": labels}
    data = await steering.sealed(data, created, () if program else None)
    await journal.post(run_id, Command(secrets.token_hex(8), "message", data))


async def decide(
    journal: Journal,
    run_id: str,
    given: Decisions,
    still_open: Sequence[Pause] = (),
    guards: Sequence[Guards] | None = None,
) -> bool:
    """Posts decisions, and returns False if someone else had answered first, in which case their answer stands.

    `still_open` are the pauses of a run that has gone back to work on the answer to another. `guards` are the
    program's, if it is at hand. Raises `Blocked`, and then none of the decisions is given.
    """
    run = await load(journal, run_id)
    listed = (
        [Decision(given)] if isinstance(given, str) else [given] if isinstance(given, Decision) else given
    )
    if run.status in FINAL:
        return False
    answers = [(_pause_for(run.id, run.pauses or still_open, decision), decision) for decision in listed]
    for pause, decision in answers:
        if (decision.choice == "edit") != bool(decision.arguments and isinstance(decision.arguments, dict)):
            raise UsageError("An edit, and no other decision, takes the arguments that change, by name.")
        if (
            pause.has_expired
            and decision.choice not in ("reject", "wake")
            and not await journal.answered(pause.id)
        ):
            raise UsageError(
                f"The time to answer for {pause.name} expired at {pause.expires_at}, so it counts as rejected. "
                "Resume the run without a decision."
            )
    posts = []
    for pause, decision in answers:
        at = datetime.now(UTC).isoformat(timespec="seconds")
        signed = replace(decision, pause=pause.id, by=decision.by or _who(), at=at)
        try:
            data = from_json(dump(asdict(signed)))
        except (TypeError, ValueError) as error:
            raise UsageError(f"A decision's result and arguments must be JSON: {error}") from None
        _check_holds_no_secret([data["result"], data["arguments"]])
        if steering.words_of(data):
            data = await steering.sealed(
                data,
                await _created(journal, pause.run_id),
                guards if pause.run_id == run_id else guards or None,
            )
        posts.append((pause.run_id, Command(pause.id, "decision", data)))
    are_first = [await journal.post(*post) for post in posts]
    return all(are_first)


async def waiting_decisions(journal: Journal, run_id: str) -> list[Decision]:
    """Returns the decisions that the run has not taken yet.

    No guard has seen their words, so those must not be stored.
    """
    waiting = [command.data for command in await journal.waiting(run_id) if command.kind == "decision"]
    return [Decision(**await _readable(data)) for data in waiting]


def _check_holds_no_secret(for_code: Any) -> None:
    """The journal would mask it, and the code would get the marker in its place."""
    known, payload = of_environment(), dump(for_code)
    if known.are_in(payload):
        marker = known.marker_in(dump(known.masked(dump({"given": for_code}))))
        raise UsageError(
            f"The answer holds {marker or 'a secret'}, a value from the environment, which is never stored. "
            "Leave it out, and have the code read the variable."
        )


async def _readable(data: dict[str, Any]) -> dict[str, Any]:
    try:
        return await steering.opened(data)
    except Unreadable:
        return steering.without_words(data)


async def _created(journal: Journal, run_id: str) -> RunCreatedData:
    return creation(await journal.events(run_id, upto=1))


def _pause_for(run_id: str, pauses: Sequence[Pause], decision: Decision) -> Pause:
    if not pauses:
        raise UsageError(f"Run {run_id} is not waiting for a decision. Resume it without one.")
    matches = [pause for pause in pauses if decision.pause in (None, pause.id)]
    if len(matches) != 1:
        listing = "".join(f"\n  {pause.id}: {pause.reason}" for pause in pauses)
        problem = f"has {len(pauses)} pauses" if matches else f"has no pause {decision.pause!r}"
        raise UsageError(f"Run {run_id} {problem}. Say which one you mean:{listing}")
    if decision.choice not in matches[0].choices:
        choices = " or ".join(matches[0].choices)
        raise UsageError(f"{matches[0].reason} The answer is {choices}, not {decision.choice!r}.")
    return matches[0]


def _who() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError, ImportError):
        return "unknown"
