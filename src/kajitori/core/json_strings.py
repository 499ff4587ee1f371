"""This module walks the strings in JSON data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def strings_in(data: Any) -> Iterator[str]:
    """Yields every value that is a string, and no key."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from strings_in(each)


def map_strings(data: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """Returns a copy in which each string is changed, and with `keys` each key too."""
    if isinstance(data, dict):
        return {
            map_strings(name, change) if keys else name: map_strings(each, change, keys=keys)
            for name, each in data.items()
        }
    if isinstance(data, list):
        return [map_strings(each, change, keys=keys) for each in data]
    return change(data) if isinstance(data, str) else data
