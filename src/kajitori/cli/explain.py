"""`kajitori runs explain`: a run's context, call by call."""

from __future__ import annotations

import itertools
import math
from argparse import Namespace
from dataclasses import asdict

from kajitori import runs
from kajitori.cli.terminal import inert, say, show, show_json, show_table
from kajitori.cli.wording import cost
from kajitori.context.explanation import KINDS, Call
from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.journal.journal import current_journal

_MARKS = dict(zip(KINDS, "#%+@&$=.", strict=True))
_ROWS, _COLUMNS = 12, 72


async def explain(arguments: Namespace) -> int:
    row = await current_journal().find(arguments.run)
    calls = await runs.explain(row.id, arguments.call)
    if arguments.call is not None:
        if not 1 <= arguments.call <= len(calls):
            raise UsageError(
                f"Run {row.id} has no call {arguments.call}. It has {len(calls)}, counted from 1."
            )
        calls = [calls[arguments.call - 1]]
    if arguments.json:
        show_json([asdict(call) for call in calls])
    elif not calls:
        say(
            f"Run {row.id} has no conversation of its own. `kajitori runs show` has its cost and its sub-agents."
        )
    else:
        _overview(calls)
        show("")
        _parts(calls[0]) if arguments.call else show("\n".join(_chart(calls)))
    return 0


def _overview(calls: list[Call]) -> None:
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
    show(
        inert(
            "\n".join(["", "Tokens before the bar are estimates, and those after it the provider's.", *notes])
        )
    )


def _parts(call: Call) -> None:
    rows = [("PART", "ID", "TOKENS", "LABEL", "WHY IT IS THERE", "START")]
    for part in call.parts:
        shape = [part.reason, *(["pinned"] if part.pinned else [])]
        shape += [f"{part.state}, {part.left_out:,} left out"] if part.state != "whole" else []
        label = f"{shorten(', '.join(part.sources), 30)} ({part.trust})"
        rows.append((part.kind, part.handle, f"{part.tokens:,}", label, "; ".join(shape), part.start))
    show_table(rows)


def _chart(calls: list[Call]) -> list[str]:
    """Stacked columns. Where one column stands for several calls, it shows the largest."""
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
