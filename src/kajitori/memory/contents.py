"""This module looks into a user's memory, and changes it, from outside any run."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import to_jsonable_python

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.core.model import Listener
from kajitori.core.users import DEFAULT_USER, check_name
from kajitori.journal.journal import current_journal
from kajitori.memory.archive import Archive, Recalled, Said
from kajitori.memory.observing import log as logs
from kajitori.memory.observing.log import Observation
from kajitori.memory.recall import catch_up
from kajitori.memory.thread_list import threads
from kajitori.memory.transcripts import messages_in
from kajitori.memory.working import notes as stored
from kajitori.memory.working.changes import Change, changes_in, lookup
from kajitori.memory.working.notes import DEFAULT_NAME, Key, Note
from kajitori.search.dialects import NoVectors

EXPORT_VERSION = 1


async def notes(user: str = DEFAULT_USER) -> list[Note]:
    """Returns the user's working memory: their own notes, and then those of their threads."""
    check_name("user", user)
    return [await stored.read(key) for key in await stored.keys_of(user)]


async def edit(
    changes: Mapping[str, Any] | None = None,
    *,
    remove: Sequence[Sequence[str]] = (),
    user: str = DEFAULT_USER,
    name: str = DEFAULT_NAME,
    thread: str | None = None,
    label: Label | None = None,
) -> Note:
    """Drops the paths in `remove`, then merges nested `changes` into a note.

    What a person writes is trusted. For what a model wrote, pass the `label` of what it had read.
    """
    for what, value in (("user", user), ("name", name), ("thread", thread or "-")):
        check_name(what, value)
    key = Key(user, name, thread or "")
    before = await stored.read(key)
    for path in remove:
        if isinstance(path, str) or not path or lookup(before.data, path) is None:
            raise UsageError(f"The note has nothing at {path!r}. A path is a list of names, from the top.")
    made = [*(Change("clear", list(path)) for path in remove), *changes_in(to_jsonable_python(changes or {}))]
    await stored.write(key, made, label or Label("user"))
    return await stored.read(key)


async def observations(thread: str, *, user: str = DEFAULT_USER) -> list[Observation]:
    """Returns a thread's observations, without those that have been superseded or condensed."""
    check_name("user", user)
    check_name("thread", thread)
    return (await logs.read(user, thread)).current


async def messages(thread: str, *, user: str = DEFAULT_USER, results: bool = False) -> list[Said]:
    """Returns all that was said in a thread and, on request, its tool calls and results.

    Observations name these by `ref`.
    """
    journal = current_journal()
    for last in await journal.newest(1, user=user, thread=thread):
        return list(
            messages_in(await journal.earlier_turns((last.id, await journal.last_seq(last))), results=results)
        )
    return []


async def prepare(embeddings: Any = None, listener: Listener | None = None) -> None:
    """Downloads the embedding model, if that has not been done. Until then, recall works on words alone."""
    if embedder := Archive(embeddings).library.embedder:
        await embedder.prepare(listener)


async def add(said: Sequence[Said], *, user: str = DEFAULT_USER, embeddings: Any = None) -> None:
    """Makes messages from elsewhere, such as an old chat log or sent mail, open to recall."""
    check_name("user", user)
    archive = Archive(embeddings)
    await archive.add(user, said)
    if archive.library.embedder and archive.library.embedder.is_ready():
        with contextlib.suppress(NoVectors):  # each search says so in its note
            await archive.library.embed_pending(archive.space(user))


async def listed(metadata: Mapping[str, Any], *, user: str = DEFAULT_USER) -> list[Said]:
    """Returns the messages that were added with this metadata, in that order and without their text."""
    check_name("user", user)
    return await Archive("none").listed(user, metadata)


async def read(refs: Collection[str], *, user: str = DEFAULT_USER) -> list[Said]:
    """Returns these messages, whole. A ref that is not there is passed over."""
    check_name("user", user)
    return await Archive("none").messages(user, refs)


async def search(
    query: str,
    *,
    user: str = DEFAULT_USER,
    thread: str | None = None,
    limit: int = 10,
    embeddings: Any = None,
    among: Collection[str] | None = None,
    relevant_only: bool = True,
) -> Recalled:
    """Returns what `Recall` would find.

    Args:
        among: The refs of the messages that may be hits. Their neighbours are then left out.
        relevant_only: If False, the nearest messages are given even when none is about the query.
    """
    check_name("user", user)
    archive = Archive(embeddings)
    await catch_up(archive, user)
    return await archive.search(
        user,
        query,
        limit=limit,
        thread=thread,
        among=among,
        neighbours=1 if among is None else 0,
        relevant_only=relevant_only,
    )


async def export(user: str = DEFAULT_USER) -> dict[str, Any]:
    """Returns all that is remembered of a user, as JSON. Placeholders stay placeholders."""
    archive, known = Archive("none"), await threads(user)
    await catch_up(archive, user)
    talks = [
        {
            **asdict(thread),
            "messages": await messages(thread.id, user=user),
            "observations": await observations(thread.id, user=user),
        }
        for thread in known
    ]
    in_threads = {said.ref for talk in talks for said in talk["messages"]}
    data: dict[str, Any] = to_jsonable_python(
        {
            "version": EXPORT_VERSION,
            "user": user,
            "notes": await notes(user),
            "threads": talks,
            "other_messages": [said for said in await archive.messages(user) if said.ref not in in_threads],
        }
    )
    return data
