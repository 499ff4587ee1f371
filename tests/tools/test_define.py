import enum
import functools
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from kajitori import ToolContext, ToolError, UsageError, tool


class Size(enum.Enum):
    SMALL = "small"


class Address(BaseModel):
    title: str


@tool(effect="read")
def ship(
    context: ToolContext,
    to: Address,
    on: date,
    size: Size = Size.SMALL,
    count: Annotated[int, Field(gt=0, description="How many.")] = 1,
    schema: Literal["a", "b"] | None = None,
) -> str:
    """荷物を送る.

    Only on weekdays.

    Args:
        to: Where it goes.
    """
    return to.title


def test_the_schema_comes_from_hints_and_the_docstring():
    properties = ship.spec.parameters["properties"]
    assert ship.spec.description == "荷物を送る.\n\nOnly on weekdays."
    assert list(properties) == ["to", "on", "size", "count", "schema"]
    assert ship.spec.parameters["required"] == ["to", "on"]
    assert properties["to"]["description"] == "Where it goes."
    assert properties["count"] == {
        "type": "integer",
        "default": 1,
        "exclusiveMinimum": 0,
        "description": "How many.",
    }
    assert "title" in ship.spec.parameters["$defs"]["Address"]["properties"]


def test_arguments_arrive_as_their_types():
    arguments = ship.validate({"to": {"title": "x"}, "on": "2026-04-10", "count": "2"})
    assert arguments == {
        "to": Address(title="x"),
        "on": date(2026, 4, 10),
        "size": Size.SMALL,
        "count": 2,
        "schema": None,
    }
    assert ship(None, **arguments) == "x"


def test_every_problem_is_named_and_the_list_stays_short():
    with pytest.raises(ToolError, match=r"to\.title is required; on is required"):
        ship.validate({"to": {}})
    with pytest.raises(ToolError, match="and 97 more") as raised:
        ship.validate({f"extra{n}": "x" * 1000 for n in range(100)})
    assert len(str(raised.value)) < 300


def test_a_tool_that_declares_nothing_counts_as_a_write():
    assert (tool(lambda: None).effect, tool(lambda: None).repeatable) == ("write", False)


def test_methods_and_partials_are_tools_too():
    class Shop:
        def price(self, item: str, tax: float) -> float:
            """The price."""

    assert list(tool(Shop().price).spec.parameters["properties"]) == ["item", "tax"]
    bound = tool(functools.partial(Shop().price, tax=0.1)).spec
    assert (bound.name, bound.description, list(bound.parameters["properties"])) == (
        "price",
        "The price.",
        ["item"],
    )


def takes_anything(**options): ...


def takes_a_lock(lock: functools.partial): ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(effect="reed"), "one of read"),
        (lambda: tool("read"), "by name"),
        (lambda: tool(timeout=0), "above zero"),
        (lambda: tool(takes_anything), "cannot fill"),
        (lambda: tool(takes_a_lock), "deps="),
    ],
)
def test_a_tool_that_cannot_work_is_refused_where_it_is_defined(define, message):
    with pytest.raises(UsageError, match=message):
        define()
