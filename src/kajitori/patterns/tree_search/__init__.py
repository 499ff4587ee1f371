"""Language agent tree search selects by UCT, expands, evaluates, backs up and reflects, on forks of the journal.

Only tools that read run while it explores. A branch that wants to do more is held just before that call.
"""

from __future__ import annotations

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from kajitori import Agent, Branch, Budget, ToolCall, UsageError, Workflow, branch, step
from kajitori.agent.extending import directing
from kajitori.core.prompts import prompt
from kajitori.patterns.parts import as_text, check_bound, report

T = TypeVar("T")
Ended = Literal["solved", "acted", "wants_to_act", "stopped", "out_of_rounds", "exhausted"]
KEPT_REFLECTIONS = 3


class Score(BaseModel):
    reason: str = Field(default="", description="One short sentence.")
    value: float = Field(ge=0, le=1, description="From 0, wrong, to 1, right.")


@dataclass(frozen=True)
class Explored:
    """This is a node of the tree. `value` is the mean of its own score and those of all below it."""

    run_id: str
    parent: str
    step: str
    score: float
    value: float
    visits: int


@dataclass(frozen=True)
class Searched(Generic[T]):
    """This is the result of `tree_search`."""

    ended: Ended
    output: T | None
    """The accepted answer, or else the best there was."""
    run_id: str | None
    """Of the best branch."""
    wanted: list[ToolCall]
    """What the best branch wants to do and has not done."""
    tree: list[Explored]
    reflections: list[str]


Scorer = Callable[[str, Branch[T]], Score | float | Awaitable[Score | float]]


@dataclass(eq=False)
class _Node:
    branch: Branch[Any]
    parent: _Node | None = None
    score: float = 0.0
    is_open: bool = True  # it can be expanded
    children: list[_Node] = field(default_factory=list)
    visits: int = 0
    total: float = 0.0


def tree_search(
    agent: Agent[T],
    evaluator: Scorer[T] | Agent[Score] | None = None,
    *,
    reflector: Agent[str] | None = None,
    rounds: int = 8,
    width: int = 3,
    depth: int = 8,
    accept: float = 0.9,
    exploration: float = 1.0,
    act: bool = True,
    name: str = "tree_search",
    budget: Budget | None = None,
) -> Workflow[Searched[T]]:
    """Returns a workflow from a task to the best answer in a tree whose every node is one reply of the agent.

    Args:
        evaluator: A function of the task and a `Branch`, run as a `read` step, or an agent that scores.
            It and `reflector` are by default agents with no tools, on the agent's model.
        rounds: How many times a node is selected and given up to `width` children.
        accept: The score at which an answer, or a wish to do more than read, ends the search.
        exploration: The constant of UCT. With 0, only the best mean is followed.
        act: Let an accepted branch do what it wants, through the gate, and go on to its answer.
    """
    check_bound("rounds", rounds, 1_000)
    check_bound("width", width, 32)
    check_bound("depth", depth, 1_000)
    for what, value, most in (("accept", accept, 1), ("exploration", exploration, 100)):
        if not (isinstance(value, int | float) and 0 <= value <= most):
            raise UsageError(f"{what} is a number from 0 to {most}; got {value!r:.80}.")
    if not isinstance(agent, Agent) or not (isinstance(evaluator, Agent | None) or callable(evaluator)):
        raise UsageError(
            "tree_search() takes an Agent, and then a function or an Agent that scores a branch."
        )
    judge = evaluator or Agent("evaluator", model=agent.model, settings=agent.settings, output=Score)
    critic = reflector or Agent("reflector", model=agent.model, settings=agent.settings)

    async def evaluate(task: str, child: Branch[T]) -> Score:
        score: Any
        if not child.held and child.run.status != "completed":
            return Score(value=0, reason=child.run.reason)
        if isinstance(judge, Agent):
            kind = "score action" if child.wanted else "score step" if child.held else "score answer"
            score = (await judge.run([task, report("attempt", _trace(child)), prompt(__file__, kind)])).output
        else:
            score = await step(judge, task, child, effect="read", key=child.run.id, returns=Score | float)
        if isinstance(score, int | float) and 0 <= score <= 1:
            return Score(value=score)
        if not isinstance(score, Score):
            raise UsageError(f"The evaluator gave {score!r:.80}, and not a Score or a number from 0 to 1.")
        return score

    async def expand(task: str, node: _Node, reflections: list[str]) -> list[_Node]:
        """Makes children one after another, each told what its siblings did: a greedy model would repeat itself."""
        known = len(node.children)
        for _ in range(width):
            child = await branch(agent, node.branch, say=_hint(node, reflections), replies=1, read_only=True)
            if len(child.turns) == len(node.branch.turns):  # a limit of its own stopped it before it replied
                break
            if any(_move(child) == _move(sibling.branch) for sibling in node.children):
                break  # the next fork would be sent the same request
            score = await evaluate(task, child)
            is_open = bool(child.held) and not child.wanted and len(child.turns) < depth
            node.children.append(added := _Node(child, node, score.value, is_open))
            _back_up(added)
            if not is_open and score.value < accept:
                evidence = report("attempt", _trace(child)), report("evaluator", score)
                said = await critic.run([task, *evidence, prompt(__file__, "reflect")])
                reflections.append(said.partial.strip() or score.reason)
        node.is_open = len(node.children) > known
        return node.children[known:]

    async def run(task: str) -> Searched[T]:
        """Search the ways to do a task, and take the best."""
        root = _Node(await branch(agent, task, replies=0, read_only=True))
        if not root.branch.held:
            return Searched("stopped", None, root.branch.run.id, [], [], [])
        nodes, reflections = list[_Node](), list[str]()
        best: _Node | None = None
        ended: Ended = "out_of_rounds"
        for _ in range(rounds):
            nodes += await expand(task, _select(root, exploration), reflections)
            leaves = [node for node in nodes if node.branch.wanted or node.branch.run.status == "completed"]
            best = max(leaves, key=lambda node: node.score, default=None)
            if best and best.score >= accept:
                ended = "wants_to_act" if best.branch.wanted else "solved"
                break
            if not root.is_open:
                ended = "exhausted"
                break
        tree = [_explored(node) for node in nodes]
        if best is None:
            return Searched(ended, None, None, [], tree, reflections)
        chosen = best.branch
        if ended == "wants_to_act" and act:  # the search is over: an effect cannot be backed out of
            chosen = await branch(agent, chosen)
            ended = "acted" if chosen.run.status == "completed" else "stopped"
        output = chosen.run.output if chosen.run.status == "completed" else None
        return Searched(ended, output, chosen.run.id, list(chosen.wanted), tree, reflections)

    run.__annotations__["return"] = Searched[agent.output_type]  # type: ignore[name-defined]
    return directing([agent], name, budget)(run)


