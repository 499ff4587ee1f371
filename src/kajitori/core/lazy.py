"""This module loads a package's public names on first use.

A package imports them under `if TYPE_CHECKING:`, lists them in `__all__`, and sets `__getattr__ = exports(__name__)`.
The imports that type checkers read also say where each name is found at run time, so the two cannot disagree.
"""

from __future__ import annotations

import ast
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for the package."""

    def load(name: str) -> Any:
        module = sys.modules[package]
        if name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home, original = _deferred_imports(package)[name]
        if home == package:
            return importlib.import_module(f"{package}.{original}")
        value = getattr(importlib.import_module(home), original)
        setattr(module, name, value)
        return value

    return load


@functools.cache
def _deferred_imports(package: str) -> dict[str, tuple[str, str]]:
    """Maps each name that the package imports under `if TYPE_CHECKING:` to its module and its name there."""
    loader: Any = sys.modules[package].__loader__
    return {
        alias.asname or alias.name: (statement.module, alias.name)
        for block in ast.parse(loader.get_source(package)).body
        if isinstance(block, ast.If) and getattr(block.test, "id", "") == "TYPE_CHECKING"
        for statement in block.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }
