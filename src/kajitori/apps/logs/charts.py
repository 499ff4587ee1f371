"""This module works out the geometry of the report's charts. The template draws them as SVG."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import date, timedelta

from kajitori.apps.logs.figures import FIELDS, Figures, total
from kajitori.apps.logs.tables import KINDS, brief, dollars, short_id
from kajitori.language import Words
from kajitori.text import shorten

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 890, 12, 212
_MOST_COLUMNS = 92
_MOST_POINTS = 400
_ROW = 24


@dataclass(slots=True)
class Chart:
    """A Chart is 920 wide. A colour is a number from 0 to 4."""

    caption: str
    height: int = 240
    boxes: list[tuple[float, float, float, float, int, str]] = field(default_factory=list)
    """x, y, width, height, colour and tooltip."""
    lines: list[tuple[str, int]] = field(default_factory=list)
    rules: list[float] = field(default_factory=list)
    labels: list[tuple[float, float, str, str]] = field(default_factory=list)
    """x, y, anchor and text."""
    legend: list[str] = field(default_factory=list)


def charts(figures: Figures, say: Words) -> dict[str, Chart]:
    """Returns the charts, by the id of the table that each stands above."""
    if not figures.cells:
        return {}
    found = {"totals": _shares(figures, say), "by_day": _days(figures, say)}
    is_priced = bool(figures.total.cost_usd)
    for what in ("project", "model"):
        sums = figures.by(what)
        values = {name: each.known_cost_usd if is_priced else each.tokens for name, each in sums.items()}
        found[f"by_{what}"] = _bars(say("cost" if is_priced else "tokens"), values, is_priced)
    if figures.tools:
        found["tools"] = _bars(say("calls"), {name: tool.calls for name, tool in figures.tools.items()})
    if figures.growth:
        found["growth"] = _growth(figures, say)
    return found


def _shares(figures: Figures, say: Words) -> Chart:
    whole = figures.total
    rows = {"tokens": [float(getattr(whole, name)) for name in FIELDS], "cost": figures.list_cost}
    rows = {name: values for name, values in rows.items() if any(values)}
    chart = Chart(say("chart_shares"), 36 * len(rows), legend=[say(kind) for kind in KINDS])
    for row, (name, values) in enumerate(rows.items()):
        x = float(_LEFT)
        chart.labels.append((_LEFT - 8, 36 * row + 22, "end", say(name)))
        for colour, value in enumerate(values):
            share = value / sum(values)
            width = share * (_RIGHT - _LEFT)
            chart.boxes.append((x, 36 * row + 4, width, 26, colour, f"{chart.legend[colour]}: {share:.1%}"))
            x += width
    return chart


def _days(figures: Figures, say: Words) -> Chart:
    """Draws a column for each day, even one with no calls. Over a long time, a column holds several days."""
    days = {date.fromisoformat(day): spent for day, spent in figures.by("day").items()}
    first, span = min(days), (max(days) - min(days)).days + 1
    each = math.ceil(span / _MOST_COLUMNS)
    each = 7 if 1 < each < 7 else each
    count = math.ceil(span / each)
    columns = [total(s for day, s in days.items() if (day - first).days // each == n) for n in range(count)]
    caption = say("chart_days") if each == 1 else say("chart_periods", days=each)
    chart = Chart(caption, legend=[say(kind) for kind in KINDS])
    scale, step = _axis(chart, max(column.tokens for column in columns)), (_RIGHT - _LEFT) / count
    width = min(step * 0.8, 60)
    for number, column in enumerate(columns):
        day, middle, y = first + timedelta(number * each), _LEFT + step * (number + 0.5), float(_BOTTOM)
        for colour, name in enumerate(FIELDS):
            if tokens := getattr(column, name):
                y -= tokens * scale
                tip = f"{day} {chart.legend[colour]}: {tokens:,}"
                chart.boxes.append((middle - width / 2, y, width, tokens * scale, colour, tip))
        if number % math.ceil(count / 8) == 0:
            chart.labels.append((middle, _BOTTOM + 20, "middle", str(day)))
    return chart


def _bars(caption: str, values: dict[str, float], is_money: bool = False) -> Chart:
    top = sorted(values.items(), key=lambda item: -item[1])[:10]
    chart = Chart(caption, _ROW * len(top))
    for row, (name, value) in enumerate(top):
        width, text = 480 * value / (top[0][1] or 1), dollars(value) if is_money else brief(value)
        room = 40 if name.isascii() else 22
        label = name if len(name) <= room else f"…{name[1 - room :]}"  # paths differ at their ends
        chart.boxes.append((340, _ROW * row + 3, width, _ROW - 6, 3, f"{name}: {text}"))
        chart.labels += [(332, _ROW * row + 17, "end", label), (346 + width, _ROW * row + 17, "start", text)]
    return chart


def _growth(figures: Figures, say: Words) -> Chart:
    shown = figures.growth[:5]
    chart = Chart(say("chart_growth"), legend=[shorten(short_id(each.session), 30) for each in shown])
    scale = _axis(chart, max(max(each.sizes) for each in shown))
    longest = max(len(each.sizes) for each in shown)
    step = (_RIGHT - _LEFT) / max(1, longest - 1)
    for colour, each in enumerate(shown):
        group = math.ceil(len(each.sizes) / _MOST_POINTS)
        peaks = [(n, max(each.sizes[n : n + group])) for n in range(0, len(each.sizes), group)]
        points = [f"{_LEFT + n * step:.1f},{_BOTTOM - size * scale:.1f}" for n, size in peaks]
        chart.lines.append((" ".join([points[0], *points]), colour))  # twice, so that a lone call is a dot
    for number in range(0, longest, math.ceil(longest / 8)):
        chart.labels.append((_LEFT + number * step, _BOTTOM + 20, "middle", f"{number + 1:,}"))
    return chart


def _axis(chart: Chart, highest: int) -> float:
    """Draws rules at round numbers, and returns the height of one token."""
    power = 10 ** math.floor(math.log10(max(1, highest / 4)))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= highest)
    rules = max(1, math.ceil(highest / step))
    scale: float = (_BOTTOM - _TOP) / (rules * step)
    for value in range(0, rules * step + 1, step):
        chart.rules.append(_BOTTOM - value * scale)
        chart.labels.append((_LEFT - 8, _BOTTOM - value * scale + 4, "end", brief(value)))
    return scale
