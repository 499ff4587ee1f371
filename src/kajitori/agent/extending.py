"""These build on agents from outside, with a capability, a layer around the model or a directing workflow."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from kajitori.agent.agent import Agent
from kajitori.agent.context import AgentContext
from kajitori.agent.workflow import Workflow
from kajitori.core.capability import Capability, Guarding, RunContext
from kajitori.core.model import Model
from kajitori.core.usage import Budget
from kajitori.runtime.guarding import guards_of

T = TypeVar("T")


def using(agent: Agent[T], capability: Capability) -> Agent[T]:
    """Returns a copy of the agent with one more capability."""
    return agent.with_capability(capability)


def directing(
    agents: Iterable[Agent[Any]], name: str, budget: Budget | None, use: Sequence[Capability] = ()
) -> Callable[[Callable[..., Awaitable[T]]], Workflow[T]]:
    """Works as `@workflow` does, for code that only passes text between agents.

    It has the guards in `use`, or else those of the first agent that has any.
    """

    def made(function: Callable[..., Awaitable[T]]) -> Workflow[T]:
        guards = [each for each in use if isinstance(each, Guarding)]
        workflow = Workflow(function, name, budget, guards or next(filter(None, map(guards_of, agents)), []))
        return workflow.replace(takes_words=True)

    return made


class ModelWrapper(Capability, abc.ABC):
    """A wrapper stands between a run and each of its models, however they were chosen: `--model` and fallbacks too."""

    @abc.abstractmethod
    def wrap(self, model: Model) -> Model:
        """It also writes the run's summaries, and should pass on `served_window` if the model has that."""

    async def before_run(self, ctx: RunContext) -> None:
        run = cast(AgentContext, ctx)
        run.models = run.context_budget.models = [self.wrap(model) for model in ctx.models]
