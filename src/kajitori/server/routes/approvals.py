"""These routes list and answer the calls that wait for a person."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field

from kajitori.core.errors import RunBusy
from kajitori.core.events import APPROVALS, Decision
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.server import queries
from kajitori.server.caller import Caller, CurrentCaller, OnlyUser
from kajitori.server.errors import ApiError, missing
from kajitori.server.views import PauseView, RunView, WaitOption, pause_view, run_after

router = APIRouter(tags=["approvals"])
MAX_NOTE_CHARACTERS = 10_000
ALREADY_DECIDED = "That has been answered already, and the first answer stands."


class Approval(PauseView):
    run: str = Field(description="The top-level run that waits.")
    agent: str
    user: str
    thread: str | None


class ApprovalAnswer(WaitOption):
    choice: Literal["approve", "edit", "reject"]
    arguments: dict[str, Any] | None = Field(default=None, description="For `edit`: those that change.")
    note: str = Field(
        default="", max_length=MAX_NOTE_CHARACTERS, description="The model is told that of a rejection."
    )


@router.get("/approvals")
async def list_approvals(caller: CurrentCaller, user: OnlyUser) -> list[Approval]:
    """Lists the calls that wait, oldest first."""
    found = []
    for row, pause in await queries.open_pauses(user):
        if pause.kind in APPROVALS and not pause.has_expired:
            where = {"run": row.id, "agent": row.name, "user": row.user, "thread": row.thread}
            found.append(Approval.model_validate({**dict(await pause_view(pause, row.user)), **where}))
    return found


@router.post("/approvals/{approval_id}")
async def decide_approval(caller: CurrentCaller, approval_id: str, body: ApprovalAnswer) -> RunView:
    """Answers, and resumes the run if this server has its code. The answer itself wakes a run in the fleet."""
    found = await queries.open_pauses(caller.token_user, containing=approval_id)
    waiting = {pause.id: (row, pause) for row, pause in found}
    if approval_id not in waiting or waiting[approval_id][1].kind not in APPROVALS:
        raise await _why_not(caller, approval_id)
    row, pause = waiting[approval_id]
    seq = await current_journal().last_seq(row)
    decision = Decision(
        body.choice, pause.id, body.note, by=caller.token_user or "", arguments=body.arguments
    )
    if not await current_runtime().decide(row.id, decision, still_open=[pause]):
        raise ApiError(409, "already_decided", ALREADY_DECIDED)
    if not await current_journal().in_fleet(row.id) and (program := await caller.program_of(row)):
        with contextlib.suppress(RunBusy, ApiError):  # the answer stands, for its owner or a later sweep
            await caller.supervisor.resume(program, row.id, row.user, caller.catalog.changes(program), at=seq)
    return await run_after(caller, row.id, body)


async def _why_not(caller: Caller, approval_id: str) -> ApiError:
    if run_id := await queries.decided_in(approval_id):
        with contextlib.suppress(ApiError):  # it is someone else's
            await caller.row(run_id)
            return ApiError(409, "already_decided", ALREADY_DECIDED)
    return missing("approval", approval_id)
