"""In Reflexion, an agent has its try judged, puts into words what went wrong, and tries afresh with those words."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from kajitori import Agent, Branch, Budget, Handoff, Turn, UsageError, Workflow, branch, step
from kajitori.agent.extending import directing
from kajitori.core.prompts import prompt
from kajitori.patterns.parts import as_text, check_bound, report

T = TypeVar("T")
Outcome = Literal["passed", "failed", "repeated", "too_many_actions", "stopped"]
MAX_TRIES = 100
MAX_ACTIONS = 10_000
SHOWN_TURNS = 12  # the latest, of a try that is judged or reflected on


@dataclass(frozen=True)
class Evaluation:
    passed: bool
    feedback: str = ""


@dataclass(frozen=True)
class Trial(Generic[T]):
    """This holds one try, with its feedback and the reflection on it."""

    run_id: str
    outcome: Outcome
    output: T | None
    """None if the try gave no answer."""
    feedback: str
    reflection: str
    """Empty for the last try, which no other follows."""


@dataclass(frozen=True)
class Reflected(Generic[T]):
    """This is the result of `reflexion`."""

    ended: Literal["passed", "out_of_tries"]
    output: T | None
    """The answer that passed, or else the latest there was."""
    trials: list[Trial[T]]


Check = Callable[[str, T], Evaluation | bool | Awaitable[Evaluation | bool]]


def reflexion(
    actor: Agent[T],
    evaluator: Check[T] | Agent[Evaluation],
    *,
    reflector: Agent[str] | None = None,
    tries: int = 3,
    memory: int = 3,
    repeats: int = 3,
    max_actions: int = 30,
    name: str = "reflexion",
    budget: Budget | None = None,
) -> Workflow[Reflected[T]]:
    """Returns a workflow from a task to the first answer that passes.

    Args:
        evaluator: A function of the task and the answer, run as a `read` step, or an agent that judges.
        reflector: By default an agent with no tools, on the actor's model.
        memory: How many of the latest reflections a try is given.
        repeats: A try ends when it has made one call this often, in a row or with the same result.
        max_actions: A try ends when it has made more tool calls than this.
    """
    check_bound("tries", tries, MAX_TRIES)
    check_bound("memory", memory, MAX_TRIES)
    check_bound("repeats", repeats, MAX_ACTIONS, least=2)
    check_bound("max_actions", max_actions, MAX_ACTIONS, least=0)
    if not isinstance(actor, Agent) or not (isinstance(evaluator, Agent) or callable(evaluator)):
        raise UsageError(
            "reflexion() takes an Agent, and then a function or an Agent that judges its answer."
        )
    critic = reflector or Agent("reflector", model=actor.model, settings=actor.settings)

    def trigger(turns: Sequence[Turn]) -> Outcome | None:
        if _repeats(turns) >= repeats:
            return "repeated"
        return "too_many_actions" if sum(len(turn.calls) for turn in turns) > max_actions else None

    async def judge(task: str, attempt: Branch[T], number: int) -> tuple[Outcome, str]:
        if attempt.run.status != "completed":
            outcome = trigger(attempt.turns) or "stopped"
            return outcome, prompt(__file__, outcome, times=repeats, most=max_actions, why=attempt.run.reason)
        verdict: Any
        if isinstance(evaluator, Agent):
            verdict = (
                await evaluator.run([task, report("attempt", _trace(attempt)), prompt(__file__, "judge")])
            ).output
        else:
            answer = attempt.run.output
            verdict = await step(
                evaluator, task, answer, effect="read", key=number, returns=Evaluation | bool
            )
        verdict = Evaluation(verdict) if isinstance(verdict, bool) else verdict
        if not isinstance(verdict, Evaluation):
            raise UsageError(f"The evaluator gave {verdict!r:.80}. Make it with output=Evaluation.")
        return "passed" if verdict.passed else "failed", verdict.feedback

    async def run(task: str) -> Reflected[T]:
        """Try a task until an answer passes, learning from each try that does not."""
        trials: list[Trial[T]] = []
        attempts: list[Branch[T]] = []
        latest = None
        for number in range(1, tries + 1):
            lessons = "\n".join(f"- {trial.reflection}" for trial in trials[-memory:])
            given: list[str | Handoff] = [task]
            if trials:
                given += [report("reflections", lessons), prompt(__file__, "again")]
            attempt = await branch(actor, given, until=trigger, after=attempts)
            attempts.append(attempt)
            outcome, feedback = await judge(task, attempt, number)
            output, reflection = None, ""
            if attempt.run.status == "completed":
                output = latest = attempt.run.output
            if outcome != "passed" and number < tries:
                why = feedback or prompt(__file__, "failed")
                evidence = report("attempt", _trace(attempt)), report("evaluator", why)
                said = await critic.run([*given[:2], *evidence, prompt(__file__, "reflect")])
                reflection = said.partial.strip() or why  # a reflection that was cut short still helps
            trials.append(Trial(attempt.run.id, outcome, output, feedback, reflection))
            if outcome == "passed":
                return Reflected("passed", output, trials)
        return Reflected("out_of_tries", latest, trials)

    run.__annotations__["return"] = Reflected[actor.output_type]  # type: ignore[name-defined]
    return directing([actor], name, budget)(run)


def _repeats(turns: Sequence[Turn]) -> int:
    """Returns the most times that one call was made in a row, or with one result.

    A test run after each edit is neither.
    """
    seen: Counter[tuple[str, str]] = Counter()
    previous, streak, most = "", 0, 0
    for turn in turns:
        for call in turn.calls:
            action = json.dumps([call.name, call.arguments, call.malformed], sort_keys=True)
            result = turn.results[call.id].text if call.id in turn.results else ""
            seen[action, result] += 1
            previous, streak = action, streak + 1 if action == previous else 1
            most = max(most, streak, seen[action, result])
    return most


def _trace(attempt: Branch[Any]) -> str:
    """Returns what it did, in short, and then its answer whole."""
    if attempt.run.status != "completed":
        return "\n".join(map(str, attempt.turns[-SHOWN_TURNS:]))
    return "\n".join([*map(str, attempt.turns[-SHOWN_TURNS:-1]), as_text(attempt.run.output)])
