"""Recognises a model's repeat of an effect that may have happened already."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Any

from kajitori.core.messages import ToolCall
from kajitori.core.tools import Reach, Tool
from kajitori.runtime.approval import with_defaults

_NUMBER = re.compile(r"-?[0-9]{1,20}\.[0-9]{1,8}|-?[0-9]{1,20}")
_BETWEEN_WORDS = re.compile(r"\W+")


def is_repeat(
    earlier: ToolCall, tool: Tool[..., Any], values: dict[str, Any], chosen_in: tuple[str, ...]
) -> bool:
    """It has the same values, however they are spelt, or it sends something to the same chosen destination."""
    if earlier.name != tool.name:
        return False
    try:
        before = tool.validate(earlier.arguments)
        again = tool.validate(earlier.arguments)
    except Exception:  # the tool has changed since, or is a namesake, so there is no telling
        return True
    before, again, now = (_normal(with_defaults({}, each)) for each in (before, again, values))
    same = {name for name in now if before.get(name) == now[name] or before.get(name) != again.get(name)}
    return same == now.keys() or (tool.effect == "send" and bool(chosen_in) and same.issuperset(chosen_in))


def is_part_of_a_try(tool: Tool[..., Any], reach: Reach) -> bool:
    """A write that each new try at a task may make again: it is idempotent, or is a workspace's edit or command."""
    return tool.effect == "write" and (tool.idempotent or (reach.folder is not None and tool.origin is None))


def _normal(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _normal(item) for name, item in value.items()}
    if isinstance(value, list):
        return sorted(map(_normal, value), key=repr)
    if isinstance(value, str) and _NUMBER.fullmatch(value):  # as which a decimal is dumped
        return Decimal(value).normalize()
    if isinstance(value, str):
        return _BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", value).casefold()).strip()
    return value
