"""Who is calling, and the one place that decides which runs are theirs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPBearer

from kajitori.agent.inputs import DEFAULT_USER, MAX_NAME_CHARACTERS
from kajitori.journal.rows import RunRow
from kajitori.journal.store import Store
from kajitori.server import queries
from kajitori.server.catalog import Catalog, Program
from kajitori.server.door import USER
from kajitori.server.errors import Refusal, missing
from kajitori.server.limits import Slots
from kajitori.server.supervisor import Supervisor, created_of

_BEARER = HTTPBearer(auto_error=False)  # only for the OpenAPI document: the door has checked the token


@dataclass(frozen=True, slots=True)
class Calling:
    token_user: str | None
    """None on a server without tokens, whose caller owns the machine and sees every user."""
    catalog: Catalog
    supervisor: Supervisor
    streams: Slots

    async def line(self, run_id: str) -> list[RunRow]:
        """The run and those above it, if all are the caller's."""
        line: list[RunRow] = []
        above: str | None = run_id
        while above is not None:
            row = await queries.lookup(above)
            if row is None or row.erased or self.token_user not in (None, row.user):
                raise missing("run", run_id)
            line.append(row)
            above = row.parent
        return line

    async def row(self, run_id: str) -> RunRow:
        return (await self.line(run_id))[0]

    async def program_of(self, row: RunRow) -> Program | None:
        if row.parent or row.imported:
            return None
        if await Store().in_fleet(
            row.id
        ):  # which knows a program by its name, wherever each node has its file
            named = self.catalog.served.get(row.name)
            if named and named._can_travel({}):
                return named
        return self.catalog.program_of((await created_of(row)).data)


async def _calling(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Calling:
    state = request.app.state
    return Calling(request.scope[USER], state.catalog, state.supervisor, state.streams)


Caller = Annotated[Calling, Depends(_calling)]
_Named = Annotated[
    str | None,
    Query(min_length=1, max_length=MAX_NAME_CHARACTERS, description="Only on a server without tokens."),
]


async def _only(caller: Caller, user: _Named = None) -> str | None:
    if caller.token_user is not None and user not in (None, caller.token_user):
        raise Refusal(
            403, "other_user", "A token acts for its own user only. Leave `user` out.", param="user"
        )
    return caller.token_user or user


OnlyUser = Annotated[str | None, Depends(_only)]
"""Whose runs to list. None is everyone's."""


async def _user(only: OnlyUser) -> str:
    return only or DEFAULT_USER


User = Annotated[str, Depends(_user)]
"""For whom to act."""


async def _row(caller: Caller, run_id: str) -> RunRow:
    return await caller.row(run_id)


OwnRun = Annotated[RunRow, Depends(_row)]
