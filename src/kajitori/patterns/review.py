"""This module has work checked against criteria and revised: by an evaluator of its own, or by the agent itself.

A model judges each criterion. Code decides whether the work has passed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from kajitori import (
    Agent,
    Budget,
    Capability,
    Handoff,
    Label,
    ModelSettings,
    RunContext,
    Tool,
    ToolError,
    UsageError,
    Workflow,
)
from kajitori.agent.extending import directing
from kajitori.patterns.parts import Models, as_text, check_bound, report, say

MAX_CRITERIA = 50
NOTE = "self_review"


class Brief(BaseModel):
    approach: str = Field(description="How to do the task, briefly.")
    criteria: list[str] = Field(min_length=1, max_length=8, description="Checks of the finished work.")


class _Judgement(BaseModel):
    reason: str  # first, so that the verdict follows from it
    met: bool


class Finding(BaseModel):
    """This says whether a draft meets one criterion, and why."""

    criterion: str
    met: bool
    reason: str


class Reviewed(BaseModel):
    """This is the result of `plan_generate_evaluate`."""

    answer: str
    """The draft that passed or, at the round limit, the latest of those that met the most criteria."""
    ended: Literal["passed", "round limit"]
    rounds: int
    brief: Brief
    findings: list[Finding]


def plan_generate_evaluate(
    generator: Agent[Any],
    name: str = "plan_generate_evaluate",
    *,
    rubric: Sequence[str] = (),
    model: Models | None = None,
    evaluator_model: Models | None = None,
    evaluator_tools: Sequence[Tool[..., Any] | Callable[..., Any]] = (),
    evaluator_use: Sequence[Capability] = (),
    settings: ModelSettings | None = None,
    max_rounds: int = 3,
    budget: Budget | None = None,
) -> Workflow[Reviewed]:
    """Returns a workflow that drafts until an evaluator passes the draft.

    A planner fixes the criteria before any work exists. An evaluator sees the work and not how it was made.

    Args:
        rubric: Your own criteria, to which the planner's are added.
        model: Of the planner, and by default of the evaluator.
        evaluator_tools: With which it can try the work out.
    """
    check_bound("max_rounds", max_rounds, 50)
    _check_rubric(rubric, least=0)
    planner = Agent("planner", model=model, instructions=say("brief"), output=Brief, settings=settings)
    judge = {"model": evaluator_model or model, "tools": evaluator_tools, "use": evaluator_use}

    @directing([generator], name, budget)
    async def run(task: str) -> Reviewed:
        brief = (await planner.run(task)).output
        criteria = list(dict.fromkeys([*rubric, *brief.criteria]))
        plan = report("planner", say("brief given", approach=brief.approach, criteria=_numbered(criteria)))
        drafts: list[tuple[str, list[Finding]]] = []
        feedback: list[Handoff] = []
        while len(drafts) < max_rounds:
            draft = as_text((await generator.run([task, plan, *feedback])).output)
            findings = await _evaluate(task, draft, criteria, settings=settings, **judge)
            drafts.append((draft, findings))
            if all(finding.met for finding in findings):
                break
            feedback = [report(generator.name, draft), report("evaluator", _critique(findings))]
        draft, findings = max(reversed(drafts), key=lambda each: sum(finding.met for finding in each[1]))
        ended: Any = "passed" if all(finding.met for finding in findings) else "round limit"
        return Reviewed(answer=draft, ended=ended, rounds=len(drafts), brief=brief, findings=findings)

    return run


class SelfReview(Capability):
    """This capability has the agent's own model check the answer in a fresh context, and perhaps send it back.

    `run.notes["self_review"]` has `ended` (`passed` or `round limit`), `rounds` and `findings`.
    """

    def __init__(
        self,
        rubric: Sequence[str],
        *,
        max_rounds: int = 3,
        model: Models | None = None,
        settings: ModelSettings | None = None,
    ) -> None:
        check_bound("max_rounds", max_rounds, 50)
        _check_rubric(rubric, least=1)
        self._rubric, self._max_rounds = list(rubric), max_rounds
        self._model, self._settings = model, settings

    def instructions(self, ctx: RunContext) -> str:
        return say("rubric", criteria=_numbered(self._rubric))

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        # By turn, since this hook may run again after a crash.
        notes = [event.data for event in ctx.events if event.kind == "note" and event.data["name"] == NOTE]
        rounds = len({ctx.turn, *(note["value"]["turn"] for note in notes)})
        task, model = report("user", ctx.input.text), self._model or ctx.models or None  # a replay has none
        findings = await _evaluate(task, as_text(output), self._rubric, model=model, settings=self._settings)
        unmet = [finding.criterion for finding in findings if not finding.met]
        ended = "passed" if not unmet else "round limit" if rounds >= self._max_rounds else None
        found = [finding.model_dump() for finding in findings]
        ctx.note(NOTE, {"ended": ended, "rounds": rounds, "findings": found, "turn": ctx.turn})
        if ended is None:
            critique = report("evaluator", _critique(findings))
            ctx.add(critique.to_markdown(), reason="review", label=[Label("agent:evaluator"), *ctx.labels])
            raise ToolError(say("revise"))
        if unmet:
            ctx.notice(f"After {rounds} rounds of review, the answer still does not meet: {'; '.join(unmet)}")


async def _evaluate(task: str | Handoff, work: str, criteria: list[str], **options: Any) -> list[Finding]:
    """Judges a draft. The answer has a field for each criterion, so none can be passed over."""
    fields: dict[str, Any] = {f"c{number}": (_Judgement, ...) for number in range(1, len(criteria) + 1)}
    evaluator = Agent(
        "evaluator", instructions=say("evaluator"), output=create_model("Review", **fields), **options
    )
    run = await evaluator.run([task, report("author", work), report("criteria", _numbered(criteria))])
    return [
        Finding(criterion=criterion, met=judged.met, reason=judged.reason)
        for criterion, (_, judged) in zip(criteria, run.output, strict=True)
    ]


def _numbered(criteria: Sequence[str]) -> str:
    return "\n".join(f"c{number}: {criterion}" for number, criterion in enumerate(criteria, 1))


def _critique(findings: list[Finding]) -> str:
    unmet = "\n".join(f"- {each.criterion} ({each.reason})" for each in findings if not each.met)
    return say("critique", unmet=unmet)


def _check_rubric(rubric: Sequence[str], least: int) -> None:
    is_list = isinstance(rubric, list | tuple) and all(
        isinstance(each, str) and each.strip() for each in rubric
    )
    if not (is_list and least <= len(rubric) <= MAX_CRITERIA):
        raise UsageError(f"A rubric is a list of {least} to {MAX_CRITERIA} sentences; got {rubric!r:.80}.")
