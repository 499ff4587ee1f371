"""Two ways to build on an agent from outside: a copy with one more capability, and a layer around its model."""

from __future__ import annotations

import abc
from typing import TypeVar, cast

from kajitori.agent.agent import Agent
from kajitori.agent.conversation import Conversation
from kajitori.core.capability import Capability, RunContext
from kajitori.core.model import Model

T = TypeVar("T")


def using(agent: Agent[T], capability: Capability) -> Agent[T]:
    """A copy of the agent with one more capability."""
    return agent._using(capability)


class ModelWrapper(Capability, abc.ABC):
    """Stands between a run and each of its models, however they were chosen: `--model` and fallbacks too."""

    @abc.abstractmethod
    def wrap(self, model: Model) -> Model:
        """It also writes the run's summaries, and should pass on `served_window` if the model has that."""

    async def before_run(self, ctx: RunContext) -> None:
        run = cast(Conversation, ctx)
        run.models = run.fitter.models = [self.wrap(model) for model in ctx.models]
