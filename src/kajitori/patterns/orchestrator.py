"""An orchestrator splits a task among workers, which run in parallel, and writes the answer from their reports."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from kajitori import Agent, Budget, Handoff, ModelSettings, Workflow, parallel_some
from kajitori.agent.extending import directing
from kajitori.core.text import shorten
from kajitori.patterns.parts import Answer, Members, Models, Team, as_text, check_bound, cut, report, say


class Assignment(BaseModel):
    worker: str
    goal: str = Field(description="Complete in itself, with what must come back.")


class Work(BaseModel):
    """This holds one assignment, and what its worker made of it."""

    worker: str
    goal: str
    status: Literal["done", "failed"]
    text: str


class Orchestrated(BaseModel):
    """This is the result of `orchestrator`."""

    answer: str
    ended: Literal["answered", "round limit"]
    rounds: int
    work: list[Work]


def orchestrator(
    workers: Members,
    name: str = "orchestrator",
    *,
    model: Models | None = None,
    instructions: str = "",
    settings: ModelSettings | None = None,
    max_rounds: int = 2,
    max_assignments: int = 8,
    width: int = 8,
    report_tokens: int = 2_000,
    budget: Budget | None = None,
) -> Workflow[Orchestrated]:
    """Returns a workflow that splits a task among workers, each of which sees its goal alone.

    The run goes on if some workers of a round fail, and fails if all do.

    Args:
        model: Of the orchestrator. Each worker has its own.
        report_tokens: How much of each worker's result the orchestrator reads.
    """
    team = Team(workers)
    check_bound("max_rounds", max_rounds, 50)
    check_bound("max_assignments", max_assignments, 200)
    check_bound("width", width, 64)
    check_bound("report_tokens", report_tokens, 100_000, least=20)
    names: Any = Literal[tuple(team.agents)]
    known: Any = create_model("Assignment", __base__=Assignment, worker=(names, ...))
    split = create_model("Split", assignments=(list[known], Field(min_length=1, max_length=max_assignments)))

    def role(name: str, text: str, output: Any) -> Agent[Any]:
        text = f"{instructions}\n\n{text}"
        return Agent(name, model=model, instructions=text, output=output, settings=settings)

    lead = role("lead", say("orchestrator", workers=team.roster()), split)
    solver = role("solver", say("solver"), Answer)

    async def assign(each: Assignment) -> str:
        return as_text((await team.agents[each.worker].run([report("lead", each.goal), say("do it")])).output)

    def shown(each: Work) -> Handoff:
        return report(each.worker, f"{each.goal}\n{each.status}: {cut(each.text, report_tokens)}")

    @directing(team.agents.values(), name, budget)
    async def run(task: str) -> Orchestrated:
        work: list[Work] = []
        so_far: list[Handoff] = []
        for rounds in range(1, max_rounds + 1):
            assignments = (await lead.run([task, *map(shown, work), *so_far])).output.assignments
            mapped = await parallel_some(assign, assignments, limit=width)
            values = iter(mapped.values)
            for index, each in enumerate(assignments):
                if error := mapped.errors.get(index):
                    work.append(Work(**dict(each), status="failed", text=shorten(str(error), 500)))
                else:
                    work.append(Work(**dict(each), status="done", text=next(values)))
            solved = (await solver.run([task, *map(shown, work)])).output
            if solved.is_complete:
                return Orchestrated(answer=solved.answer, ended="answered", rounds=rounds, work=work)
            so_far = [report("solver", solved.answer), report("checker", say("assign more"))]
        return Orchestrated(answer=solved.answer, ended="round limit", rounds=max_rounds, work=work)

    return run
