"""This module finds the messages in events, each with its time and the label of all that it could be made from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, cast

from kajitori.core.capability import RunContext
from kajitori.core.events import Event
from kajitori.core.labels import Label, joined
from kajitori.core.messages import Message
from kajitori.core.text import dump
from kajitori.journal.folds import EarlierTurns
from kajitori.memory.archive import Said

if TYPE_CHECKING:
    from kajitori.agent.context import AgentContext


def messages_in(events: Iterable[Event], *, results: bool = False) -> Iterator[Said]:
    """Yields what the user and the model said and, on request, what tools returned, but not what the harness added."""
    thread, held = "", Label("assistant")
    for event in events:
        time = datetime.fromtimestamp(event.time, UTC)
        own = [Label.from_data(label, time) for label in event.data.get("labels", ())]
        if event.kind == "run.created":
            thread = event.data.get("thread") or ""
        if own:
            held = joined([held, *own], "assistant")
        speaker, text, label = "assistant", "", held
        if (event.kind == "run.created" and "message" in event.data) or (
            event.kind == "message" and "command" in event.data
        ):
            speaker, text, label = "user", Message.from_data(event.data["message"]).text, joined(own, "user")
            speaker = "task" if "parent" in event.data else speaker  # which a model may have written
        elif event.kind == "model.finished":
            message = Message.from_data(event.data["message"])
            calls = [call for call in message.calls if results or call.name == "final_answer"]
            text = "\n".join(
                [message.text, *(f"{call.name} {dump(call.arguments).decode()}" for call in calls)]
            )
        elif event.kind == "tool.finished" and results:
            speaker = f"result of {event.data['name']}"
            text = event.data.get("condensed") or event.data["text"][: event.data.get("shown")]
        if text := text.strip():
            yield Said(f"{event.run_id}/{event.seq}", thread, speaker, text, time, label, event.run_id)


def earlier_turns_of(ctx: RunContext) -> EarlierTurns:
    """Returns what `ctx.earlier` is read from, which can be folded without reading it all."""
    return cast("AgentContext", ctx).attempt.earlier


def by_turn(messages: Iterable[Said]) -> dict[str, list[Said]]:
    turns: dict[str, list[Said]] = {}
    for message in messages:
        turns.setdefault(message.run or "", []).append(message)
    return turns


def day(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d}"
