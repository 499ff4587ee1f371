"""This module writes JSON Schemas that spend few tokens, and validation errors that a model can act on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails

from kajitori.core.errors import ToolError
from kajitori.core.text import dump, shorten

T = TypeVar("T")
_PROBLEMS_SHOWN = 5


class CompactSchema(GenerateJsonSchema):
    """`CompactSchema` leaves out the titles that only repeat a name."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        generated = super().generate(schema, mode)
        for definition in (generated, *generated.get("$defs", {}).values()):
            definition.pop("title", None)
        return generated


def validated(validate_json: Callable[[bytes], T], data: Any, heading: str) -> T:
    """Validates in JSON mode, where a string may stand for a date or an enum even in a strict type."""
    try:
        return validate_json(dump(data))
    except ValidationError as error:
        problems = [_problem(details) for details in error.errors(include_url=False)]
        if len(problems) > _PROBLEMS_SHOWN:
            problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
        raise ToolError(f"{heading}: {'; '.join(problems)}.") from None


def _problem(details: ErrorDetails) -> str:
    place = shorten(".".join(map(str, details["loc"])), 80) or "the value"
    if details["type"] == "missing":
        return f"{place} is required"
    if details["type"] == "extra_forbidden":
        return f"there is no parameter {place}"
    return f"{place}: {shorten(details['msg'], 200)} (got {shorten(repr(details['input']), 60)})"
