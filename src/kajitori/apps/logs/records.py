"""This module defines what any program's log is boiled down to, which has none of the conversation's text."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

Fault = Literal["damaged", "cut", "too_long", "unreadable", "not_a_log"]


class ToolUse(Struct, array_like=True, gc=False):
    name: str
    characters: int = 0  # of its result
    failed: bool = False


class Call(Struct, array_like=True, gc=False):
    """A Call is one reply of a model, with what happened around it, so that a copy is dropped with all that."""

    id: str
    time: float
    model: str
    input: int = 0  # neither read from the cache nor written to it
    output: int = 0
    cache_write: int = 0
    cache_read: int = 0
    prompt: int = 0  # the three kinds of input together: the size of the context
    cache_write_1h: int = 0
    tier: str = ""
    opens_turn: bool = False
    reminders: int = 0
    reminder_characters: int = 0
    tools: tuple[ToolUse, ...] = ()
    leaked: tuple[str, ...] = ()
    is_aside: bool = False  # paid for, and no part of the conversation: a summary, a guard, a failed try
    usd: float | Literal["by list", "unknown"] = "by list"


class Boundary(Struct, array_like=True, gc=False):
    """A Boundary marks a compaction."""

    id: str
    time: float
    trigger: str
    tokens_before: int | None = None
    tokens_after: int | None = None


class Chain(Struct, array_like=True):
    """A Chain is the calls that share one context: those of a session's main agent, or of one sub-agent."""

    project: str
    session: str
    agent: str = ""
    agent_type: str = ""
    calls: list[Call] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)


class Skipped(Struct, array_like=True):
    """Skipped names what could not be read. `lines` is 0 where it is the whole file."""

    path: str
    fault: Fault
    first_line: int = 0
    lines: int = 0


class ParsedLog(Struct, array_like=True):
    """A ParsedLog is what one file holds."""

    chains: list[Chain] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    is_export: bool = False  # and so still to be read
