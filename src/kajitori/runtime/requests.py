"""This module rebuilds the requests that a run sent from its journal: none is stored as a copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kajitori.context.projection import Projection
from kajitori.core.errors import JournalError, UsageError
from kajitori.core.events import Event
from kajitori.core.model import Request
from kajitori.core.secrets import mask
from kajitori.durable.keys import model_call_key
from kajitori.journal.journal import Journal
from kajitori.models import render
from kajitori.runtime.run import RunState


def requests_in(history: Iterable[Event], events: Iterable[Event]) -> Iterator[tuple[str, Request]]:
    """Yields each model call's key and request. A call that was made again appears again."""
    projection = Projection(history)
    for event in events:
        if event.kind == "model.started":
            yield event.step, projection.request(event.data)
        projection.apply(event)


async def sent_body(journal: Journal, run_id: str, number: int) -> bytes:
    events, key = await journal.events(run_id), model_call_key(number)
    state = RunState(events)
    history = await journal.earlier_turns(state.started.get("previous"))
    sent = [request for step, request in requests_in(history, events) if step == key]
    if not sent:
        count = len({event.step for event in events if event.kind == "model.started"})
        raise UsageError(f"Run {run_id} has no request {number}. It has {count}, counted from 1.")
    recipe, last_recipe, size = None, None, 0
    for event in events:
        if event.kind == "model.finished":
            last_recipe = event.data.get("recipe", last_recipe)  # recorded only when it changes
        if event.step == key and "sent_bytes" in event.data:
            recipe, size = event.data.get("recipe", last_recipe), event.data["sent_bytes"]
    body = render(recipe, sent[-1])
    if size and len(body) != size:
        raise JournalError(
            f"Request {number} of run {run_id} was {size:,} bytes and can only be rebuilt as {len(body):,}: "
            "an earlier turn of its thread was deleted."
        )
    return mask(body.decode()).encode()
