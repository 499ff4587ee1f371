"""These routes start, list, steer and follow runs."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from kajitori import runs
from kajitori.agent.agent import Agent
from kajitori.core.errors import RunBusy, UsageError
from kajitori.core.events import Choice, Decision, Status
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import LAST_SEQ, RunRow
from kajitori.runtime.program import MAX_INPUT_IMAGES, ResumeOptions, RunInput
from kajitori.runtime.run import RunState
from kajitori.server import queries, streams
from kajitori.server.caller import Caller, CurrentCaller, OnlyUser, OwnRun, User
from kajitori.server.catalog import Catalog, Served
from kajitori.server.errors import ApiError
from kajitori.server.routes.approvals import ALREADY_DECIDED, MAX_NOTE_CHARACTERS
from kajitori.server.supervisor import run_id_for
from kajitori.server.views import Body, Name, RunChoices, RunView, image_from, run_after, run_view

router = APIRouter(tags=["runs"])
_Key = Annotated[Name | None, Field(description="The same key again gives the same run, and starts nothing.")]
_SSE: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
}


class Start(RunChoices):
    agent: Name = Field(description="The name of an agent or a workflow.")
    input: str | dict[str, Any] = Field(
        default="", description="Text for an agent, and arguments by name for a workflow."
    )
    images: list[str] = Field(default=[], max_length=MAX_INPUT_IMAGES, description="Data URLs.")
    thread: Name | None = None
    idempotency_key: _Key = None


class Answer(Body):
    choice: Choice
    pause: Name | None = Field(default=None, description="Which pause, if the run has several.")
    note: str = Field(default="", max_length=MAX_NOTE_CHARACTERS)
    result: Any = Field(default=None, description="The `answer`, or what a step that `happened` returned.")
    arguments: dict[str, Any] | None = Field(default=None, description="For `edit`: those that change.")


class Resume(RunChoices):
    decision: Answer | None = None


class Fork(RunChoices):
    at: int | None = Field(
        default=None, description="The last event kept. By default, just before the last call."
    )
    repeat_effects: bool = Field(default=False, description="Let it do again the effects after that event.")
    idempotency_key: _Key = None


class Say(Body):
    text: str


class RunPage(BaseModel):
    runs: list[RunView]
    next: str | None = Field(description="The `before` of the next page, if there is one.")


class Deleted(BaseModel):
    deleted: list[str]


@router.post("/runs")
async def start_run(caller: CurrentCaller, user: User, body: Start) -> RunView:
    program = caller.catalog.named(body.agent)
    given, options = _run_input(caller.catalog, program, body), caller.catalog.options(program, *body.chosen)
    run_id = await run_id_for(user, body.idempotency_key)
    await caller.supervisor.start(
        program, given, {**options, "id": run_id, "user": user, "thread": body.thread}
    )
    return await run_after(caller, run_id, body)


@router.get("/runs")
async def list_runs(
    caller: CurrentCaller,
    user: OnlyUser,
    agent: str | None = None,
    status: Status | None = None,
    thread: str | None = None,
    before: str | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
) -> RunPage:
    """Lists runs, newest first, without sub-agents."""
    start = await caller.row(before) if before else None
    rows = await queries.page(limit + 1, start, holder=user, name=agent, status=status, thread=thread)
    views = [await run_view(caller, row) for row in rows[:limit]]
    return RunPage(runs=views, next=views[-1].id if len(rows) > limit else None)


@router.get("/runs/{run_id}")
async def get_run(caller: CurrentCaller, row: OwnRun) -> RunView:
    return await run_view(caller, row)


@router.delete("/runs/{run_id}")
async def delete_run(caller: CurrentCaller, run_id: str, forks: bool = False) -> Deleted:
    """Erases its text for good, with what memory has kept of it. Doing it again finishes one that was interrupted."""
    row = await current_journal().lookup(run_id)
    if not (row and row.erased and await current_journal().was_of(row, caller.token_user)):
        row = await caller.row(run_id)
    return Deleted(deleted=await runs.delete(row.id, forks=forks))


@router.post("/runs/{run_id}/cancel")
async def cancel_run(caller: CurrentCaller, row: OwnRun) -> RunView:
    await current_runtime().cancel(row.id)
    return await run_view(caller, row)


@router.post("/runs/{run_id}/send")
async def send_to_run(caller: CurrentCaller, row: OwnRun, body: Say) -> RunView:
    """The model reads the text before its next call."""
    program = await caller.program_of(row)
    await current_runtime().send(row.id, body.text, program=program if isinstance(program, Agent) else None)
    return await run_view(caller, row)


@router.post("/runs/{run_id}/resume")
async def resume_run(caller: CurrentCaller, row: OwnRun, body: Resume = Resume()) -> RunView:  # noqa: B008
    """Goes on after a pause, a failure or a limit."""
    program = await _served(caller, row)
    options = await _changes(caller, program, row, body)
    await caller.supervisor.check_room(row.user, row.id)
    runtime, journal = current_runtime(), current_journal()
    await runtime.check_resume(program, row.id, options)
    decision = body.decision and Decision(**dict(body.decision), by=caller.token_user or "")
    wakes = decision is not None and await journal.in_fleet(row.id)
    if decision and wakes and any(body.chosen):  # the workers must get the changes with the decision
        meant = [
            pause.id
            for pause in (await runtime.get(row.id, program)).pauses
            if decision.pause in (None, pause.id)
        ]
        if len(meant) == 1 and await journal.answered(meant[0]):
            raise ApiError(409, "already_decided", ALREADY_DECIDED)
        await caller.supervisor.resume(program, row.id, row.user, options, decision=decision)
        return await run_after(caller, row.id, body)
    at = await journal.last_seq(row) if decision else None
    if decision and not await runtime.decide(row.id, decision):
        raise ApiError(409, "already_decided", ALREADY_DECIDED)
    try:
        if not (wakes and row.status == "paused"):
            await caller.supervisor.resume(program, row.id, row.user, options, at=None if wakes else at)
    except RunBusy:
        if decision is None or any(body.chosen):  # else whoever has it acts on the decision
            raise
    return await run_after(caller, row.id, body)


@router.post("/runs/{run_id}/fork")
async def fork_run(caller: CurrentCaller, row: OwnRun, body: Fork = Fork()) -> RunView:  # noqa: B008
    """Starts a new run that shares this one's events up to `at`. It does an effect again only with `repeat_effects`."""
    program = await _served(caller, row)
    options = await _changes(caller, program, row, body)
    fork_id = await run_id_for(row.user, body.idempotency_key and [row.id, body.at, body.idempotency_key])
    async with caller.supervisor.lock(fork_id):
        if await current_journal().lookup(fork_id) is None:
            await caller.supervisor.check_room(row.user, fork_id)
            await current_runtime().check_fork(program, row.id, options)
            await current_runtime().fork(row.id, body.at, id=fork_id, repeat_effects=body.repeat_effects)
            with contextlib.suppress(RunBusy):
                await caller.supervisor.resume(program, fork_id, row.user, options)
    return await run_after(caller, fork_id, body)


