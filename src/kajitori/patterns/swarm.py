"""In a swarm, one agent has the task at a time, and either answers or hands it to another. Nobody is in charge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from kajitori import (
    Budget,
    Capability,
    RunContext,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    UsageError,
    Workflow,
    tool,
    using,
)
from kajitori.agent.extending import directing
from kajitori.patterns.parts import Members, Team, as_text, check_bound, report, say

_HAND_OFF = "hand_off"


class Transfer(BaseModel):
    """A transfer is one member handing the task to another."""

    sender: str
    to: str
    message: str


class Swarmed(BaseModel):
    """This is the result of `swarm`."""

    answer: str
    """Empty at the handoff limit."""
    ended: Literal["answered", "handoff limit"]
    agent: str
    """Who had the task last."""
    handoffs: list[Transfer]


def swarm(
    members: Members,
    name: str = "swarm",
    *,
    routes: Mapping[str, Sequence[str]] | None = None,
    max_handoffs: int = 6,
    budget: Budget | None = None,
) -> Workflow[Swarmed]:
    """Returns a workflow in which agents hand a task to each other.

    The first member starts. The next sees the task and the handoff messages, and nothing else.

    Args:
        routes: To whom each member may hand off. By default, to any other.
    """
    team = Team(members)
    check_bound("max_handoffs", max_handoffs, 100)
    if routes is None:
        routes = {sender: [to for to in team.agents if to != sender] for sender in team.agents}
    if unknown := {*routes, *(to for targets in routes.values() for to in targets)} - team.agents.keys():
        raise UsageError(f"routes names {min(unknown)!r}. The members are {', '.join(team.agents)}.")
    agents = {
        each: using(agent, _HandsOff(team, routes[each])) if routes.get(each) else agent
        for each, agent in team.agents.items()
    }

    @directing(team.agents.values(), name, budget)
    async def run(task: str) -> Swarmed:
        active = next(iter(agents))
        handoffs: list[Transfer] = []
        while True:
            turn = await agents[active].run([task, *(report(each.sender, each.message) for each in handoffs)])
            if _HAND_OFF not in turn.notes:
                return Swarmed(answer=as_text(turn.output), ended="answered", agent=active, handoffs=handoffs)
            if len(handoffs) == max_handoffs:
                return Swarmed(answer="", ended="handoff limit", agent=active, handoffs=handoffs)
            handoffs.append(Transfer(sender=active, **turn.notes[_HAND_OFF]))
            active = handoffs[-1].to

    return run


class _HandsOff(Capability):
    """A handoff is a tool call, so a rule of the gate can refuse it or put it to a person."""

    def __init__(self, team: Team, targets: Sequence[str]) -> None:
        def hand_off(to: str, message: str) -> str:
            if to not in targets:
                raise ToolError(say("no such member", names=", ".join(targets)))
            return say("handed off", to=to)

        made = tool(effect="read", description=say("hand off"), keeps_placeholders=True)(hand_off)
        made.spec.parameters["properties"]["to"]["enum"] = list(targets)
        self._tools = [made]
        self._instructions = say("swarm", members=team.roster(targets))

    def tools(self, ctx: RunContext) -> Sequence[Tool[..., Any]]:
        return self._tools

    def instructions(self, ctx: RunContext) -> str:
        return self._instructions

    async def after_tool(self, ctx: RunContext, call: ToolCall, result: ToolResult) -> None:
        if call.name == _HAND_OFF and not result.is_error and _HAND_OFF not in ctx.notes:
            ctx.note(_HAND_OFF, {key: str(value) for key, value in call.arguments.items()})

    async def before_model(self, ctx: RunContext) -> None:
        if handoff := ctx.notes.get(_HAND_OFF):
            ctx.stop(f"It handed off to {handoff['to']}.")
