"""A `Prompt` holds instructions in named parts, which are rendered as XML sections in a fixed order."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from kajitori.context.guidance.markup import escape, section
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt
from kajitori.core.text import dump


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """A prompt holds instructions for `Agent(instructions=)`. Empty parts are left out, and all text is escaped.

    Args:
        role: Who the model is, and what for.
        task_management: How it plans and tracks its work. A list becomes numbered steps.
        output_format: What an answer looks like.
        constraints: What it must and must not do.
        examples: Pairs of an input and the output wanted. What is not a string becomes JSON.
        reasoning: True asks it to reason step by step; a string says how.
        data: Material to work on, by name. What is not a string becomes JSON.
    """

    role: str = ""
    task_management: str | Sequence[str] = ""
    output_format: str = ""
    constraints: str | Sequence[str] = ()
    examples: Sequence[tuple[Any, Any]] = ()
    reasoning: bool | str = False
    data: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Copied, so that a list changed later does not change the prompt, and checked where it was written.
        for name in ("task_management", "constraints"):
            if not isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, _listed(name, value))
        object.__setattr__(self, "examples", _listed("examples", self.examples))
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.examples):
            raise UsageError("A Prompt's examples are pairs: examples=[(input, output), ...].")
        if not isinstance(self.data, Mapping):
            raise UsageError('A Prompt\'s data is a dict: data={"name": value}.')
        object.__setattr__(self, "data", dict(self.data))
        self.render()

    def with_data(self, /, **data: Any) -> Prompt:
        """Returns a copy with these data sections too. One of the same name is replaced."""
        return replace(self, data={**self.data, **data})

    def render(self) -> str:
        """Renders the sections with data last: it changes most often, and a cache holds only up to the first change."""
        reasoning = prompt(__file__, "step by step") if self.reasoning is True else self.reasoning or ""
        examples = (
            section("example", _lines(section("input", _value(given)), section("output", _value(wanted))))
            for given, wanted in self.examples
        )
        data = _lines(*(section("data", _value(value), name=str(name)) for name, value in self.data.items()))
        sections = (
            section("role", _prose("role", self.role)),
            section("task_management", _items("task_management", self.task_management, "{}.")),
            section("output_format", _prose("output_format", self.output_format)),
            section("constraints", _items("constraints", self.constraints, "-")),
            section("examples", _lines(*examples)),
            section("reasoning", _prose("reasoning", reasoning)),
            data and _lines(prompt(__file__, "data"), data),
        )
        return "\n\n".join(filter(None, sections))

    def __str__(self) -> str:
        return self.render()


def _listed(name: str, values: object) -> tuple[Any, ...]:
    # A set's order differs between processes, which would cost the cache.
    if isinstance(values, str | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise UsageError(f"A Prompt takes a list as {name}, not {type(values).__name__}.")
    return tuple(values)


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _prose(name: str, text: object) -> str:
    """Returns the text without the indentation that a triple-quoted string takes from the code around it."""
    if not isinstance(text, str):
        raise UsageError(f"A Prompt takes text as {name}, not {type(text).__name__}.")
    return escape(inspect.cleandoc(text).strip())


def _items(name: str, items: str | Sequence[str], marker: str) -> str:
    if isinstance(items, str):
        return _prose(name, items)
    texts = filter(None, (_prose(name, item) for item in items))
    return _lines(*(f"{marker.format(number)} {text}" for number, text in enumerate(texts, 1)))


def _value(value: object) -> str:
    if isinstance(value, str):
        return escape(value)
    try:
        return escape(dump(to_jsonable_python(value)).decode())
    except PydanticSerializationError:
        raise UsageError(f"A Prompt cannot show a {type(value).__name__}. Pass text or plain data.") from None
