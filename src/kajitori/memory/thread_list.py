"""This module lists a user's threads, and gives them titles."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from kajitori.core.errors import UsageError
from kajitori.core.messages import Message
from kajitori.core.secrets import mask
from kajitori.core.text import shorten
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.journal.database import Connection
from kajitori.journal.journal import current_journal

_TITLE_CHARACTERS = 60
_LISTING = """
    SELECT (SELECT id FROM runs WHERE n = first), thread, turns, began, updated,
        (SELECT title FROM memory_titles WHERE (user, memory_titles.thread) = (:user, found.thread))
    FROM (
        SELECT thread, min(n) AS first, count(*) AS turns, min(created) AS began, max(created) AS updated FROM runs
        WHERE user = :user AND thread IS NOT NULL GROUP BY thread ORDER BY updated DESC LIMIT :limit
    ) AS found ORDER BY updated DESC
"""


@dataclass(frozen=True, slots=True)
class Thread:
    """A thread is one of a user's conversations."""

    id: str
    title: str
    """The start of its first message, unless it has been renamed."""
    turns: int
    created_at: datetime
    updated_at: datetime


async def threads(user: str = DEFAULT_USER, *, limit: int | None = None) -> list[Thread]:
    """Returns a user's threads, with the most recently used first."""
    check_name("user", user)
    journal, found = current_journal(), []
    values = {"user": user, "limit": 2**62 if limit is None or limit < 0 else limit}
    for first, thread, turns, *times, title in await journal.database.scan(
        lambda db: db.execute(_LISTING, values).fetchall()
    ):
        if title is None:
            created = (await journal.events(first, upto=1))[0].data
            text = Message.from_data(created["message"]).text if "message" in created else ""
            title = shorten(text.strip().partition("\n")[0], _TITLE_CHARACTERS) or thread
        found.append(Thread(thread, title, turns, *(datetime.fromtimestamp(time, UTC) for time in times)))
    return found


async def rename(thread: str, title: str, *, user: str = DEFAULT_USER) -> None:
    """Gives a thread a title."""
    for what, value in (("user", user), ("thread", thread), ("A title", title)):
        check_name(what, value)
    journal = current_journal()
    if not await journal.newest(1, user=user, thread=thread):
        raise UsageError(f"User {user} has no thread {thread!r}. `kajitori memory threads` lists them.")

    def write(db: Connection) -> None:
        db.execute("DELETE FROM memory_titles WHERE user = ? AND thread = ?", (user, thread))
        values = (user, thread, mask(" ".join(title.split())))
        db.execute("INSERT INTO memory_titles (user, thread, title) VALUES (?, ?, ?)", values)

    await journal.database.submit(write, "fsync", about=f"titles of {user}")
