"""The table of the requests to `/v1` that have had no answer, which every server on the journal shares."""

from __future__ import annotations

import time
from dataclasses import astuple, dataclass

from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal

_KEPT_SECONDS = 3_600


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """A request as its latest try left it. `journal.schema` describes the fields."""

    request: str
    suffix: str
    retries: int
    waiting: bool
    time: float


async def before(request: str, retries: int) -> list[OpenRequest]:
    """Those with that user and body that have been tried fewer times."""
    query = "SELECT suffix, retries, waiting, time FROM open_requests WHERE request = ? AND retries < ?"
    found = await current_journal().database.submit(
        lambda db: db.execute(query, (request, retries)).fetchall()
    )
    return [OpenRequest(request, suffix, count, bool(waiting), at) for suffix, count, waiting, at in found]


async def add(new: OpenRequest) -> None:
    def insert(connection: Connection) -> None:
        connection.execute("INSERT INTO open_requests VALUES (?, ?, ?, ?, ?)", astuple(new))
        connection.execute("DELETE FROM open_requests WHERE time < ?", (time.time() - _KEPT_SECONDS,))

    await current_journal().database.submit(insert, "write", about=new.request)


async def change(old: OpenRequest, new: OpenRequest | None) -> bool:
    """None removes it. False if a later try has taken it over."""
    where, values = "WHERE request = ? AND suffix = ? AND retries = ?", astuple(old)[:3]
    if new:
        query = f"UPDATE open_requests SET retries = ?, waiting = ?, time = ? {where}"
        values = (new.retries, new.waiting, new.time, *values)
    else:
        query = f"DELETE FROM open_requests {where}"
    database = current_journal().database
    return await database.submit(
        lambda db: db.execute(query, values).rowcount > 0, "write", about=old.request
    )
