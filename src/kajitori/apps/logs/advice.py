"""This module gives advice, each piece with the figures that it rests on.

A rule says nothing unless it would matter.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import asdict

from kajitori.apps.logs.figures import LONG_CONTEXT, Figures
from kajitori.apps.logs.spending import total
from kajitori.apps.logs.tables import dollars, short_id
from kajitori.language import Words
from kajitori.text import shorten

_NOTABLE = 0.02  # of the cost
_Piece = tuple[str, dict[str, object]]


def advise(figures: Figures, say: Words) -> dict[str, str]:
    """Returns the advice, by the name of the rule."""
    if not figures.cells:
        return {}
    pieces = [*_on_cost(figures), *_on_context(figures), *_on_tools(figures)] or [("none", {})]
    return {rule: say(f"advice_{rule}", **values) for rule, values in pieces}


def _on_cost(figures: Figures) -> Iterator[_Piece]:
    whole = figures.total
    cost = whole.known_cost_usd
    wastes = {"long_context": figures.long_context, "expired": figures.expired}
    for rule, waste in sorted(wastes.items(), key=lambda item: -item[1].usd):
        if cost and waste.usd >= _NOTABLE * cost:
            money = {"usd": dollars(waste.usd), "share": waste.usd / cost}
            yield rule, {"calls": waste.calls, "tokens": waste.tokens, "limit": LONG_CONTEXT, **money}
    hits = whole.cache_read_input_tokens / max(1, whole.prompt_tokens)
    sessions = figures.spreads["model_calls_per_session"]
    if whole.cost_usd != 0 and sessions.median >= 5 and whole.prompt_tokens >= 100_000 and hits < 0.5:
        yield "cache", {"share": hits}
    on_opus = total(cell.spent for cell in figures.cells if cell.agent and "opus" in cell.model)
    if cost and on_opus.known_cost_usd >= 5 * _NOTABLE * cost:
        yield "sub_agents", {"usd": dollars(on_opus.known_cost_usd), "share": on_opus.known_cost_usd / cost}
    if whole.unpriced_calls:
        models = [name for name, spent in figures.by("model").items() if spent.unpriced_calls]
        yield "unpriced", {"calls": whole.unpriced_calls, "models": shorten(", ".join(models), 200)}


def _on_context(figures: Figures) -> Iterator[_Piece]:
    if figures.growth and (first := statistics.median(each.sizes[0] for each in figures.growth)) >= 25_000:
        yield "start", {"tokens": round(first)}
    if automatic := [each for each in figures.compactions if each.trigger == "auto"]:
        yield "compactions", {"count": len(automatic)}
    results = sum(tool.result_characters for tool in figures.tools.values())
    if figures.reminder_characters >= max(10_000, results / 10):
        yield "reminders", {"count": figures.reminders, "characters": figures.reminder_characters}


def _on_tools(figures: Figures) -> Iterator[_Piece]:
    large = [each for each in figures.largest_results if each.characters >= 20_000 and each.later_calls >= 5]
    if large:
        worst = max(large, key=lambda each: each.characters * each.later_calls)
        yield "result", {**asdict(worst), "session": short_id(worst.session)}
    failing = {name: t for name, t in figures.tools.items() if t.errors >= max(5, t.calls / 10)}
    if failing:
        name, tool = max(failing.items(), key=lambda item: item[1].errors)
        yield "errors", {"tool": name, "errors": tool.errors, "calls": tool.calls}
    if figures.leaks:
        yield "leaks", {"count": len(figures.leaks), "session": short_id(figures.leaks[-1].session)}
