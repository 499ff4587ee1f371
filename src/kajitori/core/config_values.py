"""This module reads the values that people write in settings: `${NAME}` variables, and the names of time zones."""

from __future__ import annotations

import difflib
import functools
import os
import re
import unicodedata
from collections.abc import Mapping
from zoneinfo import ZoneInfo, available_timezones

from kajitori.core.errors import UsageError

# `env:` and `input:` are how editors spell them in their MCP files.
_VARIABLE = re.compile(r"\$\{(?:env:)?([^${}:]{1,200}|input:[^${}]{1,200})(?::-([^{}]{0,2000}))?\}")


def expand(text: str, needed_by: str | None, builtins: Mapping[str, str] | None = None) -> str:
    """Returns the text with the environment's values, or else those of `builtins`.

    A variable that is not set is an error that names `needed_by`. If that is None, it is left empty.
    """

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        found = os.environ.get(name, (builtins or {}).get(name))
        if default is not None:
            return found or default
        if found is None and needed_by:
            advice = "Use an environment variable" if ":" in name else "Set it, or write ${NAME:-default}"
            raise UsageError(f"{needed_by} needs {match[0]}, which is not set. {advice}.")
        return found or ""

    return _VARIABLE.sub(value, text)


def names_in(text: str) -> list[str]:
    """Returns the variables that the text refers to."""
    return [match[1] for match in _VARIABLE.finditer(text)]


def time_zone(name: str | None = None) -> ZoneInfo:
    """Returns the zone of that name, in any letter case or width, or else this machine's. Raises `UsageError`."""
    if name is None:
        return _machine_zone()
    known, wanted = _names(), unicodedata.normalize("NFKC", name[:100]).strip().lower()
    if wanted not in known:
        near = [each for each in known if each.endswith(f"/{wanted}")] or difflib.get_close_matches(
            wanted, known
        )
        example = known[near[0]] if near else "Asia/Tokyo"
        raise UsageError(f"There is no time zone {name!r:.80}. Use a name such as {example}.")
    return ZoneInfo(known[wanted])


@functools.cache
def _names() -> dict[str, str]:
    return {each.lower(): each for each in available_timezones()} | {"jst": "Asia/Tokyo"}


def _machine_zone() -> ZoneInfo:
    import tzlocal

    try:
        return tzlocal.get_localzone()
    except (LookupError, ValueError):
        raise UsageError("This machine's time zone has no name. Give one, such as Asia/Tokyo.") from None
