"""Lets an app's package load each of its public names on first use."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module


def exports(package: str, **modules: str) -> Callable[[str], object]:
    """The package's `__getattr__`. Each keyword is one of its modules, with the names that it holds."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return load
