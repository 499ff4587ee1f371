"""These routes offer any agent as a model, for clients that speak OpenAI's Chat Completions."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Request
from pydantic import BaseModel

from kajitori.agent.agent import Agent
from kajitori.agent.client_history import following
from kajitori.core.events import FINAL
from kajitori.core.messages import Message
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.rows import RunRow
from kajitori.server import queries, streams
from kajitori.server.caller import Caller, CurrentCaller, User, end_user_for
from kajitori.server.chat import END_USER_HEADER, Completion, CompletionRequest, StreamedText, completion_of
from kajitori.server.errors import ApiError, missing
from kajitori.server.retries import TRY, RequestTry
from kajitori.server.supervisor import run_id_for
from kajitori.server.views import run_view

router = APIRouter(tags=["openai"])
RETRY_SECONDS = 3_600  # the official client waits ten minutes for each of its three tries


class ModelView(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "kajitori"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelView]


@router.get("/models")
async def list_models(caller: CurrentCaller) -> ModelList:
    return ModelList(data=[ModelView(id=name) for name in caller.catalog.agents])


@router.get("/models/{name:path}")
async def get_model(caller: CurrentCaller, name: str) -> ModelView:
    return ModelView(id=_agent(caller, name).name)


@router.post("/chat/completions", response_model=Completion)
async def create_completion(
    request: Request,
    caller: CurrentCaller,
    user: User,
    body: CompletionRequest,
    idempotency_key: Annotated[str | None, Header()] = None,
    named: Annotated[str | None, Header(alias=END_USER_HEADER, description="The end user.")] = None,
) -> Any:
    """With `stream`, the answer is server-sent `chat.completion.chunk` objects."""
    agent = _agent(caller, body.model)
    body.check()
    if body.stream:
        caller.streams.check(caller.token_user)
    row = await _run_for(caller, user, named, agent, body, idempotency_key, request.scope.get(TRY))
    if body.stream:
        return streams.EventStream(caller, _chunks(caller, agent, row, body))
    await caller.supervisor.settled(row)
    return await _ending(caller, row)


def _agent(caller: Caller, name: str) -> Agent[Any]:
    if name not in caller.catalog.agents:
        raise missing("model", name, "model_not_found")
    return caller.catalog.agents[name]


async def _run_for(
    caller: Caller,
    holder: str,
    named: str | None,
    agent: Agent[Any],
    body: CompletionRequest,
    key: str | None,
    this: RequestTry | None,
) -> RunRow:
    """A request is a new run unless its key, or its client's count of tries, shows it to be an earlier one's."""
    name = named or body.end_user()
    user = end_user_for(holder, name) if name else holder
    sender = user if named else holder  # a name in the body is part of the id already
    if key:
        run_id = await run_id_for(sender, [key, body.model_dump()]) + "0" * 8
    elif this:
        stem = await run_id_for(sender, [None, body.model_dump()])
        if not await this.recognise():
            await _check_harmless_twice(caller, stem)
        run_id = stem + await this.attend()
    else:
        run_id = await run_id_for(user)
    async with caller.supervisor.lock(run_id):
        if await current_journal().lookup(run_id) is None:
            given = following(agent, agent.input_from(body.messages[-1].items()), body.history(), run_id)
            options = caller.catalog.options(agent)
            options["settings"] = body.settings(agent)
            await caller.supervisor.start(agent, given, {**options, "id": run_id, "user": user})
    return await caller.row(run_id)


async def _check_harmless_twice(caller: Caller, stem: str) -> None:
    """Either the earlier tries of this retry never arrived, or one did and its answer was lost on the way back.

    To join a run with the same body could give another request's answer, and a new run could repeat an effect.
    """
    journal = current_journal()
    for row in await queries.made_since(stem, time.time() - RETRY_SECONDS):
        if row.erased:
            continue
        if row.status not in FINAL and not await _has_acted(journal, row):
            await caller.supervisor.settled(row)
            row = await journal.row(row.id)
        if row.status in ("queued", "running", "paused") or await _has_acted(journal, row):
            message = (
                f"This is a retry, and it cannot be told whether run {row.id}, which had the same body, was an "
                f"earlier try of it or another request. Nothing was started. See /api/runs/{row.id}, and send the "
                "request again if it is still wanted. An Idempotency-Key header leaves no such doubt."
            )
            raise ApiError(409, "ambiguous_retry", message)


async def _has_acted(journal: Journal, row: RunRow) -> bool:
    for each in (row, *await journal.descendants(row.id)):
        for event in await journal.events(each.id):
            if event.kind in ("tool.started", "step.started") and event.data.get("effect", "read") != "read":
                return True
    return False


async def _ending(caller: Caller, row: RunRow) -> Completion:
    run = await run_view(caller, row)
    if caller.supervisor.is_closing and run.status != "completed":
        when = "in the fleet" if await current_journal().in_fleet(run.id) else "once it is back"
        raise ApiError(503, "closing", f"The server is shutting down. Run {run.id} goes on {when}.")
    return completion_of(run)


async def _chunks(
    caller: Caller, agent: Agent[Any], row: RunRow, body: CompletionRequest
) -> AsyncGenerator[bytes, None]:
    head = {"id": f"chatcmpl-{row.id}", "object": "chat.completion.chunk", "created": int(row.created)}
    head["model"] = row.name

    def chunk(delta: dict[str, str], finish: str | None = None, **more: Any) -> bytes:
        return streams.frame(
            {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}
        )

    # Where the words of the model are not yet the answer, the client would keep what a hook meant to replace.
    hooks = agent.hooks
    is_held = agent.typed_output or hooks.before_finish or len(hooks.after_model) > len(hooks.text_filter)
    shown, spoke = StreamedText(row.id), time.monotonic()
    yield chunk({"role": "assistant", "content": ""})
    async for item in streams.follow(caller, [row], 0):
        if text := "" if is_held else _words(shown, item):
            yield chunk({"content": text})
        elif time.monotonic() - spoke > streams.KEEP_ALIVE:
            yield streams.frame(None)
        else:
            continue
        spoke = time.monotonic()
    completion = await _ending(caller, row)
    (choice,) = completion.choices
    if text := shown.replace(choice.message.content):
        yield chunk({"content": text})
    yield chunk({}, choice.finish_reason, kajitori=completion.kajitori)
    if body.stream_options and body.stream_options.include_usage:
        yield streams.frame({**head, "choices": [], "usage": completion.usage})
    yield b"data: [DONE]\n\n"


def _words(shown: StreamedText, item: streams.Item) -> str:
    match item.kind:
        case "model.failed":
            shown.try_again(item.data["step"])
        case "reply":
            shown.try_again(item.data["step"])
            return shown.replace(item.data["text"], item.data["step"])
        case "text.delta":
            return shown.add(item.data["text"])
        case "model.finished":
            text = Message.from_data(item.data["data"]["message"]).text
            return shown.replace(text, item.data["step"], is_whole=True)
    return ""
