"""These routes serve what only the page needs: the state of the project, its users, reports and evals."""

from __future__ import annotations

import secrets
import time
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from kajitori import evals
from kajitori.core.errors import UsageError
from kajitori.core.events import APPROVALS
from kajitori.core.users import DEFAULT_USER
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.runtime.run import shown_output
from kajitori.server import queries
from kajitori.server.caller import CurrentCaller, OwnRun
from kajitori.server.errors import ApiError

router = APIRouter(tags=["studio"])
_MOST_USERS = 1_000
_PAUSES_A_SECOND = 250


class Project(BaseModel):
    boot: str = Field(default_factory=lambda: secrets.token_hex(8), description="New after each reload.")
    file: str | None = None
    problem: str | None = Field(default=None, description="Why the file cannot be loaded.")
    owners: dict[str, str] = Field(default={}, description="By agent, the one user that it works for.")


class State(Project):
    approvals: int


class Report(BaseModel):
    markdown: str | None


@router.get("/state")
async def get_state(request: Request) -> State:
    state = request.app.state
    waiting, stale_at = state.approvals
    if time.monotonic() >= stale_at:
        pauses = [pause for _, pause in await queries.open_pauses(None)]
        waiting = sum(pause.kind in APPROVALS and not pause.has_expired for pause in pauses)
        # Each open tab asks again and again, and a fleet may have thousands of pauses to read.
        state.approvals = waiting, time.monotonic() + len(pauses) // _PAUSES_A_SECOND
    return State(**dict(state.project), approvals=waiting)


@router.get("/users")
async def list_users() -> list[str]:
    """Returns the default user, and then those with the latest runs. Not the made-up user of each trial of an eval."""
    query = """
        SELECT user FROM runs WHERE NOT erased GROUP BY user
        HAVING count(*) FILTER (WHERE user = id AND substr(id, 1, 5) = 'eval-') = 0
        ORDER BY max(n) DESC LIMIT ?
    """
    found = await current_journal().database.scan(lambda db: db.execute(query, (_MOST_USERS,)).fetchall())
    return list(dict.fromkeys([DEFAULT_USER, *(user for (user,) in found)]))


@router.get("/runs/{run_id}/report")
async def get_report(caller: CurrentCaller, row: OwnRun) -> Report:
    """Returns the output as Markdown, if its type is known here and has `to_markdown`."""
    program: Any = await caller.program_of(row)
    entry = str((await current_journal().created(row)).get("entry"))
    if program is None and entry.startswith("kajitori."):
        from kajitori.studio.ready import defined_at  # slow to import

        program = defined_at(entry)
    if program is None:
        return Report(markdown=None)
    run = await current_runtime().get(row.id, program)
    try:
        output = shown_output(run) if run.status == "completed" else None
    except ValueError:  # the type has been edited since
        output = None
    write = getattr(output, "to_markdown", None)
    return Report(markdown=write() if write else None)


@router.get("/evals")
async def list_evals() -> list[dict[str, Any]]:
    return await evals.history()


@router.get("/evals/{eval_id}")
async def get_eval(eval_id: str) -> dict[str, Any]:
    try:
        return (await evals.load(eval_id)).to_data()
    except UsageError as error:
        raise ApiError(404, "not_found", str(error)) from None
