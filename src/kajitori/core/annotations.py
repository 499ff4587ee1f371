"""What an annotation involves, read from pydantic's schema of it: its classes, and any code of the user's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter
from pydantic_core import SchemaValidator

_NOT_SCHEMAS = ("metadata", "default", "expected", "config")
_RECORDS = ("model", "dataclass")
_EQUAL_THOUGH_CHANGED = ("datetime", "time")  # which can lose their time zone


class Unfit(ValueError):
    """A part of a value has no snapshot. The message names its place, and never quotes it."""


class MissingSubclass(ValueError):
    pass


def _kept(value: Any) -> Any:
    return value


_VALIDATED = AfterValidator(_kept)


def validated(annotation: Any) -> Any:
    """The annotation, for values that have been through its validators and must not meet them again."""
    return annotation if annotation in (Any, str) else Annotated[annotation, _VALIDATED]


@dataclass(frozen=True)
class Shape:
    adapter: TypeAdapter[list[Any]]

    @functools.cached_property
    def classes(self) -> list[type]:
        found = []
        for node in self._all_nodes:
            found += [node.get("cls"), node.get("generic_origin"), node.get("function")]
            found += [type(each) for each in node.get("expected", ()) if isinstance(each, Enum)]
        return list(dict.fromkeys(each for each in found if isinstance(each, type)))

    @functools.cached_property
    def has_code(self) -> bool:
        """Whether validating or dumping runs the user's code, which may give something else the next time."""
        return any(map(_is_code, self._all_nodes))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether `==` tells that a value has come back as it was."""
        return not (self.classes or any(node["type"] in _EQUAL_THOUGH_CHANGED for node in self._all_nodes))

    @functools.cached_property
    def may_stray(self) -> bool:
        """Whether a valid value can differ from the declared types, as when a validator makes an int a float."""
        return self.has_code and any(
            node["type"] in _RECORDS or _function(node) is _kept for node in self._all_nodes
        )

    @functools.cached_property
    def checker(self) -> SchemaValidator:
        """Checks a value, and takes what has been validated already, such as a model, as it is."""
        return SchemaValidator(_without_revalidation(self.adapter.core_schema))

    @functools.cached_property
    def _all_nodes(self) -> list[dict[str, Any]]:
        return list(_nodes(self.adapter.core_schema))


def _is_node(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _nodes(part: Any) -> Iterator[dict[str, Any]]:
    if is_node := _is_node(part):
        yield part
    if isinstance(part, dict):
        part = [inner for name, inner in part.items() if not (is_node and name in _NOT_SCHEMAS)]
    for inner in part if isinstance(part, list | tuple) else ():
        yield from _nodes(inner)


def _function(node: dict[str, Any]) -> Any:
    function = node.get("function") if node["type"].startswith("function-") else node.get("default_factory")
    function = function["function"] if isinstance(function, dict) else function
    return function.func if isinstance(function, functools.partial) else function


def _is_code(node: dict[str, Any]) -> bool:
    if node.get("post_init") or node.get("custom_init"):
        return True
    if (function := _function(node)) is None or function is _kept:
        return False
    module = getattr(function, "__module__", None) or ""
    if module.startswith("pydantic."):
        return module.endswith("_v1")  # which wraps a user's `@validator`
    return not (isinstance(function, type) and module.partition(".")[0] in sys.stdlib_module_names)


def _without_revalidation(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return type(part)(map(_without_revalidation, part))
    if not isinstance(part, dict):
        return part
    if not _is_node(part):
        return {name: _without_revalidation(inner) for name, inner in part.items()}
    core, ref = part, {"ref": part["ref"]} if "ref" in part else {}
    while core["type"].startswith("function-") and "schema" in core:
        core = core["schema"]
    if core["type"] in _RECORDS:
        return {"type": "is-instance", "cls": core.get("generic_origin") or core["cls"], **ref}
    node = {
        name: inner if name in _NOT_SCHEMAS else _without_revalidation(inner) for name, inner in part.items()
    }
    return {"type": "any", **ref} if _function(node) is _kept and any(map(_is_code, _nodes(node))) else node
