"""This module holds the programs that a server was given, and what a client may choose for their runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from kajitori.agent.agent import Agent
from kajitori.agent.direct_calls import call_in_input, calling
from kajitori.agent.workflow import Workflow
from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.core.tools import Tool
from kajitori.core.usage import Budget
from kajitori.defaults import current_runtime
from kajitori.memory.observing.capability import Observations
from kajitori.memory.recall import Recall
from kajitori.runtime.program import Models, Program, ResumeOptions, RunOptions, to_models
from kajitori.server.errors import ApiError, missing
from kajitori.tools.define import tool

if TYPE_CHECKING:
    from kajitori.events import RunCreatedData

Served = Agent[Any] | Workflow[Any]


class Catalog:
    def __init__(
        self,
        programs: Iterable[Program[Any]],
        model: str | Sequence[str] | None,
        models: Sequence[str],
        max_budget: Budget | None,
        deps: Any,
    ) -> None:
        self.served: dict[str, Served] = {}
        for program in programs:
            if not isinstance(program, Agent | Workflow):
                raise UsageError(f"An agent or a workflow can be served; got {program!r:.80}.")
            if self.served.setdefault(program.name, program) is not program:
                raise UsageError(f'Two are called {program.name!r}. Name each, as in Agent("support").')
        self.agents = {name: each for name, each in self.served.items() if isinstance(each, Agent)}
        # What is typed into a trial is nothing to remember the user by.
        self.trials = {
            name: calling(each, call_in_input, without=(Recall, Observations)).replace(name=f"{name}.tool")
            for name, each in self.agents.items()
        }
        self.signatures = {
            name: _signature(each) for name, each in self.served.items() if isinstance(each, Workflow)
        }
        self._model, self._most, self._deps = model, max_budget.named_limits() if max_budget else {}, deps
        self.replaces_models = bool(model)
        self._others = {to_models(name)[0].name: name for name in models}
        for each in self.served.values():  # so that a misspelt model fails now, and not at the first run
            current_runtime().check_start(each, self.options(each))

    def named(self, name: str) -> Served:
        if name not in self.served:
            raise missing("agent or workflow", name)
        return self.served[name]

    def agent(self, name: str) -> Agent[Any]:
        if name not in self.agents:
            raise missing("agent", name)
        return self.agents[name]

    def program_of(self, created: RunCreatedData) -> Served | None:
        """Returns the program that made this run. Its recorded entry point is only compared, and never loaded."""
        if created.get("imported") or (created.get("deps") and self._deps is None):
            return None
        for program in (*self.served.values(), *self.trials.values()):
            if program.name == created["name"] and _origin(program.origin) == _origin(created):
                return program
        return None

    def default_model(self, program: Served) -> str | None:
        models = to_models(self._model) if self._model else program.models_for()
        return models[0].name if models else None

    def models(self, program: Served) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.default_model(program), *self._others])))

    def ceiling(self, program: Served) -> Budget:
        return program.budget.changed(self._most)

    def options(
        self, program: Served, model: str | None = None, budget: dict[str, Any] | None = None
    ) -> RunOptions:
        """Returns a new run's options, with the server's budget where that is less than the program's own."""
        own = program.budget.to_data()
        lower = {
            name: most for name, most in self._most.items() if most is not None and _is_over(own[name], most)
        }
        model = None if model == self.default_model(program) else model
        changes = self.changes(program, model, {**lower, **(budget or {})})
        return cast(RunOptions, {"model": self._model, **changes})

    def changes(
        self, program: Served, model: str | None = None, budget: dict[str, Any] | None = None
    ) -> ResumeOptions:
        """Returns the options of a run that goes on, which keeps whatever is not named."""
        ceiling = self.ceiling(program).to_data()
        for name, asked in (budget or {}).items():
            if ceiling[name] is not None and _is_over(asked, ceiling[name]):
                message = f"This server allows a run of {program.name} {ceiling[name]:,} {name} at most."
                raise ApiError(403, "budget_not_allowed", message, param=f"budget.{name}")
        options: ResumeOptions = {"deps": self._deps, "budget": Budget(**budget) if budget else None}
        return options if model is None else {**options, "model": self._chosen(program, model)}

    def _chosen(self, program: Served, name: str) -> Models:
        if name == self.default_model(program):
            return self._model or program.model or name
        if name not in self._others:
            offered = ", ".join(self.models(program)) or "no choice"
            message = f"The model {shorten(name, 100)!r} is not on offer. This server has: {offered}."
            raise ApiError(403, "model_not_allowed", message, param="model")
        return self._others[name]


def _signature(program: Workflow[Any]) -> Tool[..., Any]:
    """A workflow's parameters are described and checked as a tool's are."""
    try:
        return tool(name="workflow")(program.function)
    except UsageError as error:
        raise UsageError(
            f"The workflow {program.name} cannot be served: each parameter needs a name, and a type that JSON "
            "can hold. To leave it out of a file's programs, start its variable with `_`."
        ) from error


def _origin(data: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With `--dir` or `--packet`, the same code had other tools and other rules."""
    return data.get("entry"), {name: value for name, value in (data.get("options") or {}).items() if value}


def _is_over(amount: float | None, most: float) -> bool:
    return amount is None or amount > most
