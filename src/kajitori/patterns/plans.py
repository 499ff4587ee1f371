"""This module defines a typed plan: its steps, the `#E1` references between them, and what can be wrong with it."""

from __future__ import annotations

import graphlib
import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from kajitori.patterns.parts import as_text, say

_REFERENCE = re.compile(r"#(E[0-9]{1,4})(?![0-9A-Za-z])((?:\.\w{1,100}){0,20})")


class Condition(BaseModel):
    value: str = Field(description="Such as #E1")
    test: Literal["contains", "lacks", "equals", "differs", "above", "below"]
    than: str | int | float | bool

    def holds(self, results: Mapping[str, str]) -> bool:
        """Raises `ValueError` if `above` or `below` meets something that is not a number."""
        left, right = (_folded(fill(as_text(side), results)) for side in (self.value, self.than))
        if self.test in ("above", "below"):
            return _number(left) > _number(right) if self.test == "above" else _number(left) < _number(right)
        if self.test in ("contains", "lacks"):
            return (right in left) == (self.test == "contains")
        return (_parsed(left) == _parsed(right) or left == right) == (self.test == "equals")

    @field_validator("value")
    @classmethod
    def _as_reference(cls, value: str) -> str:
        return f"#{value}" if _REFERENCE.fullmatch(f"#{value}") else value


class PlanStep(BaseModel):
    id: str = Field(pattern=r"^#?E[0-9]{1,4}$")
    tool: str
    arguments: dict[str, Any]
    after: list[str] = Field(default=[], description="Steps to wait for, besides those referred to")
    when: Condition | None = None

    @field_validator("id")
    @classmethod
    def _bare(cls, given: str) -> str:
        return given.lstrip("#")

    @property
    def refers_to(self) -> set[str]:
        """Returns the ids of the steps whose results it uses."""
        return {found[1] for found in _REFERENCE.finditer(as_text([self.arguments, self.when]))}

    @property
    def needs(self) -> set[str]:
        """Returns the ids of all the steps that it waits for."""
        return self.refers_to | {name.lstrip("#") for name in self.after}


class TypedPlan(BaseModel):
    steps: list[PlanStep]


def problems(steps: list[PlanStep], tools: Collection[str], done: Collection[str], most: int) -> list[str]:
    """Returns why the plan cannot run, in words for the planner. `done` are the steps that have a result already."""
    if len(steps) > most:
        return [say("plan too long", most=most)]
    found, ids = [], [step.id for step in steps]
    for step in steps:
        if step.id in done or ids.count(step.id) > 1:
            found.append(say("plan id taken", id=step.id))
        if step.tool not in tools:
            found.append(say("plan unknown tool", id=step.id, tool=step.tool, tools=", ".join(tools)))
        found += [say("plan dangling", id=step.id, to=name) for name in sorted(step.needs - {*ids, *done})]
    try:
        graphlib.TopologicalSorter({step.id: sorted(step.needs) for step in steps}).prepare()
    except graphlib.CycleError as error:
        found.append(say("plan cycle", cycle=" -> ".join(error.args[1])))
    return list(dict.fromkeys(found))


def fill(value: Any, results: Mapping[str, str], schema: Any = None) -> Any:
    """Replaces references by results, in one pass, so that a `#E2` inside a result stays text.

    A value that is one reference and nothing else is read as JSON, unless its `schema` takes a string.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, dict):
        fields = schema.get("properties", {})
        return {key: fill(item, results, fields.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item, results, schema.get("items")) for item in value]
    if not isinstance(value, str):
        return value
    text = _REFERENCE.sub(lambda found: _look_up(found, results), value)
    kinds = str([each.get("type") for each in (schema, *schema.get("anyOf", ())) if isinstance(each, dict)])
    if "string" in kinds or not _REFERENCE.fullmatch(value):
        return text
    parsed = _parsed(text)
    return parsed if "type" in schema or isinstance(parsed, dict | list) else text


def _look_up(reference: re.Match[str], results: Mapping[str, str]) -> str:
    text, path = results[reference[1]], reference[2]
    if not path or not isinstance(value := _parsed(text), dict | list):
        return text + path  # as in #E1.txt
    rest = ""
    for word in path[1:].split("."):
        fields = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
        # Japanese puts no space between a field's name and the next word.
        ends = [end for end in range(len(word), 0, -1) if end == len(word) or not word[end].isascii()]
        end = next((end for end in ends if isinstance(fields, dict) and word[:end] in fields), None)
        if end is None or rest:
            raise ValueError(f"The result of {reference[1]} has no {path[1:]}.")
        value, rest = fields[word[:end]], word[end:]
    return as_text(value) + rest


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        raise ValueError(f"The condition compares {text!r:.80}, which is not a number.") from None
