"""A run's steps as a tree, with its sub-agents' steps under them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from kajitori.cli import wording
from kajitori.core.text import shorten
from kajitori.journal.journal import Journal
from kajitori.runtime.timeline import Span, timeline_of

_DRAWN = 200  # of the steps under one


@dataclass(slots=True)
class Node:
    step: str
    name: str
    status: str = "unfinished"
    seconds: float | None = None
    run: str | None = None
    """Of a sub-agent."""
    steps: list[Node] = field(default_factory=list)


async def tree_of(journal: Journal, run_id: str) -> list[Node]:
    """Of a fork, only what came after it branched off."""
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
        return f"model call {span.step[1:]}"
    return shorten(span.name if span.arguments is None else wording.invocation(span.name, span.arguments), 70)
