"""Expands `${NAME}` and `${NAME:-default}` in the values of configuration files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from kajitori.core.errors import UsageError

# `env:` and `input:` are how editors spell them in their MCP files.
_VARIABLE = re.compile(r"\$\{(?:env:)?([^${}:]{1,200}|input:[^${}]{1,200})(?::-([^{}]{0,2000}))?\}")


def expand(text: str, needed_by: str | None, builtins: Mapping[str, str] | None = None) -> str:
    """The text with the environment's values, or else those of `builtins`.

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
    """The variables that the text refers to."""
    return [match[1] for match in _VARIABLE.finditer(text)]
