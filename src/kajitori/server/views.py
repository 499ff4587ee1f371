"""This module shapes runs, pauses and events for several routes, and holds what request bodies share."""

from __future__ import annotations

import base64
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from starlette.convertors import PathConvertor, register_url_convertor

from kajitori.core.errors import UsageError
from kajitori.core.events import Choice, Event, EventKind, PastEffect, Pause, PauseKind, Status, creation
from kajitori.core.labels import Label
from kajitori.core.messages import Image, Message
from kajitori.core.text import dump, shorten
from kajitori.core.usage import Usage
from kajitori.core.users import MAX_NAME_CHARACTERS
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import RunRow
from kajitori.journal.vault import Vault
from kajitori.server.caller import Caller

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
_SERVERS_OWN = ("seed", "entry", "cwd", "options", "recipe")
_Count = Annotated[int, Field(ge=0, le=10**15)]
_Amount = Annotated[float, Field(ge=0, le=10**9)]


class _AnyText(PathConvertor):
    """This matches the end of an address. Starlette's `path` stops at a line break, which a name may have."""

    regex = "(?s:.*)"


register_url_convertor("any_text", _AnyText())


class Body(BaseModel):
    """A misspelt field is refused, and not ignored."""

    model_config = ConfigDict(extra="forbid")


class Budget(Body):
    """In a request, a limit that is left out stays as it is. Null is no limit."""

    steps: _Count | None = None
    tool_calls: _Count | None = None
    tokens: _Count | None = None
    usd: _Amount | None = None
    seconds: _Amount | None = None


class WaitOption(Body):
    wait: bool = Field(default=False, description="Answer only once the run has ended or paused.")


class RunChoices(WaitOption):
    model: Name | None = Field(default=None, description="One of the agent's `models`.")
    budget: Budget = Budget()

    @property
    def chosen(self) -> tuple[str | None, dict[str, Any]]:
        return self.model, self.budget.model_dump(exclude_unset=True)


class PauseView(BaseModel):
    id: str
    run_id: str = Field(description="The run that asks, which may be a sub-agent's.")
    kind: PauseKind
    step: str
    name: str
    reason: str
    arguments: dict[str, Any]
    placeholders: dict[str, str] = Field(description="What those in the reason and the arguments stand for.")
    choices: list[Choice]
    expires_at: str | None
    replacement: dict[str, Any] | None = Field(
        description="For `diverged`: the `name` and `arguments` of the new effect that `same` would leave undone."
    )


class RunView(BaseModel):
    id: str
    name: str
    status: Status
    title: str = Field(description="The start of its input.")
    output: Any
    partial: str | None
    reason: str | None
    cause: str | None = Field(description="Why it stopped, for programs: a limit of its budget, and so on.")
    pauses: list[PauseView]
    effects: list[PastEffect] = Field(description="What a failed, stopped or cancelled run has done already.")
    usage: Usage
    budget: Budget | None
    labels: list[Label]
    user: str
    thread: str | None
    created_at: datetime
    parent: str | None = Field(description="The run that this one is a sub-agent of.")
    base: str | None = Field(description="The run that this one is a fork of.")
    base_seq: int | None
    served: bool = Field(description="Whether this server has its code, and so can resume or fork it.")


class EventView(BaseModel):
    run_id: str
    seq: int
    kind: EventKind
    step: str
    time: float
    data: dict[str, Any]


async def pause_view(pause: Pause, user: str) -> PauseView:
    """Nobody can judge a mail to `<EMAIL_2>`, so the person who decides is given the values."""
    values = await Vault().values_in(user, [pause.reason, pause.arguments])
    return PauseView(**asdict(pause), placeholders=values, choices=list(pause.choices))


async def run_view(caller: Caller, row: RunRow) -> RunView:
    run = await current_runtime().get(row.id)
    first = creation(await current_journal().events(row.id, upto=1))
    said = (
        Message.from_data(first["message"]).text if "message" in first else dump(first["arguments"]).decode()
    )
    return RunView(
        **{**run.to_data(), "pauses": [await pause_view(pause, row.user) for pause in run.pauses]},
        title=shorten(said, 100),
        budget=Budget.model_construct(**run.budget.to_data()) if run.budget else None,
        labels=list(run.labels),
        parent=row.parent,
        base=row.base,
        base_seq=row.base_seq,
        served=await caller.program_of(row) is not None,
    )


async def run_after(caller: Caller, run_id: str, body: WaitOption) -> RunView:
    row = await caller.row(run_id)
    if body.wait:
        await caller.supervisor.settled(row)
    return await run_view(caller, row)


def event_data(event: Event) -> dict[str, Any]:
    """Returns the fields of an `EventView`, without the server's paths and the run's secret seed."""
    data = {name: value for name, value in event.data.items() if name not in _SERVERS_OWN}
    envelope = {"run_id": event.run_id, "seq": event.seq, "kind": event.kind}
    return {**envelope, "step": event.step, "time": event.time, "data": data}


def image_from(url: str) -> Image:
    head, _, content = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise UsageError("An image is sent as a data URL, data:image/png;base64,... The server fetches none.")
    try:
        decoded = base64.b64decode("".join(content.split()), validate=True)
    except ValueError:
        raise UsageError("The data URL of an image is not valid base64.") from None
    return Image.from_bytes(decoded)
