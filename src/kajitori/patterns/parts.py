"""This module passes one agent's words to another as input, and checks the settings of the patterns."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_json

from kajitori import Agent, Handoff, Label, Model, UsageError
from kajitori.core.prompts import prompt
from kajitori.core.text import fitting, shorten

Models = str | Model | Sequence[str | Model]
Members = Sequence[Agent[Any]] | Mapping[Agent[Any], str]
"""Agents, or agents with what each is for. Without that, the start of its instructions is shown."""

MAX_MEMBERS = 64
_TAG = re.compile("<(?=/?report)", re.IGNORECASE)


class Answer(BaseModel):
    answer: str
    is_complete: bool = Field(description="False if more work is needed.")


class _Report(Handoff):
    def to_markdown(self) -> str:
        return f'<report from="{html.escape(self.run_id)}">\n{_TAG.sub("&lt;", self.goal)}\n</report>'


def report(author: str, value: Any) -> Handoff:
    """Returns what a model or a tool wrote, as input for an agent.

    A plain string would count as the user's own words, which outlast compaction as rules. This does not, and it
    cannot pass for another author's. The labels of what the author read reach the agent through the workflow.
    """
    empty: dict[str, Any] = {name: [] for name in ("facts", "decisions", "failed", "open_items", "files")}
    return _Report(run_id=author, goal=as_text(value), said=[], labels=[Label(f"agent:{author}")], **empty)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def cut(text: str, tokens: int) -> str:
    """Returns as much of the text as fits, and says so if that is not all."""
    size = fitting(text, tokens)
    return text if size == len(text) else f"{text[:size]}\n{say('cut')}"


def say(section: str, /, **values: object) -> str:
    return prompt(__file__, section, **values)


def check_bound(what: str, value: object, most: int, least: int = 1) -> None:
    if not (isinstance(value, int) and least <= value <= most):
        raise UsageError(f"{what} is a whole number from {least} to {most:,}; got {value!r:.80}.")


class Team:
    """A team holds members by name, and a line on each for whoever chooses among them."""

    def __init__(self, members: Members) -> None:
        if not isinstance(members, Sequence | Mapping) or not 0 < len(members) <= MAX_MEMBERS:
            raise UsageError(f"A team is a list of 1 to {MAX_MEMBERS} agents; got {members!r:.80}.")
        self.agents: dict[str, Agent[Any]] = {}
        self._about: dict[str, str] = {}
        for agent in members:
            if not isinstance(agent, Agent):
                raise UsageError(f"A member of a team is an Agent; got {agent!r:.80}.")
            if agent.name in self.agents:
                raise UsageError(f"Two members are called {agent.name!r}. Give each a name of its own.")
            own = shorten(agent.instructions, 200) if isinstance(agent.instructions, str) else ""
            self.agents[agent.name] = agent
            self._about[agent.name] = members[agent] if isinstance(members, Mapping) else own

    def roster(self, names: Sequence[str] | None = None) -> str:
        return "\n".join(f"- {name}: {self._about[name]}" for name in names or self.agents)
