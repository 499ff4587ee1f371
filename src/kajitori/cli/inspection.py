"""This module lays out a run for `kajitori runs`: its steps as a tree, and its context call by call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from kajitori.context.explanation import KINDS, Call
from kajitori.core.text import shorten
from kajitori.durable.keys import model_call_number
from kajitori.journal.journal import Journal
from kajitori.runtime.timeline import Span, timeline_of
from kajitori.terminal import wording
from kajitori.terminal.console import inert, show, show_table
from kajitori.terminal.wording import cost

_MARKS = dict(zip(KINDS, "#%+@&$=.", strict=True))
_ROWS = 12
_COLUMNS = 72
_DRAWN = 200  # of the steps under one


def overview(calls: list[Call]) -> None:
    kinds = [kind for kind in KINDS if any(call.tokens[kind] for call in calls)]
    rows = [("CALL", *map(str.upper, kinds), "LEFT OUT", "| SENT", "CACHE READ", "WRITTEN", "COST")]
    notes = []
    for call in calls:
        usage = call.usage
        estimates = [
            f"{count:,}" for count in (*(call.tokens[kind] for kind in kinds), sum(call.left_out.values()))
        ]
        counted = f"| {usage.input_tokens:,}", f"{usage.cache_read_tokens:,}", f"{usage.cache_write_tokens:,}"
        rows.append((str(call.id), *estimates, *counted, cost((usage + call.summary_usage).usd)))
        notes += [
            f"call {call.id}: {change}{' (a cache miss)' if call.miss else ''}" for change in call.changes
        ]
        if call.miss and not call.changes:
            notes.append(f"call {call.id}: a cache miss; {call.miss}")
    show_table(rows)
    if left_out := ", ".join(f"{count:,} {cause}" for cause, count in calls[-1].left_out.items()):
        notes.append(f"tokens left out of call {calls[-1].id}: {left_out}")
    caveat = "Tokens before the bar are estimates, and those after it the provider's."
    show(inert("\n".join(["", caveat, *notes])))


def parts_of_call(call: Call) -> None:
    rows = [("PART", "ID", "TOKENS", "LABEL", "WHY IT IS THERE", "START")]
    for part in call.parts:
        shape = [part.reason, *(["pinned"] if part.pinned else [])]
        shape += [f"{part.state}, {part.left_out:,} left out"] if part.state != "whole" else []
        label = f"{shorten(', '.join(part.sources), 30)} ({part.trust})"
        rows.append((part.kind, part.handle, f"{part.tokens:,}", label, "; ".join(shape), part.start))
    show_table(rows)


def chart(calls: list[Call]) -> list[str]:
    """Draws stacked columns. Where one column stands for several calls, it shows the largest."""
    per_column = math.ceil(len(calls) / _COLUMNS)
    groups = [calls[start : start + per_column] for start in range(0, len(calls), per_column)]
    chosen = [max(group, key=lambda call: sum(call.tokens.values())) for group in groups]
    stacks = [
        list(zip(itertools.accumulate(call.tokens[kind] for kind in KINDS), KINDS, strict=True))
        for call in chosen
    ]
    peak, width = max(stack[-1][0] for stack in stacks), min(4, _COLUMNS // len(stacks))
    lines = []
    for row in range(_ROWS, 0, -1):
        level = peak * (row - 0.5) / _ROWS
        cells = (next((_MARKS[kind] for top, kind in stack if top >= level), " ") * width for stack in stacks)
        axis = f"{peak * row // _ROWS:,}" if row % 4 == 0 else ""
        lines.append(f"{axis:>9} |{''.join(cells)}".rstrip())
    legend = "  ".join(f"{_MARKS[kind]} {kind}" for kind in KINDS if any(call.tokens[kind] for call in calls))
    return [*lines, f"{'0':>9} +{'-' * (width * len(stacks))} calls 1 to {len(calls)}", f"{'':>11}{legend}"]


@dataclass(slots=True)
class Node:
    step: str
    name: str
    status: str = "unfinished"
    seconds: float | None = None
    run: str | None = None  # of a sub-agent
    steps: list[Node] = field(default_factory=list)


async def tree_of(journal: Journal, run_id: str) -> list[Node]:
    """Builds a run's tree. Of a fork, it has only what came after it branched off."""
    top: list[Node] = []
    nodes: list[Node] = []
    for span in await timeline_of(journal, run_id):
        nodes.append(node := Node(span.step, _name(span), span.status, span.seconds, span.child))
        (top if span.parent is None else nodes[span.parent].steps).append(node)
    return top


def drawn(nodes: list[Node], indent: str = "") -> Iterator[str]:
    for number, node in enumerate(nodes[:_DRAWN], 1):
        is_last = number == len(nodes)
        took = "" if node.seconds is None else f", {node.seconds:.1f} s"
        name = f"{node.name} (run {node.run})" if node.run else node.name
        yield f"{indent}{'└─' if is_last else '├─'} {name}: {node.status}{took}"
        yield from drawn(node.steps, indent + ("   " if is_last else "│  "))
    if len(nodes) > _DRAWN:
        yield f"{indent}└─ {len(nodes) - _DRAWN:,} more"


def _name(span: Span) -> str:
    if span.kind == "model":
        return f"model call {model_call_number(span.step)}"
    return shorten(span.name if span.arguments is None else wording.invocation(span.name, span.arguments), 70)