def _select(node: _Node, exploration: float) -> _Node:
    """Descends by UCT to a node with no open child: a new one, or one that may do better after reflection."""

    def bound(child: _Node) -> float:
        return child.total / child.visits + exploration * math.sqrt(math.log(node.visits) / child.visits)

    while choices := [child for child in node.children if child.is_open]:
        node = max(choices, key=bound)
    return node


def _back_up(leaf: _Node) -> None:
    node: _Node | None = leaf
    while node:
        node.visits, node.total = node.visits + 1, node.total + leaf.score
        node = node.parent


def _hint(node: _Node, reflections: list[str]) -> str:
    lessons = "\n".join(f"- {text}" for text in reflections[-KEPT_REFLECTIONS:])
    tried = "\n".join(f"- {_move(child.branch)}" for child in node.children)
    sections = (("lessons", lessons), ("differ", tried))
    return "\n\n".join(prompt(__file__, section, items=items) for section, items in sections if items)


def _move(child: Branch[Any]) -> str:
    """Returns its last reply, such that two replies that do the same read the same."""
    last = child.turns[-1]
    calls = (f"{c.name}({json.dumps(c.arguments, sort_keys=True, ensure_ascii=False)})" for c in last.calls)
    return " ".join(calls) or " ".join(last.text.split())


def _trace(child: Branch[Any]) -> str:
    """Returns its turns in short, but an answer or a call that waits to be made whole: those are what is judged."""
    if child.run.status == "completed":
        last = as_text(child.run.output)
    else:
        last = _move(child) if child.wanted else str(child.turns[-1])
    return "\n".join([*map(str, child.turns[:-1]), last])


def _explored(node: _Node) -> Explored:
    assert node.parent is not None
    ids = node.branch.run.id, node.parent.branch.run.id
    return Explored(*ids, str(node.branch.turns[-1]), node.score, node.total / node.visits, node.visits)
