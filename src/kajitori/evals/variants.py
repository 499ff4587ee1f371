"""This module makes the variants of an eval: each agent on each model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kajitori.agent.agent import Agent
from kajitori.core.errors import UsageError
from kajitori.core.model import Model
from kajitori.evals.cases import digest
from kajitori.models import resolve
from kajitori.runtime.program import Program, ResumeOptions

MAX_VARIANTS = 20
Agents = Program[Any] | Sequence[Program[Any]] | Mapping[str, Program[Any]]


@dataclass(frozen=True, slots=True)
class Variant:
    name: str
    program: Program[Any]
    options: ResumeOptions

    @property
    def models(self) -> list[Model]:
        chosen: Any = self.options.get("model")
        return [resolve(chosen)] if chosen else self.program.models_for()

    @property
    def source(self) -> Path | None:
        file = Path(self.program.source_file)
        return file if file.is_file() else None

    async def fingerprint(self) -> str:
        """Digests what can be seen of it from here. An interrupted eval goes on only while this stays the same."""
        program = self.program
        instructions = getattr(program, "instructions", "")
        return digest(
            [self.name, program.name, *(model.name for model in self.models)],
            None if callable(instructions) else instructions,
            [tool.name for tool in getattr(program, "tools", ())],
            [getattr(program, "settings", None), self.options.get("settings")],
            [program.budget, self.options.get("budget")],
            repr(self.options.get("deps")),
            self.source and self.source.read_bytes(),
            await self._documents(),
        )

    async def _documents(self) -> list[tuple[str, str]]:
        """Returns the name and version of each shared document in its knowledge."""
        from kajitori.memory.knowledge.knowledge import Knowledge

        used = [each for each in self.program.use if isinstance(each, Knowledge)]
        return [version for knowledge in used for version in await knowledge.shared_versions()]


def variants_of(
    agents: Agents | None, models: Sequence[str | Model], instructions: str, options: ResumeOptions
) -> list[Variant]:
    """With no agent, the model is asked directly."""
    if agents is not None and instructions:
        raise UsageError(
            "The cases' `instructions` are for a model alone, and an agent has its own. Leave one out."
        )
    given: Any = Agent("assistant", instructions=instructions) if agents is None else agents
    if isinstance(given, Mapping):
        named = list(given.items())
    else:
        listed = given if isinstance(given, list | tuple) else [given]
        named = [(getattr(each, "name", ""), each) for each in listed]
    if not named or not all(isinstance(program, Program) for _, program in named):
        raise UsageError(
            f"Give an agent or a workflow, a list of those, or a dict by name; got {agents!r:.80}."
        )
    chosen = list(models) if isinstance(models, list | tuple) else [models]
    variants = []
    for name, program in named:
        for model in chosen or ([None] if agents is None else []):
            own = resolve(model).name  # type: ignore[arg-type]
            label = f"{name} on {own}" if len(named) > 1 else own
            variants.append(Variant(label, program, {**options, "model": model or own}))
        if agents is not None and not chosen:
            variants.append(Variant(name, program, options))
    names = [variant.name for variant in variants]
    if len(variants) > MAX_VARIANTS:
        raise UsageError(f"An eval compares {MAX_VARIANTS} variants at most; got {len(variants)}.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"Two variants are called {twice!r}. Name each once: agents can be a dict by name.")
    return variants
