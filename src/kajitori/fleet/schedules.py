"""Schedules that Temporal keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kajitori.agent.runnable import Runnable

WORKFLOWS: list[type] = []


def activities(programs: Mapping[str, Runnable[Any]]) -> list[Callable[..., Any]]:
    return []
