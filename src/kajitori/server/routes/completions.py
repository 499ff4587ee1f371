"""Any agent as a model, for clients that speak OpenAI's Chat Completions."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header
from pydantic import BaseModel

from kajitori.agent.agent import Agent
from kajitori.agent.history import following
from kajitori.core.messages import Message
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store
from kajitori.server import queries, streams
from kajitori.server.caller import Caller, Calling, User
from kajitori.server.chat import Completion, CompletionRequest, Shown, completion_of
from kajitori.server.errors import Refusal, missing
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
async def list_models(caller: Caller) -> ModelList:
    return ModelList(data=[ModelView(id=name) for name in caller.catalog.agents])


@router.get("/models/{name:path}")
async def get_model(caller: Caller, name: str) -> ModelView:
    return ModelView(id=_agent(caller, name).name)


@router.post("/chat/completions", response_model=Completion)
async def create_completion(
    caller: Caller,
    user: User,
    body: CompletionRequest,
    idempotency_key: Annotated[str | None, Header()] = None,
    x_stainless_retry_count: Annotated[int, Header(include_in_schema=False)] = 0,
) -> Any:
    """With `stream`, the answer is server-sent `chat.completion.chunk` objects."""
    agent = _agent(caller, body.model)
    body.check()
    if body.stream:
        caller.streams.check(caller.token_user)
    row = await _run_for(caller, user, agent, body, idempotency_key, x_stainless_retry_count > 0)
    if body.stream:
        return streams.EventStream(caller, _chunks(caller, agent, row, body))
    await caller.supervisor.settled(row)
    return await _ending(caller, row)


def _agent(caller: Calling, name: str) -> Agent[Any]:
    if name not in caller.catalog.agents:
        raise missing("model", name, "model_not_found")
    return caller.catalog.agents[name]


async def _run_for(
    caller: Calling, user: str, agent: Agent[Any], body: CompletionRequest, key: str | None, is_retry: bool
) -> RunRow:
    """The official client sends no key, only a count of its tries, so a retry is known by its body.

    That is in the start of the run's id, where it outlasts the process.
    """
    stem = await run_id_for(user, [key, body.model_dump()])
    async with caller.supervisor.lock(stem):
        if (key or is_retry) and (
            row := await queries.latest(stem, 0 if key else time.time() - RETRY_SECONDS)
        ):
            return await caller.row(row.id)
        run_id = stem + ("0" * 8 if key else secrets.token_hex(4))  # one key is one run, on any server
        launch = following(agent, agent._launch(body.messages[-1].items()), body.history(), run_id)
        options = caller.catalog.options(agent)
        options["settings"] = body.settings(agent)
        await caller.supervisor.start(agent, launch, {**options, "id": run_id, "user": user})
    return await caller.row(run_id)


async def _ending(caller: Calling, row: RunRow) -> Completion:
    run = await run_view(caller, row)
    if caller.supervisor.is_closing and run.status != "completed":
        when = "in the fleet" if await Store().in_fleet(run.id) else "once it is back"
        raise Refusal(503, "closing", f"The server is shutting down. Run {run.id} goes on {when}.")
    return completion_of(run)


async def _chunks(
    caller: Calling, agent: Agent[Any], row: RunRow, body: CompletionRequest
) -> AsyncGenerator[bytes, None]:
    head = {"id": f"chatcmpl-{row.id}", "object": "chat.completion.chunk", "created": int(row.created)}
    head["model"] = row.name

    def chunk(delta: dict[str, str], finish: str | None = None, **more: Any) -> bytes:
        return streams.frame(
            {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}
        )

    # Where the words of the model are not yet the answer, the client would keep what a hook meant to replace.
    hooks = agent._hooks
    is_held = agent._output or hooks.before_finish or len(hooks.after_model) > len(hooks.text_filter)
    shown, spoke = Shown(), time.monotonic()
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


def _words(shown: Shown, item: streams.Item) -> str:
    match item.kind:
        case "reply":
            return shown.replace(item.data["text"], item.data["step"])
        case "text.delta":
            return shown.add(item.data["text"])
        case "model.finished":
            return shown.replace(Message.from_data(item.data["data"]["message"]).text, item.data["step"])
    return ""
