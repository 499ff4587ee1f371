"""In plan-and-execute, one model call writes all the steps, code carries them out, and a failure is planned around."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from kajitori import (
    Agent,
    Blocked,
    Budget,
    Capability,
    Handoff,
    ModelSettings,
    RunFailed,
    Tool,
    ToolCall,
    UsageError,
    Workflow,
    parallel,
)
from kajitori.agent.direct_calls import calling
from kajitori.agent.extending import directing
from kajitori.patterns.parts import Answer, Models, as_text, check_bound, cut, report, say
from kajitori.patterns.plans import PlanStep, TypedPlan, fill, problems

EXECUTOR = "executor"
_TASK = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}
_SHOWN_TOKENS = 2_000  # of one result, to the planner. A step that refers to it gets the whole.


class StepResult(BaseModel):
    """This says what came of one step of a plan."""

    step: PlanStep
    status: Literal["done", "skipped", "failed"]
    text: str


class Executed(BaseModel):
    """This is the result of `plan_and_execute`."""

    answer: str
    """The latest, which at the plan limit may be incomplete or empty."""
    ended: Literal["answered", "plan limit"]
    plans: int
    results: list[StepResult]
    problems: list[str]
    """What was wrong with the last plan."""


def plan_and_execute(
    name: str = "plan_and_execute",
    *,
    tools: Sequence[Tool[..., Any] | Callable[..., Any]] = (),
    use: Sequence[Capability] = (),
    executor: Agent[Any] | None = None,
    model: Models | None = None,
    instructions: str = "",
    settings: ModelSettings | None = None,
    max_plans: int = 3,
    max_steps: int = 20,
    width: int = 8,
    budget: Budget | None = None,
) -> Workflow[Executed]:
    """Returns a workflow from a task to an answer.

    Args:
        tools: Steps that plain code carries out. They pass the gate as a model's calls.
        use: The gate and guards of those steps, and capabilities that bring more tools.
        executor: An agent, often on a cheap model, for steps that are put in words.
        model: Of the planner, which also writes the answer.
    """
    check_bound("max_plans", max_plans, 50)
    check_bound("max_steps", max_steps, 500)
    check_bound("width", width, 64)
    if not (tools or use or executor):
        raise UsageError("A plan needs something to carry it out. Give tools=, use= or executor=.")
    toolbox = _Toolbox(tools, use, model)

    def role(name: str, text: str, output: Any) -> Agent[Any]:
        text = f"{instructions}\n\n{text}"
        return Agent(name, model=model, instructions=text, output=output, settings=settings)

    async def carry_out(step: PlanStep, results: dict[str, StepResult], schema: dict[str, Any]) -> StepResult:
        texts = {name: result.text for name, result in results.items() if result.status == "done"}
        if missing := step.refers_to - texts.keys():
            return StepResult(step=step, status="skipped", text=say("plan no result", id=min(missing)))
        try:
            if step.when and not step.when.holds(texts):
                return StepResult(step=step, status="skipped", text=say("plan condition"))
            arguments = fill(step.arguments, texts, schema)
        except ValueError as error:
            return StepResult(step=step, status="failed", text=str(error))
        if executor and step.tool == EXECUTOR:
            text, failed = await _delegate(executor, step.id, arguments)
        else:
            text, failed = await toolbox.call(step.id, step.tool, arguments)
        return StepResult(step=step, status="failed" if failed else "done", text=text)

    async def execute(steps: list[PlanStep], results: dict[str, StepResult], specs: dict[str, Any]) -> bool:
        """Runs the plan in waves of the steps whose needs are met. After a failure, no further wave starts."""
        while steps:
            waiting = {step.id for step in steps}
            ready = [step for step in steps if not step.needs & waiting]
            wave = await parallel(
                lambda step: carry_out(step, results, specs[step.tool]["parameters"]), ready, limit=width
            )
            results.update({result.step.id: result for result in wave})
            if any(result.status == "failed" for result in wave):
                return False
            steps = [step for step in steps if step not in ready]
        return True

    @directing([executor] if executor else [], name, budget, use)
    async def run(task: str) -> Executed:
        specs = await toolbox.specs()
        if executor:
            specs[EXECUTOR] = {"description": say("plan executor"), "parameters": _TASK}
        listed = "\n".join(
            f"- {tool}({_signature(spec['parameters'])}): {spec['description']}"
            for tool, spec in specs.items()
        )
        planner = role("planner", say("planner", tools=listed), TypedPlan)
        solver = role("solver", say("solver"), Answer)
        results: dict[str, StepResult] = {}
        feedback: list[Handoff] = []
        answer, wrong = "", []
        for plans in range(1, max_plans + 1):
            plan = (await planner.run([task, *_shown(results), *feedback])).output
            done = {name: result.step for name, result in results.items() if result.status == "done"}
            # What is restated is not redone.
            steps = [step for step in plan.steps if done.get(step.id) != step]
            if wrong := problems(steps, specs, done, max_steps):
                why = say("plan again", why=" ".join(wrong))
                feedback = [report("planner", plan), report("checker", why)]
                continue
            feedback = [report("checker", say("replan"))]
            if await execute(steps, results, specs):
                solved = (await solver.run([task, *_shown(results)])).output
                answer, feedback = solved.answer, [report("solver", solved.answer), *feedback]
                if solved.is_complete:
                    return Executed(
                        answer=answer, ended="answered", plans=plans, results=[*results.values()], problems=[]
                    )
        return Executed(
            answer=answer, ended="plan limit", plans=max_plans, results=[*results.values()], problems=wrong
        )

    return run


async def _delegate(executor: Agent[Any], step: str, arguments: dict[str, Any]) -> tuple[str, bool]:
    task = arguments["task"] if list(arguments) == ["task"] else arguments
    try:
        run = await executor.run([report(f"planner, step {step}", task), say("do it")])
    except RunFailed as failure:
        run = failure.run
    return (as_text(run.output), False) if run.status == "completed" else (run.reason, True)


def _shown(results: dict[str, StepResult]) -> list[Handoff]:
    return [
        report(
            name,
            f"{each.step.tool} {as_text(each.step.arguments)}\n{each.status}: {cut(each.text, _SHOWN_TOKENS)}",
        )
        for name, each in results.items()
    ]


def _signature(schema: dict[str, Any]) -> str:
    """Describes a tool in a line. Shown a whole JSON Schema, a small model copies it into the arguments."""
    parts = [
        f"{name}{'' if name in schema.get('required', ()) else '?'}: "
        + (each["type"] if each.keys() == {"type"} else as_text(each))
        for name, each in schema.get("properties", {}).items()
    ]
    return ", ".join(parts) + (f"; $defs: {as_text(schema['$defs'])}" if "$defs" in schema else "")


@dataclass(frozen=True)
class _Toolbox:
    """A toolbox makes, from a workflow, a tool call that a model chose earlier. Each call is a small run of its own.

    `use` holds the gate, guards, and capabilities that bring tools. `model` only sizes the results.
    """

    tools: Sequence[Tool[..., Any] | Callable[..., Any]]
    use: Sequence[Capability]
    model: Models | None

    def __post_init__(self) -> None:
        self._agent("tools", None)  # so that a mistake shows when the pattern is made

    async def specs(self) -> dict[str, dict[str, Any]]:
        """Returns the description and parameters of each tool, by name."""
        found = (await self._agent("tools", None).run("?")).output
        return {spec["name"]: spec for spec in found["tools"]}

    async def call(self, name: str, tool: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Returns the result, and whether it is an error. A refusal by a guard, the gate or a person is one."""
        agent = self._agent(name, ToolCall("", tool, arguments))
        try:
            found = (await agent.run(report("planner", f"{tool} {as_text(arguments)}"))).output
        except Blocked as refusal:
            return str(refusal), True
        return found["text"], found["is_error"]

    def _agent(self, name: str, call: ToolCall | None) -> Agent[dict[str, Any]]:
        return calling(Agent(name, model=self.model, tools=self.tools, use=self.use), lambda _: call)
