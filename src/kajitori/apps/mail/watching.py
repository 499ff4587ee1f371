"""This module gives each new message one draft, however often the watch is restarted and however many watch."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from kajitori import Agent, KajitoriError, Run, RunNotFound, UsageError, memory, runs
from kajitori.apps.mail.agent import archive_of
from kajitori.apps.mail.archive import Tell
from kajitori.apps.mail.entries import Entry
from kajitori.apps.mail.post import Mailbox, open_mailbox
from kajitori.text import shorten

Deliver = Callable[[Run[str], str], Awaitable[object]]

DRAFTS_PER_HOUR = 20
_NOTE = "watch"
_RUN = "mail-"
_LOOK_EVERY = 30.0
_FIRST_WAIT, _LONGEST_WAIT = 5, 1_800


async def watch(
    agent: Agent[str],
    deliver: Deliver,
    *,
    per_hour: int = DRAFTS_PER_HOUR,
    tell: Callable[[str], None] = lambda text: None,
) -> None:
    """Drafts a reply to each message that arrives, until cancelled.

    Args:
        agent: One that `mail_agent` made.
        deliver: Gets each draft's run, and a line that says which mail it answers. If it raises, or the
            process dies meanwhile, it gets that run again.
        tell: Gets a line about each problem. None ends the watch, once the mailbox has been read once.
    """
    if not (isinstance(per_hour, int) and 1 <= per_hour <= 1_000):
        raise UsageError(f"The drafts per hour are from 1 to 1,000; got {per_hour!r}.")
    # A mailbox of its own to wait on, since only closing it ends a wait at once.
    with open_mailbox(archive_of(agent).location) as inbox:
        await _Watch(agent, deliver, per_hour, tell).keep(inbox)


class _Watch:
    def __init__(self, agent: Agent[str], deliver: Deliver, per_hour: int, tell: Tell) -> None:
        self._agent, self._deliver, self._per_hour, self._tell = agent, deliver, per_hour, tell
        self._archive = archive_of(agent)
        self._words = self._archive.words
        self._done: set[str] = set()
        self._retries: dict[str, tuple[int, float]] = {}  # the last wait, and when it is over
        self._is_capped = False

    async def keep(self, inbox: Mailbox) -> None:
        archive, wait = self._archive, 0
        await asyncio.to_thread(inbox.wait, 0.01)  # from here on it notices what arrives
        is_first = await self._place() is None
        await archive.catch_up(self._tell)
        await self._start_here_if_new()
        self._tell(self._words("watching" if is_first else "watching_again", me=archive.me))
        while True:
            try:
                await archive.catch_up(self._tell)
                await self._draft_new()
                due = [at - time.monotonic() for _, at in self._retries.values()]
                await asyncio.to_thread(inbox.wait, min([_LOOK_EVERY, *(max(1.0, each) for each in due)]))
                wait = 0
            except (KajitoriError, OSError) as error:
                wait = min(2 * wait or _FIRST_WAIT, 300)
                self._tell(self._words("unreachable", why=error, seconds=wait))
                await asyncio.sleep(wait)

    async def _place(self) -> int | None:
        """Returns the number of the last message up to which nothing is left to do. It is forgotten with the mail."""
        notes = [note.data for note in await memory.notes(self._archive.user) if note.name == _NOTE]
        place = notes[0].get(self._archive.mailbox_id) if notes else None
        return place if isinstance(place, int) else None

    async def _move_to(self, number: int) -> None:
        await memory.edit({self._archive.mailbox_id: number}, user=self._archive.user, name=_NOTE)

    async def _start_here_if_new(self) -> int:
        if (place := await self._place()) is None:
            await self._move_to(place := self._archive.count)
        return place

    async def _draft_new(self) -> None:
        place, count, entries = await self._start_here_if_new(), self._archive.count, self._archive.entries
        answered = {entry.head.in_reply_to for entry in entries if entry.is_mine}
        here = [e for e in entries if e.number > place and e.mailbox == self._archive.mailbox_id]
        new = [e for e in here if e.wants_answer and e.head.message_id not in answered]
        self._retries = {e.identity: self._retries[e.identity] for e in new if e.identity in self._retries}
        left = [entry.number for entry in new if not await self._see_to(entry)]
        if (reached := min(left, default=count + 1) - 1) > place:
            await self._move_to(reached)

    async def _see_to(self, entry: Entry) -> bool:
        """Tells whether its draft has now reached the user."""
        if entry.identity in self._done:
            return True
        wait, due = self._retries.get(entry.identity, (0, 0.0))
        if time.monotonic() < due:
            return False
        try:
            if (run := await self._draft(entry)) is None:
                return False
            if run.status not in ("paused", "completed", "cancelled"):
                raise KajitoriError(run.reason or run.status)
            if run.status != "cancelled":
                subject = shorten(entry.head.subject, 150)
                intro = self._words("new_mail", handle=entry.handle, sender=entry.sender, subject=subject)
                await self._deliver(run, intro)
        except Exception as error:  # whatever one message does, the others are still answered
            wait = min(2 * wait or _FIRST_WAIT, _LONGEST_WAIT)
            self._retries[entry.identity] = (wait, time.monotonic() + wait)
            why = shorten(str(error) or type(error).__name__, 300)
            self._tell(self._words("no_draft_yet", handle=entry.handle, why=why, seconds=wait))
            return False
        self._done.add(entry.identity)
        self._retries.pop(entry.identity, None)
        return True

    async def _draft(self, entry: Entry) -> Run[str] | None:
        """Drafts a reply, or returns None at the cap. The run's id comes from the message, so there is only one."""
        run_id = _RUN + entry.identity
        try:
            known = await runs.get(run_id)
        except RunNotFound:
            if await self._has_reached_cap():
                return None
        else:
            if known.status in ("failed", "stopped"):
                return await self._agent.resume(run_id)
        return await self._agent.run(
            f"reply {entry.handle}", id=run_id, thread=run_id, user=self._archive.user
        )

    async def _has_reached_cap(self) -> bool:
        since = datetime.now(UTC) - timedelta(hours=1)
        recent = await runs.recent(self._per_hour + 200, user=self._archive.user)
        drafts = sum(run.id.startswith(_RUN) and run.created_at > since for run in recent)
        is_capped = drafts >= self._per_hour
        if is_capped and not self._is_capped:
            self._tell(self._words("capped", count=self._per_hour))
        self._is_capped = is_capped
        return is_capped
