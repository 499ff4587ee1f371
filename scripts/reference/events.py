"""This module lists each kind of event, and each object inside one, with its fields as `kajitori.events` has them."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from kajitori import events
from scripts.reference.markdown import prose, table
from scripts.reference.signatures import definition

# A key that is no identifier cannot have a docstring.
SECRETS = "Names the variable behind each marker that stands for one of the environment's secrets."


def reference() -> str:
    objects = [
        value for name, value in vars(events).items() if name.endswith("Json") and inspect.isclass(value)
    ]
    sections = ["## Kinds"]
    for kind, data in events.DATA_TYPES.items():
        sections += [f"### `{kind}`", f"`{data.__name__}`. {prose(data.__doc__)}", _table(data)]
    sections.append("## Objects inside the data")
    for each in objects:
        sections += [f"### `{each.__name__}`", prose(each.__doc__), _table(each)]
    return "\n\n".join(sections)


def described(data: type) -> dict[str, str]:
    """Returns the docstring of each field, with the type's own fields before those that it inherits."""
    return dict(_docstrings(data))


def _docstrings(data: type) -> Iterator[tuple[str, str]]:
    if "$secrets" in data.__annotations__ and not definition(data):
        yield "$secrets", SECRETS
    for field, after in itertools.pairwise(getattr(definition(data), "body", ())):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            yield field.target.id, after.value.value
    for base in data.__orig_bases__:
        if inspect.isclass(base):
            yield from _docstrings(base)


def _table(data: type) -> str:
    hints, texts = get_type_hints(data), described(data)
    rows = [
        (f"`{name}`{'?' * (name in data.__optional_keys__)}", _spelt(hints[name]), prose(texts[name]))
        for name in sorted(texts, key=lambda name: name in data.__optional_keys__)
    ]
    return table(("field", "type", ""), rows)


def _spelt(hint: Any) -> str:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(each)}`" for each in inner)
    if origin in (Union, UnionType):
        return " or ".join(map(_spelt, inner))
    if origin is list:
        return "list" if inner[0] is Any else f"list of {_grouped(_spelt(inner[0]))}"
    if origin is dict:
        return "object"
    if hint.__module__ == events.__name__:
        return f"[`{hint.__name__}`](#{hint.__name__.lower()})"
    return {Any: "any", NoneType: "null"}.get(hint, hint.__name__)


def _grouped(text: str) -> str:
    return f"({text})" if " or " in text else text
