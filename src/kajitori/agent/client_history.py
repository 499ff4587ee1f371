"""A conversation that the caller keeps is recorded as the turn before a run, so that it reads as a thread does."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kajitori.agent.agent import Agent
from kajitori.core.errors import Blocked
from kajitori.core.labels import Label
from kajitori.core.messages import Message
from kajitori.journal.journal import current_journal
from kajitori.runtime.guarding import guards_of, placeholders_in
from kajitori.runtime.program import RunInput

if TYPE_CHECKING:
    from kajitori.events import MessageData, RunCreatedData


class Earlier(NamedTuple):
    message: Message
    label: Label
    pin: bool = False


def following(agent: Agent[Any], launch: RunInput, history: Sequence[Earlier], run_id: str) -> RunInput:
    """Returns the input of the new run `run_id`, after these messages. They are part of it, and are deleted with it."""

    async def data(user: str) -> dict[str, Any]:
        own = await launch.data(user)  # first, so that an input that is blocked leaves nothing behind
        screened = [found for each in history if (found := await _screened(agent, each, user))]
        # The caller has sent the replies too, so a placeholder in one counts as if the user had typed it.
        names = placeholders_in(guards_of(agent), screened)
        return {**own, "follows": await _record(screened, names, user, run_id)} if screened else own

    return RunInput(launch.identity, data)


async def _screened(agent: Agent[Any], earlier: Earlier, user: str) -> MessageData | None:
    try:
        foreign = range(len(earlier.message.parts)) if earlier.label.trust == "untrusted" else ()
        screened = await agent.screen(replace(earlier.message, role="user"), user, foreign)
    except Blocked:  # a chat client sends again what was refused, and would be refused for ever
        return None
    return {
        "message": replace(screened.message, role=earlier.message.role).to_data(),
        "reason": "the client's history",
        "labels": [label.to_data() for label in (earlier.label, *screened.labels)],
        "pin": earlier.pin or "",
    }


async def _record(messages: list[MessageData], placeholders: list[str], user: str, parent: str) -> list[Any]:
    created: RunCreatedData = {
        "name": "history",
        "user": user,
        "parent": parent,
        "seed": secrets.token_hex(16),
    }
    lease = await current_journal().create(secrets.token_hex(12), {**created, "arguments": {}})
    assert lease is not None
    try:
        for message in messages:
            lease.append("message", "", message)
        if placeholders:
            from kajitori.control.guards.placeholders import note_of

            lease.append("note", "", note_of(placeholders))
        return [lease.run_id, (await lease.commit("run.completed", "", {"output": None})).seq]
    finally:
        lease.release()
