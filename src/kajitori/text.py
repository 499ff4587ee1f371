"""This module offers the ready agents' helpers for text, as people save it and as models are charged for it."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, TypeVar

from kajitori.core.config_values import expand, time_zone
from kajitori.core.errors import UsageError
from kajitori.core.own_files import opener
from kajitori.core.prompts import prompt
from kajitori.core.saving import save
from kajitori.core.text import Language, decode, estimate_tokens, fitting, language_of, mend, shorten

if TYPE_CHECKING:
    from pydantic import BaseModel

__all__ = [
    "Language",
    "decode",
    "estimate_tokens",
    "expand",
    "fitting",
    "language_of",
    "mend",
    "opener",
    "prompt",
    "read_bytes",
    "read_config",
    "read_text",
    "save",
    "shorten",
    "time_zone",
]

M = TypeVar("M", bound="BaseModel")
_Path = str | os.PathLike[str]


def read_bytes(path: _Path, limit: int) -> bytes:
    """Reads a file of `limit` bytes at most. Raises `UsageError`."""
    try:
        with open(os.path.expanduser(path), "rb", opener=opener) as file:
            content = file.read(limit + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid name"
        raise UsageError(f"Cannot read {os.fspath(path)}: {cause}.") from None
    if len(content) > limit:
        raise UsageError(f"{os.fspath(path)} is over the limit of {limit / 10**6:,g} MB.")
    return content


def read_text(path: _Path, limit: int) -> str:
    """Reads a file in UTF-8, UTF-16 or cp932, with every line ending as `\\n`. Raises `UsageError`."""
    try:
        return decode(read_bytes(path, limit)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise UsageError(f"{os.fspath(path)} is not UTF-8, UTF-16 or cp932 text. Save it as UTF-8.") from None


def read_config(path: _Path, schema: type[M]) -> M:
    """Reads a YAML or JSON file as a pydantic model. Raises `UsageError`, with the line.

    Every scalar reaches the model as text, so that `06:30`, `no` and `1.10` mean what their field says.
    A field that is left empty takes its default. Text that a `#` may have cut short gets a warning.
    """
    from pydantic import ValidationError

    from kajitori.control.packet.problems import dotted
    from kajitori.core.yaml_reader import MAX_BYTES, Doubt, Problem, bare, notices, parse

    name = os.fspath(path)
    doubts: list[Doubt] = []
    try:
        data, lines = parse(read_text(path, MAX_BYTES), doubts=doubts)
        for notice in notices(name, doubts):
            warnings.warn(notice, stacklevel=2)
        return schema.model_validate(_without_blanks({} if data is None else data))
    except Problem as problem:
        raise UsageError(f"{name}:{problem.line or 1}: {problem}") from None
    except ValidationError as error:
        # A misspelt name also leaves its field missing, and it is the spelling that needs mending.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        place = tuple(bare(step) if isinstance(step, str) else step for step in first["loc"])
        line = next((lines[place[:n]] for n in range(len(place), -1, -1) if place[:n] in lines), 1)
        known = {"extra_forbidden": "There is no such field", "model_type": "Expected lines of `name: value`"}
        cause = known.get(first["type"], first["msg"].removeprefix("Value error, ").rstrip("."))
        where = f"{dotted(first['loc'])}: " if place else ""
        raise UsageError(f"{name}:{line}: {where}{cause}.") from None


def _without_blanks(data: object) -> object:
    if isinstance(data, dict):
        return {key: _without_blanks(value) for key, value in data.items() if value is not None}
    return [_without_blanks(each) for each in data if each is not None] if isinstance(data, list) else data
