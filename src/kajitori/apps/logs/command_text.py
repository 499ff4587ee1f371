"""This module writes an analysis of logs as plain text, 100 columns wide at most."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.apps.logs import Analysis
from kajitori.apps.logs.figures import BREAKDOWNS, By
from kajitori.apps.logs.tables import Table, Tables
from kajitori.language import Words
from kajitori.terminal.console import inert, width

COLUMNS = 100
_ROWS = 10
_SHORTEST_NAME = 10
# A line may end after an ASCII word or any other letter, and never before a closing sign.
_UNBROKEN = re.compile(r"（?(?:[!-~]{1,80}|.)[、。）]{0,3} ?")


def as_text(analysis: Analysis, say: Words, by: By | None) -> str:
    """Writes an analysis as text: with `by`, that breakdown in full. Otherwise the first rows of everything."""
    tables = Tables(analysis.figures, say, None if by else _ROWS)
    lines = list(_wrapped(tables.headline()))
    if not analysis.figures.cells:
        return "\n".join(lines)
    lines += _wrapped("   ".join(f"{name}: {value}" for name, value in tables.key_figures().items()))
    lines += _wrapped(say("cost_note"))
    shown = [tables.breakdown(by)] if by else [*map(tables.breakdown, BREAKDOWNS), *tables.details()]
    for table in (tables.totals(), *shown):
        lines += ["", table.title, *_grid(table), *_wrapped(table.note)]
    if not by:
        lines += ["", say("title_advice")]
        for number, text in enumerate(analysis.advice(say.language), 1):
            lines += _wrapped(text, f"{number}. ")
    return "\n".join(lines)


def _grid(table: Table) -> Iterator[str]:
    if not table.rows:
        return
    rows = [[_one_line(cell) for cell in row] for row in (table.header, *table.rows)]
    if _excess(_widths(rows)) > 0:
        rows[:1] = _stacked(rows[0], table.names)
    widths = _widths(rows)
    while _excess(widths) > 0 and (widest := max(widths[: table.names])) > _SHORTEST_NAME:
        widths[widths.index(widest)] -= 1
    rows.insert(len(rows) - len(table.rows), ["-" * room for room in widths])
    for row in rows:
        cells = []
        for column, (cell, room) in enumerate(zip(row, widths, strict=True)):
            cell = _clipped(cell, room)
            gap = " " * (room - width(cell))
            cells.append(cell + gap if column < table.names else gap + cell)
        yield "  ".join(cells).rstrip()


def _widths(rows: list[list[str]]) -> list[int]:
    return [max(map(width, column)) for column in zip(*rows, strict=True)]


def _excess(widths: list[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1) - COLUMNS


def _stacked(header: list[str], names: int) -> list[list[str]]:
    """Puts the headings of numbers on two lines, which leaves more room for the names."""
    upper, lower = [""] * names, header[:names]
    for heading in header[names:]:
        first, _, last = heading.replace("キャッシュ", "キャッシュ ").rpartition(" ")
        upper.append(first)
        lower.append(last)
    return [upper, lower] if any(upper) else [lower]


def _clipped(text: str, room: int) -> str:
    """Cuts out a text's middle: paths differ at their ends, and models and ids at their starts."""
    if width(text) <= room:
        return text
    start, end = text[: room // 3], text[-room:]
    while width(start) > room // 3:
        start = start[:-1]
    while width(start) + 2 + width(end) > room:
        end = end[1:]
    return f"{start}..{end}"


def _one_line(text: str) -> str:
    return inert(re.sub("[\n\t\u2028\u2029]", " ", text))


def _wrapped(text: str, bullet: str = "") -> Iterator[str]:
    line = bullet
    for piece in _UNBROKEN.findall(_one_line(text)):
        if width(line + piece.rstrip()) > COLUMNS:
            yield line.rstrip()
            line = " " * len(bullet)
        line += piece
    if line.strip():
        yield line.rstrip()
