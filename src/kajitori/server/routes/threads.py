"""These routes serve conversations, as a chat shows them."""

from __future__ import annotations

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from kajitori import memory
from kajitori.core.events import Decision, Event
from kajitori.core.messages import Image, Message, Reasoning
from kajitori.durable.keys import tool_call_key
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.server import queries
from kajitori.server.caller import Caller, CurrentCaller, OwnRun, User
from kajitori.server.errors import missing
from kajitori.server.views import Body, Name, RunView, run_view

router = APIRouter(tags=["threads"])
_SHOWN_CHARACTERS = 4_000


class ThreadView(BaseModel):
    id: str
    title: str
    agent: str | None = Field(description="Of its latest turn.")
    turns: int
    created_at: datetime
    updated_at: datetime


class CallShown(BaseModel):
    id: str
    name: str
    arguments: dict[str, Any]
    step: str = Field(description="As in its events, its span and its pause.")
    status: Literal["pending", "running", "done", "failed"] = "pending"
    result: str | None = None
    is_cut: bool = Field(default=False, description="Whether the step has more of the result.")
    decision: Decision | None = None


class ChatMessage(BaseModel):
    role: Literal["user", "assistant", "notice"]
    seq: int
    step: str
    time: float
    text: str
    reasoning: str = ""
    images: list[str] = Field(default=[], description="Data URLs.")
    calls: list[CallShown] = []
    model: str | None = None


class Turn(BaseModel):
    run: RunView
    messages: list[ChatMessage]
    seq: int = Field(description="The last event that `messages` covers. Open the run's stream `after` it.")


class TurnPage(BaseModel):
    turns: list[Turn] = Field(description="Oldest first.")
    next: str | None = Field(description="The `before` of the page of earlier turns, if there is one.")


class Title(Body):
    title: Name


@router.get("/threads")
async def list_threads(user: User, limit: Annotated[int, Query(ge=1, le=1_000)] = 100) -> list[ThreadView]:
    """Lists threads, the most recently used first."""
    found = []
    for thread in await memory.threads(user, limit=limit):
        latest = await queries.page(1, user=user, thread=thread.id)
        found.append(ThreadView(**asdict(thread), agent=latest[0].name if latest else None))
    return found


@router.get("/threads/{thread:any_text}")
async def get_thread(
    caller: CurrentCaller,
    user: User,
    thread: str,
    before: str | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> TurnPage:
    """Returns a thread's latest turns."""
    rows = await queries.page(
        limit + 1, await caller.row(before) if before else None, user=user, thread=thread
    )
    if not (rows or before):
        raise missing("thread", thread)
    turns = [await _turn(caller, row) for row in reversed(rows[:limit])]
    return TurnPage(turns=turns, next=turns[0].run.id if len(rows) > limit else None)


@router.patch("/threads/{thread:any_text}", status_code=204, response_model=None)
async def rename_thread(user: User, thread: str, body: Title) -> None:
    if not await queries.page(1, user=user, thread=thread):
        raise missing("thread", thread)
    await memory.rename(thread, body.title, user=user)


@router.get("/runs/{run_id}/messages")
async def get_messages(caller: CurrentCaller, row: OwnRun) -> Turn:
    """Returns one run as a turn of a chat, whether or not it has a thread."""
    return await _turn(caller, row)


async def _turn(caller: Caller, row: RunRow) -> Turn:
    run = await run_view(caller, row)  # first, so that a run that has ended comes with all of its messages
    events = await current_journal().events(row.id)
    return Turn(run=run, messages=_messages(events), seq=events[-1].seq)


def _messages(events: list[Event]) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    calls: dict[str, CallShown] = {}
    replies = 0
    for event in events:
        if event.kind == "notice":
            messages.append(ChatMessage(role="notice", text=event.data["text"], **_place(event)))
        elif event.kind in ("run.created", "model.finished", "message") and "message" in event.data:
            message = Message.from_data(event.data["message"])
            replies += message.role == "assistant"
            # What the harness and its capabilities tell the model is in the context, and not in the chat.
            if event.kind != "message" or message.role == "assistant" or "command" in event.data:
                messages.append(_shown(message, event, replies))
                calls |= {call.step: call for call in messages[-1].calls}
        elif call := calls.get(event.step):
            if event.kind == "tool.started":
                call.status = "running"
            elif event.kind == "pause.decided":
                call.decision = Decision(**event.data["decision"])
            elif event.kind == "tool.finished":
                text = event.data["text"]
                call.status = "failed" if event.data.get("is_error") else "done"
                call.result, call.is_cut = text[:_SHOWN_CHARACTERS], len(text) > _SHOWN_CHARACTERS
    return messages


def _shown(message: Message, event: Event, reply: int) -> ChatMessage:
    return ChatMessage(
        role="assistant" if message.role == "assistant" else "user",
        text=message.text,
        reasoning="".join(part.text for part in message.parts if isinstance(part, Reasoning)),
        images=[
            f"data:{part.media_type};base64,{part.data}" for part in message.parts if isinstance(part, Image)
        ],
        calls=[
            CallShown(id=call.id, name=call.name, arguments=call.arguments, step=tool_call_key(reply, index))
            for index, call in enumerate(message.calls, 1)
        ],
        model=event.data.get("model"),
        **_place(event),
    )


def _place(event: Event) -> dict[str, Any]:
    return {"seq": event.seq, "step": event.step, "time": event.time}
