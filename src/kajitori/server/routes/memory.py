"""These routes serve a user's working memory, observations and recall."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from kajitori import memory
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.memory.archive import Recalled
from kajitori.memory.observing.log import Observation
from kajitori.memory.recall import MAX_LIMIT, Recall, catch_up
from kajitori.memory.working import notes
from kajitori.memory.working.notes import Key, Note, Update
from kajitori.server.caller import CurrentCaller, User
from kajitori.server.errors import ApiError
from kajitori.server.views import Body, Name

router = APIRouter(prefix="/memory", tags=["memory"])
_Thread = Annotated[Name | None, Query(description="For a note that belongs to a thread.")]


class NoteView(BaseModel):
    name: str
    thread: str | None
    version: int
    data: dict[str, Any]
    text: str
    label: Label
    updates: list[Update] = Field(description="One for each version.")


class Edit(Body):
    changes: dict[str, Any] = Field(default={}, description="Nested fields, merged into the note.")
    remove: list[list[str]] = Field(default=[], description="Paths to drop first, each a list of names.")
    data: dict[str, Any] | None = Field(
        default=None, description="The whole note as it should be, in place of `changes` and `remove`."
    )
    version: int | None = Field(
        default=None, description="Refuse the edit unless the note is at this version."
    )


class Search(Body):
    query: str = Field(min_length=1, max_length=10_000)
    thread: Name | None = None
    agent: Name | None = Field(
        default=None, description="Search with the embeddings of this agent's `Recall`."
    )
    limit: int = Field(default=10, ge=1, le=MAX_LIMIT)


class Forget(Body):
    confirm: Literal[True]


class Forgotten(BaseModel):
    runs: int


@router.get("/notes")
async def list_notes(user: User) -> list[NoteView]:
    return [_view(note) for note in await memory.notes(user)]


@router.get("/notes/{name:any_text}")
async def get_note(user: User, name: Name, thread: _Thread = None, version: int | None = None) -> NoteView:
    """Returns a note as it is, or as it was. One that was never written is empty, at version 0."""
    return _view(await notes.read(Key(user, name, thread or ""), version))


@router.patch("/notes/{name:any_text}")
async def edit_note(
    caller: CurrentCaller, user: User, name: Name, body: Edit, thread: _Thread = None
) -> NoteView:
    key = Key(user, name, thread or "")
    async with caller.supervisor.lock(repr(key)):
        if body.version not in (None, now := (await notes.read(key)).version):
            raise ApiError(409, "stale", f"The note is at version {now}, not {body.version}. Read it again.")
        if body.data is not None:
            if body.changes or body.remove:
                raise UsageError("Give either data, or changes and remove.")
            await notes.replace(key, body.data)
        return _view(await memory.edit(body.changes, remove=body.remove, user=user, name=name, thread=thread))


@router.get("/observations")
async def list_observations(user: User, thread: Name | None = None) -> dict[str, list[Observation]]:
    """Lists the observations by thread."""
    threads = [thread] if thread else [each.id for each in await memory.threads(user)]
    return {each: found for each in threads if (found := await memory.observations(each, user=user))}


@router.post("/recall")
async def try_recall(caller: CurrentCaller, user: User, body: Search) -> Recalled:
    """Returns the past messages that this query would bring back."""
    used = caller.catalog.agent(body.agent).use if body.agent else ()
    archive = next((each for each in used if isinstance(each, Recall)), Recall()).archive
    await catch_up(archive, user)
    return await archive.search(user, body.query, limit=body.limit, thread=body.thread)


@router.post("/forget")
async def forget_user(user: User, body: Forget) -> Forgotten:
    """Erases all of the user's runs, memory, documents and placeholders, and their end users', for good."""
    return Forgotten(runs=await memory.forget(user))


def _view(note: Note) -> NoteView:
    return NoteView.model_validate(note, from_attributes=True)
