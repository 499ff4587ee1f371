"""This module tells which earlier request a retry by one of OpenAI's clients belongs to.

Those clients send no key, only the same bytes again with a count of their retries. So each try that ends without an
answer is recorded, with the time when the next one is due, and a retry goes on from such a record or from none.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kajitori.core.errors import KajitoriError
from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal
from kajitori.network.auth import USER
from kajitori.server.chat import END_USER_HEADER
from kajitori.server.errors import ApiError
from kajitori.server.limits import RateLimiter
from kajitori.server.supervisor import POLL_SECONDS, Supervisor, run_id_for

TRY = "kajitori.try"  # in the scope of a request that counts its retries and has no key
HEARTBEAT_SECONDS = 2.0
LATE_SECONDS = 15.0  # for each try: the clients wait 8 s at most, and 5 s for a connection
_MISSED_HEARTBEATS = 3
_PATH = "/v1/chat/completions"
_REFUSALS_PER_MINUTE = 1_200  # that are recorded for a user, so that a flood does not reach the journal
_log = logging.getLogger("kajitori.server")
_KEPT_SECONDS = 3_600


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """An open request has had no answer. All servers on a journal share them, and `journal.schema` has the fields."""

    request: str
    suffix: str
    retries: int
    waiting: bool
    time: float


async def _open_requests(request: str, retries: int) -> list[OpenRequest]:
    """Returns the requests with that user and body that have been tried fewer times."""
    query = "SELECT suffix, retries, waiting, time FROM open_requests WHERE request = ? AND retries < ?"
    found = await current_journal().database.submit(
        lambda db: db.execute(query, (request, retries)).fetchall()
    )
    return [OpenRequest(request, suffix, count, bool(waiting), at) for suffix, count, waiting, at in found]


async def add_open_request(new: OpenRequest) -> None:
    def insert(connection: Connection) -> None:
        connection.execute("INSERT INTO open_requests VALUES (?, ?, ?, ?, ?)", astuple(new))
        connection.execute("DELETE FROM open_requests WHERE time < ?", (time.time() - _KEPT_SECONDS,))

    await current_journal().database.submit(insert, "write", about=new.request)


async def _change_open_request(old: OpenRequest, new: OpenRequest | None) -> bool:
    """Replaces the record, or with None removes it. False if a later try has taken it over."""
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


class RequestTry:
    """This class follows one HTTP request, and records what became of it."""

    def __init__(
        self, scope: Scope, receive: Receive, retries: int, lock: Callable[[str], asyncio.Lock]
    ) -> None:
        self._scope, self._receive, self._retries, self._lock = scope, receive, retries, lock
        self._arrived = time.time()
        self._patience = _seconds(Headers(scope=scope).get("x-stainless-read-timeout"), math.inf)
        self._body, self._size = hashlib.sha256(), 0
        self._read: float | None = None  # when the whole body had come
        self._hung_up: asyncio.Task[float] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._record: OpenRequest | None = None
        self._is_settled = False

    async def receive(self) -> Message:
        if self._hung_up:
            await asyncio.shield(self._hung_up)
            return {"type": "http.disconnect"}
        message = await self._receive()
        self._body.update(chunk := message.get("body", b""))
        self._size += len(chunk)
        if message["type"] == "http.request" and not message.get("more_body"):
            self._read, self._hung_up = time.time(), asyncio.create_task(self._until_hung_up())
        return message

    async def recognise(self) -> bool:
        """Says whether it is a first try, or the next of a recorded one, whose place it then takes."""
        async with self._lock(self._body.hexdigest()):  # a server that has stalled gets several tries at once
            if self._retries == 0:
                await self._add()
                return True
            request = await self._request()
            first = earlier = await self._earlier(request)
        while True:
            silent_since = time.time() - HEARTBEAT_SECONDS * _MISSED_HEARTBEATS
            if ended := [each for each in earlier if not each.waiting or each.time < silent_since]:
                old = min(ended, key=lambda each: (-each.retries, abs(each.time - self._arrived)))
                new = replace(old, retries=self._retries, waiting=True, time=time.time())
                if await _change_open_request(old, new):
                    self._record = new
                    return True
            # A try that seems to be waiting may have died with its server. Only a heartbeat shows that it has not.
            elif set(first).isdisjoint(earlier):
                return False
            else:
                await asyncio.sleep(POLL_SECONDS)
            earlier = await self._earlier(request)

    async def attend(self) -> str:
        """Records that its client is waiting, and returns the end of the id of its run."""
        record = self._record or await self._add()
        self._beating = asyncio.create_task(self._beat(record))
        return record.suffix

    async def refused(self, retry_after: float, most_bytes: int) -> None:
        """Records that the server has told the client to try again."""
        while self._read is None:  # a request over the rate is refused unread
            if self._size > most_bytes or (await self.receive())["type"] != "http.request":
                return
        if self._record is None:
            await self.recognise()  # an unrecognised retry gets no record, and so stays in doubt
        await self.settle(time.time() + (retry_after or self._backoff))

    async def settle(self, due: float | None = None) -> None:
        """Removes its record, unless another try is `due` or the client is no longer there for the answer."""
        if self._is_settled or self._record is None:
            return
        self._is_settled = True
        if (left := self._left()) is not None:
            due = left + self._backoff
        new = None if due is None else replace(self._record, waiting=False, time=due)
        await _change_open_request(self._record, new)

    def close(self) -> None:
        for task in (self._hung_up, self._beating):
            if task:
                task.cancel()

    @property
    def is_recorded(self) -> bool:
        return self._record is not None

    @property
    def _backoff(self) -> float:
        return min(0.5 * 2.0 ** min(self._retries, 4), 8.0)

    async def _earlier(self, request: str) -> list[OpenRequest]:
        """A retry that comes much later than one was due is another request's: that client has given up."""
        return [
            each
            for each in await _open_requests(request, self._retries)
            if self._arrived - each.time < LATE_SECONDS * (self._retries - each.retries)
        ]

    def _left(self) -> float | None:
        """Returns when the client gave up. A proxy may keep the connection open after that."""
        if self._hung_up and self._hung_up.done():
            return self._hung_up.result()
        deadline = (self._read or math.inf) + self._patience
        return deadline if deadline <= time.time() else None

    async def _request(self) -> str:
        query = self._scope["query_string"].decode("latin-1")
        named = Headers(scope=self._scope).getlist(END_USER_HEADER)
        return await run_id_for(self._scope[USER] or "", [query, self._body.hexdigest(), *named])

    async def _add(self) -> OpenRequest:
        record = OpenRequest(await self._request(), secrets.token_hex(4), self._retries, True, time.time())
        await add_open_request(record)
        self._record = record
        return record

    async def _until_hung_up(self) -> float:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return time.time()

    async def _beat(self, record: OpenRequest) -> None:
        assert self._hung_up and self._read
        while not self._is_settled:
            left = self._read + self._patience - time.time()
            await asyncio.wait([self._hung_up], timeout=max(0, min(HEARTBEAT_SECONDS, left)))
            with contextlib.suppress(KajitoriError):  # the run meets the same outage, and reports it
                if self._left() is not None:
                    await self.settle()
                elif not self._is_settled:
                    await _change_open_request(record, replace(record, time=time.time()))


