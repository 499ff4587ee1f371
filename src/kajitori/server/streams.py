"""This module follows a run, and sends its events and the reply that is being written as SSE."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kajitori.core.errors import KajitoriError
from kajitori.core.events import FINAL
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.server.caller import Caller
from kajitori.server.errors import as_api_error
from kajitori.server.supervisor import POLL_SECONDS, Draft
from kajitori.server.views import event_data

KEEP_ALIVE = 15.0
_PAGE = 200
_SLOWEST_POLL = 1.0
_COMMIT_SECONDS = 0.02  # how soon to look again for an event that was heard and is not yet committed


class Item(NamedTuple):
    """An item with no `kind` is only a sign of life."""

    kind: str = ""
    data: Any = None
    seq: int | None = None


async def follow(
    caller: Caller, ancestry: list[RunRow], after: int, *, until_final: bool = False
) -> AsyncGenerator[Item, None]:
    """Yields a run's news until it rests or, with `until_final`, is final. A server that shuts down sends no `end`.

    Only what is committed gets a number, so that a number means the same after a crash.
    """
    journal, supervisor, row = current_journal(), caller.supervisor, ancestry[0]
    reply, progress = _ReplyCursor(), None
    spoke = changed = time.monotonic()
    while not supervisor.is_closing:
        live = supervisor.live.get(ancestry[-1].id)
        news = live.news if live else asyncio.Event()
        is_live = (
            live is not None and row.id in live.seqs and (not row.parent or await journal.is_owned(row.id))
        )
        goes_on = is_live or await supervisor.is_at_work(row)
        if until_final and not goes_on:
            goes_on = (await journal.row(row.id)).status not in FINAL
        is_current = live and is_live and live.seqs[row.id] <= after
        events = [] if is_current else await journal.events(row.id, after, after + _PAGE)
        for event in events:
            if event.kind == "child.started" and goes_on:
                await _until_created(row.id, event.data["run"])
            if event.kind == "model.finished":
                reply.finished = event.seq
            yield Item(event.kind, event_data(event), after := event.seq)
        if len(events) == _PAGE:
            continue
        if not goes_on:
            if not supervisor.is_closing:
                yield Item("end")
            return
        items = list(reply.news(live.drafts.get(row.id), after)) if live else []
        if live and live.progress not in (None, progress):
            items.append(Item("progress", progress := live.progress))
        if events or items or time.monotonic() - spoke > KEEP_ALIVE:
            spoke = time.monotonic()
            for item in items if events or items else [Item()]:
                yield item
        is_behind = live and live.seqs.get(row.id, 0) > after
        changed = time.monotonic() if events else changed
        # The longer a run has been quiet, the less often it is asked after.
        rest = min(_SLOWEST_POLL, max(POLL_SECONDS, (time.monotonic() - changed) / 20))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COMMIT_SECONDS if is_behind else rest):
                await news.wait()


async def _until_created(parent: str, child: str) -> None:
    """A sub-agent is announced just before it exists, and a client may ask for its stream at once."""
    for _ in range(100):
        if await current_journal().lookup(child) or not await current_journal().is_owned(parent):
            return
        await asyncio.sleep(_COMMIT_SECONDS)


class _ReplyCursor:
    """This class tracks how much of the reply one stream has sent."""

    def __init__(self) -> None:
        self.finished = 0
        self._draft: Draft | None = None
        self._sent = 0

    def news(self, draft: Draft | None, after: int) -> Iterator[Item]:
        if draft is None or not self.finished < draft.after <= after:
            return
        if draft is not self._draft:
            text, reasoning = (
                "".join(text for its_kind, text in draft.deltas if its_kind == kind)
                for kind in ("text.delta", "reasoning.delta")
            )
            yield Item("reply", {"step": draft.step, "text": text, "reasoning": reasoning})
        else:
            for kind, deltas in itertools.groupby(draft.deltas[self._sent :], lambda delta: delta[0]):
                yield Item(kind, {"step": draft.step, "text": "".join(text for _, text in deltas)})
        self._draft, self._sent = draft, len(draft.deltas)


def frame(data: Any, kind: str = "", seq: int | None = None) -> bytes:
    if data is None:
        return b": keep-alive\n\n"
    head = ("" if seq is None else f"id: {seq}\n") + (f"event: {kind}\n" if kind else "")
    return b"%sdata: %s\n\n" % (head.encode(), to_json(data, inf_nan_mode="null"))


class EventStream(StreamingResponse):
    """This response holds one of the caller's streams for as long as it is open."""

    media_type = "text/event-stream"

    def __init__(self, caller: Caller, frames: AsyncGenerator[bytes, None]) -> None:
        super().__init__(_ending_in_errors(frames), headers={"X-Accel-Buffering": "no"})
        self._caller, self._frames = caller, frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams, user = self._caller.streams, self._caller.token_user
        streams.check(user)
        streams.take(user)
        try:
            async with contextlib.aclosing(self._frames):
                await super().__call__(scope, receive, send)
        finally:
            streams.release(user)


async def _ending_in_errors(frames: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    yield frame(None)  # so that a proxy passes the headers on at once
    try:
        async for each in frames:
            yield each
    except KajitoriError as error:  # as when the run is deleted meanwhile
        yield frame(as_api_error(error).body(), "error")
