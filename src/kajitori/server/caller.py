"""This module knows who is calling, by their bearer token, and alone decides which runs are theirs."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPBearer

from kajitori.core.errors import UsageError
from kajitori.core.users import (
    DEFAULT_USER,
    END_USER,
    MAX_NAME_CHARACTERS,
    check_name,
    end_user_of,
    is_within,
)
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.network.auth import HOW_TO_MAKE, TOKEN, USER
from kajitori.server.catalog import Catalog, Served
from kajitori.server.errors import ApiError, missing
from kajitori.server.limits import ConcurrencyLimiter
from kajitori.server.supervisor import Supervisor
from kajitori.text import read_text

# Only for the OpenAPI document: `AuthMiddleware` has checked the token.
_BEARER = HTTPBearer(auto_error=False)
TOKENS_VARIABLE = "KAJITORI_TOKENS"
MAX_FILE_BYTES = 1_000_000
_RULE = f"A token is 16 to 1,000 ASCII characters with no space. {HOW_TO_MAKE}"


@dataclass(frozen=True, slots=True)
class Caller:
    token_user: str | None
    """None on a server without tokens, whose caller owns the process and sees every user."""
    catalog: Catalog
    supervisor: Supervisor
    streams: ConcurrencyLimiter

    def sees(self, user: str) -> bool:
        return self.token_user is None or is_within(user, self.token_user)

    async def ancestry(self, run_id: str) -> list[RunRow]:
        """Returns the run and those above it, if all are the caller's."""
        ancestry: list[RunRow] = []
        above: str | None = run_id
        while above is not None:
            row = await current_journal().lookup(above)
            if row is None or row.erased or not self.sees(row.user):
                raise missing("run", run_id)
            ancestry.append(row)
            above = row.parent
        return ancestry

    async def row(self, run_id: str) -> RunRow:
        return (await self.ancestry(run_id))[0]

    async def program_of(self, row: RunRow) -> Served | None:
        if row.parent or row.imported:
            return None
        # The fleet knows a program by its name, wherever each node has its file.
        if await current_journal().in_fleet(row.id):
            named = self.catalog.served.get(row.name)
            if named and named.is_loadable:
                return named
        return self.catalog.program_of(await current_journal().created(row))


async def _caller(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Caller:
    state = request.app.state
    return Caller(request.scope[USER], state.catalog, state.supervisor, state.streams)


CurrentCaller = Annotated[Caller, Depends(_caller)]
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


async def _only(caller: CurrentCaller, user: _Named = None, end_user: _EndUser = None) -> str | None:
    if user is not None and not caller.sees(user):
        message = "A token acts for its own user only. Leave `user` out, or name an `end_user`."
        raise ApiError(403, "other_user", message, param="user")
    user = user or caller.token_user
    return end_user_for(user or DEFAULT_USER, end_user) if end_user else user


OnlyUser = Annotated[str | None, Depends(_only)]
"""Whose runs to list, with their end users'. None is everyone's."""


async def _user(only: OnlyUser) -> str:
    return only or DEFAULT_USER


User = Annotated[str, Depends(_user)]
"""For whom to act."""


async def _row(caller: CurrentCaller, run_id: str) -> RunRow:
    return await caller.row(run_id)


OwnRun = Annotated[RunRow, Depends(_row)]


def tokens_from(file: str | None) -> dict[str, str] | None:
    """Returns each token's user, from the file or else the variable, if any. No error here repeats a token."""
    if file is not None:
        return _parsed(read_text(file, MAX_FILE_BYTES).splitlines(), f"{file}, line")
    given = os.environ.get(TOKENS_VARIABLE, "").strip()
    return _parsed(re.split("[,\n]", given), f"{TOKENS_VARIABLE}, entry") if given else None


def _parsed(lines: list[str], where: str) -> dict[str, str]:
    users: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        words = line.split(None, 1)
        if not words or words[0].startswith("#"):
            continue
        token = unicodedata.normalize("NFKC", words[0])
        if len(words) != 2 or not TOKEN.fullmatch(token):
            raise UsageError(f"{where} {number}: write a token, a space and its user. {_RULE}")
        user = re.split(r"\s#", words[1])[0].strip()
        if users.setdefault(token, user) != user:
            raise UsageError(f"{where} {number}: that token is already another user's. {HOW_TO_MAKE}")
    return users


def checked_tokens(users: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(users, Mapping) or not users:  # an empty file must not leave the server open
        raise UsageError(f"The tokens are empty. Give at least one, with its user. {HOW_TO_MAKE}")
    for token, user in users.items():
        if not (isinstance(token, str) and TOKEN.fullmatch(token)):
            raise UsageError(f"tokens= maps each token to its user. {_RULE}")
        check_name("A token's user", user)
        if END_USER in user:
            raise UsageError(
                f"A token's user may not have {END_USER} in its name: it marks another's end user."
            )
    return dict(users)