@router.get("/runs/{run_id}/stream", response_class=Response, responses=_SSE)
async def stream_run(
    caller: CurrentCaller,
    run_id: str,
    after: Annotated[int, Query(ge=0, le=LAST_SEQ)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=LAST_SEQ)] = None,
    follow: Annotated[bool, Query(description="Stay open through pauses, until the run is final.")] = False,
) -> Response:
    """Sends the run's events as server-sent events. An id is a sequence number in this run's journal."""
    ancestry = await caller.ancestry(run_id)
    start = after if last_event_id is None else last_event_id
    if start > (last := await current_journal().last_seq(ancestry[0])):
        raise UsageError(f"Run {run_id} has events up to {last}, and none numbered {start}.")

    async def frames() -> AsyncGenerator[bytes, None]:
        async for kind, data, seq in streams.follow(caller, ancestry, start, until_final=follow):
            yield streams.frame(await run_view(caller, ancestry[0]) if kind == "end" else data, kind, seq)

    return streams.EventStream(caller, frames())


def _run_input(catalog: Catalog, program: Served, body: Start) -> RunInput:
    if isinstance(program, Agent):
        if not isinstance(body.input, str):
            raise UsageError(f"{program.name} is an agent, so its input is a string.")
        return program.input_from([body.input, *map(image_from, body.images)])
    if body.images:
        raise UsageError(f"{program.name} is a workflow, and takes no images.")
    if isinstance(body.input, str):
        return program.input_from_text(body.input)
    values = catalog.signatures[program.name].validate(body.input)
    if unknown := body.input.keys() - values.keys():
        raise UsageError(f"{program.name} has no argument {min(unknown)!r:.80}.")
    return program.input_from((), {name: values[name] for name in body.input})


async def _changes(caller: Caller, program: Served, row: RunRow, body: RunChoices) -> ResumeOptions:
    """To name the model that a run has anyway changes nothing, and so must not take it out of the fleet."""
    model, budget = body.chosen
    if model and model == caller.catalog.default_model(program):
        has_another = "model" in RunState(await current_journal().events(row.id)).overrides
        model = model if has_another or caller.catalog.replaces_models else None
    return caller.catalog.changes(program, model, budget)


async def _served(caller: Caller, row: RunRow) -> Served:
    if row.parent:
        raise UsageError(f"Run {row.id} is part of run {row.parent}. Use that one.")
    if (program := await caller.program_of(row)) is None:
        message = f"This server does not have the code of run {row.id}. Use `kajitori runs` on its machine."
        raise ApiError(409, "not_served", message)
    return program
