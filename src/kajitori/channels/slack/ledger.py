"""This module records which Slack message belongs to which run. The words are in Slack and in the journal only."""

from __future__ import annotations

import time
from dataclasses import astuple, dataclass

from kajitori.journal.journal import current_journal
from kajitori.journal.ledgers import LedgerTables
from kajitori.language import Language

KEPT_DAYS = 90
_TURN = "run, member, user, thread, language, channel, thread_ts, ts"
_POST = "key, run, channel, thread_ts, ts, pause, begun"


@dataclass(frozen=True, slots=True)
class Place:
    channel: str
    thread_ts: str | None = None

    @property
    def is_direct(self) -> bool:
        return self.channel.startswith("D")


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn is a run that a member of the workspace is owed an answer for."""

    run: str
    member: str
    user: str
    thread: str
    """Empty for a run that was brought and has none."""
    language: Language
    channel: str
    thread_ts: str | None
    ts: str | None
    """Of the message that asked for it. None for a run that was brought."""

    @property
    def place(self) -> Place:
        return Place(self.channel, self.thread_ts)


@dataclass(frozen=True, slots=True)
class Post:
    key: str
    run: str
    channel: str
    thread_ts: str | None
    ts: str | None
    """None from just before it is sent until Slack has confirmed it."""
    pause: str | None
    """The pause whose buttons it shows, until they are taken away."""
    begun: float


class Ledger:
    """A ledger is one Slack app's. It is in PostgreSQL if the journal is, so that another machine can take over.

    Every change is one statement, and so atomic. In each statement, `?1` is the app.
    """

    def __init__(self, app: str) -> None:
        self._tables = LedgerTables(current_journal().database, app)

    def close(self) -> None:
        self._tables.close()

    async def add(self, turn: Turn) -> bool:
        """Adds a turn. Returns False if it was there already."""
        query = (
            f"INSERT INTO slack_turns (app, {_TURN}, added) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) "
            "ON CONFLICT DO NOTHING"
        )
        return await self._change(query, *astuple(turn), time.time())

    async def set_open(self, run: str, is_open: bool) -> None:
        query = "UPDATE slack_turns SET closed = ?3 WHERE app = ?1 AND run = ?2"
        await self._change(query, run, None if is_open else time.time())

    async def is_open(self, run: str) -> bool:
        return bool(await self._turns("run = ?2 AND closed IS NULL", run))

    async def turn(self, run: str) -> Turn | None:
        return next(iter(await self._turns("run = ?2", run)), None)

    async def open_turns(self) -> list[Turn]:
        """Returns the turns that are at work or waiting for a person, oldest first."""
        return await self._turns("closed IS NULL")

    async def open_beside(self, turn: Turn) -> list[Turn]:
        """Returns the other open turns of its thread."""
        where = "closed IS NULL AND user = ?2 AND thread = ?3 AND run != ?4"
        return await self._turns(where, turn.user, turn.thread, turn.run)

    async def turns_of(self, user: str, thread: str) -> list[Turn]:
        return await self._turns("user = ?2 AND thread = ?3", user, thread)

    async def turn_that_posted(self, channel: str, ts: str) -> Turn | None:
        where = "run IN (SELECT run FROM slack_posts WHERE app = ?1 AND channel = ?2 AND ts = ?3)"
        return next(iter(await self._turns(where, channel, ts)), None)

    async def post(self, key: str) -> Post | None:
        return next(iter(await self._posts("key = ?2", key)), None)

    async def cards(self, run: str) -> list[Post]:
        return await self._posts("run = ?2 AND pause IS NOT NULL", run)

    async def begin(self, key: str, run: str, place: Place, pause: str | None) -> None:
        query = (
            f"INSERT INTO slack_posts (app, {_POST}) VALUES (?1, ?2, ?3, ?4, ?5, NULL, ?6, ?7) "
            "ON CONFLICT DO NOTHING"
        )
        await self._change(query, key, run, place.channel, place.thread_ts, pause, time.time())

    async def confirm(self, key: str, ts: str) -> None:
        await self._change("UPDATE slack_posts SET ts = ?3 WHERE app = ?1 AND key = ?2", key, ts)

    async def settle(self, key: str) -> None:
        await self._change("UPDATE slack_posts SET pause = NULL WHERE app = ?1 AND key = ?2", key)

    async def forget(self, key: str) -> None:
        await self._change("DELETE FROM slack_posts WHERE app = ?1 AND key = ?2", key)

    async def prune(self) -> None:
        """Forgets the turns that have long been over, and their posts. One that still waits is kept."""
        before = time.time() - KEPT_DAYS * 86_400
        await self._change("DELETE FROM slack_turns WHERE app = ?1 AND closed < ?2", before)
        await self._change(
            "DELETE FROM slack_posts WHERE app = ?1 AND begun < ?2 "
            "AND NOT EXISTS (SELECT 1 FROM slack_turns WHERE app = ?1 AND run = slack_posts.run)",
            before,
        )

    async def _turns(self, where: str, *values: str) -> list[Turn]:
        query = f"SELECT {_TURN} FROM slack_turns WHERE app = ?1 AND {where} ORDER BY added, run"
        return [Turn(*row) for row in await self._tables.execute(query, values, "read")]

    async def _posts(self, where: str, *values: str) -> list[Post]:
        query = f"SELECT {_POST} FROM slack_posts WHERE app = ?1 AND {where} ORDER BY begun, key"
        return [Post(*row) for row in await self._tables.execute(query, values, "read")]

    async def _change(self, query: str, *values: object) -> bool:
        return bool(await self._tables.execute(query, values, "fsync"))
