"""This module makes the one model call, which picks from the shortlist by id, so it writes no title and no link."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
)

from kajitori import Agent, Label, Labelled, Model, Run
from kajitori.apps.digest.config import Config
from kajitori.apps.digest.items import Item, one_line
from kajitori.apps.digest.records import Pick, Story
from kajitori.text import estimate_tokens, fitting, prompt

MAX_SUMMARY_CHARS = 400
# The local model's grammar enforces these. Left free, it copies the article in the article's own language.
_SENTENCE = {"en": "^[A-Z][ -~À-ÿ]{20,220}$", "ja": "^[^—。]{0,50}[ぁ-ん][^—。]{5,100}。$"}
_LINK = re.compile(r"(?:[a-z]{2,10}://|www\.|mailto:)[!-~]*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Reader:
    """A Reader describes the model, as far as it shapes the question. `room` is the tokens that it is given to read."""

    name: str
    room: int
    is_small: bool

    @classmethod
    def of(cls, models: Sequence[Model]) -> Reader:
        """Returns what suits the smallest of a model and its fallbacks."""
        profiles = [model.profile for model in models]
        room = min(
            min(max(1_600, each.result_tokens * 3 // 2), (each.window or 10**6) // 2) for each in profiles
        )
        return cls(models[0].name, room, any(each.small for each in profiles))

    def line(self, number: int, item: Item) -> str:
        is_repeat = self.is_small and item.excerpt.startswith(item.title.rstrip("…")[:60])
        excerpt = "" if is_repeat else item.excerpt
        title, excerpt = _cut(item.title, 80), _cut(excerpt, 40 if self.is_small else 120)
        source = "" if self.is_small else f" ({item.source}{f', {item.date:%Y-%m-%d}' if item.date else ''})"
        # No text can close the element that marks it as data.
        return f"[{number}] {title}{source}{f' — {excerpt}' if excerpt else ''}".replace("<", "‹")

    def cost(self, item: Item) -> int:
        return estimate_tokens(self.line(100, item))

    def previous(self, sent: Sequence[Item]) -> list[str]:
        """Returns the titles of the latest picks, in an eighth of the room."""
        titles, room = [], self.room // 8
        for item in sent:
            title = _cut(item.title, 30 if self.is_small else 80).replace("<", "‹")
            if (room := room - estimate_tokens(title)) < 0:
                break
            titles.append(title)
        return titles


@dataclass(frozen=True, slots=True)
class Question:
    config: Config
    reader: Reader
    stories: Sequence[Story]
    previous: Sequence[str]

    @property
    def count(self) -> int:
        return min(self.config.picks, len(self.stories))

    @property
    def instructions(self) -> str:
        interests = "\n".join(f"- {interest}" for interest in self.config.interests)
        return self._say("editor", interests=interests)

    @property
    def material(self) -> str:
        lines = (self.reader.line(number, story) for number, story in enumerate(self.stories, 1))
        titles = "\n".join(f"- {title}" for title in self.previous)
        earlier = self._say("previous", titles=titles) + "\n\n" if titles else ""
        return earlier + prompt(__file__, "articles", lines="\n".join(lines))

    @property
    def task(self) -> str:
        task = self._say("task", count=self.count, categories=", ".join(self.config.categories))
        return task if self.reader.is_small else f"{task}\n{self._say('duplicates')}"

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.instructions + self.material + self.task)

    async def ask(self) -> Run[Any]:
        editor = Agent("editor", instructions=self.instructions, output=self._answer_type())
        label = Label("feeds", trust="untrusted", sensitivity="public")
        return await editor.run([Labelled(self.material, label), self.task])

    def picks(self, answer: Any) -> list[Pick]:
        """Returns the picks: best first, each story once, and no more than were asked for."""
        by_id = {str(number): story for number, story in enumerate(self.stories, 1)}
        picks = []
        for choice in sorted(answer.picks, key=lambda choice: -choice.score):
            if (story := by_id.pop(choice.id, None)) is None:
                continue
            twins = [by_id.pop(id) for id in getattr(choice, "duplicates", []) if id in by_id]
            also = [*story.also, *(item for twin in twins for item in (_article(twin), *twin.also))]
            summary = _summary(choice.summary, story.title)
            verdict = {"category": choice.category, "score": choice.score, "summary": summary}
            picks.append(Pick(**dict(_article(story)), also=also, **verdict))
        return picks[: self.count]

    def _answer_type(self) -> type[BaseModel]:
        """Builds the answer's type. It states sizes and does not validate them: code mends those with no new call."""
        literal: Any = Literal
        ids = tuple(str(number) for number in range(1, len(self.stories) + 1))
        names = tuple(self.config.categories)
        shape: dict[str, Any] = {"maxLength": MAX_SUMMARY_CHARS}
        if self.reader.is_small:
            shape = {"pattern": _SENTENCE[self.config.writes_in]}
        fields: dict[str, Any] = {
            "id": (Annotated[literal[ids], BeforeValidator(partial(_spelt_as, ids))], ...),
            "summary": (str, Field(description=self._say("summary"), json_schema_extra=shape)),
            "category": (Annotated[literal[names], BeforeValidator(partial(_spelt_as, names))], ...),
            "score": (Annotated[int, Field(ge=0, le=10), BeforeValidator(_rounded)], ...),
        }
        if not self.reader.is_small:  # a small model would fill it with unrelated ids
            fields["duplicates"] = (list[Annotated[str, BeforeValidator(str)]], [])
        choice: Any = create_model("Pick", **fields)
        size = Field(json_schema_extra={"minItems": self.count, "maxItems": self.count})
        return create_model("Picks", picks=(Annotated[list[choice], WrapValidator(_usable)], size))

    def _say(self, section: str, **values: object) -> str:
        return prompt(__file__, f"{section} {self.config.writes_in}", **values)


def _usable(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Drops the picks with an invented id or category. Only an answer with no other pick goes back to the model."""
    kept = []
    for choice in given if isinstance(given, list) else []:
        with contextlib.suppress(ValidationError):
            kept += validate([choice])
    if given == []:  # it would close the slot with nothing delivered
        raise ValueError("Pick at least one article")
    return kept or validate(given)


def _spelt_as(names: Sequence[str], given: Any) -> Any:
    """Returns the name that was meant, whatever its letter case, its width or the brackets of `[3]`."""

    def plain(name: object) -> str:
        return unicodedata.normalize("NFKC", str(name)).casefold().strip("[] ")

    return given if given in names else next((name for name in names if plain(name) == plain(given)), given)


def _rounded(score: Any) -> Any:
    return round(score) if isinstance(score, float) and 0 <= score <= 10 else score


def _summary(written: str, title: str) -> str:
    """Returns the summary without links, and without the title, which a small model likes to copy first."""
    text = one_line(_LINK.sub("", one_line(written, 2_000)), 2_000)
    is_only_title = text.rstrip(".。") == title.rstrip(".。")
    return "" if is_only_title else one_line(text.removeprefix(f"{title} —"), MAX_SUMMARY_CHARS)


def _article(story: Story) -> Item:
    return Item.model_validate(story.model_dump(exclude={"also"}))


def _cut(text: str, tokens: int) -> str:
    size = fitting(text, tokens)
    return text if size == len(text) else text[:size] + "…"
