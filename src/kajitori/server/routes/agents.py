"""These routes show what is served, and try an agent's tools and guards."""

from __future__ import annotations

import inspect
import logging
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from kajitori import __version__
from kajitori.agent.agent import Agent
from kajitori.agent.direct_calls import call_as_input
from kajitori.control.guards.capability import Guards
from kajitori.control.guards.guard import Stage, Then
from kajitori.core.tools import Effect
from kajitori.core.users import DEFAULT_USER
from kajitori.runtime.guarding import guards_of, try_guards
from kajitori.server.caller import CurrentCaller, User
from kajitori.server.catalog import Catalog, Served
from kajitori.server.supervisor import run_id_for
from kajitori.server.views import Body, Budget, Name, RunView, WaitOption, run_after
from kajitori.tools.toolset import Toolset

router = APIRouter(tags=["agents"])
MAX_TRIAL_CHARACTERS = 1_000_000


class Me(BaseModel):
    user: str
    tokens: bool = Field(description="If false, the caller sees every user, and may name one with `user`.")
    version: str


class ToolView(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect


class GuardView(BaseModel):
    name: str
    stages: list[Stage]


class AgentView(BaseModel):
    name: str
    kind: Literal["agent", "workflow"]
    description: str
    input_schema: dict[str, Any] = Field(description="Of `input`, when a run is started.")
    models: list[str] = Field(description="Those that a client may choose.")
    model: str | None = Field(description="The default. A workflow's agents may each have their own.")
    budget: Budget
    max_budget: Budget
    tools: list[ToolView]
    guards: list[GuardView]
    capabilities: list[str]


class ToolTrial(WaitOption):
    agent: Name
    tool: Name
    arguments: dict[str, Any] = Field(default={})
    idempotency_key: Name | None = None


class GuardTrial(Body):
    text: str = Field(min_length=1, max_length=MAX_TRIAL_CHARACTERS)
    stage: Stage = "input"
    agent: Name | None = Field(default=None, description="Whose guards. By default, the built-in ones.")


class Verdict(BaseModel):
    guard: str
    then: Then
    notice: str
    found: list[str]
    score: float | None
    untrusted: bool
    placeholders: list[str]
    failed: bool


class Verdicts(BaseModel):
    blocked: bool
    text: str = Field(description="As the last guard left it.")
    verdicts: list[Verdict]


@router.get("/me")
async def get_me(caller: CurrentCaller) -> Me:
    """Says who the caller is."""
    return Me(user=caller.token_user or DEFAULT_USER, tokens=bool(caller.token_user), version=__version__)


@router.get("/agents")
async def list_agents(caller: CurrentCaller) -> list[AgentView]:
    """Lists the agents and the workflows."""
    return [_view(caller.catalog, program) for program in caller.catalog.served.values()]


@router.get("/agents/{name:path}")
async def get_agent(caller: CurrentCaller, name: str) -> AgentView:
    return _view(caller.catalog, caller.catalog.named(name))


@router.post("/tools/try")
async def try_tool(caller: CurrentCaller, user: User, body: ToolTrial) -> RunView:
    """Starts a run of one call, judged as if the model had made it. Its output has `text` and `is_error`."""
    trial = caller.catalog.trials[caller.catalog.agent(body.agent).name]
    given = trial.input_from(call_as_input(body.tool, body.arguments))
    run_id = await run_id_for(user, body.idempotency_key and ["tool", body.idempotency_key])
    await caller.supervisor.start(trial, given, {**caller.catalog.options(trial), "id": run_id, "user": user})
    return await run_after(caller, run_id, body)


@router.post("/guards/check")
async def check_guards(caller: CurrentCaller, body: GuardTrial) -> Verdicts:
    """Returns each guard's verdict, up to the first that blocks. Nothing is stored."""
    chosen = guards_of(caller.catalog.named(body.agent)) if body.agent else [Guards()]
    found = await try_guards(chosen, body.text, body.stage)
    return Verdicts(
        blocked=any(verdict.then == "block" for verdict in found),
        text=found[-1].text if found else body.text,
        verdicts=[Verdict(**asdict(verdict)) for verdict in found],
    )


def _view(catalog: Catalog, program: Served) -> AgentView:
    signature = catalog.signatures.get(program.name)
    given = catalog.options(program).get("budget")
    return AgentView(
        name=program.name,
        kind="workflow" if signature else "agent",
        description=inspect.cleandoc(vars(program).get("__doc__") or ""),
        input_schema=signature.spec.parameters if signature else {"type": "string"},
        models=catalog.models(program),
        model=catalog.default_model(program),
        budget=Budget.model_construct(
            **program.budget.changed(given.named_limits() if given else {}).to_data()
        ),
        max_budget=Budget.model_construct(**catalog.ceiling(program).to_data()),
        tools=_tools(program) if isinstance(program, Agent) else [],
        guards=[
            GuardView(name=guard.name, stages=list(guard.stages))
            for guards in guards_of(program)
            for guard in guards.guards
        ],
        capabilities=[type(each).__name__ for each in getattr(program, "use", ())],
    )


def _tools(agent: Agent[Any]) -> list[ToolView]:
    tools = list(agent.tools)
    no_run = SimpleNamespace(profile=agent.models_for()[0].profile, notes={}, turn=0, thread=None)
    for hook in agent.hooks.tools:
        try:
            tools += hook(no_run)
        except Exception:  # it knows its tools only inside a run, as MCP does
            logging.getLogger("kajitori.server").debug("Cannot list the tools of %r", hook, exc_info=True)
    toolset = Toolset(tools)
    return [ToolView(**asdict(spec), effect=toolset.by_name[spec.name].effect) for spec in toolset.specs]
