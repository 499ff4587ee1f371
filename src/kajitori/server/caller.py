"""Who is calling, and the one place that decides which runs are theirs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPBearer

from kajitori.core.errors import UsageError
from kajitori.core.users import DEFAULT_USER, END_USER, MAX_NAME_CHARACTERS, end_user_of, is_within
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.network.auth import USER
from kajitori.server.catalog import Catalog, Served
from kajitori.server.errors import Refusal, missing
from kajitori.server.limits import Slots
from kajitori.server.supervisor import Supervisor

# Only for the OpenAPI document: `AuthMiddleware` has checked the token.
_BEARER = HTTPBearer(auto_error=False)


@dataclass(frozen=True, slots=True)
class Calling:
    token_user: str | None
    """None on a server without tokens, whose caller owns the process and sees every user."""
    catalog: Catalog
    supervisor: Supervisor
    streams: Slots

    def sees(self, user: str) -> bool:
        return self.token_user is None or is_within(user, self.token_user)

    async def line(self, run_id: str) -> list[RunRow]:
        """The run and those above it, if all are the caller's."""
        line: list[RunRow] = []
        above: str | None = run_id
        while above is not None:
            row = await current_journal().lookup(above)
            if row is None or row.erased or not self.sees(row.user):
                raise missing("run", run_id)
            line.append(row)
            above = row.parent
        return line

    async def row(self, run_id: str) -> RunRow:
        return (await self.line(run_id))[0]

    async def program_of(self, row: RunRow) -> Served | None:
        if row.parent or row.imported:
            return None
        # The fleet knows a program by its name, wherever each node has its file.
        if await current_journal().in_fleet(row.id):
            named = self.catalog.served.get(row.name)
            if named and named.is_loadable:
                return named
        return self.catalog.program_of(await current_journal().created(row))


async def _calling(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Calling:
    state = request.app.state
    return Calling(request.scope[USER], state.catalog, state.supervisor, state.streams)


Caller = Annotated[Calling, Depends(_calling)]
_Named = Annotated[
    str | None,
    Query(
        min_length=1,
        max_length=MAX_NAME_CHARACTERS,
        description="As a run shows it. With a token, only its own user or one of their end users.",
    ),
]
_EndUser = Annotated[
    str | None, Query(min_length=1, description="One of the user's end users, as `user` names them on `/v1`.")
]


def end_user_for(holder: str, name: str) -> str:
    if END_USER in holder:
        raise UsageError("The request names an end user twice. Name them in one place.")
    most = MAX_NAME_CHARACTERS - len(end_user_of(holder, ""))
    if len(name) > most or "\0" in name:
        raise UsageError(f"The name of an end user may have {max(most, 0)} characters at most, and no NUL.")
    return end_user_of(holder, name)


async def _only(caller: Caller, user: _Named = None, end_user: _EndUser = None) -> str | None:
    if user is not None and not caller.sees(user):
        message = "A token acts for its own user only. Leave `user` out, or name an `end_user`."
        raise Refusal(403, "other_user", message, param="user")
    user = user or caller.token_user
    return end_user_for(user or DEFAULT_USER, end_user) if end_user else user


OnlyUser = Annotated[str | None, Depends(_only)]
"""Whose runs to list, with their end users'. None is everyone's."""


async def _user(only: OnlyUser) -> str:
    return only or DEFAULT_USER


User = Annotated[str, Depends(_user)]
"""For whom to act."""


async def _row(caller: Caller, run_id: str) -> RunRow:
    return await caller.row(run_id)


OwnRun = Annotated[RunRow, Depends(_row)]
