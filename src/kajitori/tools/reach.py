"""What a call would touch, from a tool's `destination=` and `writes=`."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.tools import Reach

_RECIPIENTS = frozenset({"to", "cc", "bcc"})
_FIELD = re.compile(r"\{(\w+)\}")


def declared_reach(
    name: str, function: Callable[..., Any], destination: str | None, writes: str | None
) -> Callable[[dict[str, Any]], Awaitable[Reach]] | None:
    if not destination and not writes:
        return None
    chosen_in = tuple(_FIELD.findall(destination or ""))
    parameters = inspect.signature(function).parameters
    for argument in (*chosen_in, *([writes] if writes else ())):
        if argument not in parameters:
            raise UsageError(
                f"Tool {name} has no parameter {argument!r}, which destination= or writes= names."
            )
    if chosen_in and (forgotten := sorted(_RECIPIENTS.intersection(parameters).difference(chosen_in))):
        raise UsageError(
            f"Tool {name} also sends to {forgotten[0]}, which a rule on its destination would miss. "
            f'Write destination="{destination}, {{{forgotten[0]}}}".'
        )

    async def reach(arguments: dict[str, Any]) -> Reach:
        def filled(field: re.Match[str]) -> str:
            return ", ".join(map(str, _as_list(arguments.get(field[1]))))

        where = (_FIELD.sub(filled, destination) or "nowhere") if destination else None
        try:
            files = tuple(Path(os.path.realpath(str(path))) for path in _as_list(arguments.get(writes or "")))
        except ValueError:
            raise ToolError(f"{writes} is not a valid path.") from None
        # The tool and the gate might each read these in their own way.
        for path in map(str, _as_list(arguments.get(writes or ""))):
            if path.startswith("~") or ("\\" in path and os.sep == "/"):
                raise ToolError(f"{writes} may not start with ~ or hold a backslash. Give a plain path.")
        return Reach(where, chosen_in, files)

    return reach


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]