class RetryMiddleware:
    """This middleware records how each try ends before its client can learn of it."""

    def __init__(self, app: ASGIApp, *, supervisor: Supervisor, body_bytes: int) -> None:
        self._app, self._supervisor, self._most_bytes = app, supervisor, body_bytes
        self._refusals = RateLimiter(_REFUSALS_PER_MINUTE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (retries := _retries_of(scope)) is None:
            return await self._app(scope, receive, send)
        this = scope[TRY] = RequestTry(scope, receive, retries, self._supervisor.lock)

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                await self._record(this, scope, Headers(raw=message.get("headers", [])))
            await send(message)

        try:
            return await self._app(scope, this.receive, record_and_send)
        except Exception:
            await self._record(this, scope, Headers())  # it is answered with 500, further out
            raise
        finally:
            this.close()

    async def _record(self, this: RequestTry, scope: Scope, reply: Headers) -> None:
        try:
            if reply.get("x-should-retry") != "true":
                return await this.settle()
            if not this.is_recorded:
                self._refusals.take(scope[USER])
            return await this.refused(_seconds(reply.get("retry-after"), 0), self._most_bytes)
        except ApiError:
            return None
        except KajitoriError as error:
            return _log.warning("Cannot record how a request to %s ended: %s", _PATH, error)


def _retries_of(scope: Scope) -> int | None:
    """Returns the count of retries of a request for a completion that has one, and no key."""
    if scope["type"] != "http" or scope["method"] != "POST" or not scope["path"].endswith(_PATH):
        return None
    headers = Headers(scope=scope)
    count = headers.get("x-stainless-retry-count", "")
    return (
        int(count) if count.isdecimal() and len(count) < 10 and not headers.get("idempotency-key") else None
    )


def _seconds(header: str | None, default: float) -> float:
    with contextlib.suppress(ValueError):
        if header and float(header) > 0:
            return float(header)
    return default
