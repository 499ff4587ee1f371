"""Which of a server's definitions a run is offered. The answer is journalled, so resume and replay need no server."""

from __future__ import annotations

from typing import Any, TypedDict

from kajitori.agent.context import AgentContext
from kajitori.core.capability import RunContext
from kajitori.mcp.catalog import Catalog, Definition
from kajitori.runtime.replay import ReplayAttempt


class Offer(TypedDict):
    definitions: dict[str, Definition]
    withheld: dict[str, str]
    """Why, by name."""
    resources: bool
    run: str
    turn: int
    revision: int


def decide(ctx: RunContext, catalog: Catalog, withheld: dict[str, str], before: Offer | None) -> Offer:
    """The same object as `before` if nothing has changed."""
    is_ours = before is not None and before["run"] == ctx.run_id
    definitions = {name: each for name, each in catalog.definitions.items() if name not in withheld}
    if before and is_ours and (before["definitions"], before["withheld"]) == (definitions, withheld):
        return before
    return Offer(
        definitions=definitions,
        withheld=withheld,
        resources=catalog.has_resources,
        run=ctx.run_id,
        turn=ctx.turn,
        revision=before["revision"] + 1 if before else 1,
    )


def recorded(ctx: RunContext, note: str) -> Any:
    """In a replay: the last offer that the run itself had noted by this turn."""
    assert isinstance(ctx, AgentContext) and isinstance(ctx.attempt, ReplayAttempt)
    notes = (event.data for event in ctx.attempt.recording if event.kind == "note")
    offers = [
        each["value"] for each in notes if each.get("name") == note and each["value"]["turn"] <= ctx.turn
    ]
    return offers[-1] if offers else None
