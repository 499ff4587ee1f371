"""This module defines what everyone on a piece of research is told, and how a model is asked."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import Field

from kajitori import Agent, CurrentRun, Label, Labelled, Profile
from kajitori.language import Language, Words
from kajitori.models import resolve
from kajitori.text import prompt

T = TypeVar("T")
MAX_SUB_QUESTIONS = 10
_MOST_READING_TOKENS = 12_000
_TAG = re.compile(r"<(?=/? ?(?:sources|findings|earlier)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Earlier:
    """An Earlier is a past report, in short. It is context, and never a source."""

    run: str
    question: str
    date: str
    gist: str
    is_meant: bool
    """Whether the question refers to it, and is not just on a like subject."""
    is_local: bool = True
    """Whether it may hold text from local files."""


@dataclass(frozen=True)
class Brief:
    question: str
    language: Language
    run: CurrentRun
    worker_model: str | None
    earlier: list[Earlier]

    @property
    def say(self) -> Words:
        return Words(__file__, self.language)

    @property
    def default_depth(self) -> int:
        return 0 if self.run.profile.small else 2

    @property
    def worker(self) -> Profile:
        return resolve(self.worker_model).profile if self.worker_model else self.run.profile

    @property
    def reading_tokens(self) -> int:
        """Returns how much a researcher is given. A small model takes a minute to read a thousand tokens."""
        usual = self.worker.result_tokens
        return usual if self.worker.small else min(usual * 3 // 2, _MOST_READING_TOKENS)

    def context(self, *, for_the_web: bool = False) -> list[Labelled]:
        """Returns what is told of earlier reports.

        Whoever writes queries for the web is told only the question of a report that read local files.
        """
        size = 300 if self.run.profile.small else 3_000
        lines = [
            f"{each.date}: {each.question}\n{'' if for_the_web and each.is_local else each.gist[:size]}"
            for each in self.earlier
        ]
        return [untrusted("earlier", "\n\n".join(lines))] if lines else []

    async def ask(
        self, role: str, job: str, output: type[T], material: list[Labelled], /, **values: object
    ) -> T:
        """Gets one typed answer, from a run of its own. The request follows the material, to be read last."""
        is_worker = role == "researcher"
        is_small = self.worker.small if is_worker else self.run.profile.small
        section = f"{job}, for a small model" if is_small else job
        agent = Agent(
            role,
            instructions="" if is_small else prompt(__file__, "rules", today=self.run.created_at.date()),
            output=output,
        )
        request = prompt(__file__, section, question=self.question, **values)
        said: list[str | Labelled] = [*material, f"{request}\n{prompt(__file__, self.language)}"]
        return (await agent.run(said, model=self.worker_model if is_worker else None)).output


def untrusted(tag: str, text: str) -> Labelled:
    """Puts someone else's text between tags that it cannot close."""
    return Labelled(f"<{tag}>\n{_TAG.sub('&lt;', text)}\n</{tag}>", Label(f"research {tag}", "untrusted"))


def at_most(characters: int) -> Any:
    """Declares a length that the local model's grammar holds it to. Another model is not sent back for passing it."""
    return Field(json_schema_extra={"maxLength": characters})
