"""These routes show what a run did: its events, its timeline, its requests and its context."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from kajitori import runs
from kajitori.context.explanation import Call, PartView, explain
from kajitori.core.events import Event
from kajitori.core.labels import Label
from kajitori.core.threads import in_thread
from kajitori.core.usage import Usage
from kajitori.durable.keys import model_call_key
from kajitori.journal.journal import current_journal
from kajitori.journal.rows import LAST_SEQ
from kajitori.runtime.run import RunState
from kajitori.runtime.timeline import timeline_of
from kajitori.server.caller import CurrentCaller, OwnRun
from kajitori.server.errors import missing
from kajitori.server.views import EventView, event_data

router = APIRouter(tags=["inspection"])
_Number = Annotated[int, Path(ge=1, le=LAST_SEQ, description="Of a model call, counted from 1.")]


class SpanView(BaseModel):
    run: str
    step: str
    kind: Literal["model", "tool", "step", "agent"]
    name: str = Field(description="Of a model call, the model that answered.")
    status: str
    seq: int = Field(description="Of its first event. A fork at `seq - 1` does it anew.")
    start: float = Field(description="Seconds after the run was created.")
    seconds: float | None
    parent: int | None = Field(description="The index of the span that it is under, which comes before it.")
    child: str | None = Field(description="The run of a sub-agent.")
    input_tokens: int
    output_tokens: int
    usd: float | None


class CallView(BaseModel):
    id: int
    epoch: int
    model: str
    tokens: dict[str, int] = Field(description="Estimates, by kind of part.")
    left_out: dict[str, int] = Field(description="Estimates, by cause.")
    changes: list[str] = Field(description="What was done to the context since the call before, and why.")
    compacted: bool
    miss: str = Field(description="Why the cache did not serve what the call before had sent.")
    labels: list[Label] = Field(description="Those that have entered the run since the call before.")
    usage: Usage = Field(description="The provider's count, with cache reads and writes.")
    summary_usage: Usage
    parts: list[PartView] = Field(description="Only where one call is asked for.")


@router.get("/runs/{run_id}/events", response_model=list[EventView])
async def list_events(
    row: OwnRun,
    after: Annotated[int, Query(ge=0, le=LAST_SEQ)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1_000,
) -> Any:
    return [*map(event_data, await current_journal().events(row.id, after, min(after + limit, LAST_SEQ)))]


@router.get("/runs/{run_id}/timeline", response_model=list[SpanView])
async def get_timeline(caller: CurrentCaller, row: OwnRun) -> Any:
    """Returns its steps and its sub-agents'. A span's tokens and cost include those of the spans under it."""
    spans = await timeline_of(current_journal(), row.id, user=caller.token_user)
    for span in spans:
        span.start = round(span.start - row.created, 3)
    return spans


@router.get("/runs/{run_id}/step", response_model=list[EventView])
async def get_step(row: OwnRun, key: Annotated[str, Query(description="A span's `step`.")]) -> Any:
    """Returns the events of one step: its arguments, the gate's decision, failed tries and its result."""
    found = [event_data(event) for event in await current_journal().events(row.id) if event.step == key]
    if not found:
        raise missing("step", key)
    return found


@router.get("/runs/{run_id}/requests/{number}")
async def get_request(row: OwnRun, number: _Number) -> Response:
    """Returns the body that the model was sent, rebuilt with the same content."""
    return Response(await runs.request(row.id, number), media_type="application/json")


@router.get("/runs/{run_id}/context")
async def list_calls(row: OwnRun) -> list[CallView]:
    """Lists each model call with what was in its context, what was left out and why, and what it cost."""
    return await _calls(row.id, None)


@router.get("/runs/{run_id}/context/{number}")
async def get_call(row: OwnRun, number: _Number) -> CallView:
    """Returns one call, with every part of its context."""
    for call in await _calls(row.id, number):
        if call.id == number:
            return call
    raise missing("model call", str(number))


async def _calls(run_id: str, detailed: int | None) -> list[CallView]:
    journal = current_journal()
    events = await journal.events(run_id)
    history = await journal.earlier_turns(RunState(events).started.get("previous"))
    return _with_labels(await in_thread(explain, history, events, detailed), events)


def _with_labels(calls: list[Call], events: list[Event]) -> list[CallView]:
    state, known = RunState(()), 0
    labels: dict[str, list[Label]] = {}
    compacted: set[str] = set()
    has_compacted = False
    for event in events:
        state.apply(event)
        has_compacted |= event.kind == "compaction"
        if event.kind == "model.started":
            labels.setdefault(event.step, []).extend(state.labels[known:])
            compacted.update([event.step] if has_compacted else [])
            known, has_compacted = len(state.labels), False
    return [
        CallView(
            **{name: getattr(call, name) for name in Call.__slots__},
            labels=labels[model_call_key(call.id)],
            compacted=model_call_key(call.id) in compacted,
        )
        for call in calls
    ]
